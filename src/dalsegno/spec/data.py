"""Check what may go into the journal: JSON data, within limits."""

import dataclasses
import hashlib
import json
import math
from collections.abc import AsyncIterable, Collection, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from ipaddress import IPv4Network, IPv6Network
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.files import File
from dalsegno.files.references import reference_to
from dalsegno.runtime.json_writer import json_writer

MAX_DEPTH = 100
MAX_TEXT = 16_000_000  # characters
MAX_VALUES = 1_000_000
MAX_DIGITS = 4_000  # Python will not write out a much longer number

_TOO_LARGE = 10**MAX_DIGITS
_SCALARS = (int, float, bool, type(None))
_canonical_json = json_writer(json.JSONEncoder(sort_keys=True))


def exceeded_limit(value: object, *, any_type: bool = False) -> str | None:
    """Say which limit `value` exceeds, or return `None`. It stops at the first one.

    Args:
        any_type: Look inside all that pydantic would write out, and count an iterator as endless.
    """
    text = values = 0
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        below: list[object] = []
        for item in level:
            if isinstance(item, (str, bytes)):
                text += len(item)
            elif isinstance(item, int) and abs(item) >= _TOO_LARGE:
                return f"has a number of over {MAX_DIGITS:,} digits"
            elif (is_data := isinstance(item, (dict, list, tuple))) or (
                any_type and type(item) not in _SCALARS
            ):
                if (parts := item if is_data else _parts(item)) is None:
                    verb = "is" if item is value else "holds"
                    return f"{verb} an iterator, which may never end; return a list"
                if (values := values + _length(parts)) > MAX_VALUES:
                    return f"has over {MAX_VALUES:,} values"
                below += [*parts, *parts.values()] if isinstance(parts, (dict, Mapping)) else parts
        if text > MAX_TEXT:
            return f"has over {MAX_TEXT:,} characters"
        if not below:
            return None
        level = below
    return f"is nested over {MAX_DEPTH} deep, or holds itself"


def _parts(item: Any) -> Collection[object] | None:
    """Return the values inside an object without reading them, or `None` if they have no known end."""
    from pydantic import BaseModel

    if isinstance(item, BaseModel):
        model = type(item)
        names = [name for name, field in model.model_fields.items() if not field.exclude]
        fields = [getattr(item, name, None) for name in (*names, *model.model_computed_fields)]
        return [*fields, *(item.model_extra or {}).values()]
    if isinstance(item, Iterator | AsyncIterable):
        return None
    if dataclasses.is_dataclass(item):
        return [getattr(item, field.name, None) for field in dataclasses.fields(item)]
    if isinstance(item, bytearray | IPv4Network | IPv6Network):  # each is written as one string
        return ()
    if isinstance(item, Mapping | Sequence | Set | ValuesView):
        return item
    if isinstance(item, Iterable) and not hasattr(item, "__get_pydantic_core_schema__"):
        return range(_length(item)) if hasattr(item, "__len__") else None
    return ()


def _length(parts: Any) -> int:
    try:
        return len(parts)
    except OverflowError:
        return MAX_VALUES + 1


def json_data(value: object, name: str) -> Any:
    """Copy `value` into JSON's own types, so that a resume sees just what the first run saw."""
    if too_much := exceeded_limit(value):
        raise ValidationError(f"{name} {too_much}. Store it elsewhere, and pass a reference to it.")
    problems: list[str] = []

    def copy(item: object, where: str) -> Any:
        if isinstance(item, dict) and all(isinstance(key, str) for key in item):
            return {key: copy(each, f"{where}[{key!r}]") for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [copy(each, f"{where}[{n}]") for n, each in enumerate(item)]
        if isinstance(item, File):
            return reference_to(item)
        if isinstance(item, str):
            return str.__str__(item)  # the text of a str subclass, such as an enum member
        if item is None or isinstance(item, bool):
            return item
        if isinstance(item, int):
            return int(item)
        if isinstance(item, float) and math.isfinite(item):
            return float(item)
        if len(problems) < 20:
            problems.append(
                f"{where} {_fault(item)}, which is not JSON data. Convert it, or pass it in deps."
            )
        return None

    result = copy(value, name)
    if problems:
        raise ValidationError(*problems)
    return result


def _fault(item: object) -> str:
    if isinstance(item, dict):
        return "has a key that is not text"
    return f"is {item}" if isinstance(item, float) else f"is a {type(item).__name__}"


def digest(*parts: object) -> str:
    """Hash JSON data. Stored signatures and keys are made with this, so it must never change."""
    return hashlib.sha256(_canonical_json(parts).encode()).hexdigest()[:32]
