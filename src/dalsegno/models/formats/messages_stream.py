"""Join the events of a Messages stream."""

from __future__ import annotations

import json
from collections import defaultdict
from contextlib import suppress

from dalsegno.failures.non_answers import error_inside
from dalsegno.models.formats.base import Accumulator, NotAReplyError, Sent
from dalsegno.models.formats.values import JsonObject, as_count, as_object, as_objects, as_string

# The field that each type of delta has, and the type of the block that it belongs to.
_DELTAS = {
    "text_delta": ("text", "text"),
    "thinking_delta": ("thinking", "thinking"),
    "signature_delta": ("signature", "thinking"),
    "input_json_delta": ("partial_json", "tool_use"),
}


class MessagesAccumulator(Accumulator):
    def __init__(self, sent: Sent) -> None:
        super().__init__(sent)
        self._message: JsonObject = {}
        self._blocks: list[_Block] = []
        self._by_index: dict[int | None, _Block] = {}

    def _take(self, event: JsonObject) -> str:
        match event.get("type"):
            case "content_block_delta":
                return self._extend(as_count(event.get("index")), as_object(event.get("delta")))
            case "content_block_start":
                return self._start(as_count(event.get("index")), as_object(event.get("content_block")))
            case "content_block_stop":
                self.is_thinking = False
            case "message_start":
                if self.size:
                    raise NotAReplyError({"error": "The server began its reply again."})
                self._message = dict(as_object(event.get("message")))
                return "".join(
                    self._start(*each) for each in enumerate(as_objects(self._message.get("content")))
                )
            case "message_delta":
                counts = {name: value for name, value in as_object(event.get("usage")).items() if value}
                self._message |= {
                    name: value for name, value in as_object(event.get("delta")).items() if value
                }
                self._message["usage"] = as_object(self._message.get("usage")) | counts
            case "message_stop":
                self.is_over, self.is_finished = True, bool(self._message.get("stop_reason"))
            case _ if error_inside(event):
                raise NotAReplyError(event)
        return ""

    def _start(self, index: int | None, start: JsonObject) -> str:
        self._by_index[index] = _Block(start)
        self._blocks.append(self._by_index[index])
        self.is_thinking = start.get("type") == "thinking"
        text = as_string(start.get("text")) if start.get("type") == "text" else ""
        self.size += len(text)
        return text

    def _extend(self, index: int | None, delta: JsonObject) -> str:
        if (known := _DELTAS.get(as_string(delta.get("type")))) is None:
            return ""
        name, kind = known
        block = self._by_index.get(index)
        if block is None or (name == "text" and block.start.get("type") != kind):  # a gateway left it out
            self._start(index, {"type": kind})
        piece = as_string(delta.get(name))
        self._by_index[index].pieces[name].append(piece)
        self.size += len(piece)
        return piece if name == "text" else ""

    def _body(self) -> JsonObject:
        return self._message | {"content": [block.whole() for block in self._blocks]}


class _Block:
    def __init__(self, start: JsonObject) -> None:
        self.start = start
        self.pieces: dict[str, list[str]] = defaultdict(list)

    def whole(self) -> JsonObject:
        block = self.start | {
            name: as_string(self.start.get(name)) + "".join(pieces) for name, pieces in self.pieces.items()
        }
        if arguments := block.pop("partial_json", ""):
            block["input"] = arguments  # if it is not JSON, the model is told so
            with suppress(ValueError, RecursionError):
                block["input"] = json.loads(arguments)
        return block
