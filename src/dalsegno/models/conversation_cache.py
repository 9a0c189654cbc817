"""Cache a conversation in one provider's format, so that each request encodes only the new turns."""

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, TypeVar
from weakref import finalize

from dalsegno.models.base import Message, Request
from dalsegno.models.formats.values import JsonObject
from dalsegno.models.history import HistoryNormalizer
from dalsegno.models.snapshots import snapshot
from dalsegno.models.transport import encode_turn

_provider_data = attrgetter("provider_data")  # the one part of a message that is not text, and can be edited


class EncodedConversation:
    """The `turns` of a request, and each of them `encoded`.

    Args:
        write: Makes turns of the messages that come next.
        opening: Turns that come before the first message.
    """

    def __init__(
        self,
        normalizer: HistoryNormalizer,
        write: Callable[[list[Message]], Iterable[JsonObject]],
        opening: Iterable[JsonObject] = (),
    ) -> None:
        self.turns = list(opening)
        self.encoded = [*map(encode_turn, self.turns)]
        self._normalizer, self._write = normalizer, write
        self._count = 0
        self._snapshots: list[object] = []  # of each message's `provider_data`
        self._after_first: tuple[Message, ...] = ()  # a reference to the first would keep the cache alive

    def is_prefix_of(self, messages: tuple[Message, ...]) -> bool:
        """Whether `messages` extend these with an assistant's message, which changes no earlier turn."""
        known = messages[: self._count]
        is_a_start = known[1:] == self._after_first and self._snapshots == [*map(_provider_data, known)]
        return is_a_start and all(each.role == "assistant" for each in messages[self._count :][:1])

    def extend_to(self, messages: tuple[Message, ...]) -> None:
        new = messages[self._count :]
        turns = list(self._write(self._normalizer.normalize(new)))
        self._snapshots += map(snapshot, map(_provider_data, new))
        self.encoded += map(encode_turn, turns)
        self.turns += turns
        self._count, self._after_first = len(messages), messages[1:]


T = TypeVar("T", bound=EncodedConversation)

# A conversation is keyed by its first message, and is cached for as long as that object lives.
_cache: dict[int, dict[Hashable, tuple[object, Any]]] = {}


@contextmanager
def cached_conversation(
    request: Request, writer: Hashable, basis: object, begin: Callable[[], T]
) -> Iterator[T]:
    """Yield the writer's cached conversation if the request extends it, or else a new one.

    Args:
        basis: Everything else that the turns depend on, such as the system prompt.
    """
    if any(message.files for message in request.messages):  # their Base64 is too large to keep
        conversation = begin()
        conversation.extend_to(request.messages)
        yield conversation
        return
    first = request.messages[0] if request.messages else request
    if id(first) not in _cache:
        _cache[id(first)] = {}
        finalize(first, _cache.pop, id(first), None)
    by_writer = _cache[id(first)]
    had_basis, conversation = by_writer.pop(writer, (None, None))  # no other thread has it meanwhile
    if not (conversation and had_basis == basis and conversation.is_prefix_of(request.messages)):
        had_basis, conversation = snapshot(basis), begin()
    conversation.extend_to(request.messages)
    yield conversation
    by_writer[writer] = had_basis, conversation
