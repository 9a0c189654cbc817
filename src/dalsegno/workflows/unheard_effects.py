"""Side effects whose thread the function has stopped waiting for, as in `wait_for(to_thread(pay), 1)`.

A cancel does not reach a thread, so the step ends as usual and its result goes to nobody. That degrades the
run, and the function's next equal call is refused, since it may be a retry.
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

    def watch(self, step: StepRequest, branch: Branch, task: asyncio.Task[Any]) -> None:
        """`task` takes the step for a thread, which `branch` may be waiting for."""

        def on_end(waited: asyncio.Future[Any]) -> None:
            if waited.cancelled() and not task.done():
                self._all.append(_Unheard(step, branch, branch.branches.tick()))

        if step.declares_effect and branch.task and (waited := future_awaited(branch.task)):
            waited.add_done_callback(on_end)

    def check(self, step: StepRequest, branch: Branch) -> None:
        """Raise a `ValidationError` if the step may be a retry of such a side effect."""
        for each in self._all if step.key is None else ():
            is_equal = (each.step.signature, each.step.receiver) == (step.signature, step.receiver)
            if is_equal and branch.has_seen(each.branch, each.tick):
                raise ValidationError(
                    f"The function stopped waiting for the thread that called {step.name}, and that call "
                    f"went on, so this equal one would repeat it. Await flow.call({step.name}, ...) in place "
                    "of a thread: it returns its result even after a timeout."
                )

    def left_undone(self) -> Iterator[str]:
        for each in self._all:
            yield f"The function stopped waiting for the thread that called {each.step.name!r}."
