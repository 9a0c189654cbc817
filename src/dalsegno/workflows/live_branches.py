"""Keep track of the branches that have not ended, and tell whether any of them can go on."""

from __future__ import annotations

import asyncio
import threading
from collections import defaultdict
from collections.abc import Coroutine, Iterator
from contextvars import Context, copy_context
from enum import Enum, auto
from itertools import accumulate, count
from typing import Any

from dalsegno.workflows.branches import SETTLE, Branch, Job, current_branch, outside_the_function
from dalsegno.workflows.task_waits import (
    Awaited,
    awaited_by_thread,
    awaits_own_framework,
    error_of,
    future_awaited,
    gathered_by,
    has_been_awaited,
    is_from_a_pool,
    kind_awaited,
    loses_to_cancel,
    timer_contexts,
)

_LOCKS = (Awaited.LOCK, Awaited.EVENT)


class Activity(Enum):
    """Whether the branches can go on without the replay's help."""

    ACTIVE = auto()  # one of them works or sleeps
    TIMED = auto()  # a timer will move one of them
    WAITING = auto()  # only a lock, an event or a queue that others share could move them
    BLOCKED = auto()


class Branches:
    """The live branches of one execution. Only with `has_history` may `may_come_for` be asked.

    Other threads add and remove the remote ones, so `live` is copied before it is gone through.
    """

    def __init__(self, *, has_history: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self.live: dict[asyncio.Task[Any] | Job, Branch] = {}
        self.raised: list[Branch] = []  # those that have ended with an exception
        self._by_path: defaultdict[str, dict[str, Branch]] = defaultdict(dict)  # by scope first
        self._cancelled: set[tuple[str, str]] = set()
        self.has_left_a_job = False
        self.tick = count().__next__
        self._has_history = has_history
        self._on_end, self._context = self._ended, outside_the_function()  # shared by a wide `gather`

    def start_root(self, coroutine: Coroutine[Any, Any, Any], branch: Branch) -> asyncio.Task[Any]:
        """Run a function's body. Its branch has the empty path, also in a child."""
        context = copy_context()
        context.run(current_branch.set, branch)
        return self.track(asyncio.Task(coroutine, context=context), branch)

    def track(self, task: asyncio.Task[Any], branch: Branch) -> asyncio.Task[Any]:
        branch.task = task
        self._add(task, branch)
        context = Context() if branch.is_remote else self._context  # no two threads may be in one context
        task.add_done_callback(self._on_end, context=context)
        return task

    def begin_job(self, job: Job, branch: Branch) -> None:
        branch.job = job
        self._add(job, branch)

    def end_job(self, job: Job) -> None:
        if not job.has_ended:
            job.has_ended, job.call = True, ()
            branch = self._remove(job, is_cancelled=job.thread is None)
            if job.unread_error:
                self.raised.append(branch)

    def _add(self, work: asyncio.Task[Any] | Job, branch: Branch) -> None:
        self.live[work] = branch
        if self._has_history:
            self._by_path[branch.scope][branch.path] = branch
        if parent := branch.parent:
            parent.live_children += 1
            parent.thread = threading.get_ident() if branch.is_remote else parent.thread

    def _remove(self, work: asyncio.Task[Any] | Job, *, is_cancelled: bool) -> Branch:
        branch = self.live.pop(work)
        if parent := branch.parent:
            parent.live_children -= 1
            parent.thread = parent.thread if parent.live_children else None
        if self._has_history:
            self._by_path[branch.scope].pop(branch.path, None)
            if branch.path and is_cancelled:
                self._cancelled.add((branch.scope, branch.path))
        return branch

    def _ended(self, task: asyncio.Task[Any]) -> None:
        branch = self._remove(task, is_cancelled=task.cancelled() or bool(task.cancelling()))
        if error := error_of(task):
            _watch_error(branch, error, SETTLE)
        if not has_been_awaited(task):
            self.raised.append(branch)
        elif not branch.is_root:
            branch.task = None  # the task's context has the branch, which is a cycle

    @property
    def has_remote(self) -> bool:
        return any(branch.is_remote for branch in [*self.live.values()])

    def activity(self) -> Activity:
        found, loops = Activity.BLOCKED, {self.loop}
        for branch in [*self.live.values()]:
            awaited = self._awaited(branch)
            if awaited is Awaited.OTHER:
                return Activity.ACTIVE
            found = found if awaited is Awaited.TASKS else Activity.WAITING
            if branch.is_remote and (task := branch.task):
                loops.add(task.get_loop())
        return Activity.TIMED if any(map(self._has_timers, loops)) else found

    def _has_timers(self, loop: asyncio.AbstractEventLoop) -> bool:
        timers = timer_contexts(loop)
        owners = (context.get(current_branch) for context in timers or ())
        return timers is None or any(owner and owner.branches is self for owner in owners)

    def has_one_at_a_lock(self) -> bool:
        return any(self._awaited(branch) in _LOCKS for branch in [*self.live.values()])

    def have_only_locks(self) -> bool:
        """Whether no branch waits for an event or a queue, which code outside the function may fill."""
        return {*map(self._awaited, [*self.live.values()])} <= {Awaited.LOCK, Awaited.TASKS}

    def locked_out(self, scope: str, path: str) -> Branch | None:
        """Return the live branch that has that path, or comes nearest to it, if it is waiting for a lock."""
        live = self._by_path[scope]
        nearest = [live[part] for part in _leading_to(path) if part in live][-1:]
        return next((branch for branch in nearest if self._awaited(branch) is Awaited.LOCK), None)

    def may_come_for(self, path: str, asker: Branch, *, is_stuck: bool) -> bool:
        """Whether the branch with that path may yet ask for its steps, or would have but for a cancel.

        Once the replay is stuck, a live branch counts only if it is waiting for a lock.
        """
        for part in _leading_to(path):
            other = None if asker.path.startswith(part) else self._by_path[asker.scope].get(part)
            if (asker.scope, part) in self._cancelled:
                return True
            if other and (not is_stuck or self._awaited(other) in _LOCKS):
                return True
        return False

    def _awaited(self, branch: Branch) -> Awaited:
        """`TASKS` stands for the replay itself and for other branches. A queued job is as at a lock."""
        task, job = branch.task, branch.job
        future = future_awaited(task) if task else None
        if job and job.thread is None:
            return Awaited.LOCK
        if branch.is_abandoning or not (branch.is_remote or (future and not future.done())):
            return Awaited.OTHER
        if branch.waits:
            return Awaited.TASKS
        if not branch.step and (thread := job.thread if job else branch.thread):
            awaited = awaited_by_thread(thread, task.get_loop() if task else None)
            if awaited is not Awaited.OTHER:
                return Awaited.OTHER if awaited is Awaited.TASKS and not branch.live_children else awaited
        return self._awaited_by_task(branch, task, future) if task and future else Awaited.OTHER

    def _awaited_by_task(
        self, branch: Branch, task: asyncio.Task[Any], future: asyncio.Future[Any]
    ) -> Awaited:
        if future.done():
            return Awaited.OTHER
        if branch.is_remote and not task.get_loop().is_running():  # the thread that drives it tells
            return Awaited.TASKS
        pending = [each for each in gathered_by(future) or [future] if not each.done()]
        has_jobs = not branch.step and branch.thread == threading.get_ident()
        if pending and all(each in self.live or (has_jobs and is_from_a_pool(each)) for each in pending):
            return Awaited.TASKS
        if isinstance(future, asyncio.Task) or gathered_by(future):
            return Awaited.OTHER
        if awaits_own_framework(task, branch.parent.task if branch.parent else None):
            return Awaited.TASKS
        kind = kind_awaited(task)
        return Awaited.OTHER if kind is Awaited.TASKS and not branch.live_children else kind


def _leading_to(path: str) -> Iterator[str]:
    return accumulate(path.split("/"), "{}/{}".format)


def _watch_error(branch: Branch, error: BaseException, turns_left: int) -> None:
    """Follow an error through `gather` and its like. Each look comes just before the parent could wake."""
    parent = branch.parent.task if branch.parent else None
    if not (turns_left and parent and parent.get_loop() is asyncio.get_running_loop()):
        return
    branch.is_overtaken = loses_to_cancel(parent, error)
    if not branch.is_overtaken:
        parent.get_loop().call_soon(
            _watch_error, branch, error, turns_left - 1, context=outside_the_function()
        )
