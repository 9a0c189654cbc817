"""The steps of a script, and the response that each one gives."""

from __future__ import annotations

import inspect
import json
import math
import re
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from dalsegno.models import Finish, Reply, Request, ToolCall
from dalsegno.models.settings import token_limit
from dalsegno.outputs import Usage
from dalsegno.runtime.clock import Duration, seconds

USAGE = Usage(model_calls=1, input_tokens=100, output_tokens=20, cost=0.001)


@dataclass(frozen=True)
class HttpReply:
    status: int
    body: object = ""
    headers: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class EventStream:
    """The body of an `sse(...)` step."""

    chunks: tuple[bytes, ...]


class Break(Enum):
    """How a reply fails once its content has been sent."""

    DROPPED = auto()
    STALLED = auto()
    UNFINISHED = auto()
    OVERLOADED = auto()


@dataclass(frozen=True)
class Delivery:
    """A step that says how another step's reply is sent."""

    step: Step
    delay: float = 0
    fault: Break | None = None


@dataclass(frozen=True)
class Playback:
    """A reply, the seconds between the pieces of its text, and the fault that replaces its finish."""

    reply: Reply
    delay: float = 0
    fault: Break | None = None


Responder: TypeAlias = Callable[[Request], "Step | Awaitable[Step]"]
Step: TypeAlias = (
    str | ToolCall | Sequence[ToolCall] | Reply | HttpReply | Delivery | BaseException | Responder
)
"""What a scripted model does with one request: answer, call tools, raise, or ask a function."""
ScriptedResponse: TypeAlias = Playback | HttpReply | BaseException


def call(tool: str, raw: str | None = None, /, **arguments: Any) -> ToolCall:
    """A step that calls a tool: `call("search", query="tides")`, or `call("search", '{"query": ')`."""
    if raw is not None and (arguments or not isinstance(raw, str)):
        raise TypeError("Give a call's arguments either by keyword or as one piece of raw text.")
    text = json.dumps(to_jsonable_python(arguments), ensure_ascii=False) if raw is None else raw
    return ToolCall("", tool, text)


def truncated(text: str = "") -> Reply:
    """A step whose reply is cut off after `text`."""
    return Reply(text, usage=USAGE, finish=Finish.TRUNCATED, detail="length")


def http(status: int, body: object = "", headers: Mapping[str, str] | None = None) -> HttpReply:
    """A step that is a raw HTTP reply. A `body` that is not `str` or `bytes` is sent as JSON."""
    return HttpReply(status, body, headers or {})


def sse(*events: str | bytes | Mapping[str, Any]) -> HttpReply:
    """A step that is a raw event stream. Each `str` or `bytes` is one chunk, and each dict a JSON event.

    Only a server takes it. An event is named after its `type`, if it has one.
    """
    chunks = (json_event(event) if isinstance(event, Mapping) else event for event in events)
    return HttpReply(200, EventStream(tuple(c.encode() if isinstance(c, str) else bytes(c) for c in chunks)))


def dropped(step: Step = "") -> Delivery:
    """A step whose connection drops after the text and calls of `step`, before the finish.

    `ScriptedModel` raises `connection_lost`. A server that is not streaming sends half of the body.
    """
    return Delivery(_checked(step), fault=Break.DROPPED)


def stalled(step: Step = "") -> Delivery:
    """A step that sends the text and calls of `step`, and then nothing until the model's `timeout`.

    `ScriptedModel` sleeps on the clock and raises `timeout`. A server that is not streaming sends half of the
    body.
    """
    return Delivery(_checked(step), fault=Break.STALLED)


def unfinished(step: Step = "") -> Delivery:
    """A step whose stream ends cleanly after the text and calls of `step`, with no finish.

    `ScriptedModel` raises `connection_lost`. A server that is not streaming sends a 200 with half of the
    JSON.
    """
    return Delivery(_checked(step), fault=Break.UNFINISHED)


def overloaded(step: Step = "") -> Delivery:
    """A step whose stream ends with the provider's "overloaded" error, after the text and calls of `step`.

    A server that is not streaming sends a 503, or Anthropic's 529.
    """
    return Delivery(_checked(step), fault=Break.OVERLOADED)


