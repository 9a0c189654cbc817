"""Tell whether the data of a request has been edited, without encoding it again.

A snapshot is a copy that equals only what a model would be sent alike. An ordinary copy won't do, since
Python finds 1, 1.0 and `True` equal, and dicts in any order. Put the snapshot on the left of `==`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # importing dalsegno does not import pydantic
    from pydantic import BaseModel

_EXACT = frozenset({str, bytes, type(None)})  # for which `==` is exact
_SCALARS = (int, float, str, date, time, timedelta)


def snapshot(value: Any) -> object:
    """An object that can't be copied always counts as edited."""
    kind = type(value)
    if kind in _EXACT:
        return value
    if kind is list or kind is tuple:
        return kind(map(snapshot, value))
    if kind is dict:
        is_loose = len(value) > 1 or not _EXACT.issuperset(map(type, value))
        return _Dict(value) if is_loose else snapshot_of_fields(value)
    if isinstance(value, _SCALARS):
        return _Scalar(value)
    if hasattr(kind, "__pydantic_fields_set__"):
        return _Unknown() if value.__pydantic_private__ else _Model(value)
    return _Record(value) if is_dataclass(kind) and hasattr(value, "__dict__") else _Unknown()


def snapshot_of_fields(fields: Mapping[str, Any]) -> dict[str, object]:
    """The same for the fields of a message, whose order means nothing. That is quicker to compare."""
    return {name: each if type(each) in _EXACT else snapshot(each) for name, each in fields.items()}


class _Scalar:
    def __init__(self, value: object) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return other is self._value or (other == self._value and repr(other) == repr(self._value))


class _Dict:
    def __init__(self, value: dict[Any, Any]) -> None:
        self._keys, self._items = [*map(snapshot, value)], snapshot_of_fields(value)

    def __eq__(self, other: Any) -> bool:
        return self._items == other and self._keys == [*other]


class _Record:
    def __init__(self, value: object) -> None:
        self._kind, self._fields = type(value), snapshot_of_fields(vars(value))

    def __eq__(self, other: object) -> bool:
        return type(other) is self._kind and self._fields == other.__dict__


class _Model:
    def __init__(self, value: BaseModel) -> None:
        self._kind, self._fields = type(value), snapshot_of_fields(vars(value))
        self._set, self._extra = {*value.__pydantic_fields_set__}, snapshot(value.__pydantic_extra__)

    def __eq__(self, other: Any) -> bool:
        return (
            type(other) is self._kind
            and self._fields == other.__dict__
            and self._set == other.__pydantic_fields_set__
            and self._extra == other.__pydantic_extra__
        )


class _Unknown:
    def __eq__(self, other: object) -> bool:
        return False
