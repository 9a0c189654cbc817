"""Classify a raw HTTP reply as a `Failure`."""

from __future__ import annotations

from collections.abc import Mapping
from http import HTTPStatus

from dalsegno.failures.failure import Failure, Kind
from dalsegno.failures.hints import LONG_WAIT, wait_hint
from dalsegno.failures.non_answers import error_inside, non_answer
from dalsegno.failures.reply import ErrorReply, parse_body, read_error_reply
from dalsegno.failures.rules import kind_of

_MAX_MESSAGE_LENGTH = 600


def classify_response(status: int, headers: Mapping[str, str] | None, body: object) -> Failure:
    """Classify a reply that is known not to be a success, by what it means and not by its status alone.

    `body` is parsed JSON, text or bytes. Under a 2xx status it may hold an error, a finish reason that
    is no answer, or nothing of use, which is `malformed_output`.

    Messages are read in English and Chinese, and a spent balance also in Japanese, Korean, Russian, Spanish,
    Portuguese, French and German. The numeric codes of Zhipu (Z.ai), MiniMax, Baidu and SiliconFlow count in
    that vendor's field and status, if the message names no cause.

    Echoed fields, quotations and text after a label such as `Prompt:` are ignored. A prompt that is echoed
    with no such mark may change the kind of the failure, but never makes it a success.

    `retry_after` is the first of these that can be read:

    - the `retry-after-ms` header;
    - `retry-after`, as seconds or as a date, measured against the reply's `date`;
    - a field such as `retryDelay` or `resets_at`;
    - a phrase such as "try again in 1m30s". A distant time with no zone gives a `quota` with no wait;
    - the reset header of the limit that was hit.
    """
    body = parse_body(body)
    if status < 300:
        error = error_inside(body)
        if not error:
            return non_answer(status, body)
        body = error
    reply = read_error_reply(status, headers, body)
    kind = kind_of(reply)
    wait = wait_hint(reply, kind)
    if kind is Kind.RATE_LIMIT and wait is not None and wait > LONG_WAIT:
        kind = Kind.QUOTA
    failure = Failure(kind, _message(reply), retry_after=wait, status_code=status)
    if failure.retryable and reply.should_retry is False:
        return failure.replace(kind=_permanent_kind(kind, status))
    return failure


def _permanent_kind(kind: Kind, status: int) -> Kind:
    """Return the kind of a fault that looks transient, when the server says that a retry can't help."""
    if kind is Kind.RATE_LIMIT:
        return Kind.QUOTA
    blames_request = status == 409 or (kind is Kind.MALFORMED_OUTPUT and status < 500)
    return Kind.BAD_REQUEST if blames_request else Kind.UNAVAILABLE


def _message(reply: ErrorReply) -> str:
    if len(reply.message) > _MAX_MESSAGE_LENGTH:
        return reply.message[:_MAX_MESSAGE_LENGTH] + "…"
    if reply.message:
        return reply.message
    phrase = next((known.phrase for known in HTTPStatus if known == reply.status >= 300), "")
    codes = ", ".join(
        sorted(code for code in reply.codes if code and not code.isdigit() and "=" not in code)[:3]
    )
    return ": ".join(filter(None, (phrase, codes))) or "The server reported an error and gave no reason."