def paced(step: Step, delay: Duration) -> Delivery:
    """A step that waits for `delay` (seconds or a `timedelta`) between the words of the text of `step`.

    `ScriptedModel` waits on the clock, and a server in real time. A reply that is not streamed takes as long.
    """
    if not 0 <= seconds(delay) < math.inf:
        raise ValueError(f"The delay must be zero or more seconds, not {delay!r}.")
    return Delivery(_checked(step), delay=seconds(delay))


def pieces(text: str) -> list[str]:
    """Split text as it is streamed: into words, each with the space before it."""
    return re.findall(r"\s*\S+|\s+", text)


def json_event(data: Mapping[str, Any]) -> bytes:
    """Encode a server-sent event. It is named after its `type`, if it has one."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    # A lone surrogate becomes its JSON escape.
    return f"{name}data: {json.dumps(dict(data), ensure_ascii=False)}\n\n".encode(errors="backslashreplace")


class Script:
    """Hands out each step once, to any thread. When the steps run out, `respond` answers."""

    def __init__(self, steps: Iterable[Step], respond: Responder | None) -> None:
        self._steps = deque(_checked(step) for step in steps)
        self._respond = respond
        self._lock = threading.Lock()
        self._requests = 0
        self._calls = 0

    @property
    def unused(self) -> list[Step]:
        with self._lock:
            return list(self._steps)

    async def next_response(self, request: Request) -> ScriptedResponse:
        step = self._next_step(request)
        delay, fault = 0.0, None
        while callable(step) or isinstance(step, Delivery):
            if isinstance(step, Delivery):
                delay, fault = delay or step.delay, fault or step.fault
                step = step.step
            else:
                result = step(request)
                step = _checked(await result if inspect.isawaitable(result) else result)
        if isinstance(step, HttpReply) and fault:
            raise TypeError("A raw reply can't be given a break. Write the break into it with sse(...).")
        if isinstance(step, HttpReply | BaseException):
            return step
        if isinstance(step, str):
            step = Reply(step, usage=_usage(request))
        elif not isinstance(step, Reply):
            step = Reply(
                tool_calls=(step,) if isinstance(step, ToolCall) else tuple(step), usage=_usage(request)
            )
        return Playback(replace(step, tool_calls=tuple(map(self._with_id, step.tool_calls))), delay, fault)

    def _next_step(self, request: Request) -> Step:
        with self._lock:
            self._requests += 1
            if self._steps:
                return self._steps.popleft()
            if self._respond:
                return self._respond
            raise AssertionError(f"The script has no step for request {self._requests}. {_describe(request)}")

    def _with_id(self, call: ToolCall) -> ToolCall:
        with self._lock:
            self._calls += 1
            return replace(call, id=call.id or f"call_{self._calls}")


def _usage(request: Request) -> Usage:
    """A scripted answer is not truncated, so it must not report exactly the request's `max_tokens`."""
    limit = token_limit(request.settings)
    return replace(USAGE, output_tokens=limit - 1) if limit and limit == USAGE.output_tokens else USAGE


def _checked(step: Any) -> Step:
    is_calls = isinstance(step, list | tuple) and step and all(isinstance(item, ToolCall) for item in step)
    is_single = isinstance(step, str | ToolCall | Reply | HttpReply | Delivery | BaseException)
    if is_calls or is_single or callable(step):
        return step  # type: ignore[no-any-return]
    raise TypeError(
        f"{step!r} is not a step. Use a str, call(...), a list of calls, truncated(...), http(...), "
        "a Reply, an exception, or a function of the request that returns one of these."
    )


def _describe(request: Request) -> str:
    if not request.messages:
        return "It had no messages."
    last = request.messages[-1]
    text = last.text if len(last.text) <= 500 else f"{last.text[:250]} … {last.text[-250:]}"
    tools = ", ".join(tool.name for tool in request.tools) or "none"
    return f"Its last message ({last.role}) was {text!r}. Tools on offer: {tools}."
