"""An ensemble's program: a fixed list of tasks."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from dalsegno.engine import changes, results, rollback, stops
from dalsegno.engine.program import Program, Reconciliation, ResumeOptions
from dalsegno.engine.scheduler import Scheduler
from dalsegno.engine.task_scope import Execution, TaskScope
from dalsegno.errors import RunMismatchError, TaskExecutionError
from dalsegno.journal.events import JournalEvent, RunParked
from dalsegno.journal.state import Call, RunState
from dalsegno.models import Model
from dalsegno.outputs import EnsembleOutput
from dalsegno.spec.definition import Definition, prompts
from dalsegno.spec.plan import UNNAMED, Plan
from dalsegno.spec.tools import AnyTool
from dalsegno.validation import Validator


class TaskList(Program):
    def __init__(self, plan: Plan) -> None:
        self.plan, self.name = plan, plan.name

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(self.plan.tasks)

    @property
    def input_names(self) -> list[str]:
        return self.plan.inputs

    @property
    def models(self) -> list[Model]:
        return self.plan.models

    @property
    def definition(self) -> Definition:
        return self.plan.definition

    def check_inputs(self, inputs: Mapping[str, Any]) -> None:
        self.plan.check_inputs(inputs)

    def check_options(self, options: ResumeOptions, problems: Validator) -> None:
        is_known = options.from_task is None or options.from_task in self.plan.tasks
        problems.expect(is_known, "from_task", options.from_task, f"one of {list(self.plan.tasks)}")
        if options.waive:
            problems.add("waive is for a workflow. To redo an ensemble's task, use from_task.")

    def changed_parts(self, run: RunState) -> list[str]:
        by_task = changes.changed_parts(run, self.plan)
        return list(dict.fromkeys(part for parts in by_task.values() for part in parts))

    def mismatch_reason(self, run: RunState) -> str | None:
        if set(run.order) != self.plan.tasks.keys():
            return f"the tasks {', '.join(run.order)}, and this worker has {', '.join(self.plan.tasks)}"
        if self.name == UNNAMED and run.definition and prompts(run.definition) != prompts(self.definition):
            return "other prompts than this worker's, and neither pipeline has a name"
        return None

    def reconcile(self, run: RunState, options: ResumeOptions) -> Reconciliation | None:
        found = changes.reconcile(run, self.plan, options, list(run.tasks))
        is_redone = options.from_task or found.events or (options.on_change and self.changed_parts(run))
        if run.is_complete and not is_redone:
            if new := next((name for name in self.plan.tasks if not run.tasks[name].is_over), None):
                raise RunMismatchError(
                    f"Run {run.run_id!r} completed before the pipeline had the task {new!r}. To run that "
                    f"too, resume with from_task={new!r}."
                )
            return None
        kept_before = [name for name in self.plan.tasks if run.tasks[name].is_kept]
        self.plan.check_inputs(run.start.inputs, [*found.kept, *kept_before])
        return found

    async def execute(self, execution: Execution) -> TaskExecutionError | None:
        scheduler, owner = Scheduler(execution, self.plan), execution.owner

        def decide(
            reasons: list[BaseException], error: TaskExecutionError | None, run: RunState
        ) -> list[JournalEvent]:
            ending = stops.ending_for(run, reasons, error)
            is_just_answered = isinstance(ending, RunParked) and scheduler.answered()
            return [] if is_just_answered else [ending]

        while True:
            reasons = await scheduler.run()
            owner.check()
            error = stops.error_among(reasons)
            await owner.write(partial(decide, reasons, error))
            if not owner.is_current:
                return error

    def run_output(self, run: RunState) -> EnsembleOutput:
        is_stale = changes.stale_tasks(run, self.plan) or (run.is_complete and self.changed_parts(run))
        return results.typed_run_output(run, self.plan.tasks, is_stale=bool(is_stale))

    def check_rollback(self, run: RunState) -> None:
        def tool_of(call: Call) -> AnyTool | None:
            return results.tool_of(run, self.plan.tasks.get(call.task), call)

        doubtful = [call for call in run.in_doubt if rollback.may_need_undo(call, tool_of(call))]
        if doubtful and not run.rolled_back:
            raise rollback.unsettled_error(doubtful, self.run_output(run))
        for call in run.finished_calls.values():
            if call.intent and tool_of(call) is None:
                raise RunMismatchError(
                    f"Task {call.task!r} called {call.tool!r}, which the pipeline no longer has, so "
                    "its undo can't be found. Put it back."
                )

    async def find_tasks(self, execution: Execution) -> Mapping[str, TaskScope]:
        tasks = self.plan.tasks
        return {name: TaskScope(execution, planned, tasks) for name, planned in tasks.items()}
