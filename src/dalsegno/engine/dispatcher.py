"""Listeners, the log, and faults on the side that must not disturb the run."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from dalsegno.failures import Failure, classify
from dalsegno.journal.codec import EventRow, to_public
from dalsegno.journal.events import JournalEvent, RunFinished
from dalsegno.outputs import Event, ExitReason
from dalsegno.runtime.threads import Overdue, call_within

Listener = Callable[[Event], object]

LISTENER_TIMEOUT = 10.0
MAX_SIDE_ERRORS = 100

_LEVELS = {
    **dict.fromkeys(("attempt_failed", "task_failed", "review_expired", "run_interrupted"), logging.WARNING),
    **dict.fromkeys(("task_started", "task_finished", "task_skipped", "task_declined"), logging.INFO),
    **dict.fromkeys(("run_started", "run_resumed", "run_parked", "run_finished"), logging.INFO),
    **dict.fromkeys(("review_requested", "review_decided", "rollback_started"), logging.INFO),
}
_LOGGED = ("task", "model", "tool", "exit_reason", "degraded", "move", "wait", "then", "verdict", "action")

log = logging.getLogger("dalsegno")
log.addHandler(logging.NullHandler())


class EventDispatcher:
    def __init__(self, run_id: str, listeners: Sequence[Listener]) -> None:
        self.side_errors: list[Failure] = []
        self._run_id = run_id
        self._listeners = list(listeners)

    async def emit(self, row: EventRow, event: JournalEvent) -> None:
        self._log(row, event)
        for listener in tuple(self._listeners):
            public = to_public(self._run_id, row, event, with_content=False)
            try:
                await call_within(partial(listener, public), LISTENER_TIMEOUT)
            except Exception as error:
                self.report_side_error("listener", error)
                if isinstance(error, Overdue):
                    self._listeners.remove(listener)  # or the run would wait again at each event

    def _log(self, row: EventRow, event: JournalEvent) -> None:
        has_failed = isinstance(event, RunFinished) and event.exit_reason is ExitReason.ERROR
        level = logging.ERROR if has_failed else _LEVELS.get(row.type, logging.DEBUG)
        if log.isEnabledFor(level):
            public = to_public(self._run_id, row, event, with_content=False)
            words = [
                public.type,
                *(f"{name}={public.data[name]}" for name in _LOGGED if public.data.get(name)),
            ]
            if failure := public.data.get("failure"):
                words.append(f"| {Failure.from_dict(failure)}")
            line = " ".join(" ".join(words).split())  # a provider's message may have several
            log.log(level, "Run %s: %s", self._run_id, line, extra={"dalsegno_event": public})

    def report_side_error(self, source: str, error: Exception) -> None:
        failure = classify(error).replace(source=source)
        log.warning("Run %s: %s", self._run_id, failure)
        if len(self.side_errors) < MAX_SIDE_ERRORS:
            self.side_errors.append(failure)
