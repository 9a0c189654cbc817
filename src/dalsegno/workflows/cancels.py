"""What becomes of a step that its function cancels, as `wait_for`, a `TaskGroup` or a race does.

A side effect finishes, and the cancel is put off to the branch's next wait. Any other step is abandoned.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextlib import suppress

from dalsegno.engine.stops import raised_by
from dalsegno.engine.task_scope import TaskScope
from dalsegno.journal.events import StepAbandoned
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import seconds
from dalsegno.workflows.branches import Branch, outside_the_function
from dalsegno.workflows.history import effects_of
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.replay import Replay
from dalsegno.workflows.sequencer import Concession, end_of


class Cancellable:
    """One step, as far as cancels go.

    Attributes:
        is_late: Its branch was cancelled before it asked for this step.
    """

    def __init__(self, replay: Replay, scope: TaskScope, branch: Branch) -> None:
        self._replay, self._scope, self._branch, self._name = replay, scope, branch, scope.name
        self._has_effect = bool(scope.planned.handler and scope.planned.handler.has_effect)
        self._earlier_attempts = self._attempts()
        task = asyncio.current_task()
        self.is_late = bool(task and 0 < branch.cancels_put_off <= task.cancelling())

    async def await_repeat(self) -> None:
        """In a replay, wait for the cancel that came before. This returns if it can't come or is overdue."""
        planned = self._scope.planned
        timeout = planned.task.timeout or (planned.handler.timeout if planned.handler else DEFAULT_TIMEOUT)
        stall = await self._replay.sequencer.hold(
            self._branch,
            lambda: self._replay.is_stopping,
            concession=lambda _: Concession.NO_CANCEL,
            timeout=seconds(timeout),
            awaits_cancel=True,
        )
        if stall and not self._replay.sequencer.has_made_good:
            self._replay.has_missed_a_cancel = True

    async def abandon(self, work: asyncio.Task[None]) -> None:
        """Stop the step's work, after any side effect. No further cancel cuts this short."""
        self._replay.setbacks.note_cancel(self._name)
        self._has_effect &= not self._replay.is_held(self._name)  # only a replay that ran ahead asks for it
        leaving = self._replay.start(self._leave(work), self._scope, InsideStep(self._name, self._branch))
        self._branch.is_abandoning = True
        while not (leaving.done() or self._replay.has_ended):
            with suppress(asyncio.CancelledError):  # some libraries cancel again at every turn
                await asyncio.wait([leaving])
        self._branch.is_abandoning = False

    async def await_turn(self, has_function_ended: Callable[[], bool]) -> None:
        """Wait for the step's turn to end, whatever is cancelled. The first run had to wait as long."""
        turn = asyncio.Task(self._replay.take_turn(self._branch, self._name), context=outside_the_function())
        while not (turn.done() or self._replay.is_stopping or has_function_ended()):
            with suppress(asyncio.CancelledError):
                await asyncio.wait([turn])
        turn.cancel()
        self._replay.sequencer.mark_passed([end_of(self._name)])

    def put_off(self) -> None:
        """The step has an outcome, so the function gets it. The cancel comes again at the next wait."""
        task, branch = asyncio.current_task(), self._branch
        if task is None or self._replay.is_stopping:
            raise asyncio.CancelledError
        self._replay.setbacks.note_cancel(self._name)
        branch.cancels_put_off = cancels = task.cancelling()

        def cancel_again() -> None:
            branch.cancels_put_off = 0
            if task.cancelling() < cancels:  # the `timeout` block that sent it has been left
                self._replay.setbacks.forget_cancel(self._name)
            elif task.cancel():
                task.uncancel()

        self._replay.loop.call_soon(cancel_again, context=outside_the_function())

    async def _leave(self, work: asyncio.Task[None]) -> None:
        while not work.done() and self._is_starting():
            await asyncio.wait([work], timeout=0.005)
        self._scope.is_interrupted = True
        while not work.done() and self._is_finishing():
            await asyncio.wait([work], timeout=0.02)
        work.cancel()
        await asyncio.wait([work])
        if reason := await raised_by(self._record()):
            self._replay.stop(reason)

    def _is_starting(self) -> bool:
        """A side effect that was asked for in time is made, however slow the store is."""
        if self._name not in self._scope.run.steps:
            return True
        is_waiting = self._replay.is_held(self._name) or any(
            g.is_open for g in self._scope.state.gates.values()
        )
        is_untried = self._attempts() == self._earlier_attempts
        return self._has_effect and is_untried and not (self.is_late or is_waiting)

    def _is_finishing(self) -> bool:
        call = self._scope.state.handler_call
        return call is not None and (self._scope.is_in_effect or call.result is not None)

    def _attempts(self) -> int:
        task = self._scope.run.tasks.get(self._name)
        return task.handler_call.attempts if task and task.handler_call else 0

    async def _record(self) -> None:
        await self._replay.owner.write(lambda _: [])  # waits for a write that was under way
        if not (self._scope.state.is_over or self._replay.is_stopping):
            await self._replay.record(StepAbandoned(task=self._name, has_effect=self._leaves_work_undone()))

    def _leaves_work_undone(self) -> bool:
        """Whether the step is a side effect or a review, or is cut off after a side effect of its own."""
        run, name = self._scope.run, self._name
        is_review = name in run.steps and run.steps[name].started.kind == "review"
        has_acted = any(effects_of(run, each) for each in (name, *run.descendants(name)))
        return self._has_effect or is_review or has_acted
