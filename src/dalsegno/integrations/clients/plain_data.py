"""Read the arguments of a request as the SDKs would, if they are plain enough for that."""

from __future__ import annotations

import math
from typing import Any

from pydantic import BaseModel

_SCALARS = frozenset({str, int, bool, type(None)})


class NotPlainError(Exception):
    """The value holds something that only its SDK can read, such as a file or an iterator."""


def as_sent(value: Any) -> Any:
    """Return the value as JSON data, or raise `NotPlainError`."""
    kind = type(value)
    if kind in _SCALARS or (kind is float and math.isfinite(value)):
        return value
    if kind is dict:
        return {name: as_sent(each) for name, each in value.items()}
    if kind is list or kind is tuple:
        return [*map(as_sent, value)]
    if not (isinstance(value, BaseModel) and kind.__module__.startswith(("openai.", "anthropic."))):
        raise NotPlainError
    unsent = getattr(kind, "__api_exclude__", None) and value.__api_exclude__  # type: ignore[attr-defined]
    return value.model_dump(mode="json", by_alias=True, exclude_unset=True, exclude=unsent)


def is_plain(value: object) -> bool:
    try:
        as_sent(value)
    except NotPlainError:
        return False
    return True
