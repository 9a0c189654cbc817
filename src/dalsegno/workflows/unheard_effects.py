"""Side effects whose thread the function has stopped waiting for, as in `wait_for(to_thread(pay), 1)`.

A cancel does not reach a thread, so the step ends as usual and its result goes to nobody. The function's next
equal call gets that result, in place of a second side effect. A replay gives it to the first.
"""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

from dalsegno.workflows.branches import Branch
from dalsegno.workflows.steps import StepRequest
from dalsegno.workflows.task_waits import future_awaited


class _Unheard(NamedTuple):
    step: StepRequest
    task: asyncio.Task[Any]
    branch: Branch
    tick: int


class UnheardEffects:
    def __init__(self) -> None:
        self._all: list[_Unheard] = []

    def watch(self, step: StepRequest, branch: Branch, task: asyncio.Task[Any]) -> None:
        """`task` takes the step for a thread, which `branch` may be waiting for."""

        def on_end(waited: asyncio.Future[Any]) -> None:
            if waited.cancelled() and not task.done():
                self._all.append(_Unheard(step, task, branch, branch.branches.tick()))

        if step.declares_effect and branch.task and (waited := future_awaited(branch.task)):
            waited.add_done_callback(on_end)

    def claim(self, step: StepRequest, branch: Branch) -> asyncio.Task[Any] | None:
        """Return the task whose result this step is to get."""
        for each in self._all:
            is_equal = (each.step.signature, each.step.receiver) == (step.signature, step.receiver)
            if is_equal and step.key is each.step.key is None and branch.has_seen(each.branch, each.tick):
                self._all.remove(each)
                return each.task
        return None

    def left_undone(self) -> Iterator[str]:
        for each in self._all:
            yield f"The function stopped waiting for the thread that called {each.step.name!r}."
