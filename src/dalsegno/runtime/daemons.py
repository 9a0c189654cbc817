"""A pool of daemon threads that wait briefly for more work, since starting one costs as much as a commit.

`ThreadPoolExecutor` won't do: it queues work behind stuck calls, and joins its threads at exit.
"""

import asyncio
import os
import sys
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

LINGER = 1.0  # seconds
QUEUE_THREADS = 4  # that serve a queue without delay
QUEUE_PATIENCE = 0.02  # seconds for which a queue may stand before it gets one more

_Inbox = SimpleQueue[Callable[[], None]]

# Whoever takes an inbox out of here owns it. Each operation on a dict is atomic, so there is no lock.
_idle: dict[_Inbox, None] = {}


def start_daemon(work: Callable[[], None]) -> None:
    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=[inbox], name="dalsegno", daemon=True).start()
    inbox.put(work)


class _WorkQueue:
    """Shares a few threads among a burst of short calls. Stuck calls hold up the others only briefly."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._waiting: deque[Callable[[], None]] = deque()
        self._places = threading.Semaphore(QUEUE_THREADS)
        self._standing_by = threading.Lock()

    def add(self, work: Callable[[], None]) -> None:
        self._waiting.append(work)
        if self._places.acquire(blocking=False):
            start_daemon(self._serve_in_place)
        else:
            self._call_for_help()

    def _serve_in_place(self) -> None:
        places = self._places  # a fork may replace them
        self._serve()
        places.release()

    def _call_for_help(self) -> None:
        if self._standing_by.acquire(blocking=False):
            start_daemon(self._help)

    def _help(self) -> None:
        time.sleep(QUEUE_PATIENCE)
        self._standing_by.release()
        if self._waiting:
            self._call_for_help()
            self._serve()

    def _serve(self) -> None:
        with suppress(IndexError):  # the work itself raises nothing
            while True:
                self._waiting.popleft()()


class KeptThread:
    """A thread that waits for work for as long as an event loop is open."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.inbox, self.in_use, self._loop = _Inbox(), threading.Lock(), weakref.ref(loop)
        start_daemon(self._serve)

    def _serve(self) -> None:
        while self._is_wanted() or not self.inbox.empty():
            with suppress(Empty):  # the work itself raises nothing
                self.inbox.get(timeout=LINGER)()

    def _is_wanted(self) -> bool:
        return (loop := self._loop()) is not None and not loop.is_closed()


def kept_thread(loop: asyncio.AbstractEventLoop) -> KeptThread:
    """Call this on the loop."""
    if loop not in _kept:
        _kept[loop] = KeptThread(loop)
    return _kept[loop]


work_queue = _WorkQueue()
_kept: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, KeptThread] = weakref.WeakKeyDictionary()

if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)
    os.register_at_fork(after_in_child=_kept.clear)
    os.register_at_fork(after_in_child=work_queue.reset)


def _serve(inbox: _Inbox) -> None:
    while _do_next(inbox):
        _idle[inbox] = None


def _do_next(inbox: _Inbox) -> bool:
    try:
        work = inbox.get(timeout=LINGER)
    except Empty:
        if _idle.pop(inbox, True) is None:
            return False
        work = inbox.get()  # somebody has just taken this thread
    work()
    return True
