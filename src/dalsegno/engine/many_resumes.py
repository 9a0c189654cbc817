"""Implement `resume_all`: resume the selected runs, a few at a time."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from dalsegno.engine.batch_budget import RAISE_THE_BUDGET, BatchMeter, NamedBatchMeter
from dalsegno.engine.program import ResumeOptions
from dalsegno.engine.runner import Runner
from dalsegno.errors import (
    BudgetExceededError,
    RunBusyError,
    RunMismatchError,
    RunNotFoundError,
    TaskExecutionError,
)
from dalsegno.journal import view
from dalsegno.journal.log import Journal
from dalsegno.journal.state import RunState
from dalsegno.outputs import EnsembleOutput
from dalsegno.runtime.threads import in_thread


async def resume_each(
    runner: Runner, runs: Mapping[str, int], options: ResumeOptions, concurrency: int
) -> list[EnsembleOutput]:
    """Return the outputs in the order of `runs`, which has the number of each one's last event."""
    waiting, outputs = iter(runs.items()), {}
    meters: dict[object, BatchMeter] = {}

    async def resume(run_id: str, last: int) -> EnsembleOutput | None:
        """Return `None` for a run that has changed since it was selected: somebody else has dealt with it."""
        with suppress(RunBusyError, RunNotFoundError):
            run = (await in_thread(Journal.load, runner.store, run_id)).state
            if run.seq != last:
                return None
            if meter := NamedBatchMeter.of_run(runner.store, run):
                shared = meters.setdefault((run.start.labels["batch"], run.batch_limits), meter)
                return await _resume_within(shared, runner, run, options)
            return await _resume(runner, run_id, options)
        return None

    async def work() -> None:
        for run_id, last in waiting:
            outputs[run_id] = await resume(run_id, last)

    # With `return_exceptions`, a cancel waits for every run to finish its side effect.
    for error in await asyncio.gather(*(work() for _ in range(concurrency)), return_exceptions=True):
        if error:
            raise error
    return [output for run_id in runs if (output := outputs[run_id])]


async def _resume_within(
    meter: BatchMeter, runner: Runner, run: RunState, options: ResumeOptions
) -> EnsembleOutput:
    """A run that its batch's budget has no room for keeps its ending."""
    try:
        admitted = await meter.admit()
    except BudgetExceededError:
        return replace(view.whole_output(run, is_owned=False), next_step=RAISE_THE_BUDGET)
    try:
        return await _resume(replace(runner, shared_meter=admitted), run.run_id, options)
    finally:
        meter.stop_awaiting(admitted)


async def _resume(runner: Runner, run_id: str, options: ResumeOptions) -> EnsembleOutput:
    try:
        return await runner.run(run_id, None, options)
    except TaskExecutionError as error:
        return error.output
    except RunMismatchError as error:
        journal = await in_thread(Journal.load, runner.store, run_id)
        return replace(view.whole_output(journal.state, is_owned=False), cause=str(error), next_step=None)
