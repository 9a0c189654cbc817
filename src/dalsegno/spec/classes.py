"""Tell whether a value would come back from its JSON as an instance of another class."""

from collections import deque
from dataclasses import fields, is_dataclass
from typing import Any


def changed_class(value: Any, loaded: Any) -> tuple[type, type] | None:
    """Return the first model or dataclass that differs between the two, as it was and as it is loaded."""
    was, now = _record_class(value), _record_class(loaded)
    if was and now and was is not now:
        return was, now
    pairs = zip(_members(value), _members(loaded), strict=False) if bool(was) == bool(now) else ()
    return next(filter(None, (changed_class(*pair) for pair in pairs)), None)


def _record_class(value: object) -> type | None:
    """A generic model counts as one class, whatever its parameters."""
    kind = type(value)
    if generic := getattr(kind, "__pydantic_generic_metadata__", None):
        return generic["origin"] or kind
    return kind if is_dataclass(kind) else None


def _members(value: Any) -> list[Any]:
    if _record_class(value):
        names = [field.name for field in fields(value)] if is_dataclass(value) else type(value).model_fields
        return [getattr(value, name, None) for name in names]
    if isinstance(value, dict):
        return [*value.values()]
    return [*value] if isinstance(value, list | tuple | deque) else []
