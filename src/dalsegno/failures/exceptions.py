import traceback
from collections.abc import Callable, Iterable
from typing import Any

from dalsegno.failures.failure import Failure
from dalsegno.failures.responses import classify_response

Classifier = Callable[[BaseException], Failure | None]

_KINDS = {
    "ConnectionRefusedError": "connection",
    "APITimeoutError": "timeout",
    "TimeoutError": "timeout",
    "APIConnectionError": "connection_lost",
    "ConnectionError": "connection_lost",
    "JSONDecodeError": "malformed_output",
    "ValueError": "bad_request",
    "FileNotFoundError": "not_found",
    "PermissionError": "auth",
}


def classify(exception: BaseException, classifiers: Iterable[Classifier] = ()) -> Failure:
    if isinstance(exception, Failure):
        return exception
    for classifier in classifiers:
        if failure := classifier(exception):
            return failure
    reply: Any = getattr(exception, "response", None)
    if hasattr(reply, "status_code"):
        return classify_response(reply.status_code, reply.headers, reply.text)
    kind = next((_KINDS[c.__name__] for c in type(exception).__mro__ if c.__name__ in _KINDS), "unexpected")
    printed = "".join(traceback.format_exception(exception))
    return Failure(kind, f"{type(exception).__name__}: {exception}", traceback=printed)


def is_refusal(exception: BaseException, failure: Failure) -> bool:
    unsure = failure.kind in ("timeout", "connection_lost") or failure.category == "severe"
    return not unsure and (failure.status_code or 0) < 500


def is_control_signal(exception: BaseException) -> bool:
    names = {cls.__name__ for cls in type(exception).__mro__}
    return not isinstance(exception, Exception) or "GraphBubbleUp" in names
