"""Finds out what an asyncio task is waiting for. This is all the private state of asyncio that is read.

tests/workflows/test_asyncio.py fails if any of it moves, and tests/integrations/test_all_frameworks.py if a
framework's waits do.
"""

import asyncio
import gc
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextvars import Context
from enum import Enum, auto
from types import FrameType, MethodType
from typing import Any


class Awaited(Enum):
    TASKS = auto()
    QUEUE = auto()
    LOCK = auto()  # or a semaphore, an event or a condition
    OTHER = auto()


_JOINS = {
    ("asyncio.tasks", "_wait"),
    ("asyncio.tasks", "wait_for"),
    ("asyncio.tasks", "_wait_for_one"),
    ("asyncio.tasks", "_cancel_and_wait"),
    ("asyncio.taskgroups", "__aexit__"),
}
_MODULES = {"asyncio.queues": Awaited.QUEUE, "asyncio.locks": Awaited.LOCK}

# An agent's run is several tasks, which its framework joins with events and queues that nobody else has.
_FRAMEWORKS = (
    "pydantic_ai.",
    "pydantic_graph.",
    "agents.run_internal.",
    "agents.result",
    "dalsegno.integrations.",
)
_HANDOVERS = {
    ("asyncio.locks", "wait"),
    ("asyncio.queues", "get"),
    ("anyio._backends._asyncio", "wait"),
    ("anyio._backends._asyncio", "__aexit__"),
    ("anyio.abc._streams", "__anext__"),
    ("anyio.streams.memory", "receive"),
    ("anyio.streams.memory", "send"),
}
_OWN_HANDOVERS = {
    ("agents.run_internal.tool_execution", "_await_invoke_task"),
    ("langgraph._internal._queue", "wait"),
}

_SETS_TIMEOUTS = {"asyncio.tasks", "asyncio.timeouts", "anyio._backends._asyncio"}
_PASSES_ON_TIMEOUTS = ("asyncio.", "anyio.", "contextlib")
_HAS_OWN_TIMEOUTS = (
    *_FRAMEWORKS,
    "agents.mcp.",
    "agents.models.",
    "agents.util.",
    "langgraph.",
    "dalsegno.",
)


def kind_awaited(task: asyncio.Task[Any]) -> Awaited:
    """`TASKS` stands for `wait`, `as_completed` and the end of a `TaskGroup`, if they have no timeout."""
    for frame in frames_of(task):
        module = frame.f_globals.get("__name__", "")
        if (module, frame.f_code.co_name) in _JOINS and frame.f_locals.get("timeout") is None:
            return Awaited.TASKS
        if module in _MODULES:
            return _MODULES[module]
    return Awaited.OTHER


def awaits_own_framework(task: asyncio.Task[Any], parent: asyncio.Task[Any] | None) -> bool:
    """Whether it is an agent framework's, and waits for another task of the same run of the agent."""
    places = _places(task)
    if places and places[-1] in _OWN_HANDOVERS:
        return True
    if not places or places[-1] not in _HANDOVERS:
        return False
    callers = [place for place in places if place not in _HANDOVERS]
    if not callers and parent:  # the task is only the wait, and belongs to the code that started it
        callers = [place for place in _places(parent) if not place[0].startswith(("asyncio.", "anyio."))]
    return bool(callers) and callers[-1][0].startswith(_FRAMEWORKS)


def _places(task: asyncio.Task[Any]) -> list[tuple[str, str]]:
    return [(frame.f_globals.get("__name__", ""), frame.f_code.co_name) for frame in frames_of(task)]


