"""End the deadlock of an async function that blocks on a pool, while the pool's jobs wait for their steps."""

import asyncio
import threading
import time
from concurrent.futures import Future
from typing import Any

from dalsegno.runtime.daemons import start_daemon
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.task_waits import Awaited, awaited_by_thread

PROBLEM = (
    "The workflow's event loop is blocked on a thread pool, whose jobs need that loop for their steps. Await "
    "the pool's results with run_in_executor before you leave its `with`, or make the workflow a plain def."
)
_POLL_EVERY = 0.05


class BlockedLoop:
    """Make it on the run's event loop. From a thread, it cancels the steps and sets `is_deadlocked`."""

    def __init__(self) -> None:
        self._loop, self._thread = asyncio.get_running_loop(), threading.get_ident()
        self._waiting: dict[Future[Any], Branch] = {}
        self._lock, self._is_watching = threading.Lock(), False

    def watch(self, step: Future[Any], branch: Branch) -> None:
        """Only a job that comes from a task of the loop can be what the loop is blocked on."""
        if branch.is_remote and branch.local.thread == self._thread:
            with self._lock:
                self._waiting[step] = branch
                if not self._is_watching:
                    self._is_watching = True
                    start_daemon(self._poll)

    def _poll(self) -> None:
        while self._is_watching:
            time.sleep(_POLL_EVERY)
            task = asyncio.current_task(self._loop)
            is_blocked = task and awaited_by_thread(self._thread, self._loop) is Awaited.TASKS
            with self._lock:
                self._waiting = {step: branch for step, branch in self._waiting.items() if not step.done()}
                self._is_watching, waiting = bool(self._waiting), [*self._waiting.items()]
            for step, branch in waiting if is_blocked else ():
                if any(each.task is task for each in branch.above()):
                    branch.is_deadlocked = True
                    step.cancel()
