"""Implement `resume_all`: resume the selected runs, a few at a time."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace

from dalsegno.engine.program import ResumeOptions
from dalsegno.engine.runner import Runner
from dalsegno.errors import RunBusyError, RunMismatchError, RunNotFoundError, TaskExecutionError
from dalsegno.journal import view
from dalsegno.journal.log import Journal
from dalsegno.outputs import EnsembleOutput
from dalsegno.runtime.threads import in_thread, result_of


async def resume_each(
    runner: Runner, runs: Mapping[str, int], options: ResumeOptions, concurrency: int
) -> list[EnsembleOutput]:
    """Return the outputs in the order of `runs`, which has the number of each one's last event."""
    waiting, outputs = iter(runs.items()), {}

    async def work() -> None:
        for run_id, last in waiting:
            outputs[run_id] = await _resume(runner, run_id, last, options)

    # With `return_exceptions`, a cancel waits for every run to finish its side effect.
    for error in await asyncio.gather(*(work() for _ in range(concurrency)), return_exceptions=True):
        if error:
            raise error
    return [output for run_id in runs if (output := outputs[run_id])]


async def _resume(runner: Runner, run_id: str, last: int, options: ResumeOptions) -> EnsembleOutput | None:
    """Return `None` for a run that has changed since it was selected: somebody else has dealt with it."""
    if await result_of(runner.store.last(run_id)) != last:
        return None
    try:
        return await runner.run(run_id, None, options)
    except TaskExecutionError as error:
        return error.output
    except (RunBusyError, RunNotFoundError):
        return None
    except RunMismatchError as error:
        journal = await in_thread(Journal.load, runner.store, run_id)
        return replace(view.whole_output(journal.state, is_owned=False), cause=str(error), next_step=None)
