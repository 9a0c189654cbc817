"""Finds out what a task or a thread is waiting for. This is all the private state of asyncio that is read.

tests/workflows/test_asyncio.py fails if any of it moves, and tests/integrations/test_all_frameworks.py if a
framework's waits do.
"""

import asyncio
import gc
import inspect
import sys
from collections.abc import Iterator
from contextvars import Context
from enum import Enum, auto
from traceback import walk_stack
from types import FrameType
from typing import Any


class Awaited(Enum):
    TASKS = auto()
    QUEUE = auto()
    LOCK = auto()  # or a semaphore, or a worker of a pool
    EVENT = auto()  # or a condition
    OTHER = auto()


_JOINS = {
    ("asyncio.tasks", "_wait"),
    ("asyncio.tasks", "wait_for"),
    ("asyncio.tasks", "_wait_for_one"),
    ("asyncio.tasks", "_cancel_and_wait"),
    ("asyncio.taskgroups", "__aexit__"),
}
_POOL_JOINS = {
    *(("concurrent.futures._base", name) for name in ("result", "exception", "wait", "as_completed")),
    ("concurrent.futures.thread", "shutdown"),
}
_MODULES = {"asyncio.queues": Awaited.QUEUE, "asyncio.locks": Awaited.EVENT}
_ACQUIRING = ("acquire", "__aenter__")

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
    ("pydantic_ai._sync_stream", "_hold_context_manager"),
    ("pydantic_ai._utils", "_wait_for_next_item"),
}


def kind_awaited(task: asyncio.Task[Any]) -> Awaited:
    """`TASKS` stands for `wait`, `as_completed` and the end of a `TaskGroup`, if they have no timeout."""
    for frame in frames_of(task):
        module = frame.f_globals.get("__name__", "")
        if (module, frame.f_code.co_name) in _JOINS and frame.f_locals.get("timeout") is None:
            return Awaited.TASKS
        if module in _MODULES:
            return Awaited.LOCK if frame.f_code.co_name in _ACQUIRING else _MODULES[module]
    return Awaited.OTHER


def awaited_by_thread(thread: int, own_loop: asyncio.AbstractEventLoop | None) -> Awaited:
    """`TASKS` stands for a pool, and for an event loop other than `own_loop`. A plain `Lock` has no frame."""
    found = Awaited.OTHER
    for frame in stack_of(thread):
        place = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__:
            return Awaited.OTHER if frame.f_locals["self"] is own_loop else Awaited.TASKS
        if place in _POOL_JOINS:
            return Awaited.TASKS
        if place == ("threading", "wait"):
            found = Awaited.EVENT
        elif found is Awaited.EVENT and (place == ("threading", "acquire") or place[0] == "queue"):
            return Awaited.QUEUE if place[0] == "queue" else Awaited.LOCK
        elif place[0] == "queue":
            return found
    return found


def joined_by(thread: int) -> list[object]:
    """Return the pool or the futures that the thread is waiting for."""
    for frame in stack_of(thread):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _POOL_JOINS:
            values = frame.f_locals
            return [values["self"]] if "self" in values else [*values["fs"]] if "waiter" in values else []
    return []


def is_from_a_pool(future: asyncio.Future[Any]) -> bool:
    """Whether it stands for another thread's future, as that of `run_in_executor` does."""
    callbacks = getattr(future, "_callbacks", None) or ()
    return any(getattr(each, "__qualname__", "").startswith("_chain_future.") for each, _ in callbacks)


def stack_of(thread: int) -> list[FrameType]:
    """The innermost frame comes first."""
    top = sys._current_frames().get(thread)
    return [frame for frame, _ in walk_stack(top)] if top else []


def awaits_own_framework(task: asyncio.Task[Any], parent: asyncio.Task[Any] | None) -> bool:
    """Whether it is an agent framework's, and waits for another task of the same run of the agent."""
    places = _places(task)
    if next((place for place in reversed(places) if place[0] != "asyncio.tasks"), None) in _OWN_HANDOVERS:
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
    awaited: object = task.get_coro()
    while True:
        if type(awaited).__name__ in ("async_generator_asend", "async_generator_athrow", "anext_awaitable"):
            awaited = gc.get_referents(awaited)[0]  # no attribute names the generator
        elif inspect.isasyncgen(awaited) and awaited.ag_frame:
            yield awaited.ag_frame
            awaited = awaited.ag_await
        elif inspect.iscoroutine(awaited) and awaited.cr_frame:
            yield awaited.cr_frame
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


def timer_contexts(loop: asyncio.AbstractEventLoop) -> list[Context] | None:
    """The context of each timer that has yet to fire. It is `None` for a loop that is not asyncio's own."""
    if (pending := getattr(loop, "_scheduled", None)) is None:
        return None
    due: list[Any] = [
        handle for handle in list(vars(loop)["_ready"]) if isinstance(handle, asyncio.TimerHandle)
    ]
    return [timer._context for timer in (*pending, *due) if not timer.cancelled()]
