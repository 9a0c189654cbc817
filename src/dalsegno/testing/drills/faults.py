"""What can go wrong at a step, and the form in which it reaches the engine."""

from collections.abc import Callable
from dataclasses import dataclass
from email.message import Message
from functools import partial
from urllib.error import HTTPError

from dalsegno.failures import Failure, Kind
from dalsegno.runtime.threads import Overdue
from dalsegno.spec.type_codecs import SchemaError

_INJECTED = "Injected by a drill."


class Crash(BaseException):
    """The process dies here. Nothing that is written after it counts."""


class Bug(Exception):
    """A fault in the tool's own code."""


@dataclass(frozen=True)
class Fault:
    """One thing to inject.

    Attributes:
        in_model, in_tool: Make the exception, or are `None` where the fault can't happen. A tool raises
            what its HTTP client would, since a `Failure` of its own would declare that nothing happened.
        lasts: Until the task is over. Any other fault hits one attempt.
    """

    name: str
    in_model: Callable[[], BaseException] | None
    in_tool: Callable[[], BaseException] | None
    lasts: bool = False

    def error_for(self, kind: str) -> Callable[[], BaseException] | None:
        return self.in_model if kind == "model" else self.in_tool


def _failure(kind: Kind) -> Callable[[], Failure]:
    return partial(Failure, kind, _INJECTED)


def _http(status: int) -> Callable[[], HTTPError]:
    return lambda: HTTPError("", status, _INJECTED, Message(), None)


def _of(kind: Kind, in_tool: Callable[[], BaseException] | None = None, *, lasts: bool = False) -> Fault:
    return Fault(kind.value, _failure(kind), in_tool, lasts)


FAULTS = {
    fault.name: fault
    for fault in (
        _of(Kind.RATE_LIMIT, _http(429)),
        _of(Kind.OVERLOADED, _http(503)),
        _of(Kind.CONNECTION, ConnectionRefusedError),
        _of(Kind.CONNECTION_LOST, ConnectionResetError),
        Fault("timeout", Overdue, Overdue),
        Fault("outage", _failure(Kind.CONNECTION), ConnectionRefusedError, lasts=True),
        _of(Kind.QUOTA, _http(402), lasts=True),
        _of(Kind.AUTH, _http(401), lasts=True),
        _of(Kind.UNAVAILABLE, _failure(Kind.UNAVAILABLE), lasts=True),
        _of(Kind.NOT_FOUND, _http(404)),
        _of(Kind.BAD_REQUEST, _http(400)),
        _of(Kind.CONTEXT_OVERFLOW),
        _of(Kind.CONTENT_FILTER),
        _of(Kind.MALFORMED_OUTPUT, partial(SchemaError, _INJECTED)),
        _of(Kind.TRUNCATED),
        Fault("unexpected", RuntimeError, Bug),
        Fault("crash", Crash, Crash),
    )
}
