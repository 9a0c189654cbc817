"""Why tasks came to rest before they were over, and the ending that this gives the run."""

import asyncio
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

from dalsegno.engine.signals import Ended
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import (
    BudgetExceededError,
    GuardrailViolationError,
    OutcomeUnknownError,
    ParallelExecutionError,
    StoreError,
    TaskExecutionError,
)
from dalsegno.journal import endings
from dalsegno.journal.events import RunFinished, RunParked
from dalsegno.journal.state import RunState
from dalsegno.outputs import ExitReason

_POLL_INTERVAL = 1.0  # seconds between looks for a cancel or a decision that was made elsewhere


def until_next_poll() -> float:
    """The moment is the same for all runs, so that they share a query."""
    return _POLL_INTERVAL - time.monotonic() % _POLL_INTERVAL


async def raised_by(work: Awaitable[object]) -> BaseException | None:
    """What `work` raised, as a value: out of a task, `SystemExit` would stop the whole event loop."""
    try:
        await work
    except asyncio.CancelledError:
        raise
    except BaseException as reason:
        return reason
    return None


async def let_effects_finish(running: Mapping[asyncio.Task[Any], TaskScope]) -> None:
    """Start no further call, and wait for the side effects that are in flight."""
    for scope in running.values():
        scope.is_interrupted = True
    while busy := [task for task, scope in running.items() if scope.is_in_effect and not task.done()]:
        await asyncio.wait(busy, timeout=0.1)


def error_among(stops: Sequence[BaseException]) -> TaskExecutionError | None:
    """The one error to raise. An unknown outcome goes before all others, and a `StoreError` is raised."""
    for stop in stops:
        if isinstance(stop, StoreError):
            raise stop
    errors = [stop for stop in stops if isinstance(stop, TaskExecutionError)]
    if unknown := next((error for error in errors if isinstance(error, OutcomeUnknownError)), None):
        unknown.problem += "".join(f"\n{other.cause}" for other in errors if other is not unknown)
        return unknown
    return ParallelExecutionError(errors) if len(errors) > 1 else next(iter(errors), None)


def ending_for(
    run: RunState, stops: Sequence[BaseException], error: TaskExecutionError | None
) -> RunFinished | RunParked:
    if error:
        step, escalate = f"{error.advice}, then resume the run.", any(map(_is_for_a_person, stops))
        return endings.finished(run, ExitReason.ERROR, error.cause, step, escalate)
    ended = [stop.ending(run) for stop in stops if isinstance(stop, Ended)]
    if run.cancelled_by and stops:
        ended.append(endings.cancelled(run, run.cancelled_by))
    if ended:
        return endings.most_severe(ended)
    return RunParked() if stops else endings.finished(run, ExitReason.COMPLETED)


def _is_for_a_person(stop: BaseException) -> bool:
    """A guardrail or a budget did what it was set to do. Any other error means that recovery ran out."""
    is_by_design = isinstance(stop, GuardrailViolationError | BudgetExceededError)
    return isinstance(stop, TaskExecutionError) and not is_by_design
