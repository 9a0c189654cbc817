"""Finds out what an asyncio task is waiting for. This is all the private state of asyncio that is read.

tests/workflows/test_asyncio.py fails if any of it moves.
"""

import asyncio
import inspect
from collections.abc import Iterator
from contextvars import Context
from enum import Enum, auto
from types import FrameType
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
    ("asyncio.taskgroups", "__aexit__"),
}
_MODULES = {"asyncio.queues": Awaited.QUEUE, "asyncio.locks": Awaited.LOCK}


def kind_awaited(task: asyncio.Task[Any]) -> Awaited:
    """`TASKS` stands for `wait`, `as_completed` and the end of a `TaskGroup`, if they have no timeout."""
    for frame in _frames(task):
        module = frame.f_globals.get("__name__", "")
        if (module, frame.f_code.co_name) in _JOINS and frame.f_locals.get("timeout") is None:
            return Awaited.TASKS
        if module in _MODULES:
            return _MODULES[module]
    return Awaited.OTHER


def _frames(task: asyncio.Task[Any]) -> Iterator[FrameType]:
    awaited: object = task.get_coro()
    while inspect.iscoroutine(awaited) and awaited.cr_frame:
        yield awaited.cr_frame
        awaited = awaited.cr_await


def future_awaited(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    return getattr(task, "_fut_waiter", None)


def gathered_by(future: asyncio.Future[Any]) -> list[asyncio.Future[Any]]:
    return getattr(future, "_children", [])


def has_been_awaited(task: asyncio.Task[Any]) -> bool:
    """Whether it has ended, with no exception that nobody has looked at yet."""
    return task.done() and not getattr(task, "_log_traceback", False)


def timer_contexts(loop: asyncio.AbstractEventLoop) -> list[Context] | None:
    """The context in which each pending timer was set. It is `None` for a loop that is not asyncio's own."""
    timers = getattr(loop, "_scheduled", None)
    return None if timers is None else [timer._context for timer in timers if not timer.cancelled()]
