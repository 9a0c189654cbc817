"""A pipeline whose tasks are fakes. An ensemble's are all made at once, and a workflow's as it takes them."""

import asyncio
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dalsegno.engine.program import Program
from dalsegno.engine.task_list import TaskList
from dalsegno.ensemble import Ensemble
from dalsegno.files.references import FileTable
from dalsegno.journal.events import TaskStarted
from dalsegno.outputs import Action, ReviewRequest
from dalsegno.pipeline import Pipeline
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import current_clock
from dalsegno.spec.context import Context
from dalsegno.spec.interception import interceptor
from dalsegno.spec.plan import PlannedTask
from dalsegno.spec.review import Decision
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.testing.drills.fake_workflows import fake_workflow
from dalsegno.testing.drills.fakes import Fakes, FindTask
from dalsegno.testing.drills.injection import NotRecorded, current_trial
from dalsegno.testing.drills.recording import Recording
from dalsegno.testing.drills.virtual_time import HEAD_START
from dalsegno.workflows.external import ModelCall
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.recorded_errors import error_from_data
from dalsegno.workflows.steps import StepRequest
from dalsegno.workflows.workflow import Workflow


def fake_program(pipeline: Pipeline, recording: Recording, *, real_deps: bool) -> Program:
    if isinstance(pipeline, Workflow):
        return fake_workflow(pipeline, _DrilledSteps(recording), real_deps=real_deps).program
    assert isinstance(pipeline, Ensemble)
    fakes = Fakes(keeps_types=False)
    kept = {
        name: _with_recorded_files(each, recording)
        for name, each in pipeline.plan.tasks.items()
        if recording.add_task(name, each)
    }
    tasks = {
        name: replace(fakes.task(each, partial(str, name)), after=tuple(n for n in each.after if n in kept))
        for name, each in kept.items()
    }
    return TaskList(replace(pipeline.plan, tasks=tasks, resolved_agents=[]))


def _with_recorded_files(planned: PlannedTask, recording: Recording) -> PlannedTask:
    """Leave out the inputs that the task takes files from now, but that had none in the run."""
    inputs, table = recording.run.start.inputs, FileTable(recording.files)
    names = [each for each in planned.task.files if isinstance(each, str)]
    new = [name for name in names if inputs.get(name) != [] and not table.files_in(inputs.get(name))]
    for name in new:
        recording.notes[f"Task {planned.name!r} was drilled without {name!r}: the run had no such file."] = (
            None
        )
    files = [each for each in planned.task.files if each not in new]
    return replace(planned, task=replace(planned.task, files=files)) if new else planned


async def recorded_decision(request: ReviewRequest) -> Decision:
    """The reviewer of a trial. Only `flow.review` asks it, since fakes have no reviews."""
    trial = current_trial.get()
    if name := trial.matcher.recorded_name(request.task_name, trial.store.rows):
        task = trial.recording.run.tasks[name]
        decisions = [gate.decision.action for gate in task.gates.values() if gate.decision]
        if task.draft and Action.EDIT in decisions:
            return Decision.edit(task.draft.raw)
    return Decision.approve()


class _DrilledSteps:
    """Gives each step of a workflow a fake task."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._fakes = recording, Fakes(keeps_types=True)

    def step(self, step: StepRequest) -> PlannedTask:
        return self._task(step.planned, _find_step)

    def child_task(self, planned: PlannedTask) -> PlannedTask:
        return self._task(planned, partial(_find_step, f"/{planned.name}"))

    def model_call(self, call: ModelCall) -> ModelCall:
        self._recording.external_models[call.agent] = call.models
        return self._fakes.model_call(call, _find_step)

    def _task(self, planned: PlannedTask, find: FindTask) -> PlannedTask:
        fake = self._fakes.task(planned, find)
        task = replace(fake.task, only_if=partial(_has_result, planned, find))
        return _StepTask(**{**vars(fake), "task": task}, find=find)


@dataclass(frozen=True, kw_only=True)
class _StepTask(PlannedTask):
    """If the step failed in the run, it raises that error as it starts, and the function catches it again."""

    find: FindTask

    def start(self) -> TaskStarted:
        if error := _recorded_error(self.find()):
            raise error_from_data(error)
        return super().start()


def _find_step(suffix: str = "") -> str:
    """The recorded name of the step that is running. With a `suffix`, that of a task of its ensemble."""
    trial, inside = current_trial.get(), interceptor.get()
    assert isinstance(inside, InsideStep)
    assert inside.scope
    step = trial.matcher.recorded_name(inside.name, trial.store.rows, inside.scope.run.steps[inside.name])
    if step is None or (suffix and step + suffix not in trial.recording.run.children[step]):
        raise NotRecorded(inside.name + suffix)
    trial.task_names.setdefault(step + suffix, inside.name + suffix)
    return step + suffix


def _recorded_error(name: str) -> dict[str, Any] | None:
    """The error that a step ended with. For a task of a child ensemble, that is the child's."""
    run = current_trial.get().recording.run
    if run.tasks[name].is_over or not (name in run.steps or run.tasks[name].last_failure):
        return None
    step = name if name in run.steps else next(step for step in run.steps if name in run.children[step])
    return run.steps[step].error


async def _has_result(planned: PlannedTask, find: FindTask, _: Context) -> bool:
    """The `only_if` of a fake step. It skips one that gave `None` in the run, having no result."""
    trial, name = current_trial.get(), find()
    recording, run = trial.recording, trial.recording.run
    if _recorded_error(name):
        recording.note_not_drilled(name, "it failed in the run, and fails in every trial")
        return True
    if not run.tasks[name].is_over:
        recording.note_not_drilled(name, "the workflow cancelled it in the run")
        await asyncio.sleep(HEAD_START)
        await current_clock().sleep(run.updated_at - run.started_at + DEFAULT_TIMEOUT)
        raise NotRecorded(name)
    if planned.output and (draft := run.tasks[name].draft) and name in trial.matcher.changed:
        try:
            planned.output.load(draft.parsed)
        except SchemaError:
            raise NotRecorded(name) from None
    return recording.add_task(name, planned)
