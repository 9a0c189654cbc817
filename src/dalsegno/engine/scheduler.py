"""Which tasks run when, and how the run ends."""

import asyncio
import time
from collections.abc import Awaitable, Collection
from contextlib import suppress
from functools import partial

from dalsegno.engine.gates import ending_at
from dalsegno.engine.results import tool_of
from dalsegno.engine.signals import Ended, Parked
from dalsegno.engine.task import TaskRun
from dalsegno.engine.task_scope import Execution, TaskScope
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import (
    BudgetExceededError,
    GuardrailViolationError,
    OutcomeUnknownError,
    ParallelExecutionError,
    StoreError,
    TaskExecutionError,
)
from dalsegno.journal import decisions, endings
from dalsegno.journal.events import JournalEvent, RunParked
from dalsegno.journal.state import Call, RunState
from dalsegno.outputs import ExitReason
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import AT_ONCE

POLL_EVERY = 1.0  # seconds between looks for a cancel or a decision that was made elsewhere


class Scheduler:
    def __init__(self, execution: Execution, *, max_concurrency: int | None, keep_going: bool) -> None:
        self._owner, self._plan, self._keep_going = execution.owner, execution.plan, keep_going
        self._run = execution.owner.journal.state
        self._room = (max_concurrency or len(self._plan.tasks)) if self._plan.is_parallel else 1
        self._tasks = {
            name: TaskRun(TaskScope(execution, step))
            for name, step in self._plan.tasks.items()
            if not self._run.tasks[name].is_over
        }
        self._waiting: set[str] = set()
        self._running: dict[asyncio.Task[BaseException | None], str] = {}
        self._stops: dict[str, BaseException] = {}  # why each task that came to rest is not over

    async def run(self) -> TaskExecutionError | None:
        """Run all that can be run, and record the ending. Return the error, if that is how it ended."""
        try:
            await self._enqueue(self._tasks)
            while True:
                while self._start_ready():
                    await self._collect()
                    await self._enqueue(self._answered())
                self._owner.check()
                error = self._error()
                await self._owner.write(partial(self._ending, error))
                if not self._owner.is_current:
                    return error
                await self._enqueue(self._answered())
        except asyncio.CancelledError as cancellation:
            if cancellation.args != (AT_ONCE,):
                await self._let_effects_finish()
            raise
        finally:
            for task in self._running:
                task.cancel()
            if self._running:
                await asyncio.wait(self._running)

    async def _let_effects_finish(self) -> None:
        scopes = {task: self._tasks[name].scope for task, name in self._running.items()}
        for scope in scopes.values():
            scope.is_leaving = True
        while busy := [task for task, scope in scopes.items() if scope.is_in_effect and not task.done()]:
            await asyncio.wait(busy, timeout=0.1)

    def _answered(self) -> list[str]:
        """The parked tasks whose gate has since been decided, or has expired."""
        parked = {name: stop.gate for name, stop in self._stops.items() if isinstance(stop, Parked)}
        return [
            name
            for name, gate in parked.items()
            if not gate.is_open or gate.is_overdue(current_clock().now())
        ]

    async def _enqueue(self, names: Collection[str]) -> None:
        """Put idle tasks in line, unless an unsettled call, a stop or an expiry ends the run first."""
        if names:
            await self._owner.write(lambda run: decisions.expiries(run, current_clock().now()))
        for name in names:
            state = self._run.tasks[name]
            unknown = (outcome_unknown(call) for call in state.calls if self._needs_a_person(call))
            if stop := next(unknown, None) or next(filter(None, map(ending_at, state.gates.values())), None):
                self._stops[name] = stop
                if isinstance(stop, TaskExecutionError):
                    await self._tasks[name].fail(stop)
            else:
                self._stops.pop(name, None)
                self._waiting.add(name)

    def _needs_a_person(self, call: Call) -> bool:
        if not call.is_unsettled:
            return False
        tool = tool_of(self._run, self._plan, call)
        attempted = tool and tool.attempted_in(call.intent)
        return not (attempted and attempted.verify)

    def _rejected(self) -> set[str]:
        """The rejected tasks that stop their dependants, and those dependants."""
        names = [name for name in self._plan.tasks if self._run.tasks[name].stops_dependants]
        return set().union(*map(self._plan.downstream, names))

    def _start_ready(self) -> bool:
        """Start what may start, and return whether anything is running."""
        if not any(map(self._holds_up_the_rest, self._stops.values())):
            ready = self._waiting - self._rejected()
            for name in [name for name in self._tasks if name in ready]:
                if len(self._running) >= self._room:
                    break
                if all(self._run.tasks[each].is_over for each in self._plan.tasks[name].after):
                    self._waiting.remove(name)
                    self._running[asyncio.create_task(_outcome(self._tasks[name].run()))] = name
        return bool(self._running)

    def _holds_up_the_rest(self, stop: BaseException) -> bool:
        if isinstance(stop, Parked):
            return not self._plan.is_parallel
        return not (self._keep_going and isinstance(stop, TaskExecutionError))

    async def _collect(self) -> None:
        next_look = POLL_EVERY - time.monotonic() % POLL_EVERY  # the same for all runs, which share a query
        done, _ = await asyncio.wait(self._running, timeout=next_look, return_when=asyncio.FIRST_COMPLETED)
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
            self._tasks[name].scope.wake_if_due()

    def _error(self) -> TaskExecutionError | None:
        stops = [self._stops[name] for name in self._plan.tasks if name in self._stops]
        for stop in stops:
            if isinstance(stop, StoreError):
                raise stop
        errors = [stop for stop in stops if isinstance(stop, TaskExecutionError)]
        if unknown := next((error for error in errors if isinstance(error, OutcomeUnknownError)), None):
            unknown.problem += "".join(f"\n{other.cause}" for other in errors if other is not unknown)
            return unknown
        return ParallelExecutionError(errors) if len(errors) > 1 else next(iter(errors), None)

    def _ending(self, error: TaskExecutionError | None, run: RunState) -> list[JournalEvent]:
        """Nothing, if a gate has closed just as the run was about to park at it."""
        stops = self._stops.values()
        if error:
            step, escalate = f"{error.advice}, then resume the run.", any(map(_is_for_a_person, stops))
            return [endings.finished(run, ExitReason.ERROR, error.cause, step, escalate)]
        ended = [stop.ending(run) for stop in stops if isinstance(stop, Ended)]
        if run.cancelled_by and stops:
            ended.append(endings.cancelled(run, run.cancelled_by))
        if ended:
            return [endings.gravest(ended)]
        if stops:
            return [] if self._answered() else [RunParked()]
        if unrun := [name for name in self._tasks if name in self._waiting]:
            return [endings.rejected(run, unrun)]
        return [endings.finished(run, ExitReason.COMPLETED)]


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
