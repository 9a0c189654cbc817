"""Call between sync and async code in ways that the caller can always abandon.

Users' code runs only in daemon threads, so code that hangs in one never keeps the process alive.
"""

import asyncio
import contextvars
import inspect
import sys
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Self, TypeVar

from dalsegno.runtime.daemons import kept_thread, start_daemon, work_queue
from dalsegno.runtime.futures import AnyFuture, Promise, until_done
from dalsegno.runtime.loop_threads import LoopThread

T = TypeVar("T")
OnAbandon = Callable[[Promise[Any]], None] | None

AT_ONCE = "do not wait for side effects"  # as the message of a run's cancellation
STILL_RUNNING = "The function could not be stopped, and may still be running."

# A coroutine that waits for a thread names one of these, as `to_thread` itself does.
_THREAD_CALLS = {"run_in_executor", "wrap_future", "run_sync_in_worker_thread"}
# A coroutine that names one of these may have handed work to a thread, or to a task that has.
_DELEGATING_CALLS = {
    *_THREAD_CALLS,
    "to_thread",
    "create_task",
    "ensure_future",
    "gather",
    "shield",
    "as_completed",
}


class Overdue(TimeoutError):
    """A call ran into the timeout that we set for it."""


class Aborted(Exception):
    """A user's function ended in a way that would otherwise end the program, or pass for a cancel."""


def _overdue(timeout: float | None, remark: str = "") -> Overdue:
    return Overdue(f"No answer within {timeout:g} s. {remark}".rstrip())


def spawn(function: Callable[[], T]) -> Future[T]:
    """Call `function` in another thread, with the caller's context variables."""
    future: Future[T] = _pending()
    start_daemon(_job(function, future))
    return future


def spawn_in_kept_thread(function: Callable[[], T]) -> Future[T]:
    """Like `spawn`, but the running loop's successive calls get the same thread.

    A framework's `run_sync` uses its thread's event loop, to which the clients of its tools are then bound.
    """
    thread = kept_thread(asyncio.get_running_loop())
    if not thread.in_use.acquire(blocking=False):
        return spawn(function)

    def call() -> T:
        try:
            return function()
        finally:
            thread.in_use.release()

    future: Future[T] = _pending()
    thread.inbox.put(_job(call, future))
    return future


def _job(function: Callable[[], T], outcome: AnyFuture[T]) -> Callable[[], None]:
    return partial(contextvars.copy_context().run, _call_into, function, outcome)


def _call_into(function: Callable[[], T], outcome: AnyFuture[T]) -> None:
    try:
        value = function()
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(value)


def wait_for(future: Future[Any]) -> None:
    """Block until it is done. On Windows, only a timed wait notices Ctrl-C."""
    while not wait([future], timeout=0.5).done:
        pass


async def result_of(future: AnyFuture[T], timeout: float | None = None) -> T:
    """Wait for a future of any thread. Giving up, or being cancelled, leaves the future alone."""
    await until_done(future, timeout)
    if not future.done():
        raise _overdue(timeout)
    return future.result()


async def in_thread(function: Callable[..., T], *args: object) -> T:
    """Make a blocking call that is expected to be short."""
    outcome: Promise[T] = Promise()
    work_queue.add(_job(partial(function, *args), outcome))
    return await outcome


