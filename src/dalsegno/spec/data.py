"""The check that what goes into the journal as it is, such as inputs, is JSON data."""

import math
from collections.abc import Mapping
from typing import Any

from dalsegno.errors import ValidationError

MAX_DEPTH = 100


def json_data(value: object, name: str) -> Any:
    """A copy of `value` made of JSON's own types, so that a resume sees just what the first run saw."""
    problems: list[str] = []

    def copy(item: object, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValidationError(
                f"{name} is nested more than {MAX_DEPTH} deep, or holds itself. Flatten it."
            )
        if isinstance(item, Mapping) and all(isinstance(key, str) for key in item):
            return {key: copy(each, f"{where}[{key!r}]", depth + 1) for key, each in item.items()}
        if isinstance(item, list | tuple):
            return [copy(each, f"{where}[{n}]", depth + 1) for n, each in enumerate(item)]
        if isinstance(item, str):
            return str.__str__(item)  # the text of a str subclass, such as an enum member
        if item is None or isinstance(item, bool):
            return item
        if isinstance(item, int):
            return int(item)
        if isinstance(item, float) and math.isfinite(item):
            return float(item)
        problems.append(f"{where} {_fault(item)}, which is not JSON data. Convert it, or pass it in deps.")
        return None

    result = copy(value, name, 0)
    if problems:
        raise ValidationError(*problems[:20])
    return result


def _fault(item: object) -> str:
    if isinstance(item, Mapping):
        return "has a key that is not text"
    return f"is {item}" if isinstance(item, float) else f"is a {type(item).__name__}"
