"""Anthropic's Messages format."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby

from dalsegno.files import File
from dalsegno.models.base import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.models.conversation_cache import EncodedConversation, cached_conversation
from dalsegno.models.extras import MODEST_MAX_TOKENS, Extra, Extras
from dalsegno.models.finishes import read_finish
from dalsegno.models.formats.attachments import base64_of, with_files_after_results
from dalsegno.models.formats.base import NotAReplyError, Sent, Target, WireFormat
from dalsegno.models.formats.messages_stream import MessagesAccumulator
from dalsegno.models.formats.values import (
    JsonObject,
    as_count,
    as_json,
    as_object,
    as_objects,
    as_string,
    joined_parts,
)
from dalsegno.models.history import HistoryNormalizer, with_distinct_ids
from dalsegno.models.pricing import Tokens
from dalsegno.models.schemas import SchemaMode, express
from dalsegno.models.settings import SAMPLING, extra_headers, flattened, for_messages, token_limit
from dalsegno.models.tool_schemas import plain_object
from dalsegno.models.transport import request_body

_CALL_ID = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_THINKING = ("thinking", "redacted_thinking")
_NO_SCHEMA_MODEL = re.compile(r"claude-3|claude-(opus|sonnet)-4($|-[01]\b|[-@]2025)")
# The most that each Claude can write. The first match counts.
_OUTPUT_LIMITS = {
    r"claude-3[-.]7": 64_000,
    r"claude-3[-.]5": 8_192,
    r"claude-3": 4_096,
    r"claude-opus-4($|[-.][01]\b|[-@]2025)|claude-4-opus": 32_000,
    r"claude-[a-z]+-(4[-.][6-9]\b|[5-9]|\d\d\b)|claude-mythos": 128_000,
    r"claude-([a-z]+-)?4": 64_000,
}


def write(request: Request, target: Target, extras: Extras) -> tuple[bytes, Sent]:
    is_claude = "claude" in target.model
    body = for_messages(request.settings, _refused_settings(request) if is_claude else frozenset())
    body["model"] = target.model
    body.setdefault("max_tokens", _default_max_tokens(target.model, body, extras.room))
    if request.system.strip():
        body["system"] = request.system
    if not request.tools:
        body.pop("tool_choice", None)
    if tools := request.tools or request.withheld_tools:
        body["tools"] = [_tool(tool) for tool in tools]
        if not request.tools:
            body["tool_choice"] = {"type": "none"}
        if is_claude and Extra.PROMPT_CACHE in extras and "cache_control" not in flattened(request.settings):
            body["cache_control"] = {"type": "ephemeral"}
    mode = _schema_mode(target) if Extra.SCHEMA_MODE in extras else None
    if output := express(request.output_schema, mode, has_tools=bool(tools)):
        schema = {"format": {"type": "json_schema", "schema": output.schema}}
        body["output_config"] = schema | as_object(body.get("output_config"))
    # A connection may not stay open in silence for as long as such a reply takes.
    may_be_long = is_claude and (token_limit(body) or 0) > MODEST_MAX_TOKENS
    if extras.streams or (may_be_long and Extra.STREAM in extras):
        body["stream"] = True
    head = body.get("system"), body.get("tools")
    begin = partial(_SignedConversation, HistoryNormalizer(_CALL_ID, target.origin), is_claude, *head)
    with cached_conversation(request, target, head, begin) as conversation:
        if as_object(body.get("thinking")).get("type") == "enabled" and _lacks_thinking(conversation.turns):
            del body["thinking"]
        usual_id = None if is_claude else _CALL_ID
        sent = Sent(target.origin, token_limit(body), conversation.prefix.digest, usual_id=usual_id)
        return request_body(body, conversation.encoded), sent


def _refused_settings(request: Request) -> frozenset[str]:
    """The API version that the SDK asks for has no sampling settings, even at their defaults."""
    has_own_version = "anthropic-version" in map(str.lower, extra_headers(request.settings))
    return frozenset() if has_own_version else SAMPLING


def _default_max_tokens(model: str, settings: JsonObject, room: int | None) -> int:
    """Thinking counts toward the limit, so a known model is allowed all that it can give."""
    budget = as_count(as_object(settings.get("thinking")).get("budget_tokens")) or 0
    limits = (limit for pattern, limit in _OUTPUT_LIMITS.items() if re.search(pattern, model))
    limit = next(limits, MODEST_MAX_TOKENS + budget)
    return room if room and budget < room < limit else limit


def _schema_mode(target: Target) -> SchemaMode | None:
    if "claude" not in target.model:
        return SchemaMode() if target.connection.is_self_hosted else None
    if _NO_SCHEMA_MODEL.search(target.model):
        return None
    return SchemaMode(with_tools=True, max_optional=24, max_unions=16)


def read(body: JsonObject, sent: Sent) -> Reply:
    if not isinstance(body.get("content"), list) and not body.get("stop_reason"):
        raise NotAReplyError(body)
    blocks = as_objects(body.get("content"))
    calls = with_distinct_ids(read_call(block) for block in blocks if block.get("type") == "tool_use")
    finish, detail = read_finish(body.get("stop_reason"), has_calls=bool(calls))
    if finish is Finish.FILTERED and (why := as_object(body.get("stop_details")).get("explanation")):
        detail = f"{detail}: {why}"
    has_thinking = any(block.get("type") in _THINKING for block in blocks)
    kept = {"prefix": sent.digest, "layout": list(_layout(blocks))} if has_thinking else {}
    return Reply(
        text=joined_parts(blocks, "text"),
        tool_calls=calls,
        finish=finish,
        detail=detail,
        provider_data=sent.provider_data(kept, calls),
    )


def count(body: JsonObject) -> Tokens:
    usage = as_object(body.get("usage"))
    fresh, output = as_count(usage.get("input_tokens")), as_count(usage.get("output_tokens"))
    cached = as_count(usage.get("cache_read_input_tokens")) or 0
    written = as_count(usage.get("cache_creation_input_tokens")) or 0
    if not (total := (fresh or 0) + cached + written) or fresh is None:
        return Tokens(None, output or None)
    for_an_hour = as_count(as_object(usage.get("cache_creation")).get("ephemeral_1h_input_tokens")) or 0
    tier, speed = as_string(usage.get("service_tier")), as_string(usage.get("speed"))
    return Tokens(total, output, cached, written, min(for_an_hour, written), tier, speed)


class _SignedConversation(EncodedConversation):
    def __init__(self, normalizer: HistoryNormalizer, is_claude: bool, system: object, tools: object) -> None:
        self.prefix = _Prefix(system, tools)
        super().__init__(normalizer, partial(_turns, self.prefix, is_claude))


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
    return {"name": tool.name, "description": tool.description, "input_schema": plain_object(tool.parameters)}


def _turns(prefix: _Prefix, is_claude: bool, history: list[Message]) -> Iterator[JsonObject]:
    """Build alternating turns. Tool results, and any user text after them, make one user turn."""
    if not is_claude:  # a server for another model may read only a result's text
        history = with_files_after_results(history)
    for is_assistant, messages in groupby(history, lambda message: message.role == "assistant"):
        if is_assistant:
            turn = {"role": "assistant", "content": [b for m in messages for b in _assistant(m, prefix)]}
        else:
            turn = {"role": "user", "content": [b for m in messages for b in _user_blocks(m)]}
        prefix.add(turn)
        yield turn


def _user_blocks(message: Message) -> list[JsonObject]:
    files, text = [_file_block(file) for file in message.files], {"type": "text", "text": message.text}
    if message.role == "user":
        return [*files, text]
    content = [text, *files] if files else message.text
    result = {"type": "tool_result", "tool_use_id": message.tool_call_id, "content": content}
    return [{**result, "is_error": True} if message.is_error else result]


def _file_block(file: File) -> JsonObject:
    source = {"type": "base64", "media_type": file.media_type, "data": base64_of(file)}
    if file.is_image:
        return {"type": "image", "source": source}
    return {"type": "document", "source": source, "title": file.name[:500]}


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
    if message.provider_data and message.provider_data.get("prefix") == prefix.digest:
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


def read_call(block: JsonObject) -> ToolCall:
    arguments = as_json(block.get("input"))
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


MESSAGES = WireFormat("/v1/messages", write, read, count, MessagesAccumulator)
