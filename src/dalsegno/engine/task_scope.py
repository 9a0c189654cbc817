"""The context of one task in a run: its state, its timeout, and its access to the journal."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from dalsegno.engine.context_window import EarlierTurns
from dalsegno.engine.dispatcher import EventDispatcher
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.meters import Meter, Running, Stopwatch
from dalsegno.engine.ownership import Owner
from dalsegno.engine.requests.external import ExternalNotes
from dalsegno.engine.results import FinishedOutputs
from dalsegno.engine.signals import Ended, SiblingStopped
from dalsegno.errors import AgentExecutionError, TaskExecutionError, ToolExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.files import File
from dalsegno.files.references import FileTable
from dalsegno.journal import endings
from dalsegno.journal.events import JournalEvent
from dalsegno.journal.state import Call, RunState, TaskState
from dalsegno.models import Message, Model
from dalsegno.recovery import Recovery
from dalsegno.runtime.futures import Promise
from dalsegno.runtime.threads import STILL_RUNNING, in_thread
from dalsegno.spec.context import WatchedContext
from dalsegno.spec.data import digest
from dalsegno.spec.plan import PlannedTask
from dalsegno.spec.review import Reviewer
from dalsegno.streams.translator import Translator


class EffectGuard:
    """Decides when a side effect may start. An ensemble's always may. A workflow's may have to wait."""

    @property
    def is_stopping(self) -> bool:
        return False

    async def admit(self, invocation: Invocation) -> None:
        """Return when the attempt may be made."""


@dataclass(frozen=True, kw_only=True)
class Execution:
    """What all tasks of a run share, from its start or resume to its next ending."""

    owner: Owner
    inputs: dict[str, Any]
    deps: Any
    recovery: Recovery
    dispatcher: EventDispatcher
    reviewer: Reviewer | None = None
    meters: Sequence[Meter] = ()
    guard: EffectGuard = field(default_factory=EffectGuard)
    earlier: EarlierTurns = field(default_factory=EarlierTurns)
    external_notes: ExternalNotes = field(default_factory=ExternalNotes)
    stream: Translator | None = None
    check_models: Callable[[Sequence[Model], Sequence[Meter]], None]

    @cached_property
    def deadlines(self) -> list[Stopwatch]:
        """The stopwatches of the budgets that have a deadline."""
        return [meter.stopwatch for meter in self.meters if meter.stopwatch.limit < math.inf]

    def time_left(self) -> float:
        return min(each.left for each in self.deadlines) if self.deadlines else math.inf

    async def record_start(self, *events: JournalEvent) -> None:
        """Record the start of a task. It shares the next commit, unless someone is to be told at once."""
        if self.stream or self.dispatcher.has_listeners or self.owner.journal.files.new:
            await self.owner.write(lambda _: events)
        else:
            await self.owner.stage(events)


class TaskScope:
    """Holds what one task needs to run. `siblings` are the tasks whose outputs it may see, by name."""

    bad_edits = 0
    is_interrupted = False
    has_stopped_call = False  # one of the calls that overlap has stopped the task
    abandoned: Promise[Any] | None = None  # the latest call that we stopped waiting for
    verify_latest: Callable[[], Awaitable[object]] | None = None  # settles its latest call
    has_only_read: Callable[[], bool] | None = None  # of its latest call that has an intent
    left_undone: Callable[[str], Sequence[JournalEvent]] | None = None  # goes with a call's result
    _overlaps = 0
    _timer: tuple[asyncio.Timeout, Callable[[], bool]] | None = None

    def __init__(
        self, execution: Execution, planned: PlannedTask, siblings: Mapping[str, PlannedTask] | None = None
    ) -> None:
        self.siblings = siblings or {}
        self.execution = execution
        self.planned = planned
        self.name = planned.name
        self.run: RunState = execution.owner.journal.state
        self.stopwatch = Stopwatch(planned.task.timeout)
        self._loaded: dict[File, File] = {}

    @cached_property
    def effect_lock(self) -> asyncio.Lock:
        """Delegates overlap, and their side effects must not."""
        return asyncio.Lock()

    @property
    def state(self) -> TaskState:
        return self.run.tasks[self.name]

    @property
    def is_in_effect(self) -> bool:
        """Whether an attempt at a side effect is under way."""
        token = self.execution.owner.token
        is_in_flight = any(call.is_in_flight(token) for call in self.state.calls)
        return is_in_flight and not (self.has_only_read and self.has_only_read())

    def record(self, *events: JournalEvent) -> Coroutine[Any, Any, None]:
        return self.execution.owner.write(lambda _: events)

    @property
    def files(self) -> FileTable:
        return self.execution.owner.journal.files

    async def with_bytes(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """Return the messages with their files in memory. The task reads each from the store once."""
        if not (files := [file for message in messages for file in message.files]):
            return messages
        for file in files:
            if file not in self._loaded:
                self._loaded[file] = await in_thread(self.files.from_store(file.reference).loaded)
        return tuple(
            replace(each, files=tuple(map(self._loaded.__getitem__, each.files))) if each.files else each
            for each in messages
        )

    def let_go(self) -> None:
        """Drop the task's files. Once it is over, drop what refers back here, which only a GC could free."""
        self._loaded.clear()
        if self.state.is_over and not self.abandoned:
            self.verify_latest = self.has_only_read = self.left_undone = None

    def undone_by(self, call: Call) -> Sequence[JournalEvent]:
        return self.left_undone(call.id) if self.left_undone else ()

    def start_call(self, call: Call) -> None:
        if self.execution.stream:
            self.execution.stream.start_call(call)

    def key(self, *call: object) -> str:
        state = self.state
        return digest(self.run.start.nonce, state.key_name or self.name, state.key_epoch, *call)

    def context(self, key: str | None = None, attempt: int = 1) -> WatchedContext:
        outputs = FinishedOutputs(self.run, self.siblings)
        return WatchedContext(
            inputs=self.files.with_files(deepcopy(self.execution.inputs)),
            outputs=outputs,
            missing=outputs.missing,
            deps=self.execution.deps,
            run_id=self.run.run_id,
            labels=dict(self.run.start.labels),
            task_name=self.planned.local_name,
            idempotency_key=key or self.key(),
            attempt=attempt,
        )

    # Time, and other reasons to stop

    def time_left(self) -> float:
        left = self.stopwatch.left
        return min(left, self.execution.time_left()) if self.execution.deadlines else left

    def checkpoint(self) -> None:
        """Raise if no further call should start."""
        self.execution.owner.check()
        if self.is_interrupted:
            raise asyncio.CancelledError
        if self.run.cancelled_by or self.time_left() <= 0:
            raise self._why_stop()
        if self.has_stopped_call:
            raise SiblingStopped

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Mark a block in which calls overlap. A stop of one holds until the outermost such block ends."""
        self._overlaps += 1
        try:
            yield
        finally:
            self._overlaps -= 1
            self.has_stopped_call &= self._overlaps > 0

    def _why_stop(self) -> BaseException:
        if self.run.cancelled_by:
            return Ended(partial(endings.cancelled, by=self.run.cancelled_by))
        if self.execution.time_left() <= self.stopwatch.left:
            return Ended(endings.out_of_time)
        return self._timed_out()

    def _timed_out(self) -> TaskExecutionError:
        message = f"The task ran past its timeout of {self.stopwatch.limit:g} s."
        is_running = self.abandoned is not None and not self.abandoned.done()
        failure = Failure(Kind.TIMEOUT, f"{message} {STILL_RUNNING}" if is_running else message)
        if self.planned.handler:
            return ToolExecutionError(failure, tool_name=self.planned.handler.name, tool_input={})
        return AgentExecutionError(failure)

    async def timed(self, work: Callable[[], Awaitable[None]]) -> None:
        """Await `work`, and interrupt it at the timeout. A cancel lets a side effect finish first."""
        with Running([self.stopwatch, *self.execution.deadlines]):
            self.checkpoint()
            if not await self.until(self.time_left(), self._is_cancelled, work):
                await self.record()  # waits for a write that was under way
                if not self.state.is_over:
                    raise self._why_stop()

    def _is_cancelled(self) -> bool:
        return bool(self.run.cancelled_by) and not self.is_in_effect

    @contextmanager
    def timeout_paused(self) -> Iterator[None]:
        """Pause the task's timeout for the block. The run's deadline still applies."""
        stopwatch, self.stopwatch = self.stopwatch, Stopwatch(None)
        left = stopwatch.left
        self._reset_timer()
        try:
            yield
        finally:
            stopwatch.refund(0 if left == math.inf else left - stopwatch.left)
            self.stopwatch = stopwatch
            self._reset_timer()

    def _reset_timer(self) -> None:
        if self._timer and not self._timer[0].expired():
            left = self.time_left()
            self._timer[0].reschedule(None if left == math.inf else asyncio.get_running_loop().time() + left)

    async def until(
        self, limit: float, condition: Callable[[], bool], work: Callable[[], Awaitable[None]]
    ) -> bool:
        """Return whether `work` ended within `limit` seconds, and before `wake_if_due` found `condition`."""
        timer = asyncio.timeout(None if limit == math.inf else limit)
        try:
            async with timer:
                self._timer = timer, condition
                await work()
                return True
        except TimeoutError:
            if not timer.expired():
                raise
            return False
        finally:
            self._timer = None

    def wake_if_due(self) -> None:
        """End the wait of `until` if its condition now holds, as it may after others wrote to the journal."""
        if self._timer and not self._timer[0].expired() and self._timer[1]():
            self._timer[0].reschedule(0)
