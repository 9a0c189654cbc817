"""Finds the HTTP reply that an exception carries, wherever its library keeps it."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from dalsegno.failures.lineage import attribute, message_of, names

_BODY_TIMEOUT = 1.0


class HttpError(NamedTuple):
    """The arguments of `classify_response`."""

    status: int
    headers: Any
    body: object


def http_reply(exception: BaseException) -> HttpError | None:
    """The reply, if a server answered. Other SDKs are understood if they have a `status_code`."""
    lineage = names(exception)
    response = attribute(exception, "response")
    headers = attribute(response, "headers") or attribute(exception, "headers")
    if "botocore.ClientError" in lineage and isinstance(response, Mapping):
        metadata = response.get("ResponseMetadata", {})  # an error in an event stream has none
        error = {"error": response.get("Error")}
        return HttpError(metadata.get("HTTPStatusCode", 200), metadata.get("HTTPHeaders"), error)
    if "urllib.HTTPError" in lineage:
        return _reply(attribute(exception, "code"), headers, _peek(attribute(exception, "fp")))
    if "aiohttp.ClientResponseError" in lineage:
        return _reply(attribute(exception, "status"), headers, attribute(exception, "message"))
    if "urllib3.ResponseError" in lineage and (gave_up := re.search(r"many (\d{3}) ", message_of(exception))):
        return HttpError(int(gave_up[1]), None, message_of(exception))
    # google-genai has two classes named APIError. The one of its Interactions API has a `status_code`.
    is_google = "google.APIError" in lineage or "google.GoogleAPICallError" in lineage
    if is_google and (code := attribute(exception, "code")):
        return _reply(code, headers, attribute(exception, "details") or attribute(exception, "message"))
    status = attribute(exception, "status_code") or attribute(response, "status_code")
    if status is None and "openai.APIError" in lineage and (event := attribute(exception, "body")):
        return HttpError(200, None, {"error": event})
    return _reply(status, headers, _body(exception, response))


def was_redirected(exception: BaseException) -> bool:
    """Whether an earlier request was answered before the one that failed."""
    return bool(attribute(attribute(exception, "response"), "history") or attribute(exception, "history"))


def _reply(status: object, headers: object, body: object) -> HttpError | None:
    return HttpError(int(status), headers, body) if isinstance(status, int) and 100 <= status < 600 else None


def _body(exception: BaseException, response: object) -> object:
    # For a streamed reply, requests' `text` would go back to the network. `_content` is what has been read.
    content = attribute(response, "_content")
    candidates = (
        attribute(exception, "body"),
        attribute(response, "text") if content is None else content,
        attribute(exception, "text"),
        message_of(exception) if response is None else None,
    )
    return next((body for body in candidates if body and isinstance(body, str | bytes | dict | list)), None)


def _peek(stream: Any) -> object:
    """The start of a body that urllib has not read, left in place for the caller, unless it stalls."""
    with suppress(Exception):
        if isinstance(stream, io.BytesIO):
            return stream.getvalue()
        connection = stream.fp.raw._sock  # the only way to bound the wait
        timeout = connection.gettimeout()
        connection.settimeout(_BODY_TIMEOUT)
        try:
            return stream.peek()
        finally:
            connection.settimeout(timeout)
    return None
