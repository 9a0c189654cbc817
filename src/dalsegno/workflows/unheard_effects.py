"""Side effects that the function has stopped waiting for, as in `wait_for(to_thread(pay), 1)`.

A timeout does not reach across threads, so the step ends as usual and its result goes to nobody. That
degrades the run, and the function's next equal call is refused, since it may be a retry.
"""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

from dalsegno.errors import ValidationError
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.steps import StepRequest
from dalsegno.workflows.task_waits import future_awaited


class _Unheard(NamedTuple):
    step: StepRequest
    branch: Branch
    tick: int


class UnheardEffects:
    def __init__(self) -> None:
        self._all: list[_Unheard] = []
        self._in_jobs: dict[tuple[str, str], list[tuple[str, Branch]]] = {}  # with their steps' names

    def watch(self, step: StepRequest, branch: Branch, task: asyncio.Task[Any]) -> None:
        """`task` takes the step for a thread, which a task of the run's loop may be waiting for."""

        def on_end(waited: asyncio.Future[Any]) -> None:
            if waited.cancelled() and not task.done():
                self.note(step, branch.local)

        if not step.declares_effect:
            return
        if (waiter := branch.local.task) and (waited := future_awaited(waiter)):
            waited.add_done_callback(on_end)
        if branch.jobs() and not step.run_with:  # an agent's own rules ask a person
            self._in_jobs.setdefault((step.signature, step.receiver), []).append((step.name, branch))

    def note(self, step: StepRequest, branch: Branch) -> None:
        self._all.append(_Unheard(step, branch, branch.branches.tick()))

    def check(self, step: StepRequest, branch: Branch) -> None:
        """Raise a `ValidationError` if the step may be a retry of such a side effect."""
        if (
            step.key is None
            and (self._all or branch.branches.has_left_a_job)
            and self._may_repeat(step, branch)
        ):
            raise ValidationError(
                f"The function stopped waiting for the thread that called {step.name}, and that call went "
                f"on, so this equal one would repeat it. In an async workflow, await flow.call({step.name}, "
                "...) in place of a thread: it returns its result even after a timeout. Or give the tool a "
                "timeout of its own."
            )

    def _may_repeat(self, step: StepRequest, branch: Branch) -> bool:
        """A job that was left may come to the step before its retry does, or after."""
        same = step.signature, step.receiver
        equal = (each for each in self._all if (each.step.signature, each.step.receiver) == same)
        return any(branch.has_seen(each.branch, each.tick) for each in equal) or any(
            branch.has_left(other) or other.has_left(branch) for _, other in self._in_jobs.get(same, ())
        )

    def left_undone(self) -> Iterator[str]:
        in_jobs = (each for equal in self._in_jobs.values() for each in equal)
        left = (name for name, branch in in_jobs if any(job.left for job in branch.jobs()))
        for name in (*(each.step.name for each in self._all), *left):
            yield f"The function stopped waiting for the thread that called {name!r}."
