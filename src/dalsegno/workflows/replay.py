"""What all steps of one execution of a workflow share: the history, the waits, and the reasons to stop."""

from __future__ import annotations

import asyncio
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

from dalsegno.engine.invocations import Invocation
from dalsegno.engine.task_scope import EffectGuard, Execution, TaskScope
from dalsegno.errors import BudgetExceededError, RunMismatchError, TaskExecutionError, WorkflowUsageError
from dalsegno.journal.events import JournalEvent, TaskEvent, TimeRead
from dalsegno.journal.state import Call
from dalsegno.models import Model
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import in_thread
from dalsegno.spec.data import digest
from dalsegno.spec.interception import interceptor
from dalsegno.workflows.branches import Branch, outside_the_function
from dalsegno.workflows.drift import unreached_effects_error
from dalsegno.workflows.going_ahead import may_go_ahead
from dalsegno.workflows.history import History, effects_of
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.live_branches import Branches
from dalsegno.workflows.retried_failures import to_take_back
from dalsegno.workflows.sequencer import Busy, Concession, Sequencer, end_of
from dalsegno.workflows.setbacks import Setbacks
from dalsegno.workflows.waiter import Waiter

# Steps that queue for the journal to record their start. The rest of a wide `gather` waits before the engine
# has set anything up for it, so the first results come early and memory stays flat.
MAX_STARTING = 100


class RetryWithheld(BaseException):
    """A failed step is not tried again, since the recorded side effects lie on the path of its error.

    If they are behind a lock instead, such as a semaphore that the step holds, it is admitted.
    """


