"""The event loops on which sync calls run. Each calling thread keeps one from call to call.

An async client's connections work only on the loop that opened them, and users keep clients between runs.
"""

import asyncio
import os
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import Context
from functools import partial

CLOSING = 0.25  # seconds: long enough to close connections, not to wait for a stuck task
STUCK = 2.0  # seconds for which the next call waits for such a task, before it takes a new loop
_ROUNDS = 5  # of cancels, since a task may start another as it ends


class _Caller(threading.local):
    kept: "LoopThread | None" = None


_caller = _Caller()


class LoopThread:
    """An event loop that runs in another thread, until it is closed or this object is dropped."""

    def __init__(self, executor: ThreadPoolExecutor) -> None:
        ready: Future[tuple[asyncio.AbstractEventLoop, asyncio.Event, object]] = Future()

        async def serve() -> None:
            loop, closing = asyncio.get_running_loop(), asyncio.Event()
            loop.set_default_executor(executor)
            ready.set_result((loop, closing, asyncio.current_task()))
            await closing.wait()

        # It outlives the call, so it gets none of the caller's context variables.
        served = Context().run(executor.submit, lambda: asyncio.run(serve()))
        self.loop, closing, self._serving = ready.result()
        self._pid, self._is_kept = os.getpid(), False
        self._cleared: Future[None] | None = None  # while it is in use
        self._close = weakref.finalize(self, _close, self.loop, closing, served, self._pid)
        self._close.atexit = False  # while it is in use

    @classmethod
    def borrow(cls, executor: ThreadPoolExecutor) -> "LoopThread":
        """Return this thread's loop. While that is in use, as by an open `map`, return one for this call."""
        if (kept := _caller.kept) and kept._pid == os.getpid():
            if kept._cleared is None:
                return cls(executor)
            if kept._is_sound(kept._cleared):
                kept._cleared, kept._close.atexit = None, False
                return kept
        _caller.kept = kept = cls(executor)
        kept._is_kept = True
        return kept

    def give_back(self) -> None:
        """Cancel the tasks that the call has left. Any thread may do this."""
        if self._is_kept:
            self._close.atexit = True
            self._cleared = cleared = self._soon(partial(_clear, self._serving))
            wait([cleared], timeout=CLOSING)
        else:
            self._close()

    def _is_sound(self, cleared: Future[None]) -> bool:
        """Whether the loop is open, has no task of the last call, and is not blocked."""
        answered = self._soon(lambda done: done.set_result(None))
        return self._close.alive and not wait([cleared, answered], timeout=STUCK).not_done

    def _soon(self, call: Callable[[Future[None]], None]) -> Future[None]:
        done: Future[None] = Future()
        with suppress(RuntimeError):  # the loop has closed
            self.loop.call_soon_threadsafe(call, done, context=Context())
        return done


def _clear(serving: object, done: Future[None], rounds: int = _ROUNDS) -> None:
    """Cancel the loop's other tasks, and complete `done` if they all end."""
    if not (tasks := [task for task in asyncio.all_tasks() if task is not serving]):
        done.set_result(None)
    elif rounds:
        for task in tasks:
            task.cancel()
        ended = asyncio.gather(*tasks, return_exceptions=True)
        ended.add_done_callback(lambda _: _clear(serving, done, rounds - 1))


def _close(loop: asyncio.AbstractEventLoop, closing: asyncio.Event, served: Future[None], pid: int) -> None:
    if pid == os.getpid():  # a fork has the loop, but not its thread
        with suppress(RuntimeError):  # it has closed
            loop.call_soon_threadsafe(closing.set)
        wait([served], timeout=CLOSING)
