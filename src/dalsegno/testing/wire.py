"""A provider's side of a wire format.

This shares no code with the adapters, so that a mistake in one is not hidden by the other.
"""

from __future__ import annotations

import base64
import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure, Kind
from dalsegno.files import File
from dalsegno.models import Message, Reply, Request
from dalsegno.testing.script import HttpReply, json_event

JsonBody = dict[str, Any]
Content = Literal["text", "arguments"]

IMAGE_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp")
PDF_TYPES = ("application/pdf",)


class InvalidRequestError(Exception):
    """The real provider would answer this request with a 400."""


def check_rule(condition: object, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message)


def sign(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


@dataclass(frozen=True)
class ServerEvent:
    """A server-sent event. `carries` says what it has a piece of, if anything."""

    encoded: bytes
    carries: Content | None = None

    @classmethod
    def of(cls, data: JsonBody, carries: Content | None = None) -> ServerEvent:
        return cls(json_event(data), carries)


def fragments(arguments: str) -> list[str]:
    """Split a call's arguments with no regard for JSON's tokens, as a model does."""
    return [arguments[start : start + 7] for start in range(0, len(arguments), 7)]


def decoded_file(media_type: str, data: str, allowed: Collection[str], name: str | None = None) -> File:
    check_rule(media_type in allowed, f"The media type {media_type[:80]!r} is not one of {list(allowed)}.")
    try:
        file = File(data=base64.b64decode(data, validate=True), media_type=media_type, name=name)
    except (ValueError, ValidationError) as error:
        raise InvalidRequestError(f"Invalid Base64 file: {error}") from None
    check_rule(file.media_type == media_type, f"The file is {file.media_type}, but is labelled {media_type}.")
    return file


def file_at_url(url: str, allowed: Collection[str], name: str | None = None) -> list[File]:
    """Read a data URL. An image on the web is accepted, and is not fetched."""
    if allowed == IMAGE_TYPES and url.startswith(("https://", "http://")):
        return []
    head, separator, data = url.partition(";base64,")
    check_rule(head.startswith("data:") and separator, "Expected a Base64 data URL with a media type.")
    return [decoded_file(head.removeprefix("data:"), data, allowed, name)]


class ServerFormat(ABC):
    # The HTTP status, the provider's error code and its message for each kind of failure.
    errors: ClassVar[Mapping[Kind, tuple[int, str, str]]]

    @abstractmethod
    def read(self, body: JsonBody) -> Request:
        """Parse the request. Raises `InvalidRequestError` if it breaks a rule of this format."""

    @abstractmethod
    def reply(self, reply: Reply, body: JsonBody) -> JsonBody:
        """Encode `reply` as the whole response to the request `body`."""

    @abstractmethod
    def events(self, reply: Reply, body: JsonBody) -> Iterator[ServerEvent]:
        """Encode `reply` as the streamed response to the request `body`."""

    @abstractmethod
    def error_body(self, code: str, message: str) -> JsonBody: ...

    def overloaded_event(self, number: int) -> ServerEvent:
        """The error that ends a stream after `number` events."""
        return ServerEvent.of(self.error_body(*self.errors[Kind.OVERLOADED][1:]))

    def accept(self, body: Any) -> Request:
        check_rule(isinstance(body, dict), "The request body is not a JSON object.")
        check_rule(isinstance(body.get("stream"), bool | None), "'stream' must be a boolean.")
        check_rule(
            body.get("stream") or not body.get("stream_options"),
            "'stream_options' is only allowed when 'stream' is true.",
        )
        try:
            json.dumps(body, ensure_ascii=False, allow_nan=False).encode()
            request = self.read(body)
            _check_names(request)
            _check_pairs(request.messages)
        except (LookupError, TypeError, AttributeError, ValueError) as error:
            raise InvalidRequestError(f"The request body is not well formed: {error!r:.200}") from None
        check_rule(request.messages, "messages: at least one message is required.")
        return request

    def bad_request(self, message: str) -> HttpReply:
        return HttpReply(400, self.error_body("invalid_request_error", message))

    def error(self, failure: Failure) -> HttpReply:
        """Build the error response that the provider sends for this failure."""
        if failure.kind not in self.errors:
            raise TypeError(f"No provider's reply means {failure!r}. Script it with http(...).")
        status, code, text = self.errors[failure.kind]
        headers = {}
        if (wait := failure.retry_after) is not None:
            headers = {"retry-after": str(math.ceil(wait)), "retry-after-ms": str(round(wait * 1000))}
        message = f"{text} {failure.message}".strip()
        return HttpReply(failure.status_code or status, self.error_body(code, message), headers)


def _check_names(request: Request) -> None:
    offered = [tool.name for tool in request.tools + request.withheld_tools]
    check_rule(len(set(offered)) == len(offered), "tools: tool names must be unique.")
    for name in offered + [call.name for message in request.messages for call in message.tool_calls]:
        check_rule(
            re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name),
            f"The tool name {name!r} does not match the pattern '^[a-zA-Z0-9_-]{{1,64}}$'.",
        )


def _check_pairs(messages: tuple[Message, ...]) -> None:
    seen: set[str] = set()
    waiting: set[str | None] = set()
    for message in (*messages, Message("user", "the end")):
        if message.role == "tool":
            id = message.tool_call_id
            check_rule(id in waiting, f"The tool result for {id!r} answers no call in the turn before it.")
            waiting.remove(id)
            continue
        check_rule(not waiting, f"Tool calls must be followed at once by their results. Missing: {waiting}.")
        for call in message.tool_calls:
            check_rule(call.id not in seen, f"Tool call ids must be unique, and {call.id!r} is not.")
            seen.add(call.id)
            waiting.add(call.id)
