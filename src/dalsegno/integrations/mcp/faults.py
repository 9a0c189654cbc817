"""Classify the errors of an MCP call, above all by whether the tool may have run."""

import re

import httpx2
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError, SessionNotFoundError
from mcp.types import INVALID_PARAMS, METHOD_NOT_FOUND

from dalsegno.failures import DoubtfulError, Failure, Kind, classify, classify_response

# `isError` carries only text. These phrases mean that the tool may have acted.
_MAY_HAVE_ACTED = {
    Kind.TIMEOUT: r"timed[ -]?out|timeout|deadline[ _]exceeded",
    Kind.CONNECTION_LOST: r"connection (was )?(reset|lost|closed|aborted)|econnreset|broken pipe|hang up"
    r"|disconnected|epipe|fetch failed|network error|unexpected eof",
    Kind.UNAVAILABLE: r"\A\s*\Z|internal (server )?error|bad gateway|service unavailable"
    r"|(http|status|code|error|returned|responded with)\W{1,3}5\d\d\b|\b5(\d\d|xx) (server )?error"
    r"|\bcrashed\b|\bpanic(ked)?\b|segmentation fault"
    # All that the Python SDK says of a crash: in the tool, in one that it called, or in a resource.
    r"|error (executing tool ((?!: ).)+|(reading resource|creating resource from template) \S+)\Z"
    # Other servers pass on the words of an uncaught exception.
    r"|traceback \(most|\b(key|type|attribute|index|name|reference|runtime)error\b|nullpointerexception"
    r"|object has no attribute|object is not (subscriptable|iterable|callable)|index out of range"
    r"|division by zero|cannot read propert|is not a function|output validation error",
}
# The Python SDK's answer to any uncaught pydantic error, also one from a low-level handler's own work.
_ANY_VALIDATION_ERROR = "Invalid request parameters"

# HTTP defines these as turning a request away unprocessed. Any other 4xx may come from the tool's own work.
_UNPROCESSED = frozenset({401, 402, 403, 405, 406, 407, 411, 413, 414, 415, 421, 429, 431})


class ReportedError(Exception):
    """The server says that the call failed. It is classified as `failure`, and `refusals=True` lists it."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.__cause__ = failure


class _HttpError(httpx2.RequestError):
    """Carries an HTTP error past the SDK, which would drop its status and its hint."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(str(failure))
        self.failure = failure


async def keep_http_errors(response: httpx2.Response) -> None:
    """A response hook. The SDK needs a 400 or a 404, and any answer to its probe, to find the protocol."""
    request, status = response.request, response.status_code
    is_probe = request.headers.get("mcp-method") == "server/discover"
    if request.method == "POST" and not is_probe and status > 400 and status != 404:
        await response.aread()
        raise _HttpError(classify_response(status, response.headers, response.text))


def refusal(failure: Failure) -> Failure:
    """Copy the failure of a call that never reached its tool, so that it counts as a refusal."""
    return Failure(
        failure.kind, failure.message, retry_after=failure.retry_after, status_code=failure.status_code
    )


def from_report(text: str, kind: Kind = Kind.BAD_REQUEST) -> Exception:
    """Translate a result with `isError`, or a protocol error that a handler can raise after acting."""
    for doubt, signs in _MAY_HAVE_ACTED.items():
        if re.search(signs, text, re.IGNORECASE):
            return DoubtfulError(Failure(doubt, text or "The tool failed, and gave no reason."))
    return ReportedError(Failure(kind, text))


def from_call_error(error: Exception) -> Exception:
    """Translate an exception from the SDK, once the request may have been sent."""
    if isinstance(error, SessionNotFoundError):
        return Failure(Kind.CONNECTION, "The MCP server no longer knows this session.")
    if isinstance(error, ConnectionClosedError | RequestTimeoutError):
        failure = _from_connection_error(error)
        if failure.kind is Kind.CONNECTION or failure.status_code in _UNPROCESSED:
            return refusal(failure)
        return ReportedError(failure) if failure.status_code else DoubtfulError(failure)
    if not isinstance(error, MCPError):
        return DoubtfulError(Failure(Kind.MALFORMED_OUTPUT, f"The MCP server's reply is invalid: {error}"))
    if error.code in (INVALID_PARAMS, METHOD_NOT_FOUND) and error.message != _ANY_VALIDATION_ERROR:
        return from_report(
            error.message, Kind.BAD_REQUEST if error.code == INVALID_PARAMS else Kind.NOT_FOUND
        )
    return DoubtfulError(Failure(Kind.UNAVAILABLE, f"MCP error {error.code}: {error.message}"))


def from_connect_error(error: BaseException, last_output: str) -> Failure:
    """Translate a failure to connect. No tool has run, so it is always a refusal."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, TimeoutError):
        cause = Failure(Kind.TIMEOUT, "It did not answer within connect_timeout.")
    else:
        cause = _from_connection_error(error) if isinstance(error, ConnectionClosedError) else classify(error)
    kind = Kind.CONNECTION if cause.retryable else Kind.UNAVAILABLE
    if cause.kind in (Kind.AUTH, Kind.QUOTA, Kind.RATE_LIMIT):
        kind = cause.kind
    status = f"HTTP {cause.status_code}: " if cause.status_code else ""
    said = f" Its last output: {last_output}" if last_output else ""
    message = f"No connection to the MCP server. {status}{cause.message}{said}"
    return Failure(kind, message, retry_after=cause.retry_after)


def _from_connection_error(error: MCPError) -> Failure:
    cause = error.__cause__
    if isinstance(cause, _HttpError):
        return cause.failure
    # A GET tries to resume the reply to a call that has arrived, so its refusal says nothing of that call.
    if isinstance(cause, httpx2.TransportError) and cause.request.method == "POST":
        return classify(cause)
    return Failure(Kind.CONNECTION_LOST, "The server stopped, or closed the connection.")
