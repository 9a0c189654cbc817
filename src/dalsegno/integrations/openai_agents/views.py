"""Change what another library's object does for us, and leave it as it is for its owner."""

from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def view_of(original: object, mixin: type[T]) -> T:
    """Return an object that shares the original's attributes, and has the mixin's methods before its own."""
    view: Any = object.__new__(_subclass(mixin, type(original)))  # type: ignore[arg-type]
    object.__setattr__(view, "__dict__", vars(original))
    return view  # type: ignore[no-any-return]


@cache
def _subclass(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {"__slots__": ("original", "family")})
