"""Let any thread have an event loop call a function. Every commit is reported in this way."""

from __future__ import annotations

import asyncio
import os
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial


class Inbox:
    """The calls that are due on one loop. Those that arrive together share one wake-up.

    On Linux an eventfd wakes the loop, which costs less than `call_soon_threadsafe`. The loop then
    keeps its inbox until it closes.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: deque[Callable[[], object]] = deque()
        self._is_announced = False
        self._fd: int | None = None
        if hasattr(os, "eventfd"):
            self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            weakref.finalize(self, os.close, self._fd).atexit = False  # daemon threads may still write to it
            Context().run(loop.add_reader, self._fd, self._empty)  # so it keeps no run's context variables

    def for_callback(self, call: Callable[[], object]) -> Callable[[object], None]:
        """Return a future's callback, for any thread, that has the loop make the call."""
        return partial(self._put, call)

    def _put(self, call: Callable[[], object], _: object) -> None:
        if asyncio._get_running_loop() is self._loop:
            call()
            return
        self._due.append(call)
        if self._is_announced:
            return
        self._is_announced = True
        if self._fd is not None:
            os.eventfd_write(self._fd, 1)
        else:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._empty)

    def _empty(self) -> None:
        try:
            if self._fd is not None:
                os.eventfd_read(self._fd)
        except BlockingIOError:  # a nested loop has come here first
            pass
        self._is_announced = False
        while self._due:
            self._due.popleft()()


_inboxes: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()  # by the loop's id


def inbox_of(loop: asyncio.AbstractEventLoop) -> Inbox:
    """Call this on the loop."""
    if (inbox := _inboxes.get(id(loop))) is None:
        inbox = _inboxes[id(loop)] = Inbox(loop)
    return inbox
