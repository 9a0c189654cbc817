"""What the wire formats have in common."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from dalsegno.failures import classify_response
from dalsegno.failures.non_answers import error_inside
from dalsegno.models.base import Reply, Request, ToolCall, ToolSchema
from dalsegno.models.connection import ProviderConfig
from dalsegno.models.dialects import Dialect
from dalsegno.models.extras import Extras
from dalsegno.models.formats.values import JsonObject
from dalsegno.models.history import OWN_IDS
from dalsegno.models.pricing import Tariff, Tokens
from dalsegno.models.surrogates import clean_data, clean_text
from dalsegno.outputs import Usage
from dalsegno.runtime.records import with_fields


class Target(NamedTuple):
    """The model that a request is for."""

    model: str
    connection: ProviderConfig

    @property
    def origin(self) -> str:
        """The tag on this model's `provider_data`, which is sent to no other model."""
        return f"{self.connection.provider.id}:{self.model}@{self.connection.address}"


@dataclass(frozen=True)
class Sent:
    """What the reader of a reply needs to know of its request. The defaults suit any request.

    Attributes:
        digest: Of everything that the signature of the reply's thinking will cover.
        has_alternatives: The request asks for several choices.
        returned_fields: The fields of a Chat Completions reply that go back with its turn.
        usual_id: A call id of another shape is marked, so that it goes back to this model unchanged.
    """

    origin: str = ""
    max_tokens: int | None = None
    digest: str = ""
    has_alternatives: bool = False
    returned_fields: tuple[str, ...] = ()
    usual_id: re.Pattern[str] | None = None

    def provider_data(self, kept: JsonObject, calls: Iterable[ToolCall] = ()) -> JsonObject | None:
        if self.usual_id and not all(self.usual_id.fullmatch(call.id) for call in calls):
            kept = {**kept, OWN_IDS: True}
        return {"origin": self.origin, **kept} if kept else None


class NotAReplyError(Exception):
    """A 200 response holds no reply. `body` is the part that says why."""

    def __init__(self, body: object) -> None:
        self.body = body


class Accumulator(ABC):
    """Joins the events of one stream into the body that a whole reply has.

    Attributes:
        size: How many characters the model has written, with its thinking and its arguments.
        is_finished: The stream has said how the reply ended. Until then, `body()` is no reply.
        is_over: The format's last event has come.
        is_thinking: The model is at work on something that it may not show.
    """

    def __init__(self, sent: Sent) -> None:
        self.size = 0
        self.is_finished = self.is_over = self.is_thinking = False
        self._sent = sent
        self._half_pair = ""

    def feed(self, event: JsonObject) -> str:
        """Take one decoded event, and return the answer's new text. An error raises `NotAReplyError`."""
        text = self._take(event)
        if self._half_pair or not text.isascii():  # a server may split a surrogate pair between events
            text, self._half_pair = self._half_pair + text, ""
            if "\ud800" <= text[-1] <= "\udbff":
                text, self._half_pair = text[:-1], text[-1]
            return clean_text(text)
        return text

    def body(self) -> JsonObject:
        body: JsonObject = clean_data(self._body())
        return body

    @abstractmethod
    def _take(self, event: JsonObject) -> str: ...

    @abstractmethod
    def _body(self) -> JsonObject: ...


@dataclass(frozen=True)
class WireFormat:
    """One API.

    Attributes:
        path: What follows the base address.
        read: Reads a body, without its usage.
        count: Reads the token counts and the service tier in a body.
    """

    path: str
    write: Callable[[Request, Target, Extras], tuple[bytes, Sent]]
    read: Callable[[JsonObject, Sent], Reply]
    count: Callable[[JsonObject], Tokens]
    accumulator: Callable[[Sent], Accumulator]

    def reply(
        self, body: object, sent: Sent, tariff: Tariff | None = None, headers: Mapping[str, str] | None = None
    ) -> Reply:
        """Read the body of a 200 response, with its usage. Raise a `Failure` if it holds no reply."""
        try:
            if not isinstance(body, dict) or error_inside(body):
                raise NotAReplyError(body)
            reply = self.read(body, sent)
        except NotAReplyError as error:
            raise classify_response(200, headers, error.body) from None
        return with_fields(reply, usage=usage_of(self.count(body), tariff), max_tokens=sent.max_tokens)


def offer_tools(
    body: JsonObject, request: Request, dialect: Dialect, write: Callable[[ToolSchema], JsonObject]
) -> None:
    """Put the tools in a request of either of OpenAI's formats. With none, take out their settings."""
    if request.tools:
        body["tools"] = [write(tool) for tool in request.tools]
    elif request.withheld_tools and dialect.lists_withheld_tools:
        body |= {"tools": [write(tool) for tool in request.withheld_tools], "tool_choice": "none"}
    else:
        body.pop("tool_choice", None)
        body.pop("parallel_tool_calls", None)


def usage_of(tokens: Tokens, tariff: Tariff | None) -> Usage:
    return Usage(1, tokens.input, tokens.output, tariff(tokens) if tariff else None)
