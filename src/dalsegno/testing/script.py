"""The steps of a script, and the response that each one gives."""

from __future__ import annotations

import inspect
import json
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from pydantic_core import to_jsonable_python

from dalsegno.models import Finish, Reply, Request, ToolCall
from dalsegno.models.settings import token_limit
from dalsegno.outputs import Usage

USAGE = Usage(model_calls=1, input_tokens=100, output_tokens=20, cost=0.001)


@dataclass(frozen=True)
class HttpReply:
    status: int
    body: object = ""
    headers: Mapping[str, str] = field(default_factory=dict)


Responder: TypeAlias = Callable[[Request], "Step | Awaitable[Step]"]
Step: TypeAlias = str | ToolCall | Sequence[ToolCall] | Reply | HttpReply | BaseException | Responder
ScriptedResponse: TypeAlias = Reply | HttpReply | BaseException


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
        while callable(step):
            result = step(request)
            step = _checked(await result if inspect.isawaitable(result) else result)
        if isinstance(step, HttpReply | BaseException):
            return step
        if isinstance(step, str):
            return Reply(step, usage=_usage(request))
        if not isinstance(step, Reply):
            step = Reply(
                tool_calls=(step,) if isinstance(step, ToolCall) else tuple(step), usage=_usage(request)
            )
        return replace(step, tool_calls=tuple(map(self._with_id, step.tool_calls)))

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
    if is_calls or callable(step) or isinstance(step, str | ToolCall | Reply | HttpReply | BaseException):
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