class Replay(EffectGuard):
    """A first run is a replay of an empty history. It lives on the run's event loop.

    Attributes:
        is_dry: It only looks for the code of the recorded steps, and puts that in `found`.
        stops: Why the run has to end. Nothing that the function does takes one back.
        running: The engine's work on each step that has not come to rest.
        in_flight: The same, less the steps that only await a child's function.
        has_missed_a_cancel: A recorded cancel has not come, so the loser of a race may be going on.
        objection: Why no new side effect may start, if the replay has lost something.
    """

    def __init__(self, execution: Execution, *, is_dry: bool = False) -> None:
        self.owner, self.run, self.is_dry = execution.owner, execution.owner.journal.state, is_dry
        self.loop = asyncio.get_running_loop()
        self.supervisor, self.busy = Waiter(), Busy()
        self.branches = Branches(has_history=bool(self.run.steps))
        self.history = History(self.run, self.branches)
        self.sequencer = Sequencer(self.history.moments(), self.branches, self.busy, self._stuck)
        self.stops: list[BaseException] = []
        self.running: dict[asyncio.Task[Any], TaskScope] = {}
        self.in_flight: set[asyncio.Task[Any]] = set()
        self.found: dict[str, TaskScope] = {}
        self.setbacks = Setbacks(self.run)
        self.has_ended = self.has_missed_a_cancel = False
        self.objection: RunMismatchError | None = None
        self.starting = asyncio.Semaphore(MAX_STARTING)
        self._checked_models: dict[int, Model] = {}
        self._checking = asyncio.Lock()
        self._held: dict[str, Invocation] = {}  # by task
        self._withheld: list[Invocation] = []
        self._unsettled = self.run.unsettled
        self._new_times: list[JournalEvent] = []

    @property
    def is_stopping(self) -> bool:
        return bool(self.stops)

    def stop(self, reason: BaseException) -> None:
        is_known = isinstance(reason, BudgetExceededError) and BudgetExceededError in map(type, self.stops)
        self.stops += [] if is_known else [reason]
        self.supervisor.check()

    async def stop_here(self, reason: BaseException) -> NoReturn:
        """End the run from one of the function's branches. Only the first misuse is reported."""
        if not (self.is_stopping and isinstance(reason, WorkflowUsageError)):
            self.stop(reason)
        await self.halt()

    async def halt(self) -> NoReturn:
        """Keep the function from going on. It is cancelled once the steps in flight have come to rest."""
        await (asyncio.sleep(0.05) if self.has_ended else self.loop.create_future())
        raise asyncio.CancelledError

    def start(
        self, work: Coroutine[Any, Any, Any], scope: TaskScope, inside: InsideStep
    ) -> asyncio.Task[Any]:
        context = outside_the_function()
        context.run(interceptor.set, inside)
        task = asyncio.Task(work, loop=self.loop, context=context)
        self.running[task] = scope
        self.in_flight.add(task)
        task.add_done_callback(self._came_to_rest, context=context)
        return task

    def _came_to_rest(self, task: asyncio.Task[Any]) -> None:
        del self.running[task]
        self.in_flight.discard(task)
        self.supervisor.check()

    @contextmanager
    def awaiting_function(self) -> Iterator[None]:
        """The current task does no work of its own meanwhile, so a stop does not wait for it."""
        task = asyncio.current_task()
        assert task
        self.in_flight.discard(task)
        self.supervisor.check()
        try:
            yield
        finally:
            self.in_flight.add(task)

    def note_event(self, event: JournalEvent) -> None:
        step = self.run.steps.get(event.task) if isinstance(event, TaskEvent) else None
        if step and step.ended_seq == self.run.seq:
            self.sequencer.expect(end_of(step.started.task))

    def take_turn(self, branch: Branch, step: str) -> Coroutine[Any, Any, None]:
        has_rivals = len(self.branches.live) > 1 and any(self.running[t].name != step for t in self.in_flight)
        return self.sequencer.take_turn(branch, end_of(step), has_rivals=has_rivals)

    async def check_models(self, models: Sequence[Model], execution: Execution) -> None:
        """Check each model once, when it is first used. Steps go on in the order in which they came."""
        async with self._checking:
            if unchecked := [model for model in models if id(model) not in self._checked_models]:
                await in_thread(execution.check_models, unchecked, execution.meters)
                self._checked_models |= {id(model): model for model in unchecked}

    # Side effects wait for the history

    async def admit(self, invocation: Invocation) -> None:
        inside = interceptor.get()
        assert isinstance(inside, InsideStep)
        if self.objection:
            self.stop(self.objection)
        if not (self._unsettled or self.history.unreached_effects or self.stops):
            return
        self._held[invocation.call.task] = invocation
        self.busy.steps -= 1
        try:
            stall = await self.sequencer.hold(
                inside.branch,
                lambda: inside.is_admitted or self._may_start(invocation.call),
                concession=lambda _: Concession.RETRY if self._may_go_ahead(inside) else None,
            )
        finally:
            self.busy.steps += 1
            del self._held[invocation.call.task]
        if self.is_stopping:
            raise asyncio.CancelledError
        if stall and inside.is_retry and not self.branches.has_one_at_a_lock():
            self._withheld.append(invocation)
            raise RetryWithheld
        inside.is_admitted = stall is not None or inside.is_admitted

    def _may_go_ahead(self, inside: InsideStep) -> bool:
        """The history has nothing that came after an unfollowed error, so its retry may."""
        if inside.is_retry or self._unsettled or self.has_missed_a_cancel:
            return inside.is_retry
        return may_go_ahead(self.run, self.history, self.run.step_of(inside.name), inside.branch)

    def is_held(self, step: str) -> bool:
        return step in self._held

    def _may_start(self, call: Call) -> bool:
        self._unsettled = [each for each in self._unsettled if each.is_unsettled]
        return self.is_stopping or not (self.history.unreached_effects or set(self._unsettled) - {call})

    async def reach_effects(self, parent: str) -> None:
        """Wait until the side effects that were recorded for this function have all been reached."""
        own, unreached = set(self.run.descendants(parent)), self.history.unreached_effects
        await self.sequencer.hold(None, lambda: self.is_stopping or unreached.isdisjoint(own))

    def check_withheld(self) -> None:
        """If a withheld retry's error has ended the run short of the history, the cause is changed code."""
        has_failed = any(isinstance(each, TaskExecutionError) for each in self.stops)
        if self._withheld and has_failed and self.history.unreached_effects:
            self.stop(self._mismatch(self._withheld))

    def _stuck(self) -> None:
        if not self.is_stopping:
            self.stop(self._mismatch([*self._held.values()]))

    def _mismatch(self, held: Sequence[Invocation]) -> RunMismatchError:
        unreached = [name for name in self.run.order if name in self.history.unreached_effects]
        calls = [call for name in unreached for call in effects_of(self.run, name)]
        held_by = calls or self._unsettled
        return unreached_effects_error(self.run, held_by, held, is_after_retry=self.has_retried())

    def has_retried(self) -> bool:
        return self.run.retries_failed or bool(self.retries_to_take_back())

    def retries_to_take_back(self) -> tuple[str, ...]:
        return tuple(to_take_back(self.run, self.history.unreached_effects))

    # The time

    def now(self, parent: str, branch: Branch) -> float:
        """The recorded time, or the present. That is recorded before anything can depend on it."""
        key = digest(parent, branch.path, branch.count((parent, "now")))[:16]
        if key in self.run.times:
            return self.run.times[key]
        read = TimeRead(key=key, time=current_clock().now())
        self._new_times.append(read)
        return read.time

    @property
    def has_new_times(self) -> bool:
        return bool(self._new_times)

    async def record(self, *events: JournalEvent) -> None:
        times = [self._new_times.pop() for _ in range(len(self._new_times))]  # a thread may add one meanwhile
        if times or events:
            await self.owner.write(lambda _: [*times, *events])
