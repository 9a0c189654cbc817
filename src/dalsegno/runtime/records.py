"""Copy a frozen record quickly, for code that does so at every step."""

from typing import TypeVar

T = TypeVar("T")


def with_fields(record: T, /, **changes: object) -> T:
    """`dataclasses.replace` without `__init__`, so only for a class with no checks or cached properties."""
    if not changes.keys() <= vars(record).keys():
        raise TypeError(f"{type(record).__name__} lacks one of the fields {', '.join(changes)}")
    copy = object.__new__(type(record))
    vars(copy).update(vars(record), **changes)
    return copy
