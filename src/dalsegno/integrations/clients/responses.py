"""Responses: read its requests, and write its streams."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from types import MappingProxyType

from dalsegno.integrations.clients.api import INSTRUCTING, Api, Hold, Joiner, Part, Text, plain_text
from dalsegno.integrations.clients.offers import Offer
from dalsegno.models import Message
from dalsegno.models.formats.base import Sent
from dalsegno.models.formats.responses import RESPONSES, read_call
from dalsegno.models.formats.responses_stream import ResponsesAccumulator
from dalsegno.models.formats.values import JsonObject, as_object, as_objects, as_string
from dalsegno.workflows.external import is_broken

_FREEFORM = ("custom", "computer", "computer_use_preview", "local_shell", "shell", "apply_patch")


class _Joiner(Joiner, ResponsesAccumulator):
    def __init__(self, sent: Sent) -> None:
        super().__init__(sent)
        self._created: JsonObject = {}
        self._begun: list[JsonObject] = []

    def _take(self, event: JsonObject) -> str:
        if event.get("type") == "response.created":
            self._created = as_object(event.get("response"))
        elif event.get("type") == "response.output_item.added":
            self._begun.append(as_object(event.get("item")))
        self.place = len(self._begun)
        return super()._take(event)

    def so_far(self) -> JsonObject:
        if len(self._begun) != len(self._items) + 1:  # some earlier item is not yet whole
            return {}
        part = {"type": "output_text", "text": "".join(self._unfinished_text), "annotations": []}
        return self._created | {"output": [*self._items, self._begun[-1] | {"content": [part]}]}


class Responses(Api):
    wire, joiner, history, numbers_events = RESPONSES, _Joiner, "input", True
    resource = "responses"
    echoed = ("instructions", "tools")
    refused = MappingProxyType(
        {
            "background": "Its reply would come later, unchecked. Leave it out, and stream a long reply.",
            "conversation": "A retry would add to it twice. Send the history, or previous_response_id=.",
            "prompt": "A stored prompt may offer tools unseen. Send its instructions= and tools= yourself.",
        }
    )

    def messages(self, turns: list[JsonObject]) -> Iterator[Sequence[Message]]:
        for role, group in groupby(turns, _role):
            items = list(group)
            if role == "assistant":
                text = "".join(plain_text(each.get("content")) for each in items if "role" in each)
                calls = (read_call(each) for each in items if each.get("type") == "function_call")
                yield [Message("assistant", text, tuple(calls))]
                yield from ([] for _ in items[1:])
            elif role == "tool":
                for each in items:
                    yield [Message("tool", plain_text(each.get("output")), tool_call_id=each.get("call_id"))]
            else:
                for each in items:
                    yield [] if role in INSTRUCTING else [Message("user", plain_text(each.get("content")))]

    def may_go_on(self, turn: JsonObject) -> bool:
        return _role(turn) == "assistant"

    def mended(self, turn: JsonObject) -> JsonObject:
        is_call = turn.get("type") == "function_call"
        return turn | {"arguments": "{}"} if is_call and is_broken(turn.get("arguments")) else turn

    def previous_id(self, request: JsonObject) -> str:
        return as_string(request.get("previous_response_id"))

    def offers(self, request: JsonObject) -> Iterator[Offer]:
        return _offers(request)

    def offers_added(self, turn: JsonObject) -> Iterator[Offer]:
        return _offers(turn if turn.get("type") in _ADDING_TOOLS else {})

    def text_fields(self, reply: JsonObject) -> list[tuple[JsonObject, str]]:
        messages = (item for item in as_objects(reply.get("output")) if item.get("type") == "message")
        parts = (part for item in messages for part in as_objects(item.get("content")))
        return [(part, "text") for part in parts if part.get("type") in ("output_text", "text")]

    def stream_of(self, reply: JsonObject, request: JsonObject) -> Iterator[Part]:
        begun: JsonObject = reply | {"status": "in_progress", "output": [], "usage": None}
        yield {"type": "response.created", "response": begun}
        yield {"type": "response.in_progress", "response": begun}
        for n, item in enumerate(as_objects(reply.get("output"))):
            yield from _item_events(n, item)
        yield Hold()
        yield {"type": "response.completed", "response": reply}


_ADDING_TOOLS = ("additional_tools", "tool_search_output")


def _offers(holder: JsonObject) -> Iterator[Offer]:
    for tool in as_objects(holder.get("tools")):
        kind = as_string(tool.get("type"))
        name = as_string(tool.get("name") or tool.get("server_label")) or kind
        if kind == "namespace":
            yield from _offers(tool)
        else:
            yield Offer(
                name,
                "function" if kind == "function" else "freeform" if kind in _FREEFORM else "provider",
                as_string(tool.get("description")),
            )


def _role(item: JsonObject) -> str:
    return (
        "tool" if item.get("type") == "function_call_output" else as_string(item.get("role")) or "assistant"
    )


def _item_events(n: int, item: JsonObject) -> Iterator[Part]:
    at, added = (
        {"output_index": n, "item_id": item.get("id")},
        {"type": "response.output_item.added", "output_index": n},
    )
    if item.get("type") == "message":
        yield added | {"item": item | {"status": "in_progress", "content": []}}
        for index, part in enumerate(as_objects(item.get("content"))):
            yield from _part_events(at | {"content_index": index}, part)
    elif item.get("type") == "function_call":
        yield Hold()
        yield added | {"item": item | {"status": "in_progress", "arguments": ""}}
        call = read_call(item)
        yield {"type": "response.function_call_arguments.delta", **at, "delta": call.arguments}
        yield {
            "type": "response.function_call_arguments.done",
            **at,
            "name": call.name,
            "arguments": call.arguments,
        }
    else:
        yield added | {"item": item}
    yield {"type": "response.output_item.done", "output_index": n, "item": item}


def _part_events(at: JsonObject, part: JsonObject) -> Iterator[Part]:
    text = as_string(part.get("text"))
    yield {"type": "response.content_part.added", **at, "part": part | {"text": "", "annotations": []}}
    yield Text(
        text, lambda piece: {"type": "response.output_text.delta", **at, "delta": piece, "logprobs": []}
    )
    yield {"type": "response.output_text.done", **at, "text": text, "logprobs": part.get("logprobs") or []}
    yield {"type": "response.content_part.done", **at, "part": part}
