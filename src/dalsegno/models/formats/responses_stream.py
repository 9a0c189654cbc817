"""Join the events of a Responses stream."""

from __future__ import annotations

from dalsegno.failures.non_answers import error_inside
from dalsegno.models.formats.base import Accumulator, NotAReplyError, Sent
from dalsegno.models.formats.values import JsonObject, as_object, as_objects, as_string

_ENDINGS = {
    "response.completed": "completed",
    "response.done": "completed",  # OpenRouter
    "response.incomplete": "incomplete",
    "response.failed": "failed",
    "response.cancelled": "cancelled",
}


class ResponsesAccumulator(Accumulator):
    """The last event holds the whole reply. Where it lacks the output, the earlier events supply it."""

    def __init__(self, sent: Sent) -> None:
        super().__init__(sent)
        self._response: JsonObject = {}
        self._items: list[JsonObject] = []
        self._unfinished_text: list[str] = []

    def _take(self, event: JsonObject) -> str:
        kind = as_string(event.get("type"))
        if kind.endswith(".delta"):
            piece = as_string(event.get("delta"))
            self.size += len(piece)
            if kind == "response.output_text.delta":
                self._unfinished_text.append(piece)
                return piece
        elif kind == "response.output_item.done":
            self._items.append(as_object(event.get("item")))
            if self._items[-1].get("type") == "message":
                self._unfinished_text = []
        elif kind in _ENDINGS:
            self._response = dict(as_object(event.get("response")))
            if kind not in ("response.completed", "response.done") or not self._response.get("status"):
                self._response["status"] = _ENDINGS[kind]
            self.is_finished = self.is_over = True
            if error := self._response.get("error"):
                raise NotAReplyError({"error": error})
        elif kind == "response.error" or error_inside(event):
            raise NotAReplyError({"error": event.get("error") or event})
        return ""

    def _body(self) -> JsonObject:
        output = as_objects(self._response.get("output"))
        if len(output) < len(self._items):
            output = self._items
        if self._unfinished_text and not any(item.get("type") == "message" for item in output):
            part = {"type": "output_text", "text": "".join(self._unfinished_text)}
            output = [*output, {"type": "message", "role": "assistant", "content": [part]}]
        return self._response | {"output": output}
