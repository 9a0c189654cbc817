"""A pool of daemon threads that wait briefly for more work, since starting one costs as much as a commit.

`ThreadPoolExecutor` won't do: it queues work behind stuck calls, and joins its threads at exit.
"""

import os
import sys
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue

LINGER = 1.0  # seconds

_Inbox = SimpleQueue[Callable[[], None]]

# Whoever takes an inbox out of here owns it. Each operation on a dict is atomic, so there is no lock.
_idle: dict[_Inbox, None] = {}

if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)


def start_daemon(work: Callable[[], None]) -> None:
    try:
        inbox, _ = _idle.popitem()
    except KeyError:
        inbox = _Inbox()
        threading.Thread(target=_serve, args=[inbox], name="dalsegno", daemon=True).start()
    inbox.put(work)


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
