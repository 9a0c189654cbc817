"""The asyncio tasks of a workflow's function, named so that a replay gives each the same name again.

A branch is named by the path of tasks that led to it. Each part of the path is the task's coroutine, its
plain arguments, and its count among equal siblings, so a task that is added or moved renames no other.
"""

from __future__ import annotations

import asyncio
import inspect
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from itertools import count
from typing import Any

from dalsegno.spec.data import digest

current_branch: ContextVar[Branch | None] = ContextVar("dalsegno_branch", default=None)

_WAITS_FOR_TASKS = {
    ("asyncio.tasks", "_wait"),
    ("asyncio.tasks", "wait_for"),
    ("asyncio.tasks", "_wait_for_one"),
    ("asyncio.taskgroups", "__aexit__"),
}


class Branch:
    """One asyncio task of a function, or the thread of a sync one.

    Attributes:
        born: Its place in the order of all that `Branches.tick` has counted.
        counts: How often it has taken each step, and started each kind of task.
        waits: How many of the replay's own waits it is in.
        owes_cancel: The step that returned its result in spite of a cancel, which the next step then gets.
    """

    def __init__(self, branches: Branches, parent: Branch | None, path: str) -> None:
        self.branches, self.parent, self.path = branches, parent, path
        self.born = branches.tick()
        self.task: asyncio.Task[Any] | None = None
        self.counts: Counter[object] = Counter()
        self.waits = self.live_children = 0
        self.owes_cancel = ""
        self.has_taken_steps = False
        self.root: Branch = parent.root if parent and path else self  # of its own function

    def fork(self, coroutine: object) -> Branch:
        label = _label(coroutine)
        self.counts[label] += 1
        return Branch(self.branches, self, f"{self.path}/{digest(label, self.counts[label])[:8]}")

    def has_seen(self, other: Branch, moment: int) -> bool:
        """Whether this branch comes after what happened in `other` at that moment."""
        seer: Branch = self
        while seer.born > moment and seer.parent:
            seer = seer.parent
        while other is not seer:
            if not (other.parent and other.task and has_been_awaited(other.task)):
                return False
            other = other.parent
        return True


class Branches:
    """The live branches of one execution. `on_change` is called when one ends."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.live: dict[asyncio.Task[Any], Branch] = {}
        self.cancelled: set[str] = set()  # the paths of those that were cut short
        self.tick = count().__next__
        self._on_change = on_change

    def start_root(self, coroutine: Coroutine[Any, Any, Any], branch: Branch) -> asyncio.Task[Any]:
        """Run a function's body. Its branch has the empty path, also in a child."""
        context = copy_context()
        context.run(current_branch.set, branch)
        return self.track(asyncio.Task(coroutine, context=context), branch)

    def track(self, task: asyncio.Task[Any], branch: Branch) -> asyncio.Task[Any]:
        branch.task, self.live[task] = task, branch
        if branch.parent:
            branch.parent.live_children += 1
        task.add_done_callback(self._ended)
        return task

    def _ended(self, task: asyncio.Task[Any]) -> None:
        branch = self.live.pop(task)
        if branch.parent:
            branch.parent.live_children -= 1
        if branch.path and (task.cancelled() or branch.owes_cancel or task.cancelling()):
            self.cancelled.add(branch.path)
        self._on_change()

    def are_all_blocked(self) -> bool:
        """Whether nothing can go on until the replay lets it. A branch that sleeps or works can."""
        return all(branch.waits or self._awaits_only_branches(task) for task, branch in self.live.items())

    def _awaits_only_branches(self, task: asyncio.Task[Any]) -> bool:
        awaited = awaited_by(task)
        if awaited is None or awaited.done():
            return False
        if members := [awaited] if isinstance(awaited, asyncio.Task) else gathered_by(awaited):
            pending = [each for each in members if not each.done()]
            return bool(pending) and all(each in self.live for each in pending)
        return self.live[task].live_children > 0 and _is_joining_tasks(task)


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
    if not inspect.iscoroutine(coroutine) or coroutine.cr_frame is None:
        return (type(coroutine).__name__,)
    code, values = coroutine.cr_code, coroutine.cr_frame.f_locals
    return (code.co_name, *(_plain(values[name]) for name in code.co_varnames if name in values))


def _plain(value: object) -> object:
    """Only what can't change tells branches apart."""
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return repr(value) if type(value) in (str, int, float, bool) and value.__sizeof__() < 1_000 else None


def _is_joining_tasks(task: asyncio.Task[Any]) -> bool:
    """Whether it is inside `wait`, `as_completed` or the end of a `TaskGroup`, with no timeout."""
    awaited: object = task.get_coro()
    while inspect.iscoroutine(awaited) and (frame := awaited.cr_frame):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _WAITS_FOR_TASKS:
            return frame.f_locals.get("timeout") is None
        awaited = awaited.cr_await
    return False


# asyncio has no public way to ask these three things. tests/workflows/test_asyncio.py fails if one moves.


def awaited_by(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    return getattr(task, "_fut_waiter", None)


def gathered_by(future: asyncio.Future[Any]) -> list[asyncio.Future[Any]]:
    return getattr(future, "_children", [])


def has_been_awaited(task: asyncio.Task[Any]) -> bool:
    """Whether it has ended, with no exception that nobody has looked at yet."""
    return task.done() and not getattr(task, "_log_traceback", False)
