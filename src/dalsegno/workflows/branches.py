"""The asyncio tasks of a workflow's function, named so that a replay gives each the same name again.

A branch is named by the path of tasks that led to it. Each part of the path is the task's coroutine, its
plain arguments, and its count among equal siblings, so a task that is added or moved renames no other.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import accumulate, count
from types import CoroutineType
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
    kind_awaited,
    loses_to_cancel,
    timer_contexts,
)

current_branch: ContextVar[Branch | None] = ContextVar("dalsegno_branch", default=None)

SETTLE = 10  # turns of the event loop, in which a result reaches whoever awaits it through other tasks

_STEP = "<step>"
_PLAIN = {str, int, bool, tuple}


class Activity(Enum):
    """Whether the branches can go on without the replay's help."""

    ACTIVE = auto()  # one of them works or sleeps
    TIMED = auto()  # a timer will move one of them
    WAITING = auto()  # only a lock or a queue that others share could move them
    BLOCKED = auto()


@dataclass(eq=False, repr=False, slots=True)
class Branch:
    """One asyncio task of a function, or the thread of a sync one.

    Attributes:
        scope: The step whose child it belongs to, or "". A path is unique within its scope.
        born: Its place in the order of all that `Branches.tick` has counted.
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
    step: StepRequest | None = None
    waits: int = 0
    live_children: int = 0
    cancels_put_off: int = 0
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

    def fork(self, coroutine: Any) -> Branch:
        label = _label(coroutine)
        place = label, self.count(label)
        branch = Branch(self.branches, self, None, self.scope, self.branches.tick(), place)
        if label[0] == _STEP:
            branch.is_one_step, taking = True, coroutine.cr_frame.f_locals
            taking["self"].note_task(taking["step"])
        return branch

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
            if other.parent is None or (other.task and not has_been_awaited(other.task)):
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
    """The live branches of one execution. Only with `has_history` may `may_come_for` be asked."""

    def __init__(self, *, has_history: bool) -> None:
        self.live: dict[asyncio.Task[Any], Branch] = {}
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
        branch.task, self.live[task] = task, branch
        if self._has_history:
            self._by_path[branch.scope, branch.path] = branch
        if branch.parent:
            branch.parent.live_children += 1
        task.add_done_callback(self._on_end, context=self._context)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        branch = self.live.pop(task)
        if branch.parent:
            branch.parent.live_children -= 1
        if self._has_history:
            self._by_path.pop((branch.scope, branch.path), None)
            if branch.path and (task.cancelled() or task.cancelling()):
                self._cancelled.add((branch.scope, branch.path))
        if error := error_of(task):
            _watch_error(branch, error, SETTLE)
        if not has_been_awaited(task):
            self.raised.append(branch)
        elif not branch.is_root:
            branch.task = None  # the task's context has the branch, which is a cycle

    def activity(self) -> Activity:
        found = Activity.BLOCKED
        for task in self.live:
            awaited = self._awaited(task)
            if awaited is Awaited.OTHER:
                return Activity.ACTIVE
            found = found if awaited is Awaited.TASKS else Activity.WAITING
        timers = timer_contexts(asyncio.get_running_loop())
        owners = (context.get(current_branch) for context in timers or ())
        has_timers = timers is None or any(owner and owner.branches is self for owner in owners)
        return Activity.TIMED if has_timers else found

    def has_one_at_a_lock(self) -> bool:
        return any(self._awaited(task) is Awaited.LOCK for task in self.live)

    def may_come_for(self, path: str, asker: Branch, *, is_stuck: bool) -> bool:
        """Whether the branch with that path may yet ask for its steps, or would have but for a cancel.

        Once the replay is stuck, a live branch counts only if it is waiting for a lock.
        """
        for part in accumulate(path.split("/"), "{}/{}".format):
            other = None if asker.path.startswith(part) else self._by_path.get((asker.scope, part))
            if (asker.scope, part) in self._cancelled:
                return True
            if other and other.task and (not is_stuck or self._awaited(other.task) is Awaited.LOCK):
                return True
        return False

    def _awaited(self, task: asyncio.Task[Any]) -> Awaited:
        """`TASKS` stands for the replay itself and for other branches."""
        branch, future = self.live[task], future_awaited(task)
        if future is None or future.done() or branch.is_abandoning:
            return Awaited.OTHER
        if branch.waits:
            return Awaited.TASKS
        if members := [future] if isinstance(future, asyncio.Task) else gathered_by(future):
            pending = [each for each in members if not each.done()]
            return Awaited.TASKS if pending and all(each in self.live for each in pending) else Awaited.OTHER
        if awaits_own_framework(task, branch.parent.task if branch.parent else None):
            return Awaited.TASKS
        kind = kind_awaited(task)
        return Awaited.OTHER if kind is Awaited.TASKS and not branch.live_children else kind


def _watch_error(branch: Branch, error: BaseException, turns_left: int) -> None:
    """Follow an error through `gather` and its like. Each look comes just before the parent could wake."""
    if not (turns_left and branch.parent and (parent := branch.parent.task)):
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


@contextmanager
def watching_tasks() -> Iterator[None]:
    """Have the running loop report new tasks. Its own task factory still makes them, and is put back."""
    loop = asyncio.get_running_loop()
    current = loop.get_task_factory()
    factory = current if isinstance(current, _TaskFactory) else _TaskFactory(current)
    loop.set_task_factory(factory)
    factory.users += 1
    try:
        yield
    finally:
        factory.users -= 1
        if not factory.users and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.inner)


class _TaskFactory:
    def __init__(self, inner: Any) -> None:
        self.inner, self.users = inner, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        given: Context | None = options.get("context")
        parent = current_branch.get() if given is None else given.get(current_branch)
        if parent is None:
            return self._create(loop, coroutine, options)
        branch, context = parent.fork(coroutine), copy_context() if given is None else given.copy()
        context.run(current_branch.set, branch)
        return branch.branches.track(self._create(loop, coroutine, {**options, "context": context}), branch)

    def _create(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> Any:
        if self.inner is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        if (context := options.pop("context", None)) is None:
            return self.inner(loop, coroutine, **options)
        return context.copy().run(self.inner, loop, coroutine, **options)  # not every factory takes a context


def _label(coroutine: object) -> tuple[object, ...]:
    if not isinstance(coroutine, CoroutineType) or (frame := coroutine.cr_frame) is None:
        return (type(coroutine).__name__,)
    code, values = coroutine.cr_code, frame.f_locals
    if code.co_qualname == "StepEntry.take":  # the task is one step
        return _STEP, values["step"].key or values["step"].signature
    arguments = [values[name] for name in code.co_varnames if name in values]
    return (code.co_name, *[_plain(each) if type(each) in _PLAIN else None for each in arguments])


def _plain(value: object) -> object:
    """Only what can't change tells branches apart. A float is too often a time."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return repr(value) if type(value) in _PLAIN and value.__sizeof__() < 1_000 else None
