"""A workflow as the runner sees it: its definition, what a resume may change, and its output."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from dalsegno.engine import changes, results, rollback
from dalsegno.engine.dispatcher import log
from dalsegno.engine.gates import ending_at, record_expiries
from dalsegno.engine.program import Program, Reconciliation, ResumeOptions
from dalsegno.engine.task_scope import Execution, TaskScope
from dalsegno.errors import (
    RunMismatchError,
    TaskExecutionError,
)
from dalsegno.journal.events import EffectWaived, JournalEvent, TaskReset
from dalsegno.journal.state import RunState
from dalsegno.models import Model
from dalsegno.outputs import EnsembleOutput
from dalsegno.spec.data import digest, json_data
from dalsegno.spec.definition import Definition
from dalsegno.spec.details import with_details, without_details
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.validation import Validator
from dalsegno.workflows.function import Function
from dalsegno.workflows.function_run import FunctionRun
from dalsegno.workflows.history import effects_of
from dalsegno.workflows.replay import Replay
from dalsegno.workflows.supervision import record_ending, supervise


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
        data = self.function.as_data(inputs, keep_scale=True) if isinstance(inputs, Mapping) else inputs
        return with_details(super().accept(data), inputs)

    def identity(self, inputs: Mapping[str, Any], accepted: dict[str, Any]) -> Any:
        return json_data(self.function.as_data(inputs, keep_scale=False), "inputs")

    def are_same_inputs(self, one: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        one, other = without_details(one), without_details(other)
        return one.keys() == other.keys() and all(
            digest(one[name]) == digest(other[name])
            or self.function.reads_alike(name, one[name], other[name])
            for name in one
        )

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
            if options.retry_failed:
                log.warning("Run %r has completed, so none of its steps is tried again.", run.run_id)
            return None
        self.check_inputs(run.start.inputs)
        effects = {call.id: call for name in run.order for call in effects_of(run, name)}
        events: list[JournalEvent] = []
        for call_id in options.waive:
            if call_id in effects or (run.ending and call_id in run.ending.unreached_calls):
                events.append(EffectWaived(task=run.calls[call_id].task, call=call_id))
            elif not (call_id in run.calls and run.calls[call_id].is_waived):
                raise RunMismatchError(
                    f"Run {run.run_id!r} has no side effect {call_id!r} to waive. "
                    f"It has: {', '.join(effects) or 'none'}."
                )
        for name in run.order:
            if is_redone:
                changes.check_redo(name, effects_of(run, name), options)
            is_rejected_reply = name in run.steps and run.steps[name].error and run.tasks[name].is_over
            if (
                is_redone
                or is_rejected_reply
                or (options.retry_failed and run.tasks[name].stops_dependants and not effects_of(run, name))
            ):
                events.append(TaskReset(task=name, new_keys=is_redone))
        return Reconciliation(events)

    async def execute(self, execution: Execution) -> TaskExecutionError | None:
        replay = Replay(execution)
        function = FunctionRun(self.function, replay, replace(execution, guard=replay))
        await record_expiries(execution.owner)
        for gate in replay.run.gates.values():
            if ending := ending_at(gate):
                if isinstance(ending, TaskExecutionError):
                    ending.task_name = gate.request.task
                replay.stop(ending)
        result = None if replay.stops else await supervise(replay, execution, function.run)
        return await record_ending(replay, function, result)

    def run_output(self, run: RunState) -> EnsembleOutput:
        is_stale = run.is_complete and bool(self.changed_parts(run))
        output = results.typed_run_output(run, {}, is_stale=is_stale)
        if not (run.is_complete and run.returned):
            return output
        try:
            return replace(output, parsed=self.function.returns.restore(output.parsed, run.returned.details))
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
            await supervise(replay, execution, FunctionRun(self.function, replay, execution).look)
        return replay.found
