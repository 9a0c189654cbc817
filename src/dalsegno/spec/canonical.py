"""Convert arguments to JSON data that is equal for equal values, in any process."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any
from uuid import UUID

from dalsegno.files import File
from dalsegno.files.references import reference_to
from dalsegno.spec.data import digest

_PLAIN = (str, int, bool, type(None))


def canonical(value: Any, other: Callable[[Any], Any], keep_scale: bool = False) -> Any:
    """Return the canonical data: sets sorted, and no trailing zeros. `other` converts what is not data.

    With `keep_scale`, a `Decimal` keeps its zeros. That data is to be read back, and identifies nothing.
    """
    if type(value) in _PLAIN:
        return value
    if type(value) is dict:
        return _from_mapping(value, other, keep_scale)
    if isinstance(value, Enum):
        return canonical(value.value, other, keep_scale)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, File):
        return reference_to(value)
    if isinstance(value, Mapping):
        return _from_mapping(value, other, keep_scale)
    if isinstance(value, list | tuple):
        return [canonical(each, other, keep_scale) for each in value]
    if isinstance(value, set | frozenset):
        return sorted((canonical(each, other, keep_scale) for each in value), key=digest)
    return _from_object(value, other, keep_scale)


def _from_mapping(value: Mapping[Any, Any], other: Callable[[Any], Any], keep_scale: bool) -> dict[str, Any]:
    return {
        k if type(k) is str else _key(k, other, keep_scale): canonical(each, other, keep_scale)
        for k, each in value.items()
    }


def _from_object(value: Any, other: Callable[[Any], Any], keep_scale: bool) -> Any:
    from pydantic import BaseModel
    from pydantic_core import to_jsonable_python

    if isinstance(value, BaseModel):
        return canonical(dict(value), other, keep_scale)
    if is_dataclass(value) and not isinstance(value, type):
        return {
            field.name: canonical(getattr(value, field.name), other, keep_scale) for field in fields(value)
        }
    if isinstance(value, Decimal):
        text = format(value, "f") if abs(value.adjusted()) < 100 else str(value)
        return text if keep_scale or "." not in text or "E" in text else text.rstrip("0").rstrip(".")
    if isinstance(value, date | time | timedelta | UUID | PurePath):
        return to_jsonable_python(value, fallback=str)
    return other(value)


def _key(key: object, other: Callable[[Any], Any], keep_scale: bool) -> str:
    return data if isinstance(data := canonical(key, other, keep_scale), str) else json.dumps(data)


def secret_in(value: object) -> str | None:
    """Return the text in one of pydantic's secret types, or `None` for any other value."""
    reveal = getattr(type(value), "get_secret_value", None)
    return None if reveal is None else str(reveal(value))
