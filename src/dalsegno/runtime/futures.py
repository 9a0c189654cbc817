"""Await the results of other threads cheaply. Every commit and every call of a tool passes through here."""

from __future__ import annotations

import asyncio
import threading
import types
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeVar

from dalsegno.runtime.alarms import alarms_of
from dalsegno.runtime.inboxes import inbox_of

T = TypeVar("T")


class Promise(Generic[T]):
    """A `concurrent.futures.Future` that can be awaited and can't be cancelled, and so needs no lock.

    Cancelling a task that awaits it ends only that task's wait.
    """

    __slots__ = ("_callbacks", "_outcome")

    def __init__(self) -> None:
        self._outcome: tuple[Any, BaseException | None] | None = None
        self._callbacks: list[Callable[[Promise[T]], object]] = []

    def set_result(self, value: T) -> None:
        self._outcome = value, None
        self._call_back()

    def set_exception(self, error: BaseException) -> None:
        self._outcome = None, error
        self._call_back()

    def done(self) -> bool:
        return self._outcome is not None

    def add_done_callback(self, callback: Callable[[Promise[T]], object]) -> None:
        self._callbacks.append(callback)
        if self._outcome:
            self._call_back()

    def exception(self) -> BaseException | None:
        return self._outcome[1] if self._outcome else None

    def result(self) -> T:
        """Return the value or raise the error. This blocks until there is one."""
        while not self._outcome:
            ended = threading.Event()
            self.add_done_callback(partial(_set, ended))
            ended.wait()
        if (error := self._outcome[1]) is not None:
            raise error
        return self._outcome[0]  # type: ignore[no-any-return]

    def __await__(self) -> Generator[Any, None, T]:
        if not self._outcome:
            yield from until_done(self).__await__()
        return self.result()

    def _call_back(self) -> None:
        """Two threads may be here at once. `pop` is atomic, so each callback goes to one of them."""
        while self._callbacks:
            try:
                callback = self._callbacks.pop(0)
            except IndexError:
                return
            callback(self)


def _set(event: threading.Event, _: object) -> None:
    event.set()


AnyFuture = Future[T] | Promise[T]


async def until_done(future: AnyFuture[Any], timeout: float | None = None) -> None:
    """Wait for a future of any thread. Giving up, or being cancelled, leaves the future alone."""
    loop = asyncio.get_running_loop()
    wake = partial(_complete, woken := loop.create_future())
    future.add_done_callback(inbox_of(loop).for_callback(wake))
    if timeout is None:
        await woken
        return
    (alarms := alarms_of(loop)).add(wake, timeout)
    try:
        await woken
    finally:
        alarms.remove(wake)


def _complete(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


def detached(work: Coroutine[Any, Any, T]) -> asyncio.Future[T]:
    """Start `work` at once. It goes on to its end even if the returned future is cancelled.

    It runs in no task, which would cost as much as a write itself. So it can't use `asyncio.timeout`.
    """
    runner = _Detached(work)
    runner.advance()
    return runner.answer


@types.coroutine
def promptly(future: AnyFuture[T]) -> Generator[Any, None, T]:
    """Await a future of any thread in `detached` work, which goes on as soon as the loop hears of it."""
    yield future
    return future.result()


class DetachedLock(asyncio.Lock):
    """A lock for `detached` work, which is collected unfinished if its loop closes first."""

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not GeneratorExit:  # nobody can be woken on a closed loop
            self.release()


class _Detached(Generic[T]):
    """It refers to itself until the work ends.

    If its loop closes first, the garbage collector may close the innermost coroutine first. Were this freed
    by that, the outer ones would be closed in the midst of it, which is an error.
    """

    __slots__ = ("_context", "_itself", "_work", "answer")

    def __init__(self, work: Coroutine[Any, Any, T]) -> None:
        self._work, self._context, self._itself = work, copy_context(), self
        self.answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()

    def advance(self, _: object = None) -> None:
        try:
            awaited = self._context.run(self._work.send, None)
        except StopIteration as end:
            del self._itself
            if not self.answer.done():
                self.answer.set_result(end.value)
        except BaseException as error:
            del self._itself
            if not self.answer.done():
                self.answer.set_exception(error)
        else:
            if isinstance(awaited, asyncio.Future):
                awaited.add_done_callback(self.advance)
            else:
                awaited.add_done_callback(inbox_of(self.answer.get_loop()).for_callback(self.advance))
