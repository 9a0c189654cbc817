"""Run one trial on the real engine, and judge it by how the engine ends."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, cast

from dalsegno.engine.meters import Meter
from dalsegno.engine.program import Program, ResumeOptions
from dalsegno.engine.runner import Runner
from dalsegno.engine.task_list import TaskList
from dalsegno.errors import BudgetExceededError, RunMismatchError, TaskExecutionError
from dalsegno.journal.codec import EventRow, decode_event
from dalsegno.journal.fold import apply
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Store
from dalsegno.models import Model
from dalsegno.outputs import EnsembleOutput, Usage
from dalsegno.pipeline import Pipeline
from dalsegno.recovery import Recovery
from dalsegno.spec.budget import Budget
from dalsegno.testing.drills.fake_pipelines import fake_program, recorded_decision
from dalsegno.testing.drills.faults import Crash, Fault
from dalsegno.testing.drills.injection import NotRecorded, TrialState, current_trial
from dalsegno.testing.drills.recording import Callee, RecordedCall, Recording
from dalsegno.testing.drills.report import Trial, Verdict
from dalsegno.testing.drills.stores import ScratchStore
from dalsegno.testing.drills.virtual_time import VirtualClock

_MODEL_CARRIES_ON = "A model that is told of a tool's failure carries on as it did in the run."
_OTHERS_COPE = "Later tasks cope with the missing output of {!r}."
_SAME_RESULTS = "A step whose prompt or arguments change after the fault returns what it did in the run."
_REST_WORKS = "The step {!r} has no recording. It works, and so does all that follows it."

# A drill's failures are not the application's, so they stay out of its log and its alerts.
logging.getLogger("dalsegno").addFilter(lambda _: current_trial.get(None) is None)


@dataclass(frozen=True)
class Ending:
    """How one start or resume came out. There is no `output` if `error` is not a task's."""

    run_id: str
    rows: Sequence[EventRow]
    output: EnsembleOutput | None
    error: BaseException | None
    seconds: float

    @property
    def stopped_by(self) -> str | None:
        if self.error is None:
            return None if self.output and self.output.is_complete else "deadline"
        if isinstance(self.error, NotRecorded):
            return None
        return "crash" if isinstance(self.error, Crash) else type(self.error).__name__

    @cached_property
    def run(self) -> RunState:
        run = RunState(self.run_id)
        for row in self.rows:
            apply(run, decode_event(self.run_id, row), row.at)
        return run

    @property
    def degraded_tasks(self) -> int:
        if self.output and not self.output.degraded:
            return 0
        return sum(self.run.is_degraded([name]) for name in self.run.order)


@dataclass(frozen=True)
class TrialResult:
    """A trial, and what the advice needs to know about its resume."""

    trial: Trial
    error: BaseException | None = None
    unsettled_tools: list[str] = field(default_factory=list)


class FakeRunner(Runner):
    def check_models(self, models: Sequence[Model], meters: Sequence[Meter]) -> None:
        """Check nothing: the models that a workflow declares are never called, and need no key."""


