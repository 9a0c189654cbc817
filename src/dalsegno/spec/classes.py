"""Tell whether a value would come back from its JSON as an instance of another class."""

from collections import deque
from dataclasses import fields, is_dataclass
from typing import Any


def changed_class(value: Any, loaded: Any) -> tuple[type, type] | None:
    """Return the first model or dataclass that differs between the two, as it was and as it is loaded."""
    pairs, seen = [(value, loaded)], set()
    for old, new in pairs:  # which grows meanwhile
        was, now = _record_class(old), _record_class(new)
        if was and now and was is not now:
            return was, now
        if was is now and (id(old), id(new)) not in seen:
            seen.add((id(old), id(new)))
            pairs += zip(_members(old), _members(new), strict=False)
    return None


def _record_class(value: object) -> type | None:
    """A generic model counts as one class, whatever its parameters."""
    kind = type(value)
    if generic := getattr(kind, "__pydantic_generic_metadata__", None):
        return generic["origin"] or kind
    return kind if is_dataclass(kind) else None


def _members(value: Any) -> list[Any]:
    if is_dataclass(value):
        return [getattr(value, field.name, None) for field in fields(value)]
    if _record_class(value):
        stored = (name for name, field in type(value).model_fields.items() if not field.exclude)
        return [getattr(value, name, None) for name in stored]
    if isinstance(value, dict):
        return [*value.values()]
    return [*value] if isinstance(value, list | tuple | deque) else []
