"""The conversation that a request holds. Only what differs from the request before is read and encoded."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from itertools import chain, takewhile
from operator import attrgetter, eq
from typing import Any, NamedTuple

from pydantic_core import PydanticSerializationError, to_json

from dalsegno.integrations.clients.api import Api
from dalsegno.integrations.clients.offers import Offer
from dalsegno.integrations.clients.plain_data import as_sent
from dalsegno.models import Message
from dalsegno.models.formats.values import JsonObject, as_object, as_objects
from dalsegno.models.snapshots import snapshot, snapshot_of_fields
from dalsegno.models.surrogates import clean_data
from dalsegno.workflows.external import Fingerprint, fingerprint


class _Item(NamedTuple):
    """One entry of the history.

    Attributes:
        so_far: The fingerprint of the history up to here.
    """

    snapshot: object
    so_far: Fingerprint
    turn: JsonObject
    encoded: bytes
    is_mended: bool
    messages: Sequence[Message]
    offers: Sequence[Offer]


_latest: ContextVar[History | None] = ContextVar("dalsegno_history", default=None)


class History:
    """Raises `NotPlainError` if the SDK has to read it first.

    Attributes:
        fingerprint: What `fingerprint` gives for its JSON data.
    """

    def __init__(self, api: Api, given: object) -> None:
        self._api, earlier = api, _latest.get()
        entries = given if isinstance(given, list) else _as_entries(as_sent(given))
        self._items: list[_Item] = earlier._unchanged(entries) if earlier and earlier._api is api else []
        self._extend(entries[len(self._items) :])
        is_list = entries is given and self._items
        self.fingerprint = self._items[-1].so_far.text() if is_list else fingerprint(given)
        _latest.set(self)

    @property
    def turns(self) -> Iterator[JsonObject]:
        return self._each("turn")

    @property
    def encoded(self) -> Iterator[bytes]:
        return self._each("encoded")

    @property
    def is_mended(self) -> bool:
        """Whether `encoded` differs from what the loop gave, which a server would refuse."""
        return any(self._each("is_mended"))

    @property
    def messages(self) -> Iterator[Message]:
        return chain.from_iterable(self._each("messages"))

    @property
    def offers(self) -> Iterator[Offer]:
        return chain.from_iterable(self._each("offers"))

    def _each(self, name: str) -> Iterator[Any]:
        return map(attrgetter(name), self._items)

    def _unchanged(self, entries: Sequence[object]) -> list[_Item]:
        items = self._items[: sum(takewhile(bool, map(eq, self._each("snapshot"), entries)))]
        while items and self._api.may_go_on(items[-1].turn):
            items.pop()
        return items

    def _extend(self, entries: Sequence[object]) -> None:
        api, items = self._api, self._items
        data = [_encoded(as_sent(each)) for each in entries]
        turns = [as_object(each) for each, _ in data]
        for entry, (_, text), turn, messages in zip(entries, data, turns, api.messages(turns), strict=True):
            mended = api.mended(turn)
            items.append(
                _Item(
                    snapshot=snapshot_of_fields(entry) if type(entry) is dict else snapshot(entry),
                    so_far=(items[-1].so_far if items else Fingerprint()).followed_by(text),
                    turn=turn,
                    encoded=text if mended is turn else to_json(mended),
                    is_mended=mended is not turn,
                    messages=messages,
                    offers=[*api.offers_added(turn)],
                )
            )


def _as_entries(data: object) -> list[JsonObject]:
    return [{"role": "user", "content": data}] if isinstance(data, str) else as_objects(data)


def _encoded(data: object) -> tuple[object, bytes]:
    try:
        return data, to_json(data)
    except PydanticSerializationError:  # a lone surrogate
        return (data := clean_data(data)), to_json(data)
