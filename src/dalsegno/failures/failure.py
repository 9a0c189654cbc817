"""The record of one classified fault, and the root of every error that dalsegno raises."""

from __future__ import annotations

import math
from collections.abc import Mapping
from datetime import timedelta
from enum import StrEnum
from typing import Any, Self, TypeVar

from dalsegno.failures.encoded_files import without_base64
from dalsegno.failures.redaction import current_redactor, redact

MAX_MESSAGE_LENGTH = 2_000

_E = TypeVar("_E", bound=BaseException)


class EnsembleError(Exception):
    """The root of dalsegno's exceptions. Each one pickles with its fields."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self), self.args), self.__dict__


def _blank(cls: type[_E], args: tuple[object, ...]) -> _E:
    return cls.__new__(cls, *args)


class Category(StrEnum):
    """A family of kinds of failure that are recovered from in the same way."""

    TRANSIENT = "transient"
    SERVICE_UNAVAILABLE = "service_unavailable"
    NOT_FOUND = "not_found"
    INVALID_INPUT = "invalid_input"
    MALFORMED_OUTPUT = "malformed_output"
    PARTIAL = "partial"
    SEVERE = "severe"


class Kind(StrEnum):
    """What went wrong. Members compare equal to their lower-case names."""

    category: Category

    def __new__(cls, value: str, category: Category) -> Self:
        member = str.__new__(cls, value)
        member._value_ = value
        member.category = category
        return member

    RATE_LIMIT = "rate_limit", Category.TRANSIENT
    OVERLOADED = "overloaded", Category.TRANSIENT
    CONNECTION = "connection", Category.TRANSIENT  # the request never arrived
    CONNECTION_LOST = "connection_lost", Category.TRANSIENT  # it may have arrived
    TIMEOUT = "timeout", Category.TRANSIENT
    QUOTA = "quota", Category.SERVICE_UNAVAILABLE
    AUTH = "auth", Category.SERVICE_UNAVAILABLE
    UNAVAILABLE = "unavailable", Category.SERVICE_UNAVAILABLE
    NOT_FOUND = "not_found", Category.NOT_FOUND
    BAD_REQUEST = "bad_request", Category.INVALID_INPUT
    CONTEXT_OVERFLOW = "context_overflow", Category.INVALID_INPUT
    CONTENT_FILTER = "content_filter", Category.INVALID_INPUT
    MALFORMED_OUTPUT = "malformed_output", Category.MALFORMED_OUTPUT
    TRUNCATED = "truncated", Category.PARTIAL
    UNEXPECTED = "unexpected", Category.SEVERE
    OUTCOME_UNKNOWN = "outcome_unknown", Category.SEVERE
    SEVERE = "severe", Category.SEVERE


_KINDS = {kind.value: kind for kind in Kind}


class Failure(EnsembleError):
    """One classified fault. Outputs list these, and a tool raises one to classify its own fault.

    Every text is redacted here, so no later reader has to.

    Attributes:
        retry_after: Seconds that the other side asked us to wait.
        status_code: The HTTP status, if a server answered.
        partial_text: What a model wrote before it was cut off. Never an answer.
        source: The name of the model, tool or function that failed.
        traceback: The printed traceback of the exception behind it.
        is_copy: True of each failure that a ladder or a run returns. It never counts as a tool's refusal.
    """

    is_copy = False
    _redacted_by: object = None

    def __init__(
        self,
        kind: Kind | str,
        message: str,
        *,
        retry_after: float | timedelta | None = None,
        status_code: int | None = None,
        partial_text: str | None = None,
        source: str | None = None,
        traceback: str | None = None,
    ) -> None:
        if kind not in _KINDS:
            # Not a ValueError, which a tool may list among its refusals.
            raise TypeError(f"{kind!r} is not a kind of failure. Use one of: {', '.join(_KINDS)}.")
        self.kind = _KINDS[kind]
        self.message = _shorten(_clean(without_base64(str(message))))
        self.retry_after = _wait(retry_after)
        self.status_code = status_code
        self.partial_text = partial_text and _clean(partial_text)
        self.source = source
        self.traceback = traceback and _clean(without_base64(traceback))
        self._redacted_by = current_redactor().stamp
        super().__init__(self.message)

    @property
    def category(self) -> Category:
        """The family that the `kind` belongs to."""
        return self.kind.category

    @property
    def retryable(self) -> bool:
        """Whether asking again, unchanged, can succeed."""
        return self.category in (Category.TRANSIENT, Category.MALFORMED_OUTPUT)

    def replace(self, **changes: Any) -> Failure:
        """A copy with these fields changed, and with no link to the exception behind it."""
        if "traceback" in changes or self._redacted_by is not current_redactor().stamp:
            return Failure.from_dict({**self.to_dict(), **changes})
        copy = Failure.from_dict({**self.to_dict(), **changes, "traceback": None})
        copy.traceback = self.traceback  # it is long, and no new secret is known
        return copy

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON data."""
        return {
            "kind": self.kind.value,
            "category": self.category.value,
            "retryable": self.retryable,
            "message": self.message,
            **{name: getattr(self, name) for name in _DETAILS},
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Failure:
        """Rebuild a failure from what `to_dict` returned."""
        failure = cls(data["kind"], data["message"], **{name: data.get(name) for name in _DETAILS})
        failure.is_copy = True
        return failure

    def __str__(self) -> str:
        source = f"{self.source}: " if self.source else ""
        status = f" (HTTP {self.status_code})" if self.status_code else ""
        return f"{source}{self.kind}{status}: {self.message}"

    def __repr__(self) -> str:
        source = f", source={self.source!r}" if self.source else ""
        return f"Failure({self.kind.value!r}, {self.message!r}{source})"


_DETAILS = ("retry_after", "status_code", "partial_text", "source", "traceback")


def _clean(text: str) -> str:
    # A lone surrogate, as in an undecodable file name, could be neither stored nor printed.
    return redact(text).encode(errors="backslashreplace").decode()


def _shorten(message: str) -> str:
    return message if len(message) <= MAX_MESSAGE_LENGTH else message[: MAX_MESSAGE_LENGTH - 1] + "…"


def _wait(hint: float | timedelta | None) -> float | None:
    if hint is None:
        return None
    seconds = hint.total_seconds() if isinstance(hint, timedelta) else float(hint)
    return seconds if math.isfinite(seconds) and seconds >= 0 else None
