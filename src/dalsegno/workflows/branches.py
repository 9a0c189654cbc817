"""The tasks and pool jobs of a workflow's function, named so that a replay gives each the same name again.

A branch is named by the path of those that led to it. Each part of the path is a function's name, its plain
arguments, and its count among equal siblings, so a task that is added or moved renames no other.
"""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, count
from typing import Any

from dalsegno.spec.data import digest
from dalsegno.workflows.steps import StepRequest
from dalsegno.workflows.task_waits import (
    Awaited,
    awaits_own_framework,
    error_of,
    future_awaited,
    gathered_by,
    has_been_awaited,
    joins_others,
    kind_awaited,
    loses_to_cancel,
    timer_contexts,
)

current_branch: ContextVar[Branch | None] = ContextVar("dalsegno_branch", default=None)

SETTLE = 10  # turns of the event loop, in which a result reaches whoever awaits it through other tasks


class _Worker(threading.local):
    branch: Branch | None = None


_worker = _Worker()


def running_branch(context: Context | None = None) -> Branch | None:
    """A pool's job may enter a context that was copied before it was submitted, as LangChain's do."""
    branch = current_branch.get() if context is None else context.get(current_branch)
    if branch and (job := _worker.branch) and job.branches is branch.branches and job.born > branch.born:
        return job
    return branch


@dataclass(eq=False, slots=True)
class Job:
    """A call in a thread pool: the function and its arguments, and its thread once it has begun."""

    call: tuple[Any, ...]
    thread: int | None = None


class Activity(Enum):
    """Whether the branches can go on without the replay's help."""

    ACTIVE = auto()  # one of them works or sleeps
    TIMED = auto()  # a timer will move one of them
    WAITING = auto()  # only a lock or a queue that others share could move them
    BLOCKED = auto()


@dataclass(eq=False, repr=False, slots=True)
class Branch:
    """One asyncio task of a function, the thread of a sync one, or a pool's job.

    Attributes:
        scope: The step whose child it belongs to, or "". A path is unique within its scope.
        born: Its place in the order of all that `Branches.tick` has counted.
        job: Is set from when a job is submitted until it ends.
        is_remote: It is a job, or a task of another event loop than the run's.
        thread: The thread from which it has started remote branches, until all its children have ended.
        waits: How many of the replay's own waits it is in.
        cancels_put_off: Its task's count of cancels, from a step's return in spite of one to the next wait.
        step: The step that it is in.
        is_overtaken: It ended with an error, but its parent was cancelled before it could get that.
    """

    branches: Branches
    parent: Branch | None
    _path: str | None
    scope: str
    born: float
    _place: tuple[object, int] = (None, 0)  # its label and its count, of which its part of the path is made
    _counts: dict[object, int] = field(default_factory=dict)
    task: asyncio.Task[Any] | None = None
    job: Job | None = None
    thread: int | None = None
    step: StepRequest | None = None
    waits: int = 0
    live_children: int = 0
    cancels_put_off: int = 0
    is_remote: bool = False
    has_taken_steps: bool = False
    is_one_step: bool = False
    is_abandoning: bool = False
    is_overtaken: bool = False

    @property
    def path(self) -> str:
        """It is made when first read, since most of a framework's tasks take no step."""
        unnamed, known = [], self
        while known._path is None and known.parent:
            unnamed.append(known)
            known = known.parent
        path = known._path or ""
        for branch in reversed(unnamed):
            path = branch._path = f"{path}/{digest(*branch._place)[:8]}"
        return path

    def count(self, what: object) -> int:
        """Count one more of a step, a reading of the time or a kind of task. Return how many that makes."""
        number = self._counts[what] = self._counts.get(what, 0) + 1
        return number

    def fork(self, label: object, *, is_remote: bool) -> Branch:
        place = label, self.count(label)
        return Branch(self.branches, self, None, self.scope, self.branches.tick(), place, is_remote=is_remote)

    @property
    def local(self) -> Branch:
        """Itself, or the nearest branch above it that is on the run's event loop."""
        return self.parent.local if self.is_remote and self.parent else self

    def note_step(self, step: StepRequest) -> None:
        """The step also shows that the tasks above this one are the function's own, and no library's."""
        self.step, branch = step, self
        while not branch.has_taken_steps:
            branch.has_taken_steps = True
            branch = branch if branch.is_root else branch.parent or branch

    @property
    def is_root(self) -> bool:
        return self._path == ""

    def for_threads(self) -> Branch:
        """The branch of all the threads that this one starts by hand. Nothing shows when they are blocked."""
        return Branch(self.branches, self, f"{self.path}/threads", self.scope, born=math.inf)

    def has_seen(self, other: Branch, moment: int) -> bool:
        """Whether this branch comes after what happened in `other` at that moment."""
        seer: Branch = self
        while seer.born > moment and seer.parent:
            seer = seer.parent
        while other is not seer:
            if other.parent is None or other.job or (other.task and not has_been_awaited(other.task)):
                return False
            other = other.parent
        return True

    def has_cancelled(self, other: Branch) -> bool:
        """Whether a task that led to `other`, and not to this branch, is being cancelled."""
        own = {self, *self.above()}
        tasks = (each.task for each in (other, *other.above()) if each not in own)
        return any(task and not task.done() and task.cancelling() for task in tasks)

    def above(self) -> Iterator[Branch]:
        """Its parent, and so on up to its function's root."""
        branch = self
        while branch.parent and not branch.is_root:
            yield (branch := branch.parent)

    def has_lost_its_error(self) -> bool:
        """Whether a cancel overtook this branch's error on its way up, at any height."""
        return self.is_overtaken or bool(self.parent and self.parent.has_lost_its_error())


