"""An agent's settings go to its fallbacks too, so each format takes the other's spelling.

What only the other provider knows is left out, since an unknown field would cost the call.
"""

from collections.abc import Container, Mapping
from typing import Any

ANTHROPIC_ONLY = frozenset(
    "cache_control container diagnostics inference_geo output_config speed thinking top_k".split()  # noqa: SIM905
)
SAMPLING = frozenset(("temperature", "top_p", "top_k"))

_OPENAI_ONLY = frozenset(
    """audio frequency_penalty function_call functions logit_bias logprobs modalities moderation n
    parallel_tool_calls prediction presence_penalty prompt_cache_key prompt_cache_options
    prompt_cache_retention reasoning_effort response_format safety_identifier seed store top_logprobs user
    verbosity web_search_options""".split()  # noqa: SIM905
)
_NOT_IN_THE_BODY = ("extra_body", "extra_headers", "messages", "stream", "stream_options")
TOKEN_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "num_predict")


def flattened(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Merge in `extra_body`, which is how SDK users pass unlisted settings."""
    return {**settings, **(settings.get("extra_body") or {})}


def token_limit(settings: Mapping[str, Any]) -> int | None:
    """Return the limit on a reply's tokens, under any provider's name for it. The last one given counts."""
    limits = [value for name, value in flattened(settings).items() if name in TOKEN_LIMITS]
    return next((limit for limit in reversed(limits) if type(limit) is int and limit > 0), None)


def extra_headers(settings: Mapping[str, Any]) -> Mapping[str, str]:
    return settings.get("extra_headers") or {}


def for_chat(settings: Mapping[str, Any], refused: Container[str], max_tokens_field: str) -> dict[str, Any]:
    """The settings as fields of a Chat Completions request."""
    spellings = dict.fromkeys(("max_tokens", "max_completion_tokens"), max_tokens_field)
    body = _fields(settings, refused, {**spellings, "stop_sequences": "stop"})
    if body.get("service_tier") == "standard_only":
        del body["service_tier"]
    return body


def for_messages(settings: Mapping[str, Any], refused: frozenset[str]) -> dict[str, Any]:
    """The settings as fields of a Messages request."""
    spellings = {"max_completion_tokens": "max_tokens", "stop": "stop_sequences"}
    body = _fields(settings, _OPENAI_ONLY | refused, spellings)
    if body.get("service_tier", "auto") not in ("auto", "standard_only"):
        del body["service_tier"]
    if isinstance(body.get("stop_sequences"), str):
        body["stop_sequences"] = [body["stop_sequences"]]
    if isinstance(choice := body.get("tool_choice"), str):
        body["tool_choice"] = {"type": "any" if choice == "required" else choice}
    return body


def _fields(
    settings: Mapping[str, Any], refused: Container[str], spellings: dict[str, str]
) -> dict[str, Any]:
    return {
        spellings.get(name, name): value
        for name, value in flattened(settings).items()
        if value is not None and name not in _NOT_IN_THE_BODY and name not in refused
    }
