"""Which tasks run when, and how the run ends."""

import asyncio
from collections.abc import Awaitable
from contextlib import suppress

from dalsegno.engine.gates import ending_at
from dalsegno.engine.job import Execution, Job
from dalsegno.engine.signals import Ended, Parked
from dalsegno.engine.task import TaskRun
from dalsegno.engine.tool_calls import outcome_unknown
from dalsegno.errors import (
    BudgetExceededError,
    GuardrailViolationError,
    OutcomeUnknownError,
    ParallelExecutionError,
    StoreError,
    TaskExecutionError,
)
from dalsegno.journal import decisions, endings
from dalsegno.journal.facts import Fact, RunParked
from dalsegno.journal.state import RunState
from dalsegno.outputs import ExitReason
from dalsegno.recovery.clock import current_clock

POLL_EVERY = 1.0  # seconds between looks for a cancel or a decision that was made elsewhere


class Scheduler:
    def __init__(self, execution: Execution, *, max_concurrency: int | None, keep_going: bool) -> None:
        self._owner, self._plan, self._keep_going = execution.owner, execution.plan, keep_going
        self._run = execution.owner.journal.state
        self._room = (max_concurrency or len(self._plan.steps)) if self._plan.is_parallel else 1
        self._tasks = {
            name: TaskRun(Job(execution, step))
            for name, step in self._plan.steps.items()
            if not self._run.tasks[name].is_over
        }
        self._waiting = dict.fromkeys(self._tasks)
        self._running: dict[asyncio.Task[BaseException | None], str] = {}
        self._stops: dict[str, BaseException] = {}  # why each task that came to rest is not over

    async def play(self) -> TaskExecutionError | None:
        """Run all that can be run, and record the ending. Return the error, if that is how it ended."""
        try:
            await self._heed_earlier_stops()
            while self._start_ready():
                await self._collect()
        finally:
            for task in self._running:
                task.cancel()
            if self._running:
                await asyncio.wait(self._running)
        self._owner.check()
        error = self._error()
        await self._owner.write(lambda run: [self._ending(run, error)])
        return error

    async def _heed_earlier_stops(self) -> None:
        """An unsettled call, a stop or an expiry ends the run before anything new starts."""
        await self._owner.write(lambda run: decisions.expiries(run, current_clock().now()))
        for name, task in self._tasks.items():
            state = task.job.state
            unknown = (outcome_unknown(call) for call in state.calls if call.is_unsettled)
            if stop := next(unknown, None) or next(filter(None, map(ending_at, state.gates.values())), None):
                self._stops[name] = stop
                if isinstance(stop, TaskExecutionError):
                    await task.fail(stop)

    def _start_ready(self) -> bool:
        """Start what may start, and return whether anything is running."""
        for name, stop in list(self._stops.items()):
            if isinstance(stop, Parked) and not stop.gate.is_open:
                del self._stops[name]
                self._waiting[name] = None
        if not any(map(self._holds_up_the_rest, self._stops.values())):
            for name in list(self._waiting):
                if len(self._running) >= self._room:
                    break
                is_ready = all(self._run.tasks[each].is_over for each in self._plan.steps[name].after)
                if is_ready and name not in self._stops:
                    del self._waiting[name]
                    self._running[asyncio.create_task(_outcome(self._tasks[name].run()))] = name
        return bool(self._running)

    def _holds_up_the_rest(self, stop: BaseException) -> bool:
        if isinstance(stop, Parked):
            return not self._plan.is_parallel
        return not (self._keep_going and isinstance(stop, TaskExecutionError))

    async def _collect(self) -> None:
        done, _ = await asyncio.wait(self._running, timeout=POLL_EVERY, return_when=asyncio.FIRST_COMPLETED)
        if not done:
            with suppress(StoreError):  # the next write will say so, if it lasts
                await self._owner.journal.refresh()
        for task in done:
            name = self._running.pop(task)
            if stop := task.result():
                if not isinstance(stop, TaskExecutionError | StoreError | Parked | Ended):
                    raise stop
                self._stops[name] = stop
        for name in self._running.values():
            self._tasks[name].job.nudge()

    def _error(self) -> TaskExecutionError | None:
        stops = [self._stops[name] for name in self._plan.steps if name in self._stops]
        for stop in stops:
            if isinstance(stop, StoreError):
                raise stop
        errors = [stop for stop in stops if isinstance(stop, TaskExecutionError)]
        if unknown := next((error for error in errors if isinstance(error, OutcomeUnknownError)), None):
            unknown.problem += "".join(f"\n{other.cause}" for other in errors if other is not unknown)
            return unknown
        return ParallelExecutionError(errors) if len(errors) > 1 else next(iter(errors), None)

    def _ending(self, run: RunState, error: TaskExecutionError | None) -> Fact:
        stops = self._stops.values()
        if error:
            escalate = any(_is_for_a_person(stop) for stop in stops)
            return endings.finished(
                run, ExitReason.ERROR, error.cause, f"{error.advice}, then resume the run.", escalate
            )
        ended = [stop.ending(run) for stop in stops if isinstance(stop, Ended)]
        if run.cancelled_by and stops:
            ended.append(endings.cancelled(run, run.cancelled_by))
        if ended:
            return endings.gravest(ended)
        return RunParked() if stops else endings.finished(run, ExitReason.COMPLETED)


def _is_for_a_person(stop: BaseException) -> bool:
    """A guardrail or a budget did what it was set to do. Any other error means that recovery ran out."""
    is_by_design = isinstance(stop, GuardrailViolationError | BudgetExceededError)
    return isinstance(stop, TaskExecutionError) and not is_by_design


async def _outcome(work: Awaitable[None]) -> BaseException | None:
    """How `work` ended, as a value: out of a task, `SystemExit` would stop the whole event loop."""
    try:
        await work
    except asyncio.CancelledError:
        raise
    except BaseException as reason:
        return reason
    return None
