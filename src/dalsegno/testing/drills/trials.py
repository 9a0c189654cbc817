"""Run the trials of a drill, and judge each by how the engine ends."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import cast

from dalsegno.engine.changes import Redo
from dalsegno.engine.conductor import Conductor, Start
from dalsegno.engine.meters import Meter
from dalsegno.ensemble import Ensemble
from dalsegno.errors import BudgetExceededError, TaskExecutionError, ValidationError
from dalsegno.journal.log import Journal
from dalsegno.journal.store import Store
from dalsegno.outputs import EnsembleOutput, Usage
from dalsegno.recovery.limits import Problems
from dalsegno.recovery.threads import in_thread, run_sync
from dalsegno.spec.budget import Budget
from dalsegno.testing.clock import FakeClock
from dalsegno.testing.drills.advice import advise
from dalsegno.testing.drills.faults import FAULTS, Crash, Fault
from dalsegno.testing.drills.recording import Performer, Recording, Take, recording_of
from dalsegno.testing.drills.report import DrillReport, Trial, Verdict
from dalsegno.testing.drills.stand_ins import Scene, Twin
from dalsegno.testing.drills.stores import read_run

LONG_TASK = 12  # steps

Progress = Callable[[int, int], None]

_RUN_ID = "drill"
_MODEL_CARRIES_ON = "A model that is told of a tool's failure carries on as it did in the run."
_OTHERS_COPE = "Later tasks cope with the missing output of {!r}."


def drill(
    ensemble: Ensemble,
    run: str | None = None,
    *,
    faults: Sequence[str] | None = None,
    every_step: bool = False,
    on_progress: Progress | None = None,
) -> DrillReport:
    """Replay a completed run with one fault at a time. Nothing real is called, and the store is only read.

    Args:
        run: An id or a unique prefix. By default the pipeline's latest completed run.
        faults: Their names; by default all.
        every_step: Without it, a long task is drilled at the first, middle and last step of each
            of its models and tools.
        on_progress: Called after each trial, with how many are done and how many there are.
    """
    return run_sync(adrill(ensemble, run, faults=faults, every_step=every_step, on_progress=on_progress))


async def adrill(
    ensemble: Ensemble,
    run: str | None = None,
    *,
    faults: Sequence[str] | None = None,
    every_step: bool = False,
    on_progress: Progress | None = None,
) -> DrillReport:
    """The async twin of `drill`."""
    chosen = _chosen(faults)
    run_id, rows = await in_thread(read_run, ensemble.runs.store, ensemble.name, run)
    recording = recording_of(run_id, rows, ensemble.plan)
    if not recording.takes:
        raise ValidationError(f"Run {run_id!r} has no step that the pipeline has now. Drill a newer run.")
    stage = _Stage(Twin(ensemble, recording))
    await stage.rehearse()
    pairs = [
        (take, fault)
        for take in (recording.takes if every_step else _sample(recording))
        for fault in chosen
        if (fault.in_model if take.performer.kind == "model" else fault.in_tool)
    ]
    trials = []
    for take, fault in pairs:
        trials.append(await stage.trial(take, fault))
        if on_progress:
            on_progress(len(trials), len(pairs))
    return DrillReport(
        pipeline=ensemble.name,
        run_id=run_id,
        steps=len(recording.takes),
        trials=trials,
        advice=advise(ensemble, trials),
        notes=list(dict.fromkeys([*recording.notes, *_caveats(ensemble, trials)])),
    )


def _caveats(ensemble: Ensemble, trials: Sequence[Trial]) -> Iterator[str]:
    """What holds for every verdict of this pipeline."""
    plan = ensemble.plan
    tasks = [step.task for step in plan.steps.values()]
    if any(task.input_guardrails or task.output_guardrails or task.only_if for task in tasks):
        yield "Guardrails and only_if were not called. They are taken to answer as they did in the run."
    reviews = [task.review for task in tasks]
    reviews += [step.handler.review for step in plan.steps.values() if step.handler]
    reviews += [tool.review for player in plan.players for tool in player.tools.values()]
    if any(reviews):
        yield "Reviews were not asked for. They are taken to be approved in time."
    if plan.is_parallel and any(t.fault == "crash" and t.verdict is Verdict.NEEDS_A_PERSON for t in trials):
        yield "Tasks run in parallel, so a crash at any step may also catch another task in a side effect."


def _chosen(names: Sequence[str] | None) -> list[Fault]:
    with Problems() as problems:
        for name in problems.items("faults", () if names is None else names):
            problems.expect(name in list(FAULTS), "a fault", name, f"one of: {', '.join(FAULTS)}")
    return [fault for fault in FAULTS.values() if not names or fault.name in names]


def _sample(recording: Recording) -> list[Take]:
    """Each trial replays its task, so drilling every step of a long one takes the square of its length."""
    by_task: defaultdict[str, defaultdict[Performer, list[Take]]] = defaultdict(lambda: defaultdict(list))
    for take in recording.takes:
        by_task[take.performer.task][take.performer].append(take)
    left_out: set[Take] = set()
    for task, by_performer in by_task.items():
        steps = {take for takes in by_performer.values() for take in takes}
        kept = {takes[n] for takes in by_performer.values() for n in (0, len(takes) // 2, -1)}
        if len(steps) > LONG_TASK and kept != steps:
            left_out |= steps - kept
            recording.notes.append(
                f"Task {task!r} is long, so {len(kept)} of its {len(steps)} steps were drilled: the first, "
                "middle and last of each model and tool. For all, use --every-step (every_step=True)."
            )
    return [take for take in recording.takes if take not in left_out]


@dataclass(frozen=True)
class _Ending:
    """How one start or resume came out. A crash leaves no `output`."""

    output: EnsembleOutput | None
    stopped_by: str | None
    seconds: float


class _Stage:
    """Plays the twin on the real engine.

    Stand-ins ignore what earlier tasks said, so tasks affect each other only through the budget. A trial
    therefore plays just its own task, and the whole pipeline only where the budget may run out.
    """

    def __init__(self, twin: Twin) -> None:
        self._twin = twin
        self._whole = twin.ensemble.conductor()
        self._usage, self._seconds = Usage(), 0.0

    async def rehearse(self) -> None:
        """Play the recording with no fault, which has to succeed for any verdict to mean something."""
        ending = await self._start(self._whole, Scene())
        assert ending.output
        if ending.stopped_by:
            raise ValidationError(
                f"The run does not complete on the pipeline as it is now, even with no fault: "
                f"{ending.output.cause}\nRaise that limit, or drill another run."
            )
        self._usage, self._seconds = ending.output.usage, ending.seconds

    async def trial(self, take: Take, fault: Fault) -> Trial:
        task = take.performer.task
        conductor, scene = self._only(task), Scene(take, fault)
        ending = await self._start(conductor, scene)
        if self._may_overspend(ending):
            conductor, scene = self._whole, Scene(take, fault)
            ending = await self._start(conductor, scene)
        path = self._recovery_path(scene, task, ending)
        verdict = await self._judge(conductor, scene, ending)
        if any(move.startswith("failed:") for move in path):
            scene.assumed[_MODEL_CARRIES_ON] = None
        if ending.output and task in ending.output.missing and self._whole.plan.downstream(task) != {task}:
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

    async def _judge(self, conductor: Conductor, scene: Scene, ending: _Ending) -> Verdict:
        if ending.output and ending.output.is_complete:
            return Verdict.DEGRADED if ending.output.degraded else Verdict.RECOVERED
        scene.fault = None
        resumed = await self._play(conductor, scene, None)
        return Verdict.NEEDS_A_PERSON if resumed.stopped_by else Verdict.STOPS_RESUMABLY

    def _only(self, task: str) -> Conductor:
        plan = self._whole.plan
        alone = replace(plan, steps={task: replace(plan.steps[task], after=())}, players=[])
        return replace(self._whole, plan=alone)

    def _may_overspend(self, ending: _Ending) -> bool:
        """Whether this task's spending, on top of a whole run's, would reach a limit."""
        budget = self._whole.budget
        if budget == Budget() or len(self._whole.plan.steps) == 1 or ending.output is None:
            return False
        meter = Meter(budget, self._usage + ending.output.usage)
        with suppress(BudgetExceededError):
            meter.check_room()
            return self._seconds + ending.seconds >= meter.stopwatch.limit
        return True

    def _recovery_path(self, scene: Scene, task: str, ending: _Ending) -> list[str]:
        if ending.output and task in ending.output:
            return ending.output[task].recovery_path
        return Journal.load(cast(Store, scene.store), _RUN_ID).state.tasks[task].recovery_path

    async def _start(self, conductor: Conductor, scene: Scene) -> _Ending:
        return await self._play(conductor, scene, Start(inputs={}, labels={}))

    async def _play(self, conductor: Conductor, scene: Scene, start: Start | None) -> _Ending:
        self._twin.scene = scene
        output: EnsembleOutput | None
        with FakeClock(0) as clock:
            try:
                output = await replace(conductor, store=cast(Store, scene.store)).play(_RUN_ID, start, Redo())
                stopped_by = None if output.is_complete else "deadline"
            except TaskExecutionError as error:
                output, stopped_by = error.output, type(error).__name__
            except Crash:
                output, stopped_by, scene.store.rows = None, "crash", scene.rows_at_crash
        return _Ending(output, stopped_by, clock.now())
