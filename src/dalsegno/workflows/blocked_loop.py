"""End the deadlock of an async function that blocks on a pool, while the pool's jobs wait for their steps."""

import asyncio
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from dalsegno.runtime.daemons import start_daemon
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.jobs import is_held_up_by
from dalsegno.workflows.task_waits import joined_by

PROBLEM = (
    "The function blocked its event loop, which its pool's jobs need for their steps. Waiting for a job does "
    "that, and so does leaving the pool's `with` before they end, as after an error. Use asyncio.to_thread, "
    "or make the workflow a plain def."
)
MAX_BLOCKED = 60.0  # seconds, where nothing shows what the loop is blocked on
_POLL_EVERY = 0.05


class BlockedLoop:
    """Make it on the run's event loop. From a thread, it cancels the steps and sets `is_deadlocked`."""

    def __init__(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._waiting: dict[Future[Any], Branch] = {}
        self._lock, self._blocked_polls = threading.Lock(), 0

    def watch(self, step: Future[Any], branch: Branch) -> None:
        """Only a job that comes from a task of the loop can be what the loop is blocked on."""
        if branch.is_remote and branch.local.thread == self._thread:
            with self._lock:
                if not self._waiting:  # the poll ends when it finds none
                    self._blocked_polls = 0
                    start_daemon(self._poll)
                self._waiting[step] = branch

    def _poll(self) -> None:
        while True:
            self._blocked_polls += 1
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(setattr, self, "_blocked_polls", 0)
            time.sleep(_POLL_EVERY)
            joined = joined_by(self._thread) if self._blocked_polls > 1 else []
            is_overdue = self._blocked_polls * _POLL_EVERY >= MAX_BLOCKED
            with self._lock:
                self._waiting = {step: branch for step, branch in self._waiting.items() if not step.done()}
                waiting = [*self._waiting.items()]
            if not waiting:
                return
            for step, branch in waiting:
                if is_overdue or any(is_held_up_by(each, job) for job in branch.jobs() for each in joined):
                    branch.is_deadlocked = True
                    step.cancel()
