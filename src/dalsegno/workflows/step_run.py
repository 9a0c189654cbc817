"""One step, from the function's call to its result: recorded, or made now by the engine."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from dalsegno.engine.results import codec_of
from dalsegno.engine.signals import Ended
from dalsegno.engine.stops import raised_by
from dalsegno.engine.task import TaskRun
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import (
    BudgetExceededError,
    OutcomeUnknownError,
    ReviewTimeoutError,
    TaskExecutionError,
    ValidationError,
    WorkflowUsageError,
)
from dalsegno.journal import endings
from dalsegno.journal.events import (
    JournalEvent,
    StepAbandoned,
    StepFailed,
    StepStarted,
    TaskDrafted,
    TaskReset,
)
from dalsegno.journal.state import Phase
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import seconds
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.workflows import drift, recorded_errors
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.history import effects_of, is_replayed
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.sequencer import Release
from dalsegno.workflows.steps import StepRequest

if TYPE_CHECKING:
    from dalsegno.workflows.function_run import FunctionRun

MAX_STEPS = 100_000

_STOPS = (OutcomeUnknownError, BudgetExceededError, ReviewTimeoutError, WorkflowUsageError)


def ends_the_run(reason: BaseException) -> bool:
    """Any other failure of a step is the function's to handle."""
    return isinstance(reason, _STOPS) or not isinstance(reason, TaskExecutionError)


