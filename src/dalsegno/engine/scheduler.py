"""Schedule a plan's tasks."""

import asyncio
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from dalsegno.engine.gates import ending_at, record_expiries
from dalsegno.engine.results import tool_of
from dalsegno.engine.signals import Ended, Parked
from dalsegno.engine.stops import let_effects_finish, raised_by
from dalsegno.engine.task import TaskRun
from dalsegno.engine.task_scope import Execution, TaskScope
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import OutcomeUnknownError, StoreError, TaskExecutionError
from dalsegno.journal import endings
from dalsegno.journal.polling import polled
from dalsegno.journal.state import Call
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import AT_ONCE
from dalsegno.spec.plan import Plan


class Scheduler:
    def __init__(self, execution: Execution, plan: Plan) -> None:
        self._execution, self._owner, self._plan = execution, execution.owner, plan
        self._run = execution.owner.journal.state
        self._max_running = (plan.max_concurrency or len(plan.tasks)) if plan.is_parallel else 1
        self._tasks = {  # those that are not over
            name: TaskRun(TaskScope(execution, planned, plan.tasks))
            for name, planned in plan.tasks.items()
            if not self._run.tasks[name].is_over
        }
        self._new = list(self._tasks)
        self._waiting: set[str] = set()
        self._rejected = {name for name in plan.tasks if self._run.tasks[name].stops_dependants}
        self._running: dict[asyncio.Task[BaseException | None], TaskScope] = {}
        self._stops: dict[str, BaseException] = {}  # why each stopped task is not over
        self._changed = asyncio.Event()
        self._is_behind = False  # the store has events that the journal lacks

    async def run(self) -> list[BaseException]:
        """Run every task that can run, and return why the others have stopped. It may be called again."""
        try:
            new, self._new = self._new, []
            await self._enqueue(new or self.answered())
            with polled(self._owner.journal, self._on_poll):
                while self._start_ready():
                    await self._collect()
                    await self._enqueue(self.answered())
        except asyncio.CancelledError as cancellation:
            if cancellation.args != (AT_ONCE,):
                await let_effects_finish(self._running)
            raise
        finally:
            for task in self._running:
                task.cancel()
            if self._running:
                await asyncio.wait(self._running)
        if not self._stops and self._waiting and self._rejected:
            rejected = [name for name in self._plan.tasks if name in self._rejected]
            unrun = [name for name in self._tasks if name in self._waiting]
            return [Ended(partial(endings.rejected, names=rejected, unrun=unrun))]
        return [self._stops[name] for name in self._tasks if name in self._stops]

    def answered(self) -> list[str]:
        """Return the parked tasks whose review has since been decided, or has expired."""
        parked = {name: stop.gate for name, stop in self._stops.items() if isinstance(stop, Parked)}
        now = current_clock().now()
        return [name for name, gate in parked.items() if not gate.is_open or gate.is_overdue(now)]

    async def _enqueue(self, names: Collection[str]) -> None:
        """Queue idle tasks, unless an unsettled call, a stop or an expiry ends the run first."""
        if names and self._run.gates:
            await record_expiries(self._owner)
        for name in names:
            state = self._run.tasks[name]
            unknown = (self._unverifiable(call) for call in state.calls if call.is_unsettled)
            if stop := next(filter(None, chain(unknown, map(ending_at, state.gates.values()))), None):
                self._stops[name] = stop
                if isinstance(stop, TaskExecutionError):
                    await self._tasks[name].fail(stop)
            else:
                self._stops.pop(name, None)
                self._waiting.add(name)

    def _unverifiable(self, call: Call) -> OutcomeUnknownError | None:
        """Return the error for an unsettled call, unless its tool has a `verify` function to settle it."""
        tool = tool_of(self._run, self._plan.tasks[call.task], call)
        attempted = tool and tool.attempted_in(call.intent)
        return None if attempted and attempted.verify else outcome_unknown(call, tool=tool)

    def _start_ready(self) -> bool:
        """Start the tasks that are ready, and return whether any task is running."""
        if not (
            self._execution.guard.is_stopping or any(map(self._blocks_other_tasks, self._stops.values()))
        ):
            for task in islice(self._ready(), self._max_running - len(self._running)):
                self._waiting.remove(task.scope.name)
                work = asyncio.create_task(raised_by(task.run()))
                work.add_done_callback(lambda _: self._changed.set())
                self._running[work] = task.scope
        return bool(self._running)

    def _ready(self) -> Iterator[TaskRun]:
        """Yield the waiting tasks whose context is over, and has no rejected task in it."""
        barred = {name for each in self._rejected for name in self._plan.downstream(each)}
        for name, task in self._tasks.items():
            is_free = name in self._waiting and name not in barred
            if is_free and self._tasks.keys().isdisjoint(task.scope.planned.after):
                yield task

    def _blocks_other_tasks(self, stop: BaseException) -> bool:
        if isinstance(stop, Parked):
            return not self._plan.is_parallel
        return not (self._plan.keep_going and isinstance(stop, TaskExecutionError))

    def _on_poll(self, is_behind: bool) -> None:
        self._is_behind |= is_behind
        self._wake_tasks()
        if is_behind or self.answered():
            self._changed.set()

    def _wake_tasks(self) -> None:
        for scope in self._running.values():
            scope.wake_if_due()

    async def _collect(self) -> None:
        await self._changed.wait()
        self._changed.clear()
        if self._is_behind:
            self._is_behind = False
            with suppress(StoreError):  # if the fault lasts, the next write reports it
                await self._owner.journal.refresh()
        for task in [task for task in self._running if task.done()]:
            scope = self._running.pop(task)
            if not task.cancelled() and (stop := task.result()):
                if not isinstance(stop, TaskExecutionError | StoreError | Parked | Ended):
                    raise stop
                self._stops[scope.name] = stop
            elif task.cancelled() and not self._execution.guard.is_stopping:
                raise asyncio.CancelledError
            elif scope.state.is_over:
                del self._tasks[scope.name]
                self._rejected |= {scope.name} if scope.state.stops_dependants else set()
        self._wake_tasks()
