"""Make and copy records and data quickly, for code that does so at every step."""

from dataclasses import dataclass, field
from typing import TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Declare a dataclass that only the type checker freezes, since a frozen one is far slower to make."""
    return dataclass(cls)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(field,))
def keyword_record(cls: type[T]) -> type[T]:
    """A `record` whose fields are given by name."""
    return dataclass(kw_only=True)(cls)


def with_fields(original: T, /, **changes: object) -> T:
    """Make a shallow copy with other fields or methods. It skips `__init__`, and keeps cached properties."""
    copy, fields = object.__new__(type(original)), original.__dict__ | changes
    if len(fields) != len(original.__dict__) and not all(hasattr(original, name) for name in changes):
        raise TypeError(f"{type(original).__name__} lacks one of the fields {', '.join(changes)}")
    object.__setattr__(copy, "__dict__", fields)
    return copy


def copied(data: T) -> T:
    """Copy JSON data, and share any other object in it. `deepcopy` is several times slower."""
    if isinstance(data, dict):
        return {key: copied(member) for key, member in data.items()}  # type: ignore[return-value]
    return [copied(item) for item in data] if isinstance(data, list) else data  # type: ignore[return-value]
