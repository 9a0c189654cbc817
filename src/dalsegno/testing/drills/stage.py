"""Play one trial on the real engine, and judge it by how the engine ends."""

from __future__ import annotations

import logging
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

from dalsegno.engine.meters import Meter
from dalsegno.engine.program import ResumeOptions
from dalsegno.engine.runner import NewRun, Runner
from dalsegno.engine.task_list import TaskList
from dalsegno.errors import BudgetExceededError, TaskExecutionError, ValidationError
from dalsegno.journal.log import Journal
from dalsegno.journal.store import Store
from dalsegno.outputs import EnsembleOutput, Usage
from dalsegno.runtime.clock import current_clock
from dalsegno.spec.budget import Budget
from dalsegno.testing.clock import FakeClock
from dalsegno.testing.drills.faults import Crash, Fault
from dalsegno.testing.drills.recording import Take
from dalsegno.testing.drills.report import Trial, Verdict
from dalsegno.testing.drills.sampling import Sample
from dalsegno.testing.drills.stand_ins import Scene, Twin

_RUN_ID = "drill"
_MODEL_CARRIES_ON = "A model that is told of a tool's failure carries on as it did in the run."
_OTHERS_COPE = "Later tasks cope with the missing output of {!r}."


class _DrillClock(FakeClock):
    """Marks all that happens in a trial."""


# A drill's failures are not the application's, so they stay out of its log and its alerts.
logging.getLogger("dalsegno").addFilter(lambda _: not isinstance(current_clock(), _DrillClock))


@dataclass(frozen=True)
class _Ending:
    """How one start or resume came out. A crash leaves no `output`."""

    output: EnsembleOutput | None
    stopped_by: str | None
    seconds: float


class Stage:
    """Plays the twin on the real engine.

    Stand-ins ignore what earlier tasks said, so tasks affect each other only through the budget. A trial
    therefore plays just its own task, and the whole pipeline only where the budget may run out.
    """

    def __init__(self, twin: Twin, sample: Sample) -> None:
        self._twin = twin
        self._all_scripts, self._short_scripts = twin.recording.scripts, sample.scripts
        self._whole = twin.ensemble.runner()
        self._usage, self._seconds = Usage(), 0.0

    async def rehearse(self) -> None:
        """Play the recording with no fault, which has to succeed for any verdict to mean something."""
        ending = await self._start(self._whole, Scene(self._all_scripts))
        assert ending.output
        if ending.stopped_by:
            raise ValidationError(
                f"The run does not complete on the pipeline as it is now, even with no fault: "
                f"{ending.output.cause}\nRaise that limit, or drill another run."
            )
        self._usage, self._seconds = ending.output.usage, ending.seconds

    async def trial(self, take: Take, fault: Fault) -> Trial:
        task = take.performer.task
        runner, scene = self._only(task), Scene(self._short_scripts, take, fault)
        ending = await self._start(runner, scene)
        if self._may_overspend(ending, fault):
            runner, scene = self._whole, Scene(self._all_scripts, take, fault)
            ending = await self._start(runner, scene)
        path = self._recovery_path(scene, task, ending)
        verdict = await self._judge(runner, scene, ending)
        if any(move.startswith("failed:") for move in path):
            scene.assumed[_MODEL_CARRIES_ON] = None
        if (
            ending.output
            and task in ending.output.missing
            and self._twin.ensemble.plan.downstream(task) != {task}
        ):
            scene.assumed[_OTHERS_COPE.format(task)] = None
        return Trial(
            **vars(take.performer),
            number=take.number,
            fault=fault.name,
            verdict=verdict,
            stopped_by=ending.stopped_by,
            recovery_path=path,
            assumed=list(scene.assumed),
        )

    async def _judge(self, runner: Runner, scene: Scene, ending: _Ending) -> Verdict:
        if ending.output and ending.output.is_complete:
            return Verdict.DEGRADED if ending.output.degraded else Verdict.RECOVERED
        scene.fault = None
        resumed = await self._play(runner, scene, None)
        return Verdict.NEEDS_A_PERSON if resumed.stopped_by else Verdict.STOPS_RESUMABLY

    def _only(self, task: str) -> Runner:
        plan = self._twin.ensemble.plan
        alone = replace(plan, tasks={task: replace(plan.tasks[task], after=())}, resolved_agents=[])
        return replace(self._whole, program=TaskList(alone))

    def _may_overspend(self, ending: _Ending, fault: Fault) -> bool:
        """Whether this task's spending, on top of a whole run's, would reach a limit."""
        budget = self._whole.budget
        if budget == Budget() or ending.output is None:
            return False
        if fault.lasts and ending.output.is_complete and self._short_scripts != self._all_scripts:
            return True  # it would have struck the turns that were left out as well
        meter = Meter(budget, self._usage + ending.output.usage)
        with suppress(BudgetExceededError):
            meter.check_room()
            return self._seconds + ending.seconds >= meter.stopwatch.limit
        return True

    def _recovery_path(self, scene: Scene, task: str, ending: _Ending) -> list[str]:
        if ending.output and task in ending.output:
            return ending.output[task].recovery_path
        return Journal.load(cast(Store, scene.store), _RUN_ID).state.tasks[task].recovery_path

    async def _start(self, runner: Runner, scene: Scene) -> _Ending:
        return await self._play(runner, scene, NewRun(inputs={}, labels={}))

    async def _play(self, runner: Runner, scene: Scene, start: NewRun | None) -> _Ending:
        self._twin.scene = scene
        output: EnsembleOutput | None
        with _DrillClock(0) as clock:
            try:
                output = await replace(runner, store=cast(Store, scene.store)).run(
                    _RUN_ID, start, ResumeOptions()
                )
                stopped_by = None if output.is_complete else "deadline"
            except TaskExecutionError as error:
                output, stopped_by = error.output, type(error).__name__
            except Crash:
                output, stopped_by, scene.store.rows = None, "crash", scene.rows_at_crash
        return _Ending(output, stopped_by, clock.now())
