"""The model interface: requests, replies, and the one method that a model implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, Literal

from dalsegno.failures import Failure, Kind
from dalsegno.files import File
from dalsegno.outputs import Usage

OnText = Callable[[str], None]

UNREPORTED = Usage(model_calls=1, input_tokens=None, output_tokens=None, cost=None)


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool. `arguments` is JSON text as the model wrote it, valid or not."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    """One turn of a conversation, in no provider's format.

    Attributes:
        tool_call_id: For a `tool` message, the call that it answers.
        is_error: For a `tool` message, whether it tells of a failure.
        provider_data: For an `assistant` message, its reply's `provider_data`.
        files: For a `user` or a `tool` message, the images and PDFs that go with its text.
    """

    role: Literal["user", "assistant", "tool"]
    text: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    provider_data: dict[str, Any] | None = None
    files: tuple[File, ...] = ()


@dataclass(frozen=True)
class ToolSchema:
    """A tool as the model sees it. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class Request:
    """One call to a model.

    Attributes:
        tools: What the model may call now.
        withheld_tools: Tools that the history may mention, but that the model must not call now.
        output_schema: The JSON schema that the final answer must fit. The prompt states it too.
        settings: The agent's settings, such as `temperature` and `max_tokens`.
    """

    system: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSchema, ...] = ()
    withheld_tools: tuple[ToolSchema, ...] = ()
    output_schema: dict[str, Any] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


class Finish(StrEnum):
    """How a reply ended. Only `COMPLETE` can be an answer."""

    COMPLETE = "complete"
    TRUNCATED = "truncated"
    FILTERED = "filtered"  # refusals too
    MALFORMED = "malformed"
    OVERLOADED = "overloaded"  # the provider gave up part-way, or the reply has a `failure`


FLAWS = {
    Finish.TRUNCATED: (Kind.TRUNCATED, "The reply was cut off"),
    Finish.FILTERED: (Kind.CONTENT_FILTER, "The reply was filtered or refused"),
    Finish.MALFORMED: (Kind.MALFORMED_OUTPUT, "The reply was malformed"),
    Finish.OVERLOADED: (Kind.OVERLOADED, "The provider gave up on the reply"),
}


@dataclass(frozen=True)
class Reply:
    """What a model sent back, whole or not. A flawed reply is still returned, since it was paid for.

    Attributes:
        detail: The provider's own word for a finish that is not `COMPLETE`.
        provider_data: JSON data that this provider needs back with the turn, such as thinking blocks.
        reasoning: Thinking to record beside the reply. It reaches no output.
        max_tokens: The limit that was sent, if the request's settings may not show it.
        failure: Why a stream broke off. The `finish` is then not `COMPLETE`.
    """

    text: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    usage: Usage = UNREPORTED
    finish: Finish = Finish.COMPLETE
    detail: str = ""
    provider_data: dict[str, Any] | None = None
    reasoning: str = ""
    max_tokens: int | None = None
    failure: Failure | None = None

    def flaw(self) -> Failure | None:
        """Return the failure that the finish or an empty reply shows. `check_model_reply` looks further."""
        if self.failure:
            return self.failure
        if self.finish in FLAWS:
            kind, what = FLAWS[self.finish]
            message = f"{what} ({self.detail})." if self.detail else f"{what}."
            return Failure(kind, message, partial_text=self.text if kind is Kind.TRUNCATED else None)
        if not self.text.strip() and not self.tool_calls:
            return Failure(Kind.MALFORMED_OUTPUT, "The reply was empty.")
        return None


def with_failure(reply: Reply, failure: Failure) -> Reply:
    """Mark a reply as broken off. `failure` says why, and the finish says only that it is no answer."""
    return replace(reply, finish=Finish.OVERLOADED, failure=failure)


class Model(ABC):
    """A chat model. To bring your own, subclass this and implement `complete`.

    If you manage an event loop by hand, await `loop.shutdown_asyncgens()` before closing it. That is when the
    built-in models close their connections.

    Attributes:
        name: What failures and the journal call it.
        timeout: Seconds after which one request is given up.
        requests_per_minute: A pace that all runs in this process keep together.
        tokens_per_minute: The same for input and output tokens, in any 60 seconds.
        takes_files: Whether it sends each message's `files`. If not, a request with one is a `bad_request`.
    """

    name: str = "model"
    timeout: float = 600
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None
    takes_files: bool = False

    @abstractmethod
    async def complete(self, request: Request) -> Reply:
        """Make exactly one request. Raise whatever goes wrong: the ladder classifies and retries."""

    async def stream(self, request: Request, on_text: OnText) -> Reply:
        """Like `complete`, and call `on_text` on the event loop with each piece of the text as it arrives.

        A model that does not override this has its text delivered in one piece.
        """
        return await self.complete(request)

    def prepare(self) -> None:  # noqa: B027
        """Get ready before a run, off the event loop. Raise `ValidationError` if no call could work."""

    @property
    def endpoint(self) -> Hashable | None:
        """Models with equal endpoints share a breaker and a pace. With `None`, this object has its own."""
        return None

    @property
    def served_by(self) -> tuple[str | None, str, int] | None:
        """For spans: OpenTelemetry's name of the provider, if it is a known one, the host and the port."""
        return None

    @property
    def has_price(self) -> bool:
        """Whether replies report their cost, which `Budget(max_cost=...)` needs."""
        return False
