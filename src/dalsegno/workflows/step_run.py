"""One step, from the function's call to its result: recorded, or made now by the engine."""

from __future__ import annotations

import asyncio
from collections.abc import Iterator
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
from dalsegno.failures.secrets import collect_secrets, keep_hiding
from dalsegno.journal import endings
from dalsegno.journal.events import (
    JournalEvent,
    StepFailed,
    TaskDrafted,
    TaskReset,
)
from dalsegno.journal.state import Phase
from dalsegno.runtime.records import with_fields
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.workflows import drift
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.cancels import Cancellable
from dalsegno.workflows.history import is_cancelled_again, is_replayed
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.recorded_errors import error_from_data, error_to_data
from dalsegno.workflows.replay import RetryWithheld
from dalsegno.workflows.sequencer import Concession, end_of
from dalsegno.workflows.step_lookup import look_up
from dalsegno.workflows.steps import StepRequest

if TYPE_CHECKING:
    from dalsegno.workflows.function_run import FunctionRun

_STOPS = (OutcomeUnknownError, BudgetExceededError, ReviewTimeoutError, WorkflowUsageError)


def ends_the_run(reason: BaseException) -> bool:
    """Any other failure of a step is the function's to handle."""
    return isinstance(reason, _STOPS) or not isinstance(reason, TaskExecutionError)