class StepRun:
    def __init__(self, function: FunctionRun, step: StepRequest, branch: Branch) -> None:
        self.function, self.step, self.branch = function, step, branch
        self.replay, self.run = function.replay, function.replay.run
        self.name = ""
        self._start: StepStarted | None = None  # what is left to record of its start
        self._has_ended = False  # in this execution, with a result or an error

    async def take(self) -> Any:
        """Return the step's result, or raise its error."""
        replay = self.replay
        await self._find()
        self.scope = TaskScope(self.function.execution, replace(self.step.planned, name=self.name))
        if replay.is_dry:
            await self.look()
        await self._wait_if_cancelled_before()
        if self._start or not is_replayed(self.run, self.name):
            await (self._wait_for_ever() if replay.is_dry else self._make())
        self._pass_over()
        try:
            await replay.sequencer.take_turn(self.branch, (self.name, "ended"))
        except asyncio.CancelledError:
            self._put_off_cancel()
        return await self._outcome()

    # Which step is it?

    async def _find(self) -> None:
        replay, history, step = self.replay, self.replay.history, self.step
        self.branch.counts[self.function.parent, step.signature] += step.key is None
        start = StepStarted(
            task="",
            kind=step.kind,
            subject=step.subject,
            signature=step.signature,
            parent=self.function.parent,
            key=step.key,
            branch=self.branch.path,
            count=self.branch.counts[self.function.parent, step.signature],
            arguments=step.arguments,
        )
        if name := history.find(start) or await self._find_moved(start):
            self.name = name
            history.reach(name)
            replay.sequencer.mark_passed([(name, "started")])
            if self.run.steps[name].started.signature != step.signature and await self._starts_over():
                self._start = replace(start, task=name)
            return
        if replay.is_dry:
            await self._wait_for_ever()
        if history.size >= MAX_STEPS:
            await self._stop(
                self.function.misuse(
                    f"It has taken {MAX_STEPS:,} steps, which is the limit. For many items, use map."
                )
            )
        self.name = history.new_name(self.function.parent, step.planned.name)
        self._start = replace(start, task=self.name, replaces=history.find_replaced(start))

    async def _find_moved(self, start: StepStarted) -> str | None:
        """An equal step of another branch is this one only if nothing else can come for it."""
        history, branch = self.replay.history, self.branch
        release = await self.replay.sequencer.hold(
            branch, lambda: not history.find_moved(start, branch), is_optional=True
        )
        return history.find_moved(start, branch) if release is Release.BLOCKED else None

    async def _starts_over(self) -> bool:
        """What becomes of a keyed step whose arguments have changed."""
        step, was, is_over = self.step, self.run.steps[self.name].started, self.run.tasks[self.name].is_over
        has_acted = bool(effects_of(self.run, self.name))
        would_act = step.planned.handler is not None and step.planned.handler.has_effect
        if (has_acted and (was.kind == "call" or was.kind != step.kind)) or (would_act and is_over):
            if not self.replay.is_dry:
                await self._stop(drift.changed_effect_error(self.run, self.name, step))
            return False
        if was.kind != step.kind:
            return not self.replay.is_dry
        return not self.replay.is_dry and (
            step.kind == "review" or not (is_over or has_acted or step.kind == "run")
        )

    def _pass_over(self) -> None:
        """The replay has no need to enter a child whose outcome is on record."""
        covered = self.replay.history.reach(self.name, with_descendants=True)
        self.replay.sequencer.mark_passed((name, at) for name in covered[1:] for at in ("started", "ended"))

    async def look(self) -> None:
        """In a dry replay: keep the step's code."""
        self.replay.found[self.name] = self.scope
        await self.look_inside()
        if self.replay.history.is_exhausted:
            await self._stop(asyncio.CancelledError())

    async def look_inside(self) -> None:
        """Only a child has steps of its own."""

    # Making it

    async def _wait_if_cancelled_before(self) -> None:
        """The function cancelled this step and went on. It takes the same path only if it does so again."""
        if self._start or not self.run.steps[self.name].awaits_cancel:
            return
        planned, descendants = self.step.planned, self.run.descendants(self.name)
        self.replay.sequencer.mark_passed((name, at) for name in descendants for at in ("started", "ended"))
        timeout = planned.task.timeout or (planned.handler.timeout if planned.handler else DEFAULT_TIMEOUT)
        self._pay_owed_cancel()
        try:
            with self.replay.busy():
                await asyncio.sleep(seconds(timeout))
        except asyncio.CancelledError:
            self._pass_over()
            if not is_replayed(self.run, self.name):
                raise
            self._put_off_cancel()

    async def _make(self) -> None:
        inside = InsideStep(self.name, self.branch)
        work = self.replay.start(self._work(inside), self.scope, inside)
        self.function.effects_under_way.update([work] if self.step.has_effect else [])
        work.add_done_callback(self.function.effects_under_way.discard)
        self._pay_owed_cancel()
        try:
            await asyncio.wait([work])
        except asyncio.CancelledError:
            if self.replay.is_stopping or not await self._abandon(work):
                raise
            self._put_off_cancel()
        if not self._has_ended:
            await self.replay.halt()

    async def _work(self, inside: InsideStep) -> None:
        """Runs outside the function's own tasks, so that no cancel of theirs cuts a side effect short."""
        reason = await raised_by(self._open_and_run())
        if inside.misuse and isinstance(reason, TaskExecutionError) and not ends_the_run(reason):
            reason = inside.misuse
        if isinstance(reason, ValidationError) and not isinstance(reason, TaskExecutionError):
            reason = self.function.misuse(*reason.problems)
        if isinstance(reason, TaskExecutionError) and not ends_the_run(reason):
            failed = StepFailed(task=self.name, error=recorded_errors.to_data(reason))
            reason = await raised_by(self.replay.record(failed))
        if reason:
            self.replay.stop(reason)
        self._has_ended = reason is None

    async def _open_and_run(self) -> None:
        self._start = self._start and self.replay.with_setbacks(self._start, self.branch)
        with self.replay.busy():
            await self.replay.check_models(self.step.models, self.function.execution)
            await self.replay.record(*self._opening())
        await self.run_task()

    def _opening(self) -> Iterator[JournalEvent]:
        """The step's first commit. It starts the task too, unless that has a condition to check first."""
        planned = self.scope.planned
        if self._start:
            if self.name in self.run.steps:
                yield TaskReset(task=self.name, new_keys=True)
            yield replace(self._start, tasks=self.task_names)
        elif self.scope.state.phase is not Phase.UNSTARTED:
            return
        if not (planned.task.only_if or planned.task.input_guardrails):
            yield planned.start()
        if self.step.kind == "review":
            yield TaskDrafted(task=self.name, text=self.step.text or "")

    @property
    def task_names(self) -> tuple[str, ...]:
        """Only a child that is an ensemble has tasks of its own."""
        return ()

    async def run_task(self) -> None:
        with self.replay.busy():
            await TaskRun(self.scope).run()

    # Cancels

    async def _abandon(self, work: asyncio.Task[None]) -> bool:
        """Stop the step, after any side effect in flight. Return whether it has ended all the same."""
        self.scope.is_interrupted = True
        self.replay.cancelled[self.name] = None
        leaving = self.replay.start(self._leave(work), self.scope, InsideStep(self.name, self.branch))
        while not (leaving.done() or self.replay.has_ended):
            with suppress(asyncio.CancelledError):  # some libraries cancel again at every turn
                await asyncio.wait([leaving])
        return self._has_ended

    def _must_finish(self) -> bool:
        call = self.scope.state.handler_call if self.name in self.run.steps else None
        return call is not None and (self.scope.is_in_effect or call.result is not None)

    async def _leave(self, work: asyncio.Task[None]) -> None:
        while not work.done() and (self.name not in self.run.steps or self._must_finish()):
            await asyncio.wait([work], timeout=0.02)
        work.cancel()
        await asyncio.wait([work])
        if reason := await raised_by(self._record_abandonment()):
            self.replay.stop(reason)

    async def _record_abandonment(self) -> None:
        await self.replay.owner.write(lambda _: [])  # waits for a write that was under way
        self._has_ended |= self.run.tasks[self.name].is_over
        if not (self._has_ended or self.replay.is_stopping):
            await self.replay.record(StepAbandoned(task=self.name))

    def _put_off_cancel(self) -> None:
        """The step's outcome is on record, so the function gets it. The cancel falls on its next step."""
        if self.replay.is_stopping:
            raise asyncio.CancelledError
        self.branch.owes_cancel, self.replay.cancelled[self.name] = self.name, None

    def _pay_owed_cancel(self) -> None:
        task, earlier, self.branch.owes_cancel = asyncio.current_task(), self.branch.owes_cancel, ""
        if earlier and task and task.cancelling():
            task.uncancel()
            task.cancel()
        else:  # the `timeout` block that sent the cancel has been left, so it changed nothing
            self.replay.cancelled.pop(earlier, None)

    # Its outcome

    async def _outcome(self) -> Any:
        state, recorded = self.run.tasks[self.name], self.run.steps[self.name]
        if self.replay.is_stopping:
            await self.replay.halt()
        if state.stops_dependants:
            await self._stop(Ended(lambda run: endings.rejected(run, [self.name])))
        if recorded.error and not state.is_over:
            if not recorded.is_followed:
                self.replay.note_failure(self.name, self.branch)
            raise recorded_errors.from_data(recorded.error)
        try:
            return self.result()
        except SchemaError as error:
            problem = str(error)
        return await self._stop(drift.changed_type_error(self.run, self.name, problem))

    def result(self) -> Any:
        """`None` for a task that has no output. Raises `SchemaError` if its type has changed."""
        draft = self.run.tasks[self.name].draft
        if draft is None or draft.no_result:
            return None
        if self.step.kind == "review":
            return draft.raw if draft.raw or self.step.text is not None else None
        is_text = self.step.kind == "ask" and not self.step.planned.output
        codec = None if is_text else codec_of(self.run, self.scope.planned, draft.call)
        return codec.load(draft.parsed) if codec else draft.raw

    async def _stop(self, reason: BaseException) -> Any:
        if not (self.replay.is_stopping and isinstance(reason, WorkflowUsageError)):
            self.replay.stop(reason)
        await self.replay.halt()

    async def _wait_for_ever(self) -> None:
        await self.replay.sequencer.hold(self.branch, lambda: False, is_optional=False)
