"""Read each message of a LangChain history once, though every turn of an agent sends them all."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dalsegno.runtime.records import copied

if TYPE_CHECKING:
    from langchain_core.messages import BaseMessage

T = TypeVar("T")

_NOT_SENT = ("id", "type", "artifact", "usage_metadata", "response_metadata")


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
        fields = {name: copied(value) for name, value in vars(message).items() if name not in _NOT_SENT}
        fields["response_metadata"] = dict(message.response_metadata)  # its entries are only ever replaced
        known[key] = fields.items(), made, weakref.ref(message, lambda _: known.pop(key, None))
        return made
