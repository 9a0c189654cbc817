"""Anthropic's Messages format."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from dalsegno.models.adapter import (
    Adapter,
    JsonObject,
    NotAReplyError,
    Written,
    as_count,
    as_object,
    as_string,
)
from dalsegno.models.base import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.models.connection import Provider, ProviderConfig
from dalsegno.models.conversation_cache import EncodedConversation, cached_conversation
from dalsegno.models.finishes import read_finish
from dalsegno.models.history import HistoryNormalizer, with_distinct_ids
from dalsegno.models.pricing import Tokens
from dalsegno.models.schemas import SchemaMode, express
from dalsegno.models.settings import SAMPLING, extra_headers, for_messages, token_limit
from dalsegno.models.transport import request_body

DEFAULT_MAX_TOKENS = 16_000

_CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_THINKING = ("thinking", "redacted_thinking")
_NO_SCHEMA_MODEL = re.compile(r"claude-3|claude-(opus|sonnet)-4($|-[01]\b|[-@]2025)")


class AnthropicModel(Adapter):
    """A model at Anthropic, or at any server that speaks its Messages API. Needs the `anthropic` extra.

    Args:
        name: The provider's name for the model.
        base_url: The address, without `/v1`. Default: `$ANTHROPIC_BASE_URL`, else Anthropic's.
        api_key: Default: `$ANTHROPIC_API_KEY` or `$ANTHROPIC_AUTH_TOKEN`, unless `base_url` is some
            other address.
        timeout: Seconds after which one request is given up.
        requests_per_minute: A pace that all runs in this process keep together.
        price: US dollars per million input and output tokens. Default: the price in genai-prices.
    """

    provider = Provider(
        id="anthropic",
        client_class="AsyncAnthropic",
        default_url="https://api.anthropic.com",
        path="/v1/messages",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    )

    def _write(self, request: Request, connection: ProviderConfig) -> Written:
        body = for_messages(request.settings, self._refused_settings(request))
        body["model"] = self.model_id
        body.setdefault("max_tokens", self._default_max_tokens(body))
        if request.system.strip():
            body["system"] = request.system
        if not request.tools:
            body.pop("tool_choice", None)
        if tools := request.tools or request.withheld_tools:
            body["tools"] = [_tool(tool) for tool in tools]
            if not request.tools:
                body["tool_choice"] = {"type": "none"}
        if output := express(request.output_schema, self._schema_mode(connection), has_tools=bool(tools)):
            mode = {"format": {"type": "json_schema", "schema": output.schema}}
            body["output_config"] = mode | as_object(body.get("output_config"))
        head = body.get("system"), body.get("tools")
        begin = partial(_SignedConversation, HistoryNormalizer(_CALL_ID, self._origin(connection)), *head)
        with cached_conversation(request, (connection, self.model_id), head, begin) as conversation:
            if as_object(body.get("thinking")).get("type") == "enabled" and _lacks_thinking(
                conversation.turns
            ):
                del body["thinking"]
            return Written(
                request_body(body, conversation.encoded), conversation.prefix.digest, token_limit(body)
            )

    def _read(self, body: JsonObject, sent: Written, connection: ProviderConfig) -> Reply:
        content = body.get("content")
        if not isinstance(content, list) and not body.get("stop_reason"):
            raise NotAReplyError(body)
        blocks = [as_object(block) for block in content] if isinstance(content, list) else []
        calls = with_distinct_ids(_read_call(block) for block in blocks if block.get("type") == "tool_use")
        finish, detail = read_finish(body.get("stop_reason"), has_calls=bool(calls))
        if finish is Finish.FILTERED and (why := as_object(body.get("stop_details")).get("explanation")):
            detail = f"{detail}: {why}"
        data = None
        if any(block.get("type") in _THINKING for block in blocks):
            data = {
                "origin": self._origin(connection),
                "prefix": sent.digest,
                "layout": list(_layout(blocks)),
            }
        return Reply(
            text="".join(as_string(block.get("text")) for block in blocks if block.get("type") == "text"),
            tool_calls=calls,
            finish=finish,
            detail=detail,
            provider_data=data,
        )

    def _count(self, usage: JsonObject) -> Tokens:
        fresh, output = as_count(usage.get("input_tokens")), as_count(usage.get("output_tokens"))
        read = as_count(usage.get("cache_read_input_tokens")) or 0
        written = as_count(usage.get("cache_creation_input_tokens")) or 0
        if fresh is None or not fresh + read + written:
            return Tokens(None, output or None)
        for_an_hour = as_count(as_object(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0
        return Tokens(fresh + read + written, output, read, written, min(for_an_hour, written))

    def _refused_settings(self, request: Request) -> frozenset[str]:
        """The API version that the SDK asks for has no sampling settings, even at their defaults."""
        has_own_version = "anthropic-version" in map(str.lower, extra_headers(request.settings))
        return SAMPLING if "claude" in self.model_id and not has_own_version else frozenset()

    def _default_max_tokens(self, settings: JsonObject) -> int:
        room = 4096 if "claude-3" in self.model_id else DEFAULT_MAX_TOKENS
        return room + (as_count(as_object(settings.get("thinking")).get("budget_tokens")) or 0)

    def _schema_mode(self, connection: ProviderConfig) -> SchemaMode | None:
        if "claude" not in self.model_id:
            return SchemaMode() if connection.is_self_hosted else None
        if _NO_SCHEMA_MODEL.search(self.model_id):
            return None
        return SchemaMode(with_tools=True, max_optional=24, max_unions=16)


class _SignedConversation(EncodedConversation):
    def __init__(self, normalizer: HistoryNormalizer, system: object, tools: object) -> None:
        self.prefix = _Prefix(system, tools)
        super().__init__(normalizer, partial(_turns, self.prefix))


class _Prefix:
    """A running digest of the system prompt, the tools and the turns so far.

    A thinking block is signed together with all that came before it, and is refused if any of that has
    changed: when a result was clipped, say, or a tool was edited before a resume.
    """

    def __init__(self, system: object, tools: object) -> None:
        self._hash = hashlib.sha256()
        self.add(system)
        self.add(json.dumps(tools, default=str))

    def add(self, part: object) -> None:
        """Keys are sorted, since a store may reorder those of a stored block."""
        self._hash.update(json.dumps(part, sort_keys=True, default=str).encode())

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()[:16]


def _tool(tool: ToolSchema) -> JsonObject:
    return {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}


def _turns(prefix: _Prefix, history: list[Message]) -> Iterator[JsonObject]:
    """Build alternating turns. Tool results, and any user text after them, make one user turn."""
    for is_assistant, messages in groupby(history, lambda message: message.role == "assistant"):
        if is_assistant:
            turn = {"role": "assistant", "content": [b for m in messages for b in _assistant(m, prefix)]}
        else:
            turn = {"role": "user", "content": [_user_block(message) for message in messages]}
        prefix.add(turn)
        yield turn


def _user_block(message: Message) -> JsonObject:
    if message.role == "user":
        return {"type": "text", "text": message.text}
    result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": message.text}
    return {**result, "is_error": True} if message.is_error else result


def _layout(blocks: list[JsonObject]) -> Iterator[JsonObject]:
    """Record where a reply's thinking blocks are. The text and the calls are stored elsewhere."""
    for block in blocks:
        if block.get("type") in _THINKING:
            yield block
        elif block.get("type") == "text":
            yield {"type": "text", "length": len(as_string(block.get("text")))}
        elif block.get("type") == "tool_use":
            yield {"type": "tool_use"}


