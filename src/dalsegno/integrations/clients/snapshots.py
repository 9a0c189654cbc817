"""Tell whether a request's data is still what it was, without encoding it again."""

from __future__ import annotations

import math
from typing import Any

from pydantic import BaseModel

_SCALARS = frozenset({str, int, bool, type(None)})


class NotPlainError(Exception):
    """The value holds something that only its SDK can read, such as a file or an iterator."""


class Snapshot:
    """The containers within a value, and a shallow copy of each. An edit anywhere makes the two differ.

    Attributes:
        data: The value as JSON data, as the SDKs would send it.
    """

    def __init__(self, value: object) -> None:
        self.value = value
        self.containers: list[object] = []
        self.copies: list[object] = []
        self.data = self._read(value)

    def matches(self, value: object) -> bool:
        return self.containers == self.copies and _is_same(value, self.value)

    def _read(self, value: Any) -> Any:
        kind = type(value)
        if kind in _SCALARS or (kind is float and math.isfinite(value)):
            return value
        if kind is dict:
            return {name: self._read(each) for name, each in self._watch(value).items()}
        if kind is list or kind is tuple:
            return [*map(self._read, self._watch(value) if kind is list else value)]
        if not (isinstance(value, BaseModel) and kind.__module__.startswith(("openai.", "anthropic."))):
            raise NotPlainError
        self._watch(value.model_fields_set)
        self._read((vars(value), value.model_extra))
        unsent = getattr(kind, "__api_exclude__", None) and value.__api_exclude__  # type: ignore[attr-defined]
        return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=unsent)

    def _watch(self, container: Any) -> Any:
        self.containers.append(container)
        self.copies.append(container.copy())
        return container


def _is_same(one: Any, other: Any) -> bool:
    """Unlike `==`, this tells 1 from `True`, and minds the order of a schema's fields, as a model does."""
    if one is other:
        return True
    if (kind := type(one)) is not type(other):
        return False
    if kind is dict:
        return [*one] == [*other] and all(map(_is_same, one.values(), other.values()))
    if kind is list or kind is tuple:
        return len(one) == len(other) and all(map(_is_same, one, other))
    return bool(one == other)