class TrialRunner:
    """Runs the fake pipeline on the real engine.

    An ensemble's fakes ignore what earlier tasks said, so its tasks affect each other only through the
    budget. A trial therefore runs just its own task, unless the budget may run out. A workflow runs whole.
    """

    def __init__(self, pipeline: Pipeline, recording: Recording, deps: Any, *, real_deps: bool) -> None:
        self._recording, self._run = recording, recording.run
        self._program = fake_program(pipeline, recording, real_deps=real_deps)
        self._budget = pipeline.budget or Budget()
        self._runner = FakeRunner(
            program=self._program,
            store=cast(Store, ScratchStore()),
            recovery=pipeline.recovery or Recovery(),
            budget=self._budget,
            reviewer=recorded_decision,
            listeners=(),
            deps=deps,
            make_deps=pipeline.deps if real_deps and self._program.is_workflow else None,
        )
        self.changed_steps: list[str] = []

    async def run_baseline(self) -> Ending:
        """Replay the recording with no fault. That has to succeed for any verdict to mean something."""
        trial = self._new_trial(self._recording.scripts)
        self._baseline = await self._execute(self._program, trial)
        self.changed_steps = list(trial.matcher.changed)
        return self._baseline

    async def run_trial(
        self, call: RecordedCall, fault: Fault, scripts: Mapping[str, list[RecordedCall]]
    ) -> TrialResult | None:
        """Inject the fault at the call. Return `None` if a workflow did not come to that call this time."""
        program = self._smallest_program(call.callee.task)
        trial = self._new_trial(scripts, call, fault)
        ending = await self._execute(program, trial)
        if program is not self._program and self._may_overspend(ending, fault, scripts):
            program = self._program
            trial = self._new_trial(self._recording.scripts, call, fault)
            ending = await self._execute(program, trial)
        if not trial.was_injected:
            return None
        task = trial.task_names.get(call.callee.task, call.callee.task)
        output = ending.output
        path = [*(output[task] if output and task in output else ending.run.tasks[task]).recovery_path]
        if any(move.startswith("failed:") for move in path):
            trial.assumed[_MODEL_CARRIES_ON] = None
        if output and task in output.missing and self._has_dependants(call.callee.task):
            trial.assumed[_OTHERS_COPE.format(task)] = None
        if trial.matcher.changed.keys() - self.changed_steps:
            trial.assumed[_SAME_RESULTS] = None
        about = {**vars(call.callee), "number": call.number, "fault": fault.name, "recovery_path": path}
        return await self._judge(program, trial, ending, about)

    async def crash_at_the_end(self) -> TrialResult:
        """Resume the recorded journal itself, less its ending. This shows whether a workflow replays."""
        last = max(n for n, row in enumerate(self._recording.rows) if row.type == "run_returned")
        trial = self._new_trial(self._recording.scripts)
        trial.store.rows = list(self._recording.rows[:last])
        callee = Callee("(end)", "workflow", self._program.name)
        about = {**vars(callee), "number": 1, "fault": "crash", "recovery_path": []}
        ending = Ending(self._run.run_id, (), None, Crash(), 0)
        return await self._judge(self._program, trial, ending, about)

    async def _judge(self, program: Program, trial: TrialState, ending: Ending, about: Any) -> TrialResult:
        last = ending
        if ending.stopped_by:
            trial.fault = None
            last = await self._execute(program, trial)
            verdict = Verdict.NEEDS_A_PERSON if last.stopped_by else Verdict.STOPS_RESUMABLY
        else:  # a step that failed in the recorded run degrades the baseline too
            is_degraded = ending.degraded_tasks > self._baseline.degraded_tasks
            verdict = Verdict.DEGRADED if is_degraded else Verdict.RECOVERED
        if isinstance(last.error, NotRecorded):
            trial.assumed[_REST_WORKS.format(*last.error.args)] = None
        record = Trial(**about, verdict=verdict, stopped_by=ending.stopped_by, assumed=list(trial.assumed))
        if not last.stopped_by:
            return TrialResult(record)
        return TrialResult(
            record, last.error, [call.intent.tool for call in last.run.unsettled if call.intent]
        )

    def _smallest_program(self, task: str) -> Program:
        if not isinstance(self._program, TaskList):
            return self._program
        plan = self._program.plan
        return TaskList(replace(plan, tasks={task: replace(plan.tasks[task], after=())}))

    def _has_dependants(self, task: str) -> bool:
        if isinstance(self._program, TaskList):
            return self._program.plan.downstream(task) != {task}
        return task not in self._run.steps  # it is a task of a child ensemble

    def _may_overspend(self, ending: Ending, fault: Fault, scripts: object) -> bool:
        """Whether this task's spending, on top of a whole run's, would reach a limit."""
        if self._budget == Budget() or ending.output is None:
            return False
        if fault.lasts and ending.output.is_complete and scripts != self._recording.scripts:
            return True  # it would also have hit the turns that were left out
        whole = self._baseline.output.usage if self._baseline.output else Usage()
        meter = Meter(self._budget, whole + ending.output.usage)
        with suppress(BudgetExceededError):
            meter.check_room()
            return self._baseline.seconds + ending.seconds >= meter.stopwatch.limit
        return True

    def _new_trial(
        self,
        scripts: Mapping[str, list[RecordedCall]],
        target: RecordedCall | None = None,
        fault: Fault | None = None,
    ) -> TrialState:
        store = self._recording.new_store(self._program)
        return TrialState(self._recording, scripts, store, self._budget.deadline, target, fault)

    async def _execute(self, program: Program, trial: TrialState) -> Ending:
        runner = replace(self._runner, program=program, store=cast(Store, trial.store))

        async def resume() -> tuple[EnsembleOutput | None, BaseException | None]:
            try:
                return await runner.run(self._run.run_id, None, ResumeOptions()), None
            except TaskExecutionError as error:
                return error.output, error
            except (Crash, NotRecorded, RunMismatchError) as error:
                return None, error

        clock, token = VirtualClock(self._run.started_at), current_trial.set(trial)
        try:
            output, error = await clock.run(resume)
        finally:
            current_trial.reset(token)
        if isinstance(error, Crash):
            trial.forget_after_crash()
        return Ending(self._run.run_id, list(trial.store.rows), output, error, clock.monotonic())
