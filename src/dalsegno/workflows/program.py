"""A workflow's program: call its function, watch over it, and record how the run ends."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dalsegno.engine import changes, results, rollback, stops
from dalsegno.engine.gates import ending_at
from dalsegno.engine.meters import running
from dalsegno.engine.program import Program, Reconciliation, ResumeOptions
from dalsegno.engine.signals import Ended, Parked
from dalsegno.engine.task_scope import Execution, TaskScope
from dalsegno.errors import (
    OutcomeUnknownError,
    RunMismatchError,
    StoreError,
    TaskExecutionError,
    WorkflowError,
)
from dalsegno.journal import decisions, endings
from dalsegno.journal.events import EffectWaived, JournalEvent, RunFinished, RunRaised, RunReturned, TaskReset
from dalsegno.journal.state import RunState
from dalsegno.models import Model
from dalsegno.outputs import EnsembleOutput, ExitReason
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import AT_ONCE
from dalsegno.spec.definition import Definition
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.validation import Validator
from dalsegno.workflows import drift
from dalsegno.workflows.branches import watching_tasks
from dalsegno.workflows.function import Function
from dalsegno.workflows.function_run import FunctionRun
from dalsegno.workflows.history import effects_of
from dalsegno.workflows.replay import Replay


class WorkflowProgram(Program):
    is_workflow = True

    def __init__(self, function: Function, version: str | int | None) -> None:
        self.function, self.name, self._version = function, function.name, version

    @property
    def task_names(self) -> tuple[str, ...]:
        return ()

    @property
    def input_names(self) -> list[str]:
        return self.function.names

    @property
    def models(self) -> list[Model]:
        return [model for agent in self.function.agents for model in self.function.substitute(agent).models]

    @property
    def definition(self) -> Definition:
        return {"version": self._version}

    def accept(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return super().accept(self.function.as_data(inputs) if isinstance(inputs, Mapping) else inputs)

    def check_inputs(self, inputs: Mapping[str, Any]) -> None:
        self.function.values(inputs)

    def check_options(self, options: ResumeOptions, problems: Validator) -> None:
        if options.from_task:
            problems.add("from_task is for an ensemble. To take a workflow's step again, give it a new key.")
        for call_id in problems.items("waive", options.waive):
            problems.text("a call's id in waive", call_id)

    def changed_parts(self, run: RunState) -> list[str]:
        recorded = (run.definition or {}).get("version")
        return [] if recorded == self._version else [f"the version, from {recorded!r} to {self._version!r}"]

    def mismatch_reason(self, run: RunState) -> str | None:
        recorded = (run.definition or {}).get("version")
        return (
            f"the version {recorded!r}, and this worker has {self._version!r}"
            if self.changed_parts(run)
            else None
        )

    def reconcile(self, run: RunState, options: ResumeOptions) -> Reconciliation | None:
        is_redone = options.on_change == "redo" and bool(self.changed_parts(run))
        if run.is_complete and not is_redone:
            return None
        self.check_inputs(run.start.inputs)
        effects = {call.id: call for name in run.order for call in effects_of(run, name)}
        events: list[JournalEvent] = []
        for call_id in options.waive:
            if call_id in effects:
                events.append(EffectWaived(task=effects[call_id].task, call=call_id))
            elif not (call_id in run.calls and run.calls[call_id].is_waived):
                raise RunMismatchError(
                    f"Run {run.run_id!r} has no side effect {call_id!r} to waive. "
                    f"It has: {', '.join(effects) or 'none'}."
                )
        for name in run.order:
            if is_redone:
                changes.check_redo(name, effects_of(run, name), options)
            if is_redone or (
                options.retry_failed and run.tasks[name].stops_dependants and not effects_of(run, name)
            ):
                events.append(TaskReset(task=name, new_keys=is_redone))
        return Reconciliation(events)

    async def execute(self, execution: Execution) -> TaskExecutionError | None:
        replay = Replay(execution)
        function = FunctionRun(self.function, replay, replace(execution, guard=replay))
        await execution.owner.write(lambda run: decisions.expiries(run, current_clock().now()))
        for gate in replay.run.gates.values():
            if ending := ending_at(gate):
                if isinstance(ending, TaskExecutionError):
                    ending.task_name = gate.request.task
                replay.stop(ending)
        result = None if replay.stops else await _supervise(replay, execution, function.run)
        return await _end(replay, function, result)

    def run_output(self, run: RunState) -> EnsembleOutput:
        is_stale = run.is_complete and bool(self.changed_parts(run))
        output = results.typed_run_output(run, {}, is_stale=is_stale)
        try:
            return (
                replace(output, parsed=self.function.returns.load(output.parsed))
                if run.is_complete
                else output
            )
        except SchemaError as error:
            if is_stale:
                return output
            raise RunMismatchError(
                f"The recorded result of run {run.run_id!r} does not fit {self.function.returns.name} as "
                f"it is now ({error}). Restore the type, or give the workflow a new version."
            ) from None

    def check_rollback(self, run: RunState) -> None:
        if run.unsettled and not run.rolled_back:
            raise rollback.unsettled_error(run.unsettled, self.run_output(run), is_workflow=True)

    async def find_tasks(self, execution: Execution) -> Mapping[str, TaskScope]:
        replay = Replay(execution, is_dry=True)
        if not replay.history.is_exhausted:
            await _supervise(replay, execution, FunctionRun(self.function, replay, execution).look)
        return replay.found


async def _supervise(
    replay: Replay, execution: Execution, call: Callable[[], Coroutine[Any, Any, Any]]
) -> Any:
    """Run the function until it ends or the run has to stop. Then let the steps in flight come to rest."""
    returned: list[Any] = []

    async def run() -> None:
        returned.append(await call())

    message: tuple[Any, ...] = ()
    with watching_tasks(), running([meter.stopwatch for meter in execution.meters], "function"):
        function = asyncio.create_task(stops.raised_by(run()))
        function.add_done_callback(lambda _: replay.changed.set())
        try:
            await _watch(
                replay, execution, lambda: (function.done() or replay.is_stopping) and not replay.in_flight
            )
            if function.done() and (reason := function.result()):
                replay.stop(reason)
        except asyncio.CancelledError as cancellation:
            replay.stop(cancellation)
            if (message := cancellation.args) != (AT_ONCE,):
                await stops.let_effects_finish(dict(replay.running))
            raise
        finally:
            replay.has_ended = True
            left = [function, *replay.running]
            for task in left:
                task.cancel(*message)
            await asyncio.gather(*left, return_exceptions=True)
            replay.sequencer.close()
    return returned[0] if returned else None


async def _watch(replay: Replay, execution: Execution, is_over: Callable[[], bool]) -> None:
    """Wait, and meanwhile look for a cancel, the deadline, and decisions that were made elsewhere."""
    while not is_over():
        time_left = min((meter.stopwatch.left for meter in execution.meters), default=float("inf"))
        if not replay.is_stopping and replay.run.cancelled_by:
            replay.stop(Ended(lambda run: endings.cancelled(run, run.cancelled_by or "")))
        elif not replay.is_stopping and time_left <= 0:
            replay.stop(Ended(endings.out_of_time))
        else:
            await _next_change(replay, min(stops.until_next_poll(), time_left if time_left > 0 else 1))


async def _next_change(replay: Replay, timeout: float) -> None:
    replay.changed.clear()
    try:
        async with asyncio.timeout(timeout):
            await replay.changed.wait()
    except TimeoutError:
        with suppress(StoreError):  # the next write will say so, if it lasts
            await replay.owner.journal.refresh()
        for scope in replay.running.values():
            scope.wake_if_due()


async def _end(replay: Replay, function: FunctionRun, result: Any) -> TaskExecutionError | None:
    """Record the ending. What is raised here is no task's failure: changed code, a lost store or Ctrl-C."""
    owner, reasons = replay.owner, replay.stops
    owner.check()
    replay.check_withheld()
    for reason in reasons:
        if not isinstance(reason, TaskExecutionError | RunMismatchError | Parked | Ended):
            raise reason
    mismatch = next((each for each in reasons if isinstance(each, RunMismatchError)), None)
    reasons = [each for each in reasons if not isinstance(each, RunMismatchError)]
    error = stops.error_among(reasons)
    raised = [RunRaised(failure=each.failure) for each in reasons if isinstance(each, WorkflowError)]
    returned = RunReturned(result=result, unreached=tuple(replay.history.unreached("")))
    await replay.record(*(raised if replay.stops else [*function.left_undone, returned]))
    if mismatch and not isinstance(error, OutcomeUnknownError):
        cause, advice = drift.cause_and_advice(mismatch)
        await owner.write(lambda run: [endings.finished(run, ExitReason.ERROR, cause, advice, escalate=True)])
        raise mismatch
    ending = stops.ending_for(replay.run, reasons, error)
    if error and isinstance(ending, RunFinished):
        option = ", retry_failed=True" * _would_be_raised_again(replay.run, error)
        error.then = f"resume the run: {replay.run.start.pipeline}.resume({replay.run.run_id!r}{option})"
        if option:
            ending = replace(ending, next_step=f"{error.advice}, then resume the run with --retry-failed.")
    await owner.write(lambda run: [ending if error else stops.ending_for(run, reasons, None)])
    return error


def _would_be_raised_again(run: RunState, error: TaskExecutionError) -> bool:
    """Whether the function took a step after this error, as a `finally` block may."""
    names = {each.task_name for each in (error, *getattr(error, "errors", ()))}
    return any(
        step.error and step.is_followed and step.error["task_name"] in names for step in run.steps.values()
    )
