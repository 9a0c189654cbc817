"""One trial as the fakes see it: what they replay, which call fails, and what they had to assume."""

from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from dalsegno.engine.meters import Stopwatch
from dalsegno.engine.signals import Ended
from dalsegno.journal import endings
from dalsegno.journal.codec import EventRow
from dalsegno.runtime.clock import Duration, current_clock
from dalsegno.runtime.threads import Overdue
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.testing.drills.faults import Crash, Fault
from dalsegno.testing.drills.matching import StepMatcher
from dalsegno.testing.drills.recording import RecordedCall, Recording
from dalsegno.testing.drills.stores import ScratchStore

_INSTANT = 1e-6  # seconds; enough to be past a limit, whatever the rounding


class NotRecorded(BaseException):
    """A workflow took a step for which the run has no result. The trial ends there."""


@dataclass
class TrialState:
    """The state of one trial, from its start through its resume. The baseline has no `target`.

    Attributes:
        deadline: The run's.
        has_acted: Whether the fault came after the side effect.
        task_names: The name that each recorded task has in this trial, where the two may differ.
    """

    recording: Recording
    scripts: Mapping[str, list[RecordedCall]]
    store: ScratchStore
    deadline: Duration | None
    target: RecordedCall | None = None
    fault: Fault | None = None
    was_injected: bool = False
    has_acted: bool = False
    task_names: dict[str, str] = field(default_factory=dict)
    assumed: dict[str, None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.matcher = StepMatcher(self.recording.run)
        self._began: dict[str, float] = {}  # by task
        self._rows_at_crash: list[EventRow] = []

    def script(self, script_id: str) -> list[RecordedCall]:
        if script_id not in self.scripts:
            raise NotRecorded(script_id.removeprefix("task "))
        return self.scripts[script_id]

    async def replay(self, call: RecordedCall, name: str, timeout: float, *, is_fallback: bool) -> None:
        """Take as long as the call did, or raise the trial's fault. A fallback always works."""
        task = call.callee.task
        self._began.setdefault(task, current_clock().monotonic())
        if is_fallback:
            self.assume_fallback_works(task, name)
        elif error := self._error_for(call):
            if isinstance(error, Overdue):
                await self._hang(task, timeout)
            raise error
        await current_clock().sleep(call.seconds)

    def assume_fallback_works(self, task: str, fallback: str) -> None:
        if fallback not in self.recording.sources[task]:
            self.assumed[f"The fallback {fallback} works. It has no recording."] = None

    def forget_after_crash(self) -> None:
        """Drop what the engine wrote after the point at which the process would have died."""
        self.store.rows, self.matcher = self._rows_at_crash, StepMatcher(self.recording.run)

    def _error_for(self, call: RecordedCall) -> BaseException | None:
        if not (self.fault and self.target):
            return None
        is_due = call is self.target
        if self.was_injected:
            is_due = self.fault.lasts and call.callee == self.target.callee
        make = self.fault.error_for(call.callee.kind)
        if not (is_due and make):
            return None
        self.was_injected = True
        self.has_acted = isinstance(error := make(), SchemaError)
        if isinstance(error, Crash):
            self._rows_at_crash = list(self.store.rows)
        return error

    async def _hang(self, task: str, timeout: float) -> None:
        """Wait for the first limit that would end a hang. The engine's own timers run on real time."""
        clock = current_clock()
        deadline = Stopwatch(self.deadline).limit - clock.monotonic()
        task_limit = Stopwatch(self.recording.tasks[task].task.timeout).limit
        wait = min(timeout, deadline, self._began[task] + task_limit - clock.monotonic())
        await clock.sleep(wait + _INSTANT)
        if wait == deadline:
            raise Ended(endings.out_of_time)


current_trial: ContextVar[TrialState] = ContextVar("dalsegno_trial")
