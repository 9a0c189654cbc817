"""`drill`: try every fault at every step of a recorded run."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, TypedDict, Unpack

from dalsegno.chat import Chat
from dalsegno.chat.chat import pipeline_of
from dalsegno.ensemble import Ensemble
from dalsegno.errors import RunMismatchError, ValidationError, WorkflowError
from dalsegno.journal.state import RunState
from dalsegno.pipeline import Pipeline
from dalsegno.runtime.threads import in_thread, run_sync
from dalsegno.testing.drills.advice import REPLAY_CURE, advise, tools_of
from dalsegno.testing.drills.faults import FAULTS, Fault
from dalsegno.testing.drills.injection import NotRecorded
from dalsegno.testing.drills.recording import Recording
from dalsegno.testing.drills.report import DrillReport, abbreviated
from dalsegno.testing.drills.sampling import sample_of
from dalsegno.testing.drills.stores import read_run
from dalsegno.testing.drills.trial_runner import Ending, TrialResult, TrialRunner
from dalsegno.validation import Validator


class _Options(TypedDict, total=False):
    faults: Sequence[str] | None
    every_step: bool
    deps: Any
    real_deps: bool
    on_progress: Callable[[int, int], None] | None


def drill(pipeline: Pipeline | Chat, run: str | None = None, **options: Unpack[_Options]) -> DrillReport:
    """Replay a completed run with one fault at a time. No model or tool runs, and the store is only read.

    A workflow's own function is called for each trial, as it is for a resume.

    A fault hits the first-choice model or tool for one attempt, but `outage`, `quota`, `auth` and
    `unavailable` last to the end of the task or step. A model raises the failure of that kind. A tool raises
    what its HTTP client would:

    - `rate_limit`, `overloaded`, `quota`, `auth`, `not_found` and `bad_request` are HTTP 429, 503, 402, 401,
      404 and 400.
    - `connection` and `outage` are a refused connection, and `connection_lost` is a reset one.
    - `timeout` is a hang, `malformed_output` a result that does not fit its type, and `unexpected` a bug.
    - `unavailable` is that `Failure`. `crash` cuts the journal off inside the call.
    - `context_overflow`, `content_filter` and `truncated` are for models only.

    Such an error is a refusal only if the tool's `refusals` lists its class in urllib, httpx, requests,
    aiohttp, botocore, openai or anthropic.

    The run's own failed attempts, rejected answers and declined calls are left out, also from the budget. A
    `Chat` is drilled on one turn, without the earlier ones. A SQLite store is read through a copy in the
    temporary folder, which needs room for it.

    In a workflow, `asyncio.sleep` and asyncio's timeouts take no real time. A step that failed or was
    cancelled in the run ends that way again, and is not drilled. A step that only a fault leads to ends the
    trial, unless the run has a step of that agent or tool to replay.

    Args:
        run: An id or a unique prefix. By default the pipeline's latest completed run.
        faults: Their names; by default all.
        every_step: Without it, a long task is drilled at the first, middle and last call of each
            of its models and tools, and so is an agent or a tool that a workflow uses many times.
        deps: What a workflow's function gets as `flow.deps`.
        real_deps: Call the `deps` functions of a workflow and its children, as a resume does.
        on_progress: Called after each trial, with how many are done and how many there are.
    """
    return run_sync(adrill(pipeline, run, **options))


async def adrill(
    pipeline: Pipeline | Chat,
    run: str | None = None,
    *,
    faults: Sequence[str] | None = None,
    every_step: bool = False,
    deps: Any = None,
    real_deps: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
) -> DrillReport:
    """The async version of `drill`."""
    pipeline = pipeline_of(pipeline)
    with Validator("drill") as problems:
        problems.instance("the pipeline", pipeline, Pipeline, "an Ensemble or a workflow", optional=False)
    chosen = _chosen(faults)
    recording = Recording(await in_thread(read_run, pipeline.runs.store, pipeline.name, run))
    pipeline.program.check_owns(recording.run)
    runner = TrialRunner(pipeline, recording, deps, real_deps=real_deps)
    _check_baseline(await runner.run_baseline(), recording)
    steps, sample = len(recording.calls), sample_of(recording, every_step=every_step)
    notes = [*recording.notes, *sample.notes, *_changed_steps(runner.changed_steps)]
    pairs = [(call, fault) for call in sample.calls for fault in chosen if fault.error_for(call.callee.kind)]
    results = []
    for done, (call, fault) in enumerate(pairs, 1):
        if result := await runner.run_trial(call, fault, sample.scripts):
            results.append(result)
        else:
            notes.append(f"Some trials did not reach {call.callee.task!r}, and were left out.")
        if on_progress:
            on_progress(done, len(pairs))
    if pipeline.program.is_workflow:
        results.append(await runner.crash_at_the_end())
    return DrillReport(
        pipeline=pipeline.name,
        run_id=recording.run.run_id,
        steps=steps,
        trials=[each.trial for each in results if FAULTS[each.trial.fault] in chosen],
        advice=advise(recording, results),
        notes=list(dict.fromkeys([*notes, *_caveats(pipeline, recording, results)])),
    )


def _check_baseline(ending: Ending, recording: Recording) -> None:
    run_id, error = recording.run.run_id, ending.error
    if isinstance(error, NotRecorded):
        raise ValidationError(
            f"The workflow takes the step {error.args[0]!r}, for which run {run_id!r} has no result. If the "
            f"code has changed, drill a newer run. If not, its function does not replay. {REPLAY_CURE}"
        )
    if ending.stopped_by:
        if isinstance(error, WorkflowError):
            cure = "If it reads flow.deps, give deps=... or use --real-deps (real_deps=True)."
        else:
            cure = (
                "Drill a newer run."
                if isinstance(error, RunMismatchError)
                else "Raise that limit, or drill another run."
            )
        cause = ending.output.cause if ending.output else error
        raise ValidationError(
            f"The run does not complete on the pipeline as it is now, even with no fault: {cause}\n{cure}"
        )
    if not recording.calls:
        raise ValidationError(f"Run {run_id!r} has no step that the pipeline has now. Drill a newer run.")


def _changed_steps(names: Sequence[str]) -> Iterator[str]:
    if names:
        yield (
            f"The prompt or the arguments of {abbreviated([*map(repr, names)])} differ from the run's. If "
            "the code and the order of results are unchanged, they differ at each resume too, which can't "
            "reuse the recorded result."
        )


def _caveats(pipeline: Pipeline, recording: Recording, results: Sequence[TrialResult]) -> Iterator[str]:
    """What holds for every verdict of this pipeline."""
    run, tasks = recording.run, [planned.task for planned in recording.tasks.values()]
    if any(task.input_guardrails or task.output_guardrails or task.only_if for task in tasks):
        yield "Guardrails and only_if were not called. They are taken to answer as they did in the run."
    tools = [tool for planned in recording.tasks.values() for tool in tools_of(planned)]
    if run.gates or any(task.review for task in tasks) or any(tool.review for tool in tools):
        yield "Reviews were not asked for. They are taken to be approved in time."
    if any(tool.idempotent_for is not None for tool in tools):
        yield "A run that stops is taken to be resumed before idempotent_for has passed."
    crashes = [each for each in results if each.trial.fault == "crash" and each.unsettled_tools]
    if _is_parallel(pipeline, run) and crashes:
        yield "Tasks run in parallel, so a crash at any step may also catch another task in a side effect."
    elif crashes and _has_overlapping_delegate(recording):
        yield "A delegate runs beside other calls, so a crash in one may also catch it in a side effect."
    if run.start.is_turn:
        yield "The turn was replayed without the thread's earlier turns, and without their files."


def _has_overlapping_delegate(recording: Recording) -> bool:
    together = (script for turn in recording.calls if turn.tool_calls[1:] for _, script in turn.tool_calls)
    return any(recording.scripts[script][0].callee.kind == "model" for script in together)


def _is_parallel(pipeline: Pipeline, run: RunState) -> bool:
    if isinstance(pipeline, Ensemble):
        return pipeline.plan.is_parallel
    steps = [step for step in run.steps.values() if step.started.kind != "run"]
    return any(later.started_seq < earlier.ended_seq for earlier, later in pairwise(steps))


def _chosen(names: Sequence[str] | None) -> list[Fault]:
    with Validator() as problems:
        for name in problems.items("faults", () if names is None else names):
            problems.expect(name in list(FAULTS), "a fault", name, f"one of: {', '.join(FAULTS)}")
    return [fault for fault in FAULTS.values() if not names or fault.name in names]
