"""The tasks and pool jobs of a workflow's function, named so that a replay gives each the same name again.

A branch is named by the path of those that led to it. Each part of the path is a function's name, its plain
arguments, and its count among equal siblings, so a task that is added or moved renames no other.
"""

from __future__ import annotations

import asyncio
import math
import threading
from collections.abc import Iterator
from contextvars import Context, ContextVar, copy_context
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dalsegno.spec.data import digest
from dalsegno.workflows.steps import StepRequest
from dalsegno.workflows.task_waits import has_been_awaited

if TYPE_CHECKING:
    from dalsegno.workflows.live_branches import Branches

current_branch: ContextVar[Branch | None] = ContextVar("dalsegno_branch", default=None)

OWN_THREADS = "/threads"  # the path of the threads that a function starts by hand
SETTLE = 10  # turns of the event loop, in which a result reaches whoever awaits it through other tasks


class _Worker(threading.local):
    """A pool's thread, and the branch of the job that it is running."""

    branch: Branch | None = None


worker = _Worker()


def running_branch(context: Context | None = None) -> Branch | None:
    """A pool's job may enter a context that was copied before it was submitted, as LangChain's do."""
    branch = current_branch.get() if context is None else context.get(current_branch)
    if branch and (job := worker.branch) and job.branches is branch.branches and job.born > branch.born:
        return job
    return branch


@dataclass(eq=False, slots=True)
class Job:
    """A call in a thread pool.

    Attributes:
        call: The function and its arguments.
        thread: Is set once it has begun.
        is_unwanted: Its future was asked to cancel, as `map` does to the rest after an error.
        left: Where and at which tick a wait for its result timed out, unless a later one has got it.
        unread_error: What it has raised, until someone asks for that.
    """

    pool: object
    call: tuple[Any, ...]
    thread: int | None = None
    has_ended: bool = False
    is_unwanted: bool = False
    left: tuple[Branch, int] | None = None
    unread_error: BaseException | None = None


@dataclass(eq=False, repr=False, slots=True)
class Branch:
    """One asyncio task of a function, the thread of a sync one, or a pool's job.

    Attributes:
        scope: The step whose child it belongs to, or "". A path is unique within its scope.
        born: Its place in the order of all that `Branches.tick` has counted.
        is_remote: It is a job, or a task of another event loop than the run's.
        thread: The thread from which it has started remote branches, until all its children have ended.
        waits: How many of the replay's own waits it is in.
        cancels_put_off: Its task's count of cancels, from a step's return in spite of one to the next wait.
        step: The step that it is in.
        is_overtaken: It ended with an error, but its parent was cancelled before it could get that.
        is_deadlocked: The run's event loop has blocked on it, so its steps are refused.
    """

    branches: Branches
    parent: Branch | None
    _path: str | None
    scope: str
    born: float
    _label: object = None  # with its number among equal siblings, this makes its part of the path
    _number: int = 0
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
    is_deadlocked: bool = False

    @property
    def path(self) -> str:
        """It is made when first read, since most of a framework's tasks take no step."""
        unnamed, known = [], self
        while known._path is None and known.parent:
            unnamed.append(known)
            known = known.parent
        path = known._path or ""
        for branch in reversed(unnamed):
            path = branch._path = f"{path}/{digest(branch._label, branch._number)[:8]}"
        return path

    def count(self, what: object) -> int:
        """Count one more of a step, a reading of the time or a kind of task. Return how many that makes."""
        number = self._counts[what] = self._counts.get(what, 0) + 1
        return number

    def fork(self, label: object, *, is_remote: bool) -> Branch:
        born, number = self.branches.tick(), self.count(label)
        return Branch(self.branches, self, None, self.scope, born, label, number, is_remote=is_remote)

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
        return Branch(self.branches, self, self.path + OWN_THREADS, self.scope, born=math.inf)

    @property
    def is_over(self) -> bool:
        """Whether it has ended, with no task's exception that nobody has looked at."""
        return self.job.has_ended if self.job else not self.task or has_been_awaited(self.task)

    def has_seen(self, other: Branch, moment: int) -> bool:
        """Whether this branch comes after what happened in `other` at that moment."""
        seer: Branch = self
        while seer.born > moment and seer.parent:
            seer = seer.parent
        while other is not seer:
            if other.parent is None or not other.is_over:
                return False
            other = other.parent
        return True

    def has_cancelled(self, other: Branch) -> bool:
        """Whether a task that led to `other`, and not to this branch, is being cancelled."""
        own = {self, *self.above()}
        tasks = (each.task for each in (other, *other.above()) if each not in own)
        return any(task and not task.done() and task.cancelling() for task in tasks)

    def jobs(self) -> list[Job]:
        """Its own, and those that led to it."""
        return [each.job for each in (self, *self.above()) if each.job]

    def has_left(self, other: Branch) -> bool:
        """Whether this branch comes after a timeout on a job that led to `other`."""
        return any(job.left and self.has_seen(*job.left) for job in other.jobs())

    def above(self) -> Iterator[Branch]:
        """Its parent, and so on up to its function's root."""
        branch = self
        while branch.parent and not branch.is_root:
            yield (branch := branch.parent)

    def has_lost_its_error(self) -> bool:
        """Whether a cancel overtook this branch's error on its way up, at any height."""
        return self.is_overtaken or bool(self.parent and self.parent.has_lost_its_error())


def are_in_line(path: str, other: str) -> bool:
    """Whether two paths are one branch's, or one's branch has led to the other's."""
    return f"{path}/".startswith(f"{other}/") or f"{other}/".startswith(f"{path}/")


def outside_the_function() -> Context:
    """The caller's context variables, in a context whose tasks are not branches."""
    context = copy_context()
    context.run(current_branch.set, None)
    return context
