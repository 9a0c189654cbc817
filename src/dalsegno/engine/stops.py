"""Collect the reasons why tasks stopped before they were over, and derive the run's ending from them."""

import asyncio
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


async def raised_by(work: Awaitable[object]) -> BaseException | None:
    """Await `work`, and return what it raised. A `SystemExit` that left a task would stop the event loop."""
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
    """Choose the error to raise. An unknown outcome comes first, and a `StoreError` is raised at once."""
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
        step, escalate = f"{error.advice}, then {run.way_on}.", any(map(_is_for_a_person, stops))
        return endings.finished(run, ExitReason.ERROR, error.cause, step, escalate)
    ended = [stop.ending(run) for stop in stops if isinstance(stop, Ended)]
    if run.cancelled_by and stops:
        ended.append(endings.cancelled(run, run.cancelled_by))
    if ended:
        return endings.most_severe(ended)
    return RunParked() if stops else endings.finished(run, ExitReason.COMPLETED)


def _is_for_a_person(stop: BaseException) -> bool:
    """Whether a stop needs a person. Any error does, except a guardrail's or a budget's intended one."""
    is_by_design = isinstance(stop, GuardrailViolationError | BudgetExceededError)
    return isinstance(stop, TaskExecutionError) and not is_by_design
