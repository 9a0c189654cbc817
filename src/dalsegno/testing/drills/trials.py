"""The drill itself: every fault at every step."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from dalsegno.ensemble import Ensemble
from dalsegno.errors import ValidationError
from dalsegno.runtime.threads import in_thread, run_sync
from dalsegno.testing.drills.advice import advise
from dalsegno.testing.drills.faults import FAULTS, Fault
from dalsegno.testing.drills.recording import recording_of
from dalsegno.testing.drills.report import DrillReport, Trial, Verdict
from dalsegno.testing.drills.sampling import sample_of
from dalsegno.testing.drills.stage import Stage
from dalsegno.testing.drills.stand_ins import Twin
from dalsegno.testing.drills.stores import read_run
from dalsegno.validation import Validator

Progress = Callable[[int, int], None]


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
    sample = sample_of(recording, ensemble.plan, every_step=every_step)
    stage = Stage(Twin(ensemble, recording), sample)
    await stage.rehearse()
    pairs = [
        (take, fault)
        for take in sample.takes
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
        notes=list(dict.fromkeys([*recording.notes, *sample.notes, *_caveats(ensemble, trials)])),
    )


def _caveats(ensemble: Ensemble, trials: Sequence[Trial]) -> Iterator[str]:
    """What holds for every verdict of this pipeline."""
    plan = ensemble.plan
    tasks = [step.task for step in plan.tasks.values()]
    if any(task.input_guardrails or task.output_guardrails or task.only_if for task in tasks):
        yield "Guardrails and only_if were not called. They are taken to answer as they did in the run."
    tools = [step.handler for step in plan.tasks.values() if step.handler]
    tools += [tool for resolved_agent in plan.resolved_agents for tool in resolved_agent.tools.values()]
    if any(task.review for task in tasks) or any(tool.review for tool in tools):
        yield "Reviews were not asked for. They are taken to be approved in time."
    if any(tool.idempotent_for is not None for tool in tools):
        yield "A run that stops is taken to be resumed before idempotent_for has passed."
    if plan.is_parallel and any(t.fault == "crash" and t.verdict is Verdict.NEEDS_A_PERSON for t in trials):
        yield "Tasks run in parallel, so a crash at any step may also catch another task in a side effect."


def _chosen(names: Sequence[str] | None) -> list[Fault]:
    with Validator() as problems:
        for name in problems.items("faults", () if names is None else names):
            problems.expect(name in list(FAULTS), "a fault", name, f"one of: {', '.join(FAULTS)}")
    return [fault for fault in FAULTS.values() if not names or fault.name in names]