def frames_of(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    return (frame for _, frame in _stack_of(task))


def _stack_of(task: asyncio.Task[Any]) -> Iterator[tuple[object, FrameType]]:
    awaited: object = task.get_coro()
    while True:
        if type(awaited).__name__ in ("async_generator_asend", "async_generator_athrow", "anext_awaitable"):
            awaited = gc.get_referents(awaited)[0]  # no attribute names the generator
        elif inspect.isasyncgen(awaited) and awaited.ag_frame:
            yield awaited, awaited.ag_frame
            awaited = awaited.ag_await
        elif inspect.iscoroutine(awaited) and awaited.cr_frame:
            yield awaited, awaited.cr_frame
            awaited = awaited.cr_await
        else:
            return


def future_awaited(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    return getattr(task, "_fut_waiter", None)


def gathered_by(future: asyncio.Future[Any]) -> list[asyncio.Future[Any]]:
    return getattr(future, "_children", [])


def has_been_awaited(task: asyncio.Task[Any]) -> bool:
    """Whether it has ended, with no exception that nobody has looked at yet."""
    return task.done() and not getattr(task, "_log_traceback", False)


def error_of(future: asyncio.Future[Any] | None) -> BaseException | None:
    """Unlike `exception()`, this does not count as looking at it."""
    return getattr(future, "_exception", None)


def loses_to_cancel(task: asyncio.Task[Any], error: BaseException) -> bool:
    """Whether the task was about to be woken with this error, and will get a cancel in its place."""
    return getattr(task, "_must_cancel", False) and error_of(future_awaited(task)) is error


def loses_to_timeout(tasks: Sequence[asyncio.Task[Any]]) -> bool:
    """Whether an `asyncio.timeout` of one of these tasks has expired, and its cancel is on its way."""
    cancelled = [task for task in tasks if task.cancelling()]
    return bool(cancelled) and any(map(_is_cancel_due, cancelled)) and any(map(_has_timed_out, cancelled))


def _is_cancel_due(task: asyncio.Task[Any]) -> bool:
    awaited = future_awaited(task)
    return getattr(task, "_must_cancel", False) or bool(awaited and awaited.cancelled())


def _has_timed_out(task: asyncio.Task[Any]) -> bool:
    held = gc.get_referents(*(coroutine for coroutine, _ in _stack_of(task)))  # with each block's `__aexit__`
    blocks: Iterator[Any] = (each.__self__ if type(each) is MethodType else each for each in held)
    return any(type(each) is asyncio.Timeout and vars(each)["_state"].name == "EXPIRING" for each in blocks)


def waiter_contexts(future: asyncio.Future[Any]) -> list[Context]:
    """The context of each wait for the future, whether by `await`, `gather`, `shield` or `wait`."""
    return [context for _, context in getattr(future, "_callbacks", None) or ()]


def plain_future_awaited(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    """What the task waits for, if that is no task. The `wait_for` of Python 3.11 is looked through."""
    limits = (each for each in frames_of(task) if each.f_code is asyncio.wait_for.__code__)
    future = next((each.f_locals.get("fut") for each in limits), None)
    future = future if isinstance(future, asyncio.Future) else future_awaited(task)
    return None if isinstance(future, asyncio.Task) else future


def is_own_timeout(callback: object) -> bool:
    """Whether the timer that the caller is asked to set is a timeout, and not a `sleep` or a framework's."""
    if getattr(callback, "__module__", None) not in _SETS_TIMEOUTS:
        return False
    frame: FrameType | None = sys._getframe(2)
    while frame and (module := frame.f_globals.get("__name__", "")) != "asyncio.events":
        if not module.startswith(_PASSES_ON_TIMEOUTS):
            return not module.startswith(_HAS_OWN_TIMEOUTS)
        frame = frame.f_back
    return True  # the task is only the wait


def task_limited_by(callback: object) -> asyncio.Task[Any] | None:
    """The task of the `asyncio.timeout` that this callback ends."""
    return getattr(getattr(callback, "__self__", None), "_task", None)


def timer_contexts(loop: asyncio.AbstractEventLoop) -> list[Context] | None:
    """The context of each timer that has yet to fire. It is `None` for a loop that is not asyncio's own."""
    if (pending := getattr(loop, "_scheduled", None)) is None:
        return None
    due: list[Any] = [
        handle for handle in list(vars(loop)["_ready"]) if isinstance(handle, asyncio.TimerHandle)
    ]
    return [timer._context for timer in (*pending, *due) if not timer.cancelled()]
