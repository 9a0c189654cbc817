"""Classify any exception as a `Failure`."""

from __future__ import annotations

import json
import traceback
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from dalsegno.failures.encoded_files import without_base64
from dalsegno.failures.failure import Category, Failure, Kind
from dalsegno.failures.http_errors import http_reply
from dalsegno.failures.libraries import meaning
from dalsegno.failures.lineage import attribute, message_of, names, wrapped
from dalsegno.failures.redaction import redact
from dalsegno.failures.responses import classify_response

Classifier = Callable[[BaseException], Failure | None]
"""A user's rule: the `Failure` that an exception stands for, or `None` to leave it to the next."""

_LOCAL_FAULTS = (
    (json.JSONDecodeError, Kind.MALFORMED_OUTPUT),
    (FileNotFoundError, Kind.NOT_FOUND),
    (PermissionError, Kind.AUTH),
    (ValueError, Kind.BAD_REQUEST),
)
_MAX_DEPTH = 12  # chains can be cycles
_OTHER_LOOP_ENDINGS = ("Event loop is closed", "a different event loop", "attached to a different loop")
_THREADS_FILE = str(Path("dalsegno", "runtime", "threads.py"))
_MAX_TRACEBACK_LENGTH = 20_000

OTHER_LOOP = (
    "An async client or lock belongs to the first event loop that used it, and this is another. Create it "
    "inside the function that uses it, or keep to one loop with arun and async def workflows."
)


def classify(exception: BaseException, classifiers: Iterable[Classifier] = ()) -> Failure:
    """Say what an exception means. This never raises; what nothing recognises is `unexpected`, a bug.

    A `Failure` comes back as itself. Any other result keeps the redacted traceback as text, and no link
    to the exception. `classifiers` are tried first; one that raises or returns anything else is skipped.
    """
    if isinstance(exception, Failure):
        return exception
    for classifier in (*classifiers, _recognise):
        with suppress(Exception):
            if isinstance(failure := classifier(exception), Failure):
                return failure.replace(traceback=failure.traceback or _printed(exception))
    return Failure(Kind.UNEXPECTED, _described(exception), traceback=_printed(exception))


def is_control_signal(exception: BaseException) -> bool:
    """Whether this steers execution (exit, cancel, pause), and so must pass through every policy."""
    return not isinstance(exception, Exception) or "langgraph.GraphBubbleUp" in names(exception)


def _recognise(exception: BaseException, depth: int = 0) -> Failure | None:
    """The built-in classifier."""
    if isinstance(exception, BaseExceptionGroup):
        return _worst(exception, depth)
    return outside_fault(exception) or _local_fault(exception) or fault_behind(exception)


def outside_fault(exception: BaseException, depth: int = 0) -> Failure | None:
    """Return the network or service fault that this exception itself reports."""
    if isinstance(exception, Failure):
        return exception
    reply = http_reply(exception)
    kind, vague = meaning(exception) or (None, True)
    if reply and (vague or reply.status >= 400):
        return classify_response(*reply)
    if kind is None:
        return None
    inner = wrapped(exception)
    detail = outside_fault(inner, depth + 1) if inner is not None and depth < _MAX_DEPTH else None
    if vague and inner is not None and (detail := detail or _missing_file(exception, inner)):
        return detail
    wait = attribute(exception, "retry_after")
    return Failure(
        kind,
        _described(exception),
        retry_after=wait if isinstance(wait, int | float) else None,
        status_code=reply.status if reply else detail.status_code if detail else None,
    )


def fault_behind(wrapper: BaseException) -> Failure | None:
    """The outside fault that an exception was raised `from`. Merely handling one does not count."""
    cause = wrapper.__cause__
    for _ in range(_MAX_DEPTH):
        if cause is None:
            break
        if failure := outside_fault(cause):
            return failure
        cause = cause.__cause__
    return None


def _local_fault(exception: BaseException) -> Failure | None:
    kind = next((kind for cls, kind in _LOCAL_FAULTS if isinstance(exception, cls)), None)
    if kind is None:
        return None
    plain = type(exception) is ValueError and message_of(exception)
    return Failure(kind, plain or _described(exception))


def _missing_file(exception: BaseException, inner: BaseException) -> Failure | None:
    """urllib opens `file:` URLs too, and reports their faults as it does the network's."""
    is_file = "urllib.URLError" in names(exception) and isinstance(inner, FileNotFoundError | PermissionError)
    return _local_fault(inner) if is_file else None


def _worst(group: BaseExceptionGroup[BaseException], depth: int) -> Failure | None:
    """Pick a group's worst failure: a bug, else one that is not retryable, else the first."""
    if depth > _MAX_DEPTH:
        return None
    failures = [
        _recognise(member, depth + 1) or Failure(Kind.UNEXPECTED, _described(member))
        for member in group.exceptions
    ]
    return min(
        failures, key=lambda f: (f.category is not Category.SEVERE, f.retryable, f.kind == "connection")
    )


def is_of_another_loop(exception: BaseException | None) -> bool:
    return type(exception) is RuntimeError and message_of(exception).endswith(_OTHER_LOOP_ENDINGS)


def _described(exception: BaseException) -> str:
    text = ": ".join(filter(None, (type(exception).__name__, message_of(exception))))
    is_misplaced = is_of_another_loop(exception) or is_of_another_loop(exception.__cause__)
    return f"{text.rstrip('.')}. {OTHER_LOOP}" if is_misplaced else text


def _printed(exception: BaseException) -> str | None:
    try:
        printed = traceback.TracebackException.from_exception(exception)
        # The frames above a user's function are dalsegno's, and say nothing about its fault.
        ours = [n for n, frame in enumerate(printed.stack[:-1]) if frame.filename.endswith(_THREADS_FILE)]
        del printed.stack[: ours[-1] + 1 if ours else 0]
        text = redact(without_base64("".join(printed.format())))
    except Exception:
        return None
    half = _MAX_TRACEBACK_LENGTH // 2
    return text if len(text) <= _MAX_TRACEBACK_LENGTH else f"{text[:half]}\n…\n{text[-half:]}"
