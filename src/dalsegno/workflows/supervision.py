"""Watches over a workflow's function while it runs, and records how the run ends."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dalsegno.engine import stops
from dalsegno.engine.meters import Running
from dalsegno.engine.signals import Ended, Parked
from dalsegno.engine.task_scope import Execution
from dalsegno.errors import (
    OutcomeUnknownError,
    RunMismatchError,
    StoreError,
    TaskExecutionError,
    WorkflowError,
)
from dalsegno.journal import endings
from dalsegno.journal.events import RunFinished, RunRaised, RunReturned
from dalsegno.journal.polling import polled
from dalsegno.journal.state import RunState
from dalsegno.runtime.threads import AT_ONCE
from dalsegno.workflows import drift
from dalsegno.workflows.forks import watching_forks
from dalsegno.workflows.function_run import FunctionRun
from dalsegno.workflows.replay import Replay


async def supervise(
    replay: Replay, execution: Execution, call: Callable[[], Coroutine[Any, Any, Any]]
) -> Any:
    """Run the function until it ends or the run has to stop. Then let the steps in flight come to rest."""
    returned: list[Any] = []

    async def run() -> None:
        returned.append(await call())

    message: tuple[Any, ...] = ()
    replay.owner.journal.on_applied.append(replay.note_event)
    with watching_forks(), Running(execution.deadlines, "function"):
        function = asyncio.create_task(stops.raised_by(run()))
        function.add_done_callback(lambda _: replay.supervisor.check())
        try:
            await _watch(
                replay, execution, lambda: (function.done() or replay.is_stopping) and not replay.in_flight
            )
            if function.done() and (reason := function.result()):
                replay.stop(reason)
        except asyncio.CancelledError as cancellation:
            replay.stop(cancellation)
            if (message := cancellation.args) != (AT_ONCE,):
                await stops.let_effects_finish(dict(replay.running))
            raise
        finally:
            replay.has_ended = True
            left = [function, *replay.running]
            for task in left:
                task.cancel(*message)
            await asyncio.gather(*left, return_exceptions=True)
            replay.sequencer.close()
            replay.owner.journal.on_applied.remove(replay.note_event)
    return returned[0] if returned else None


async def _watch(replay: Replay, execution: Execution, is_over: Callable[[], bool]) -> None:
    """Wait, and meanwhile look for a cancel, the deadline, and decisions that were made elsewhere."""
    is_behind = False

    def on_poll(has_news: bool) -> None:
        nonlocal is_behind
        is_behind |= has_news
        _wake_steps(replay)
        replay.supervisor.check()

    def has_work() -> bool:
        must_stop = not replay.stops and (bool(replay.run.cancelled_by) or execution.time_left() <= 0)
        return is_behind or must_stop or is_over()

    with polled(replay.owner.journal, on_poll):
        while not is_over():
            time_left = execution.time_left()
            if not replay.is_stopping and replay.run.cancelled_by:
                replay.stop(Ended(lambda run: endings.cancelled(run, run.cancelled_by or "")))
            elif not replay.is_stopping and time_left <= 0:
                replay.stop(Ended(endings.out_of_time))
            elif is_behind:
                is_behind = False
                with suppress(StoreError):  # the next write will say so, if it lasts
                    await replay.owner.journal.refresh()
                _wake_steps(replay)
            else:
                await replay.supervisor.until(has_work, time_left)


def _wake_steps(replay: Replay) -> None:
    for scope in replay.running.values():
        scope.wake_if_due()


async def record_ending(replay: Replay, function: FunctionRun, result: Any) -> TaskExecutionError | None:
    """Record the ending. What is raised here is no task's failure: changed code, a lost store or Ctrl-C."""
    owner, reasons = replay.owner, replay.stops
    owner.check()
    replay.check_withheld()
    for reason in reasons:
        if not isinstance(reason, TaskExecutionError | RunMismatchError | Parked | Ended):
            raise reason
    mismatch = next((each for each in reasons if isinstance(each, RunMismatchError)), None)
    reasons = [each for each in reasons if not isinstance(each, RunMismatchError)]
    error = stops.error_among(reasons)
    raised = [RunRaised(failure=each.failure) for each in reasons if isinstance(each, WorkflowError)]
    returned = RunReturned(
        result=result, details=function.details, unreached=tuple(replay.history.unreached(""))
    )
    await replay.record(*(raised if replay.stops else [*function.left_undone, returned]))
    if mismatch and not isinstance(error, OutcomeUnknownError):
        taken_back = replay.retries_to_take_back()
        await owner.write(lambda run: [replace(drift.ending_for(run, mismatch), taken_back=taken_back)])
        raise mismatch
    if not error:
        await owner.write(lambda run: [stops.ending_for(run, reasons, None)])
        return None
    ending = stops.ending_for(replay.run, reasons, error)
    if replay.run.start.goes_on_by:
        error.then = replay.run.way_on
    elif isinstance(ending, RunFinished):
        option = ", retry_failed=True" * _would_be_raised_again(replay.run, error)
        error.then = f"resume the run: {replay.run.start.pipeline}.resume({replay.run.run_id!r}{option})"
        if option:
            step = f"{error.advice}, then resume the run with --retry-failed."
            ending = replace(ending, next_step=step, needs_retry_failed=True)
    await owner.write(lambda _: [ending])
    return error


def _would_be_raised_again(run: RunState, error: TaskExecutionError) -> bool:
    """Whether the function took a step after this error, as a `finally` block may."""
    names = {each.task_name for each in (error, *getattr(error, "errors", ()))}
    return any(
        step.error and step.is_followed and step.error["task_name"] in names for step in run.steps.values()
    )
