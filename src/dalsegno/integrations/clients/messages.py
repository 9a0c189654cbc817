"""Anthropic's Messages: read its requests, and write its streams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import MappingProxyType

from dalsegno.integrations.clients.api import Api, Hold, Joiner, Part, Text, plain_text, with_each, without
from dalsegno.integrations.clients.offers import Offer
from dalsegno.models import Message
from dalsegno.models.formats.messages import MESSAGES, read_call
from dalsegno.models.formats.messages_stream import MessagesAccumulator
from dalsegno.models.formats.values import JsonObject, as_count, as_object, as_objects, as_string

_RUN_BY_THE_LOOP = ("custom", "bash_", "text_editor_", "memory_", "computer_")
_KNOWN_AT_THE_START = ("id", "type", "role", "model", "content", "usage")


class _Joiner(Joiner, MessagesAccumulator):
    def _take(self, event: JsonObject) -> str:
        self.place, delta = len(self._blocks), as_object(event.get("delta"))
        if block := self._by_index.get(as_count(event.get("index"))):
            if delta.get("type") == "citations_delta":
                block.start["citations"] = [*as_objects(block.start.get("citations")), delta.get("citation")]
            elif delta.get("type") == "compaction_delta":
                block.start |= without(delta, "type")
        if event.get("type") == "message_delta":
            self._message |= without(event, "type", "delta", "usage")
        return super()._take(event)


class Messages(Api):
    sdk, resource, wire, joiner = "anthropic", "messages", MESSAGES, _Joiner
    refused = MappingProxyType(
        {
            "resumption": "The rest of its reply would come unchecked. Leave it out.",
            "fallbacks": "Another model's reply would pass unlabelled. Catch the error, and ask that model.",
            "compaction": "Its reply is no answer. Ask for it inside a @tool, with the plain client.",
        }
    )

    def messages(self, turns: list[JsonObject]) -> Iterator[Sequence[Message]]:
        return ([*_messages_of(turn)] for turn in turns)

    def mended(self, turn: JsonObject) -> JsonObject:
        def mend(block: JsonObject) -> JsonObject:
            is_broken = block.get("type") == "tool_use" and not isinstance(block.get("input"), dict)
            return block | {"input": {}} if is_broken else block

        return with_each(turn, "content", mend)

    def previous_id(self, request: JsonObject) -> str:
        return as_string(as_object(request.get("thread")).get("previous_message_id"))

    def offers(self, request: JsonObject) -> Iterator[Offer]:
        yield from map(_offer, as_objects(request.get("tools")))
        for server in as_objects(request.get("mcp_servers")):
            yield Offer(as_string(server.get("name")), "provider")

    def offers_added(self, turn: JsonObject) -> Iterator[Offer]:
        blocks = as_objects(turn.get("content")) if turn.get("role") == "system" else ()
        changes = (as_object(block.get("tool")) for block in blocks)
        return (_offer(as_object(each["definition"])) for each in changes if "definition" in each)

    def text_fields(self, reply: JsonObject) -> list[tuple[JsonObject, str]]:
        return [(block, "text") for block in as_objects(reply.get("content")) if block.get("type") == "text"]

    def stream_of(self, reply: JsonObject, request: JsonObject) -> Iterator[Part]:
        usage = {"input_tokens": 0, "output_tokens": 0} | as_object(reply.get("usage"))
        begun: JsonObject = reply | {
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": usage,
        }
        yield {"type": "message_start", "message": begun}
        for index, block in enumerate(as_objects(reply.get("content"))):
            yield from _block_events(index, block)
        yield Hold()
        ending = without(reply, *_KNOWN_AT_THE_START)
        yield ending | {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}


def _messages_of(turn: JsonObject) -> Iterator[Message]:
    content, blocks = turn.get("content"), as_objects(turn.get("content"))
    if turn.get("role") == "assistant":
        calls = (read_call(block) for block in blocks if block.get("type") == "tool_use")
        yield Message("assistant", plain_text(content), tuple(calls))
    elif turn.get("role") == "user":
        results = [block for block in blocks if block.get("type") == "tool_result"]
        for each in results:
            yield Message("tool", plain_text(each.get("content")), tool_call_id=each.get("tool_use_id"))
        if not results or len(results) < len(blocks):
            yield Message("user", plain_text(content))


def _offer(tool: JsonObject) -> Offer:
    kind = as_string(tool.get("type")) or "custom"
    return Offer(
        as_string(tool.get("name") or tool.get("mcp_server_name")) or kind,
        "function" if kind.startswith(_RUN_BY_THE_LOOP) else "provider",
        as_string(tool.get("description")),
    )


def _block_events(index: int, block: JsonObject) -> Iterator[Part]:
    def start(**emptied: object) -> JsonObject:
        return {
            "type": "content_block_start",
            "index": index,
            "content_block": without(block, "citations") | emptied,
        }

    def delta(kind: str, **fields: object) -> JsonObject:
        return {"type": "content_block_delta", "index": index, "delta": {"type": kind, **fields}}

    match block.get("type"):
        case "text":
            yield start(text="")
            yield Text(as_string(block.get("text")), lambda piece: delta("text_delta", text=piece))
            yield from (
                delta("citations_delta", citation=each) for each in as_objects(block.get("citations"))
            )
        case "thinking":
            yield start(thinking="", signature="")
            yield delta("thinking_delta", thinking=as_string(block.get("thinking")))
            yield delta("signature_delta", signature=as_string(block.get("signature")))
        case "tool_use":
            yield Hold()
            yield start(input={})
            yield delta("input_json_delta", partial_json=read_call(block).arguments)
        case _:
            yield start()
    yield {"type": "content_block_stop", "index": index}
