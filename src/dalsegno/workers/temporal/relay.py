"""From the journal to Temporal.

Whoever submits, decides or settles only writes to the journal. Each worker passes on what it finds due
there, so no wake-up is lost with its sender, or with Temporal's own database.
"""

import asyncio
import time
from dataclasses import dataclass

from dalsegno.journal.catalog import Catalog
from dalsegno.journal.store import IndexEntry, Store
from dalsegno.runtime.threads import in_thread
from dalsegno.workers.temporal.client import Queue

FIRST_REMINDER = 30.0  # seconds until Temporal is told again of a run that nobody has taken
LAST_REMINDER = 600.0
CHECK_EVERY = 15.0

_AT_ONCE = 32
_LOOK_AHEAD = 100  # of the runs that are yet to be told, so that a poll costs the same with any backlog


@dataclass(frozen=True)
class _Told:
    again_at: float
    pause: float


class Relay:
    def __init__(self, store: Store, pipeline: str, queue: Queue) -> None:
        self._store, self._pipeline, self._queue = store, pipeline, queue
        self._check_at = time.monotonic() + CHECK_EVERY
        self._told: dict[tuple[str, int], _Told] = {}  # by run id and number of its last event

    async def pass_on(self, *, has_room: bool) -> None:
        """New runs come last, and only from a worker with room: a backlog must not flood Temporal."""
        if time.monotonic() >= self._check_at:  # so that the log tells of an outage on a quiet day too
            await self._queue.check()
            self._check_at = time.monotonic() + CHECK_EVERY
        untold = await in_thread(self._untold)
        chosen = [*filter(_has_begun, untold), *(e for e in untold if has_room and not _has_begun(e))]
        telling = map(self._tell, chosen[:_AT_ONCE])
        for fault in filter(None, await asyncio.gather(*telling, return_exceptions=True)):
            raise fault

    def _untold(self) -> list[IndexEntry]:
        """The oldest due runs that Temporal should hear of. Those that are not met again are forgotten."""
        now, untold, met = time.monotonic(), [], {}
        for entry in Catalog(self._store).due(self._pipeline):
            if told := self._told.get(run := (entry.run_id, entry.last)):
                met[run] = told
            if not told or told.again_at <= now:
                untold.append(entry)
                if len(untold) == _LOOK_AHEAD:
                    break
        self._told = met
        return untold

    async def _tell(self, entry: IndexEntry) -> None:
        await self._queue.start(entry.run_id, wake=_has_begun(entry))
        before = self._told.get((entry.run_id, entry.last))
        pause = min(2 * before.pause, LAST_REMINDER) if before else FIRST_REMINDER
        self._told[entry.run_id, entry.last] = _Told(time.monotonic() + pause, pause)


def _has_begun(entry: IndexEntry) -> bool:
    """Only such a run can have a workflow that is asleep."""
    return entry.last > 1
