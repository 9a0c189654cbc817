"""Write the Responses events of one reply: its text as it arrives, and the rest from the record."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types import responses

_CLASSES: dict[str, Any] = {
    "created": responses.ResponseCreatedEvent,
    "output_item.added": responses.ResponseOutputItemAddedEvent,
    "content_part.added": responses.ResponseContentPartAddedEvent,
    "output_text.delta": responses.ResponseTextDeltaEvent,
    "output_text.done": responses.ResponseTextDoneEvent,
    "content_part.done": responses.ResponseContentPartDoneEvent,
    "function_call_arguments.delta": responses.ResponseFunctionCallArgumentsDeltaEvent,
    "function_call_arguments.done": responses.ResponseFunctionCallArgumentsDoneEvent,
    "output_item.done": responses.ResponseOutputItemDoneEvent,
    "completed": responses.ResponseCompletedEvent,
}


class EventWriter:
    """`begun` is the response that the first event announces."""

    def __init__(self) -> None:
        self.begun = responses.Response.construct(id=FAKE_RESPONSES_ID, object="response", output=[])
        self._numbers = count()
        self._written = 0  # characters of text, before the record

    def text(self, item_id: str, index: int, piece: str) -> Iterator[Any]:
        if not self._written:
            yield self.event("created", response=self.begun)
            message = responses.ResponseOutputMessage.construct(id=item_id, type="message", role="assistant")
            yield from self._added(message, index)
        self._written += len(piece)
        at = {"item_id": item_id, "output_index": index, "content_index": 0}
        yield self.event("output_text.delta", delta=piece, logprobs=[], **at)

    def rest(self, response: responses.Response, lengths: Iterator[int]) -> Iterator[Any]:
        """Yield all that is due before `completed`. The text comes in pieces of these lengths."""
        is_in_message = bool(self._written)
        if not is_in_message:
            unwritten: dict[str, Any] = {"output": [], "status": "in_progress", "usage": None}
            yield self.event("created", response=response.model_copy(update=unwritten))
        for index, item in enumerate(response.output):
            at = {"item_id": getattr(item, "id", None), "output_index": index}
            if not (item.type == "message" and is_in_message):
                yield from self._added(item, index)
            if item.type == "message":
                is_in_message = False
                for n, part in enumerate(item.content):
                    yield from self._part(part, lengths, **at, content_index=n)
            elif item.type == "function_call":
                yield self.event("function_call_arguments.delta", delta=item.arguments, **at)
                yield self.event(
                    "function_call_arguments.done", arguments=item.arguments, name=item.name, **at
                )
            yield self.event("output_item.done", item=item, output_index=index)

    def event(self, kind: str, **fields: Any) -> Any:
        return _CLASSES[kind].construct(
            type=f"response.{kind}", sequence_number=next(self._numbers), **fields
        )

    def _added(self, item: Any, index: int) -> Iterator[Any]:
        unwritten = {"message": {"content": [], "status": "in_progress"}, "function_call": {"arguments": ""}}
        item = item.model_copy(update=unwritten.get(item.type))
        yield self.event("output_item.added", item=item, output_index=index)
        if item.type == "message":
            part = responses.ResponseOutputText(type="output_text", text="", annotations=[])
            at = {"item_id": item.id, "output_index": index, "content_index": 0}
            yield self.event("content_part.added", part=part, **at)

    def _part(self, part: Any, lengths: Iterator[int], **at: Any) -> Iterator[Any]:
        if part.type == "output_text":
            start, self._written = self._written, max(0, self._written - len(part.text))
            while piece := part.text[start : start + next(lengths, len(part.text))]:
                yield self.event("output_text.delta", delta=piece, logprobs=[], **at)
                start += len(piece)
            yield self.event("output_text.done", text=part.text, logprobs=[], **at)
        yield self.event("content_part.done", part=part, **at)
