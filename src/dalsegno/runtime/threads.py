"""Crossings between sync and async code that can always be walked away from.

Every thread here is a daemon, so code that hangs in one never keeps the process alive.
"""

import asyncio
import contextvars
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar

from dalsegno.runtime.daemons import start_daemon

T = TypeVar("T")
Late = Callable[[Any], None] | None
_AnyFuture = Future[T] | asyncio.Future[T]


class Overdue(TimeoutError):
    """A call ran into the timeout that we set for it."""


def _overdue(timeout: float | None) -> Overdue:
    return Overdue(f"No answer within {timeout:g} s.")


def spawn(function: Callable[[], T]) -> Future[T]:
    """Call `function` at once in another thread, with the caller's context variables."""
    future: Future[T] = _pending()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    start_daemon(partial(contextvars.copy_context().run, work))
    return future


def wait_for(future: Future[Any]) -> None:
    """Block until it is done. On Windows, only a timed wait notices Ctrl-C."""
    while not wait([future], timeout=0.5).done:
        pass


async def result_of(future: Future[T], timeout: float | None = None) -> T:
    """Wait for a future of any thread. Giving up, or being cancelled, leaves the future alone."""
    loop, home = asyncio.get_running_loop(), threading.get_ident()
    woken = loop.create_future()

    def wake() -> None:
        if not woken.done():
            woken.set_result(None)

    def on_done(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            if threading.get_ident() == home:
                wake()
            else:
                loop.call_soon_threadsafe(wake)

    future.add_done_callback(on_done)
    alarm = None if timeout is None else loop.call_later(timeout, wake)
    try:
        await woken
    finally:
        if alarm:
            alarm.cancel()
    if not future.done():
        raise _overdue(timeout)
    return future.result()


async def in_thread(function: Callable[..., T], *args: object) -> T:
    return await result_of(spawn(partial(function, *args)))


async def detached(function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` in a task of its own, which goes on if the caller is cancelled."""
    answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    _start(function, answer)
    return await answer


async def call_within(function: Callable[[], Any], timeout: float | None, *, on_late: Late = None) -> Any:
    """Call a sync or async function, and come back in time whatever it does.

    An async function is cancelled when we stop waiting. A sync one can't be, so if it returns
    after all, its value goes to `on_late`, in a thread.

    Raises:
        Overdue: After `timeout` seconds.
    """
    call = _as_a_task if inspect.iscoroutinefunction(function) else _in_a_thread
    value = await call(function, timeout, on_late)
    if inspect.isawaitable(value):  # a lambda around an async function
        return await call_within(partial(_awaited, value), timeout, on_late=on_late)
    return value


async def _in_a_thread(function: Callable[[], T], timeout: float | None, on_late: Late) -> T:
    future = spawn(function)
    try:
        return await result_of(future, timeout)
    except (Overdue, asyncio.CancelledError):
        future.add_done_callback(partial(_pass_on, on_late))
        raise


async def _as_a_task(function: Callable[[], Awaitable[T]], timeout: float | None, on_late: Late) -> T:
    loop = asyncio.get_running_loop()
    answer: asyncio.Future[T] = loop.create_future()
    task = _start(function, answer, on_late)
    # One turn late: after a stall of the loop, the task may be awake already and about to answer.
    alarm = None if timeout is None else loop.call_later(timeout, loop.call_soon, _give_up, answer, timeout)
    try:
        return await answer
    except (Overdue, asyncio.CancelledError):
        task.cancel()
        _pass_on(on_late, answer)  # the value may have come just ahead of the cancel
        raise
    finally:
        if alarm:
            alarm.cancel()


def _give_up(answer: asyncio.Future[Any], timeout: float) -> None:
    if not answer.done():
        answer.set_exception(_overdue(timeout))


async def _awaited(value: Awaitable[T]) -> T:
    return await value


def _pass_on(on_late: Late, future: _AnyFuture[Any]) -> None:
    if not future.cancelled() and future.exception() is None:
        _hand_over(on_late, future.result())


def _hand_over(on_late: Late, value: object) -> None:
    if on_late and not inspect.isawaitable(value):
        spawn(partial(on_late, value))


def _pending() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _start(
    function: Callable[[], Awaitable[T]], answer: _AnyFuture[T], on_late: Late = None
) -> asyncio.Task[None]:
    """Run as a task whose every ending, `SystemExit` too, goes to `answer` and spares the loop."""

    async def work() -> None:
        try:
            value = await function()
        except BaseException as error:
            if not answer.done():
                answer.set_exception(error)
        else:
            if answer.done():
                _hand_over(on_late, value)
            else:
                answer.set_result(value)

    return asyncio.create_task(work())


class _DaemonExecutor(ThreadPoolExecutor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return spawn(partial(fn, *args, **kwargs))


class _Portal:
    """An event loop in a thread of its own, so it makes no difference whether the caller has one."""

    def __enter__(self) -> Self:
        ready: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = Future()

        async def serve() -> None:
            loop, closing = asyncio.get_running_loop(), asyncio.Event()
            loop.set_default_executor(_DaemonExecutor())
            ready.set_result((loop, closing))
            await closing.wait()

        self._served = spawn(lambda: asyncio.run(serve()))
        self._loop, self._closing = ready.result()
        return self

    def __exit__(self, *error: object) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        wait([self._served], timeout=0.25)  # long enough to close connections, not to wait for a stuck task

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()` on the loop. Ctrl-C cancels it, and lets it clean up before going on."""
        future: Future[T] = _pending()
        tasks: list[asyncio.Task[None]] = []
        self._loop.call_soon_threadsafe(lambda: tasks.append(_start(function, future)))
        try:
            wait_for(future)
        except BaseException:
            self._loop.call_soon_threadsafe(lambda: tasks[0].cancel())
            wait([future], timeout=10)
            raise
        return future.result()


def run_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end from sync code, also inside a running loop (Jupyter)."""
    with _Portal() as portal:
        return portal.call(lambda: coroutine)


def iterate_sync(source: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    """Iterate from sync code. Tasks that `source` started go on while the caller's loop body runs."""
    with _Portal() as portal:
        try:
            while True:
                yield portal.call(source.__anext__)
        except StopAsyncIteration:
            return
        finally:
            if not sys.is_finalizing():  # by then the loop's thread is frozen, and would never answer
                portal.call(source.aclose)