class StepRun:
    def __init__(self, function: FunctionRun, step: StepRequest, branch: Branch) -> None:
        self.function, self.step, self.branch = function, step, branch
        self.replay, self.run = function.replay, function.replay.run
        self._has_ended = False  # in this execution, with a result or an error
        self._scope: TaskScope | None = None
        self._cancellable: Cancellable | None = None

    async def take(self) -> Any:
        """Return the step's result, or raise its error."""
        self._secrets = tuple(collect_secrets(self.step.arguments, self.step.secrets))
        self.name, self._start = await look_up(self.function, self.step, self.branch)
        self.on_found()
        try:
            if self.replay.is_dry:
                await self._look()
            if not self._start and is_cancelled_again(self.run, self.name):
                await self._await_cancel()
            if self._start or not is_replayed(self.run, self.name):
                await (self._wait_unmade() if self.replay.is_dry else self._make())
            self._pass_over()
            try:
                await self.replay.take_turn(self.branch, self.name)
            except asyncio.CancelledError:
                await self._await_turn()
                self._cancels.put_off()
            return await self._outcome()
        except (TaskExecutionError, asyncio.CancelledError):
            self.replay.setbacks.note_unfinished(self.name, self.step, self.branch)
            raise

    def on_found(self) -> None:
        """The step has its name, and has not been waited for."""

    @property
    def scope(self) -> TaskScope:
        if self._scope is None:
            self._scope = TaskScope(self.function.execution, with_fields(self.step.planned, name=self.name))
        return self._scope

    @property
    def _cancels(self) -> Cancellable:
        if self._cancellable is None:
            self._cancellable = Cancellable(self.replay, self.scope, self.branch)
        return self._cancellable

    # Replaying it

    def _pass_over(self) -> None:
        """The replay has no need to enter a child whose outcome is on record."""
        if self.name in self.run.children:
            _, *inner = self.replay.history.reach(self.name, with_descendants=True)
            self.replay.sequencer.pass_over(inner)

    async def _await_cancel(self) -> None:
        """The function cancelled this step and went on. It takes the same path only if it does so again."""
        inner = self.run.descendants(self.name)
        self.replay.sequencer.pass_over(inner)
        try:
            await self._cancels.await_repeat()
        except asyncio.CancelledError:
            self._pass_over()
            if not is_replayed(self.run, self.name):
                await self._await_turn()
                raise
            self._cancels.put_off()
        else:
            if not is_replayed(self.run, self.name):  # it is made after all, so nothing is to wait for it
                self.replay.sequencer.mark_passed([end_of(self.name)])
        if self.replay.is_stopping:
            await self.replay.halt()

    async def _await_turn(self) -> None:
        await self._cancels.await_turn(lambda: self.function.is_closed)

    async def _look(self) -> None:
        """In a dry replay, keep the step's code."""
        self.replay.found[self.name] = self.scope
        await self.look_inside()
        if self.replay.history.is_exhausted:
            await self.replay.stop_here(asyncio.CancelledError())

    async def look_inside(self) -> None:
        """Only a child has steps of its own."""

    async def _wait_unmade(self) -> None:
        """A dry replay makes no step. It raises a recorded error once nothing else can go on."""
        offer = Concession.RETRY if self.run.steps[self.name].error else None
        await self.replay.sequencer.hold(self.branch, lambda: False, concession=lambda _: offer)

    # Making it

    async def _make(self) -> None:
        self.scope.is_interrupted = self._cancels.is_late
        inside = InsideStep(self.name, self.branch, self.function, self.scope)
        self.scope.left_undone = inside.left_undone
        at_rest = self.replay.loop.create_future()  # a turn of the loop sooner than the task's own callbacks
        work = self.replay.start(self._work(inside, at_rest), self.scope, inside)
        if self.step.has_effect:
            self.function.effects_under_way.add(work)
        self.replay.setbacks.note_under_way(self.name, self.step, self.branch, work)
        try:
            await at_rest
        except asyncio.CancelledError:
            if self.replay.is_stopping:
                raise
            await self._cancels.abandon(work)
            if not (self.scope.state.is_over or (self._has_ended and self.step.declares_effect)):
                await self._await_turn()
                raise  # also if it failed at that very moment, or a replay would race the two again
            self._cancels.put_off()
        else:
            if not self._has_ended:
                await self.replay.halt()
            self.replay.sequencer.has_made_good |= inside.is_retry and self.scope.state.is_over
        finally:
            self.replay.setbacks.note_at_rest(self.name, self.step)

    async def _work(self, inside: InsideStep, at_rest: asyncio.Future[None]) -> None:
        """Runs outside the function's own tasks, so that no cancel of theirs cuts a side effect short."""
        recorded = None if self._start else self.run.steps[self.name]
        inside.is_retry = bool(recorded and recorded.error and not (recorded.is_followed or self.step.child))
        try:
            reason = await raised_by(self._open_and_run())
            if isinstance(reason, RetryWithheld) and recorded and recorded.error:
                is_on_record = self.run.steps[self.name].error is not None
                reason = None if is_on_record else error_from_data(recorded.error)
            if reason := await raised_by(self._record_outcome(reason, inside)):
                self.replay.stop(reason)
            self._has_ended = reason is None
        finally:
            self.function.effects_under_way.discard(asyncio.current_task(self.replay.loop))
            if not at_rest.done():
                at_rest.set_result(None)

    async def _record_outcome(self, reason: BaseException | None, inside: InsideStep) -> None:
        """Record an error that is the function's to handle, and raise any other."""
        if reason is None:
            if undone := inside.left_undone():
                await self.replay.record(*undone)
        elif inside.misuse and not ends_the_run(reason):
            raise self.function.misuse(*inside.misuse.problems)
        elif isinstance(reason, TaskExecutionError) and not ends_the_run(reason):
            await self.replay.record(StepFailed(task=self.name, error=error_to_data(reason)))
        elif isinstance(reason, ValidationError) and not isinstance(reason, TaskExecutionError):
            raise self.function.misuse(*reason.problems)
        else:
            raise reason

    async def _open_and_run(self) -> None:
        self._start = self._start and self.replay.setbacks.followed_by(self._start, self.step, self.branch)
        with self.replay.busy:
            async with self.replay.starting:
                if self.step.models:
                    await self.replay.check_models(self.step.models, self.function.execution)
                record = (
                    self.function.execution.record_start if self._is_plain_start() else self.replay.record
                )
                await record(*self._opening())
        await self.run_task()

    def _is_plain_start(self) -> bool:
        """Whether a replay would take the same path if a crash lost this step's start."""
        start = self._start
        if not start or self.name in self.run.steps or self.replay.has_new_times:
            return False
        tells_more = start.follows or start.follows_cancelled or start.retries or start.replaces
        return start.kind in ("ask", "call", "model") and not tells_more

    def _opening(self) -> Iterator[JournalEvent]:
        """The step's first commit. It starts the task too, unless that has a condition to check first."""
        planned = self.scope.planned
        if self._start:
            if self.name in self.run.steps:
                yield TaskReset(task=self.name, new_keys=True)
            yield replace(self._start, tasks=self.task_names) if self.task_names else self._start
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
        with self.replay.busy:
            await TaskRun(self.scope).run()

    # Its outcome

    async def _outcome(self) -> Any:
        state, recorded = self.run.tasks[self.name], self.run.steps[self.name]
        if self.replay.is_stopping:
            await self.replay.halt()
        if state.stops_dependants:
            await self.replay.stop_here(Ended(lambda run: endings.rejected(run, [self.name])))
        if recorded.error and not state.is_over:
            self.replay.setbacks.note_failure(self.name, self.branch)
            raise error_from_data(recorded.error)
        if state.draft:
            collect_secrets(state.draft.parsed)
            keep_hiding([state.draft.raw], self._secrets)  # a result may quote its call's secret
        try:
            return self.result()
        except SchemaError as error:
            mismatch = drift.changed_type_error(self.run, self.name, error)
        return await self.replay.stop_here(mismatch)

    def result(self) -> Any:
        """`None` for a task that has no output. Raises `SchemaError` if its type has changed."""
        draft = self.run.tasks[self.name].draft
        if draft is None or draft.no_result:
            return None
        if self.step.kind == "review":
            return draft.raw if draft.raw or self.step.text is not None else None
        is_text = self.step.kind == "ask" and not self.step.planned.output
        codec = None if is_text else codec_of(self.run, self.scope.planned, draft.call)
        return codec.restore(draft.parsed, draft.details) if codec else draft.raw
