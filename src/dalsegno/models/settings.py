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
    verbosity web_search_options include max_tool_calls reasoning text truncation""".split()  # noqa: SIM905
)
# What the Responses API lacks, each with the value that asks for nothing.
_CHAT_ONLY: dict[str, object] = {
    **dict.fromkeys(("audio", "function_call", "functions", "prediction", "seed", "web_search_options")),
    **dict.fromkeys(("frequency_penalty", "presence_penalty", "logprobs"), 0),
    "stop": [],
    "stop_sequences": [],
    "logit_bias": {},
    "modalities": ["text"],
    "n": 1,
}
# Where the Responses API keeps a setting of Chat Completions.
_NESTED = {
    "reasoning_effort": ("reasoning", "effort"),
    "response_format": ("text", "format"),
    "verbosity": ("text", "verbosity"),
}
_NOT_IN_THE_BODY = ("extra_body", "extra_headers", "input", "messages", "stream", "stream_options")
_LIMIT_SPELLINGS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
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
    spellings = dict.fromkeys(_LIMIT_SPELLINGS, max_tokens_field)
    body = _fields(settings, refused, {**spellings, "stop_sequences": "stop"})
    if body.get("service_tier") == "standard_only":
        del body["service_tier"]
    return body


def chat_only(settings: Mapping[str, Any], *, with_extra_body: bool) -> list[str]:
    """Name the settings that ask for something which the Responses API can't do."""
    given = flattened(settings) if with_extra_body else settings
    return [name for name, idle in _CHAT_ONLY.items() if given.get(name) not in (None, idle)]


def for_responses(settings: Mapping[str, Any], refused: Container[str]) -> dict[str, Any]:
    """The settings as fields of a Responses request."""
    body = _fields(settings, refused, dict.fromkeys(_LIMIT_SPELLINGS, "max_output_tokens"))
    body = {name: value for name, value in body.items() if value != _CHAT_ONLY.get(name)}
    if body.get("service_tier") == "standard_only":
        del body["service_tier"]
    for name, (parent, key) in _NESTED.items():
        if name in body:
            body[parent] = {key: _unnested(body.pop(name)), **body.get(parent, {})}
    return body | {name: _unnested(body[name]) for name in ("tool_choice", "tools") if name in body}


def _unnested(value: Any) -> Any:
    """Chat Completions writes `{"type": "x", "x": {...}}` where Responses writes `{"type": "x", ...}`."""
    if isinstance(value, list | tuple):
        return [_unnested(each) for each in value]
    if not (isinstance(value, Mapping) and isinstance(inner := value.get(str(value.get("type"))), Mapping)):
        return value
    tools = {"tools": _unnested(inner["tools"])} if "tools" in inner else {}
    return {"type": value["type"], **inner, **tools}


def for_messages(settings: Mapping[str, Any], refused: frozenset[str]) -> dict[str, Any]:
    """The settings as fields of a Messages request."""
    spellings = dict.fromkeys(_LIMIT_SPELLINGS, "max_tokens") | {"stop": "stop_sequences"}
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
