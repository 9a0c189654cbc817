"""Validate the options that users give."""

import math
from collections.abc import Mapping, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Self
from urllib.parse import urlsplit

from dalsegno.errors import ValidationError

MAX_NAME_LENGTH = 200


class Validator:
    """Collects what is wrong with `subject`, and raises it all at once when the `with` block ends."""

    def __init__(self, subject: str = "") -> None:
        self._prefix = f"{subject}: " if subject else ""
        self._found: list[str] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: TracebackType | None) -> None:
        if self._found and error is None:
            raise ValidationError(*dict.fromkeys(self._found))

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, *problems: str) -> None:
        self._found += [self._prefix + problem for problem in problems]

    def expect(self, holds: bool, name: str, value: object, wanted: str) -> bool:
        if not holds:
            self.add(f"{name} is {_shown(value)}. Give {wanted}.")
        return holds

    def text(self, name: str, value: object, *, optional: bool = False) -> None:
        if isinstance(value, str) and not value.strip():
            self.add(f"{name} is blank. Give it some text.")
        else:
            self.instance(name, value, str, "some text", optional=optional)

    def identifier(self, name: str, value: object, *, optional: bool = False) -> None:
        """Check a name that is stored, printed and typed on a command line."""
        if isinstance(value, str) and value.strip():
            holds = value.isprintable() and len(value) <= MAX_NAME_LENGTH and not value.startswith("-")
            self.expect(
                holds, name, value, f"up to {MAX_NAME_LENGTH} printable characters, and no dash first"
            )
        else:
            self.text(name, value, optional=optional)

    def instance(
        self, name: str, value: object, kind: type, wanted: str = "", *, optional: bool = True
    ) -> None:
        holds = isinstance(value, kind) or (optional and value is None)
        self.expect(holds, name, value, wanted or f"a {kind.__name__}")

    def count(self, name: str, value: object, *, least: int = 1, optional: bool = False) -> None:
        holds = (type(value) is int and value >= least) or (optional and value is None)
        self.expect(holds, name, value, f"a whole number, {least} or more")

    def amount(self, name: str, value: object, *, optional: bool = False) -> None:
        self.expect(_is_positive(value) or (optional and value is None), name, value, "a number above 0")

    def duration(self, name: str, value: object, *, zero: bool = False, optional: bool = False) -> None:
        length = value.total_seconds() if isinstance(value, timedelta) else value
        holds = _is_positive(length) or (zero and length == 0) or (optional and value is None)
        self.expect(holds, name, value, f"seconds or a timedelta, {'0 or more' if zero else 'above 0'}")

    def function(self, name: str, value: object, *, optional: bool = False) -> None:
        self.expect(callable(value) or (optional and value is None), name, value, "a function")

    def items(self, name: str, value: object) -> Sequence[object]:
        """Return the items of a list. For anything else, report a problem and return none."""
        if isinstance(value, list | tuple):
            return value
        self.expect(False, name, value, "a list")
        return ()

    def functions(self, name: str, value: object) -> None:
        for item in self.items(name, value):
            self.function(f"one of {name}", item)


def _shown(value: object) -> str:
    if isinstance(value, str):
        return repr(value if len(value) <= 60 else f"{value[:59]}…")
    return repr(value) if isinstance(value, int | float | timedelta | None) else f"a {type(value).__name__}"


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def is_url(text: object) -> bool:
    if not isinstance(text, str) or not text.strip().isprintable():
        return False
    try:
        parts = urlsplit(text.strip())
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def check_keywords(function: str, options: Mapping[str, object], known: frozenset[str]) -> None:
    """Refuse an unknown name among `**options`, as Python does for a named parameter."""
    if unknown := options.keys() - known:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
