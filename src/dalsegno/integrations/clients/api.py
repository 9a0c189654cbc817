"""What the wrapper needs to know of an API, beyond how `models.formats` reads its replies."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple

from dalsegno.integrations.clients.offers import Offer
from dalsegno.models import Message
from dalsegno.models.formats.base import Accumulator, WireFormat
from dalsegno.models.formats.values import JsonObject, as_objects, as_string

INSTRUCTING = ("system", "developer")  # the roles of turns that are instructions


class Text(NamedTuple):
    """One block of a reply's text, and the maker of the event for a piece of it."""

    text: str
    event: Callable[[str], JsonObject]


class Hold:
    """What follows this in a stream must wait until the reply is recorded."""


Part = JsonObject | Text | Hold


class Joiner(Accumulator):
    """An accumulator that keeps all that the caller may read, and not only what the checks do.

    Attributes:
        place: Changes when the text goes on in another block.
    """

    place: object = None

    def so_far(self) -> JsonObject:
        """The body of the reply up to its latest text."""
        return self.body()


class Api(ABC):
    """One API.

    Attributes:
        resource: The path of attributes from a client to the object that has its `create`.
        history: The request's field that holds the conversation.
        refused: The request's fields with which the promises can't be kept, and the cure for each.
        echoed: The fields that a reply copies from its request. They are not stored.
    """

    sdk: ClassVar[str] = "openai"
    resource: ClassVar[str]
    wire: ClassVar[WireFormat]
    joiner: ClassVar[type[Joiner]]
    history: ClassVar[str] = "messages"
    refused: ClassVar[Mapping[str, str]]
    echoed: ClassVar[tuple[str, ...]] = ()
    last_line: ClassVar[bytes] = b""
    numbers_events: ClassVar[bool] = False

    @abstractmethod
    def messages(self, turns: list[JsonObject]) -> Iterator[Sequence[Message]]:
        """Yield the messages of each turn. Instructions have none."""

    @abstractmethod
    def offers(self, request: JsonObject) -> Iterator[Offer]: ...

    @abstractmethod
    def mended(self, turn: JsonObject) -> JsonObject:
        """Replace arguments that the loop has sent back broken. If there are none, return the turn."""

    @abstractmethod
    def text_fields(self, reply: JsonObject) -> list[tuple[JsonObject, str]]:
        """Find each object that holds some of the reply's text, and the name of that field."""

    @abstractmethod
    def stream_of(self, reply: JsonObject, request: JsonObject) -> Iterator[Part]:
        """Write the events of which the SDK would make this reply."""

    def previous_id(self, request: JsonObject) -> str:
        """The id of the reply that the request follows, if the provider keeps the history."""
        return ""

    def objections(self, request: JsonObject) -> Iterator[str]:
        for name, cure in self.refused.items():
            if request.get(name) and (name, request[name]) != ("n", 1):
                yield f"A wrapped client does not take {name}=. {cure}"

    def offers_added(self, turn: JsonObject) -> Iterator[Offer]:
        """The tools that a turn of the history adds to the request's."""
        return iter(())

    def may_go_on(self, turn: JsonObject) -> bool:
        """Whether the next turn may belong to the same message."""
        return False

    def text_of(self, reply: JsonObject) -> str:
        return "".join(as_string(holder.get(name)) for holder, name in self.text_fields(reply))

    def set_text(self, reply: JsonObject, text: str) -> None:
        """Give the reply this text. If it has another, the first block takes it all."""
        if self.text_of(reply) != text:
            for n, (holder, name) in enumerate(self.text_fields(reply)):
                holder[name] = "" if n else text


def plain_text(content: object) -> str:
    return as_string(content) or "".join(as_string(part.get("text")) for part in as_objects(content))


def with_each(data: JsonObject, name: str, change: Callable[[JsonObject], JsonObject]) -> JsonObject:
    """Change each object of a list in `data`. If all stay as they are, return `data`."""
    before = as_objects(data.get(name))
    after = [*map(change, before)]
    return data if after == before else data | {name: after}


def without(data: JsonObject, *names: str) -> JsonObject:
    return {name: value for name, value in data.items() if name not in names}
