"""A provider's side of a wire format.

This shares no code with the adapters, so that a mistake in one is not hidden by the other.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

from dalsegno.failures import Failure, Kind
from dalsegno.models import Finish, Message, Reply, Request
from dalsegno.testing.script import USAGE, HttpReply, truncated

JsonBody = dict[str, Any]


class InvalidRequestError(Exception):
    """The real provider would answer this request with a 400."""


def check_rule(condition: object, message: str) -> None:
    if not condition:
        raise InvalidRequestError(message)


def sign(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class WireFormat(ABC):
    # The HTTP status, the provider's error code and its message for each kind of failure.
    errors: ClassVar[Mapping[Kind, tuple[int, str, str]]]

    @abstractmethod
    def read(self, body: JsonBody) -> Request:
        """Parse the request. Raises `InvalidRequestError` if it breaks a rule of this format."""

    @abstractmethod
    def reply(self, reply: Reply, body: JsonBody) -> HttpReply:
        """Encode `reply` as the response to the request `body`."""

    @abstractmethod
    def error_body(self, code: str, message: str) -> JsonBody: ...

    def accept(self, body: Any) -> Request:
        check_rule(isinstance(body, dict), "The request body is not a JSON object.")
        check_rule(not body.get("stream"), "ScriptedServer does not stream.")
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

    def failure(self, failure: Failure, body: JsonBody) -> HttpReply:
        """Build the response that the provider sends for this failure."""
        if failure.kind is Kind.TRUNCATED:
            return self.reply(truncated(failure.partial_text or ""), body)
        if failure.kind is Kind.CONTENT_FILTER:
            return self.reply(Reply(usage=USAGE, finish=Finish.FILTERED), body)
        if failure.kind is Kind.MALFORMED_OUTPUT:
            return HttpReply(200, '{"id": "', {"content-type": "application/json"})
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