async def insulated(function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` in a task of its own, which is cancelled once and then given time to clean up.

    A second cancel, which some frameworks send at every turn of the loop, ends only the caller's wait. It
    reaches the task if its message is `AT_ONCE`.
    """
    outcome: Promise[T] = Promise()
    task = _start(function, outcome)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError as first:
        task.cancel(*first.args)
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as second:
            if second.args == (AT_ONCE,):
                task.cancel(AT_ONCE)
                await asyncio.wait([task])
        raise
    return outcome.result()


async def call_within(
    function: Callable[[], Any],
    timeout: float | None,
    *,
    on_abandon: OnAbandon = None,
    is_detached: bool = False,
) -> Any:
    """Call a sync or async function, and return or raise within `timeout` whatever it does.

    An async function is cancelled when we stop waiting, and a sync one is left running. Either way
    `on_abandon` gets a future, which is done when the function has really ended.

    Args:
        is_detached: The caller is `detached` work. A shutdown that cancels every task does not reach it.

    Raises:
        Overdue: After `timeout` seconds.
        Aborted: The function called `sys.exit`, or let out the cancellation of some task of its own.
    """
    outcome: Promise[Any] = Promise()
    task = _start(function, outcome) if inspect.iscoroutinefunction(function) else None
    if task is None:
        start_daemon(_job(function, outcome))
    elif is_detached:
        _end_with(task, outcome)
    try:
        await until_done(outcome, timeout)
    except asyncio.CancelledError:
        _abandon(outcome, task, on_abandon)
        raise
    if not outcome.done():
        may_go_on = _abandon(outcome, task, on_abandon)
        raise _overdue(timeout, STILL_RUNNING if may_go_on else "")
    try:
        value = outcome.result()
    except SystemExit as error:
        raise Aborted(f"It called sys.exit({error.code!r}).") from error
    except asyncio.CancelledError as error:
        raise Aborted("Something that it awaited was cancelled.") from error
    if inspect.isawaitable(value):  # a lambda around an async function
        return await call_within(
            partial(_awaited, value), timeout, on_abandon=on_abandon, is_detached=is_detached
        )
    return value


def _abandon(outcome: Promise[Any], task: asyncio.Task[None] | None, on_abandon: OnAbandon) -> bool:
    """Stop the call as far as Python can, and return whether its work may go on.

    A caller with `on_abandon` guards against late work, so it is told of any that can't be ruled out.
    """
    calls = _DELEGATING_CALLS if on_abandon else _THREAD_CALLS
    may_outlive = task is not None and _may_outlive_a_cancel(task, calls)
    if task:
        task.cancel()
        _end_with(task, outcome)
    if on_abandon:
        on_abandon(Promise() if may_outlive else outcome)
    return task is None or may_outlive


def _end_with(task: asyncio.Task[None], outcome: Promise[Any]) -> None:
    """A task that is cancelled before its first step sets no outcome."""
    error = Aborted("It was cancelled before it began.")
    task.add_done_callback(lambda _: None if outcome.done() else outcome.set_exception(error))


def _may_outlive_a_cancel(task: asyncio.Task[None], calls: set[str]) -> bool:
    """Whether the task's work may go on in a thread after the task is cancelled, as under `to_thread`."""
    awaited: object = task.get_coro()
    while inspect.iscoroutine(awaited):
        if not calls.isdisjoint(awaited.cr_code.co_names):
            return True
        awaited = awaited.cr_await
    return False


async def _awaited(value: Awaitable[T]) -> T:
    return await value


def _pending() -> Future[Any]:
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _start(function: Callable[[], Awaitable[T]], outcome: AnyFuture[T]) -> asyncio.Task[None]:
    """Start a task that puts its result or exception in `outcome`, so `SystemExit` can't stop the loop."""
    return asyncio.get_running_loop().create_task(_await_into(function, outcome))


async def _await_into(function: Callable[[], Awaitable[T]], outcome: AnyFuture[T]) -> None:
    try:
        value = await function()
    except BaseException as error:
        outcome.set_exception(error)
    else:
        outcome.set_result(value)


class DaemonExecutor(ThreadPoolExecutor):
    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return spawn(partial(fn, *args, **kwargs))


class _Portal:
    """Calls into an event loop in another thread, so it makes no difference whether the caller has one."""

    _latest: Future[Any]
    _task: asyncio.Task[None]

    def __enter__(self) -> Self:
        self._thread = LoopThread.borrow(DaemonExecutor())
        self._loop = self._thread.loop
        return self

    def __exit__(self, *error: object) -> None:
        self._thread.give_back()
        del self._thread  # a traceback may keep this object for longer than the calling thread lives

    def start(self, function: Callable[[], Awaitable[T]]) -> Future[T]:
        future: Future[T] = _pending()
        self._latest = future
        self._loop.call_soon_threadsafe(lambda: setattr(self, "_task", _start(function, future)))
        return future

    @contextmanager
    def cancelled_on_interrupt(self) -> Iterator[None]:
        """Ctrl-C in the block cancels the latest call, and lets it clean up before going on."""
        try:
            yield
        except BaseException:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(lambda: self._task.cancel(AT_ONCE))
            wait([self._latest], timeout=10)
            raise

    def call(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await `function()` on the loop."""
        future = self.start(function)
        with self.cancelled_on_interrupt():
            wait_for(future)
        return future.result()


class BackgroundCall(_Portal):
    """Awaits `function()` in another thread. The process does not exit until that has ended."""

    def __init__(self, function: Callable[[], Awaitable[object]]) -> None:
        self.__enter__().start(function)
        self._closer = threading.Thread(target=self._close_at_end, name="dalsegno-run", daemon=False)
        self._closer.start()

    def result(self) -> object:
        """Wait until it has ended, and its loop is free for the caller's next call."""
        self._closer.join()
        return self._latest.result()

    def _close_at_end(self) -> None:
        wait([self._latest])
        self.__exit__()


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
