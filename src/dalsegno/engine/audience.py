"""Listeners, and faults on the side that must not disturb the run."""

import logging
from collections.abc import Callable, Sequence
from functools import partial

from dalsegno.failures import Failure, Kind, classify
from dalsegno.journal.codec import Row, to_event
from dalsegno.journal.facts import Fact
from dalsegno.outputs import Event
from dalsegno.recovery.threads import call_within

Listener = Callable[[Event], object]

LISTENER_TIMEOUT = 10.0
MAX_SIDE_ERRORS = 100

log = logging.getLogger("dalsegno")
log.addHandler(logging.NullHandler())


class Audience:
    def __init__(self, run_id: str, listeners: Sequence[Listener]) -> None:
        self.side_errors: list[Failure] = []
        self._run_id = run_id
        self._listeners = list(listeners)

    async def tell(self, row: Row, fact: Fact) -> None:
        for listener in tuple(self._listeners):
            event = to_event(self._run_id, row, fact, with_content=False)
            try:
                await call_within(partial(listener, event), LISTENER_TIMEOUT)
            except Exception as error:
                if self.note("listener", error).kind is Kind.TIMEOUT:
                    self._listeners.remove(listener)  # or the run would wait again at each event

    def note(self, source: str, error: Exception) -> Failure:
        failure = classify(error).replace(source=source)
        log.warning("Run %s: %s", self._run_id, failure)
        if len(self.side_errors) < MAX_SIDE_ERRORS:
            self.side_errors.append(failure)
        return failure
