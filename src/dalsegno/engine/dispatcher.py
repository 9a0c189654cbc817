"""Sends a run's events to its listeners and to the log. Their errors never disturb the run."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from dalsegno.failures import Failure, classify
from dalsegno.journal import events
from dalsegno.journal.codec import EventRow, to_public
from dalsegno.outputs import Event, ExitReason
from dalsegno.runtime.threads import Overdue, call_within

Listener = Callable[[Event], object]

LISTENER_TIMEOUT = 10.0
MAX_SIDE_ERRORS = 100

_WARNINGS = (
    *(events.AttemptFailed, events.TaskFailed, events.ReviewExpired, events.RunInterrupted),
    *(events.StepFailed, events.RunRaised, events.WorkLeftUndone, events.EffectWaived),
)
_MILESTONES = (
    *(events.RunStarted, events.RunResumed, events.RunParked, events.RunFinished, events.RollbackStarted),
    *(events.TaskStarted, events.TaskFinished, events.TaskSkipped, events.TaskDeclined),
    *(events.StepStarted, events.StepAbandoned, events.ChildReturned),
    *(events.ReviewRequested, events.ReviewDecided),
)
_LEVELS = dict.fromkeys(events.TYPES.values(), logging.DEBUG)
_LEVELS |= dict.fromkeys(_WARNINGS, logging.WARNING) | dict.fromkeys(_MILESTONES, logging.INFO)
_MAY_WARN = {*_WARNINGS, events.RunFinished}
_LOGGED = (
    *("task", "kind", "subject", "replaces", "model", "tool"),
    *("exit_reason", "degraded", "move", "wait", "then", "verdict", "action"),
)
# A workflow's drift error shows the arguments of both calls, which are not for listeners.
_DRIFTED_CALL = re.compile(r"\n  (?:recorded|new): .*")

log = logging.getLogger("dalsegno")
log.addHandler(logging.NullHandler())


class EventDispatcher:
    def __init__(self, run_id: str, listeners: Sequence[Listener]) -> None:
        self.side_errors: list[Failure] = []
        self._run_id = run_id
        self._listeners = list(listeners)

    @property
    def has_listeners(self) -> bool:
        return bool(self._listeners) or log.isEnabledFor(logging.INFO)

    async def emit(self, entries: Sequence[tuple[EventRow, events.JournalEvent]]) -> None:
        is_heard = self.has_listeners
        for row, event in entries:
            if not (is_heard or type(event) in _MAY_WARN):
                continue
            has_failed = type(event) is events.RunFinished and event.exit_reason is ExitReason.ERROR
            if log.isEnabledFor(level := logging.ERROR if has_failed else _LEVELS[type(event)]):
                self._log(level, self._public(row, event))
            if self._listeners:
                await self._tell_listeners(row, event)

    async def _tell_listeners(self, row: EventRow, event: events.JournalEvent) -> None:
        for listener in tuple(self._listeners):
            public = self._public(row, event)
            try:
                await call_within(partial(listener, public), LISTENER_TIMEOUT, is_detached=True)
            except Exception as error:
                self.report_side_error("listener", error)
                if isinstance(error, Overdue):
                    self._listeners.remove(listener)  # or the run would wait again at each event

    def _public(self, row: EventRow, event: events.JournalEvent) -> Event:
        if isinstance(event, events.RunFinished) and event.cause:
            event = replace(event, cause=_DRIFTED_CALL.sub("", event.cause))
        return to_public(self._run_id, row, event, with_content=False)

    def _log(self, level: int, public: Event) -> None:
        words = [public.type, *(f"{name}={public.data[name]}" for name in _LOGGED if public.data.get(name))]
        if failure := public.data.get("failure"):
            words.append(f"| {Failure.from_dict(failure)}")
        line = " ".join(" ".join(words).split())  # a provider's message may have several
        log.log(level, "Run %s: %s", self._run_id, line, extra={"dalsegno_event": public})

    def report_side_error(self, source: str, error: Exception) -> None:
        failure = classify(error).replace(source=source)
        log.warning("Run %s: %s", self._run_id, failure)
        if len(self.side_errors) < MAX_SIDE_ERRORS:
            self.side_errors.append(failure)