def _assistant(message: Message, prefix: _Prefix) -> Iterator[JsonObject]:
    text, calls = message.text, [_write_call(call) for call in message.tool_calls]
    if message.provider_data and message.provider_data["prefix"] == prefix.digest:
        layout = message.provider_data["layout"]
        if text and sum(slot.get("length", 0) for slot in layout) != len(text):  # it has been edited
            layout = [slot for slot in layout if slot["type"] in _THINKING]
        for slot in layout:
            if slot["type"] == "text":
                piece, text = text[: slot["length"]], text[slot["length"] :]
                yield from _text_block(piece)
            elif slot["type"] != "tool_use":
                yield slot
            elif calls:
                yield calls.pop(0)
    yield from _text_block(text)
    yield from calls


def _text_block(text: str) -> list[JsonObject]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _write_call(call: ToolCall) -> JsonObject:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": json.loads(call.arguments)}


def _read_call(block: JsonObject) -> ToolCall:
    arguments = block.get("input")
    if not isinstance(arguments, str):
        arguments = json.dumps({} if arguments is None else arguments, ensure_ascii=False)
    return ToolCall(as_string(block.get("id")), as_string(block.get("name")), arguments or "{}")


def _lacks_thinking(turns: list[JsonObject]) -> bool:
    """Whether the tool loop under way began with no thinking block. Manual thinking can't join it."""
    opener = None
    for turn in turns:
        first = turn["content"][0]["type"]
        if turn["role"] == "assistant":
            opener = opener or first
        elif first != "tool_result":
            opener = None
    return opener is not None and opener not in _THINKING
