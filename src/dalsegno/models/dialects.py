"""How the servers that speak OpenAI's APIs differ.

The address says whose API it is. The model's name says the rest, since gateways and local servers pass
on the rules of the model behind them.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

from dalsegno.models.connection import ProviderConfig
from dalsegno.models.history import MISTRAL_ID, PLAIN_ID
from dalsegno.models.schemas import BOUNDS, SchemaMode
from dalsegno.models.settings import ANTHROPIC_ONLY

_OPENAI_HOSTS = ("openai.com", "openai.azure.com", "cognitiveservices.azure.com")
_STRICT_HOSTS = ("googleapis.com", "groq.com", "mistral.ai", "services.ai.azure.com")
_SCHEMA_HOSTS = ("googleapis.com", "mistral.ai", "x.ai", "openrouter.ai", "fireworks.ai")

_OPENAI_MODEL = re.compile(r"gpt-\d|o\d(-|$)")
_OPENAI_REASONER = re.compile(r"gpt-([5-9]|\d\d(?!-turbo))|o\d(-|$)")
# Astra, and Sol from 6.1, can't stop reasoning, so Chat Completions gives them no tools at all.
_TOOLS_OR_REASONING = re.compile(r"gpt-5\.6|gpt-6-sol|gpt-6(\.\d+)?-(luna|terra)")
_MISTRAL_MODEL = re.compile(r"(mi|magi|code|dev|mini)stral|[mp]ixtral")
_NO_SCHEMA_MODEL = re.compile(r"deepseek|^gpt-3|^gpt-4(-|$)|^gpt-4o-2024-05|^o1-(mini|preview)|^chatgpt")

_PRINTABLE_ID = re.compile(r"[!-~]{1,40}")
_KIMI_ID = re.compile(r"[!-~]+")  # it holds the tool's name, and the model reads it
_RETURNED_FIELDS = ("reasoning_content", "reasoning_details", "thinking_blocks", "extra_content")
_NOT_AT_GEMINI = frozenset(("frequency_penalty", "presence_penalty", "seed", "store"))


@dataclass(frozen=True)
class Dialect:
    """One server's rules.

    Attributes:
        refused_settings: Other providers' settings, if the server refuses any field that it does not know.
        takes_own_ids: A call id that breaks `call_id` is taken back if the server itself made it.
        takes_stream_options: It can be asked for a stream's usage. Mistral sends that unasked.
        has_document_urls: A PDF is a `document_url` part.
        returned_fields: The fields of a reply that go back with its turn.
        tools_need_no_reasoning: The model reasons by default, and refuses tools unless it is told not to.
        lists_withheld_tools: Withheld tools are sent with `tool_choice="none"`. Elsewhere they are left
            out, because some servers ignore `tool_choice`.
        answers_tool_results: An assistant turn must stand between a tool result and a user turn.
        signs_calls: The first call of each turn must have a thought signature.
        needs_reasoning: Each assistant turn must have `reasoning_content`.
    """

    refused_settings: frozenset[str]
    returned_fields: tuple[str, ...]
    tools_need_no_reasoning: bool
    max_tokens_field: str
    call_id: re.Pattern[str]
    schema_mode: SchemaMode | None
    lists_withheld_tools: bool
    answers_tool_results: bool
    signs_calls: bool
    needs_reasoning: bool
    takes_own_ids: bool
    takes_stream_options: bool
    has_document_urls: bool


@lru_cache(maxsize=256)
def dialect_of(connection: ProviderConfig, model: str) -> Dialect:
    model = model.lower()
    is_mistral = connection.is_at("mistral.ai") or bool(_MISTRAL_MODEL.search(model))
    is_openai = connection.is_at(*_OPENAI_HOSTS) and not is_mistral and "deepseek" not in model
    counts_reasoning = is_openai or _OPENAI_REASONER.match(model)
    is_kimi = "kimi" in model or connection.is_at("moonshot.ai", "moonshot.cn")
    call_id = PLAIN_ID if "claude" in model else _KIMI_ID if is_kimi else _PRINTABLE_ID
    refused = ANTHROPIC_ONLY if is_openai or connection.is_at(*_STRICT_HOSTS) else frozenset()
    return Dialect(
        refused_settings=refused | _NOT_AT_GEMINI if connection.provider_name == "gcp.gemini" else refused,
        # vLLM and Ollama say `reasoning`. Some hosted servers send that field and won't take it back.
        returned_fields=(*_RETURNED_FIELDS, "reasoning") if connection.is_self_hosted else _RETURNED_FIELDS,
        tools_need_no_reasoning=bool(_TOOLS_OR_REASONING.match(model)),
        max_tokens_field="max_completion_tokens" if counts_reasoning else "max_tokens",
        call_id=MISTRAL_ID if is_mistral else call_id,
        takes_own_ids=not (is_mistral or is_openai or _OPENAI_MODEL.match(model)),
        takes_stream_options=not connection.is_at("mistral.ai"),
        has_document_urls=connection.is_at("mistral.ai"),
        schema_mode=_schema_mode(connection, model, is_openai),
        lists_withheld_tools=is_openai or "claude" in model,
        answers_tool_results=is_mistral,
        signs_calls=model.startswith("gemini") or ("gemini" in model and connection.is_at("googleapis.com")),
        needs_reasoning=connection.is_at("deepseek.com", "moonshot.ai", "moonshot.cn")
        or (model.startswith("deepseek") and connection.is_self_hosted),
    )


def _schema_mode(connection: ProviderConfig, model: str, is_openai: bool) -> SchemaMode | None:
    # A mode that is left off costs a correction at worst, and one that is refused costs the call.
    # So an unknown provider is taken to have none.
    if _NO_SCHEMA_MODEL.search(model):
        return None
    if model.startswith("ft:") and (is_openai or _OPENAI_MODEL.match(model, len("ft:"))):
        return SchemaMode(with_tools=True, formats=())
    if is_openai or _OPENAI_MODEL.match(model):
        return SchemaMode(with_tools=True, keywords=BOUNDS)
    if "claude" in model:
        return None
    if connection.is_self_hosted:
        return SchemaMode(keywords=BOUNDS | {"minLength", "maxLength"})
    if connection.is_at(*_SCHEMA_HOSTS) or (connection.is_at("groq.com") and "gpt-oss" in model):
        return SchemaMode()
    return None
