"""Read each message of a LangChain history once, though every turn of an agent sends them all."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dalsegno.models.snapshots import snapshot_of_fields

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

T = TypeVar("T")

_NOT_SENT = ("id", "type", "artifact", "usage_metadata")
_SET_APART = (*_NOT_SENT, "response_metadata", "tool_calls")


class PerMessage(Generic[T]):
    """What has been made of each message, until the message is changed in place or collected."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Any, T, object]] = {}

    def map(self, make: Callable[[Any], T], messages: Iterable[BaseMessage]) -> list[T]:
        known = self._known
        return [
            kept[1]
            if (kept := known.get(id(each))) and kept[0] <= each.__dict__.items()
            else self._add(each, make)
            for each in messages
        ]

    def _add(self, message: BaseMessage, make: Callable[[Any], T]) -> T:
        key, known, made = id(message), self._known, make(message)
        known[key] = _snapshot(message).items(), made, weakref.ref(message, lambda _: known.pop(key, None))
        return made


def _snapshot(message: BaseMessage) -> dict[str, object]:
    fields = vars(message)
    copy = snapshot_of_fields({name: each for name, each in fields.items() if name not in _SET_APART})
    copy["response_metadata"] = dict(message.response_metadata)  # its entries are only ever replaced
    if "tool_calls" in fields:
        copy["tool_calls"] = [*map(snapshot_of_fields, fields["tool_calls"])]
    return copy
