"""Forward the runs that are due from the journal to Temporal.

A submit, a decision or a settlement only writes to the journal. Each worker forwards what it finds due there,
so no wake-up is lost with its sender, or with Temporal's own database.
"""

import asyncio
import time
from dataclasses import dataclass

from dalsegno.journal.catalog import Catalog
from dalsegno.journal.store import IndexEntry, Store
from dalsegno.runtime.threads import in_thread
from dalsegno.workers.temporal.client import Queue

FIRST_REMINDER = 30.0  # seconds until Temporal is notified again of a run that nobody has taken
LAST_REMINDER = 600.0
CHECK_EVERY = 15.0

_BATCH_SIZE = 32
_LOOK_AHEAD = 100  # runs still to be forwarded, so that a poll costs the same with any backlog


@dataclass(frozen=True)
class _Notified:
    again_at: float
    pause: float


class Forwarder:
    def __init__(self, store: Store, pipeline: str, queue: Queue) -> None:
        self._store, self._pipeline, self._queue = store, pipeline, queue
        self._check_at = time.monotonic() + CHECK_EVERY
        self._notified: dict[tuple[str, int], _Notified] = {}  # by run id and number of its last event

    async def forward(self, *, has_free_slot: bool) -> None:
        """Forward the due runs. New ones come last, and need a free slot so as not to flood Temporal."""
        if time.monotonic() >= self._check_at:  # so that an outage is logged even when no run is due
            await self._queue.check()
            self._check_at = time.monotonic() + CHECK_EVERY
        waiting = await in_thread(self._to_notify)
        chosen = [*filter(_has_begun, waiting), *(e for e in waiting if has_free_slot and not _has_begun(e))]
        notifications = map(self._notify, chosen[:_BATCH_SIZE])
        for fault in filter(None, await asyncio.gather(*notifications, return_exceptions=True)):
            raise fault

    def _to_notify(self) -> list[IndexEntry]:
        """Return the oldest due runs to forward. Forget the forwarded runs that this scan does not reach."""
        now, waiting, seen = time.monotonic(), [], {}
        for entry in Catalog(self._store).due(self._pipeline):
            if notified := self._notified.get(run := (entry.run_id, entry.last)):
                seen[run] = notified
            if not notified or notified.again_at <= now:
                waiting.append(entry)
                if len(waiting) == _LOOK_AHEAD:
                    break
        self._notified = seen
        return waiting

    async def _notify(self, entry: IndexEntry) -> None:
        await self._queue.start(entry.run_id, wake=_has_begun(entry))
        before = self._notified.get((entry.run_id, entry.last))
        pause = min(2 * before.pause, LAST_REMINDER) if before else FIRST_REMINDER
        self._notified[entry.run_id, entry.last] = _Notified(time.monotonic() + pause, pause)


def _has_begun(entry: IndexEntry) -> bool:
    """Whether the run has begun. Only such a run can have a sleeping workflow."""
    return entry.last > 1