class Branches:
    """The live branches of one execution. Only with `has_history` may `may_come_for` be asked.

    Other threads add and remove the remote ones, so `live` is copied before it is gone through.
    """

    def __init__(self, *, has_history: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self.live: dict[asyncio.Task[Any] | Job, Branch] = {}
        self.raised: list[Branch] = []  # those whose task has ended with an exception
        self._by_path: dict[tuple[str, str], Branch] = {}
        self._cancelled: set[tuple[str, str]] = set()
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

    def submit(
        self, to_pool: Callable[[Any], Future[Any]], work: Callable[[], Any], branch: Branch, job: Job
    ) -> Future[Any]:
        """The branch ends before its future does, so whoever has the result comes after it."""

        def run() -> Any:
            job.thread, _worker.branch = threading.get_ident(), branch
            try:
                return work()
            finally:
                _worker.branch = None
                end()

        def end(_: object = None) -> None:
            if branch.job:
                branch.job = None
                self._remove(job, is_cancelled=job.thread is None)

        branch.job = job
        self._add(job, branch)
        try:
            future = to_pool(run)
        except BaseException:
            end()
            raise
        future.add_done_callback(end)
        return future

    def _add(self, work: asyncio.Task[Any] | Job, branch: Branch) -> None:
        self.live[work] = branch
        if self._has_history:
            self._by_path[branch.scope, branch.path] = branch
        if parent := branch.parent:
            parent.live_children += 1
            parent.thread = threading.get_ident() if branch.is_remote else parent.thread

    def _remove(self, work: asyncio.Task[Any] | Job, *, is_cancelled: bool) -> Branch:
        branch = self.live.pop(work)
        if parent := branch.parent:
            parent.live_children -= 1
            parent.thread = parent.thread if parent.live_children else None
        if self._has_history:
            self._by_path.pop((branch.scope, branch.path), None)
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
        return any(self._awaited(branch) is Awaited.LOCK for branch in [*self.live.values()])

    def may_come_for(self, path: str, asker: Branch, *, is_stuck: bool) -> bool:
        """Whether the branch with that path may yet ask for its steps, or would have but for a cancel.

        Once the replay is stuck, a live branch counts only if it is waiting for a lock.
        """
        for part in accumulate(path.split("/"), "{}/{}".format):
            other = None if asker.path.startswith(part) else self._by_path.get((asker.scope, part))
            if (asker.scope, part) in self._cancelled:
                return True
            if other and (not is_stuck or self._awaited(other) is Awaited.LOCK):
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
        thread = None if branch.step else branch.thread
        if branch.waits or (thread and joins_others(thread, task.get_loop() if task else None)):
            return Awaited.TASKS
        if not (task and future) or future.done():
            return Awaited.OTHER
        if members := [future] if isinstance(future, asyncio.Task) else gathered_by(future):
            pending = [each for each in members if not each.done()]
            return Awaited.TASKS if pending and all(each in self.live for each in pending) else Awaited.OTHER
        if awaits_own_framework(task, branch.parent.task if branch.parent else None):
            return Awaited.TASKS
        kind = kind_awaited(task)
        return Awaited.OTHER if kind is Awaited.TASKS and not branch.live_children else kind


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


def outside_the_function() -> Context:
    """The caller's context variables, in a context whose tasks are not branches."""
    context = copy_context()
    context.run(current_branch.set, None)
    return context
