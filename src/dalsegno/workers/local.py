"""A worker that needs nothing but the store."""

import asyncio
import logging
import time
from functools import partial
from itertools import islice

from dalsegno.journal.catalog import Catalog
from dalsegno.journal.store import IndexEntry
from dalsegno.runtime.threads import in_thread
from dalsegno.workers.pool import NextCheck, RunPool
from dalsegno.workers.service import WORK_POLL_INTERVAL, Service

log = logging.getLogger("dalsegno.worker")


class Worker(Service):
    """Runs a pipeline's submitted, interrupted and answered runs, and records its expired reviews.

    Any number of workers may share a store. Each logs to `dalsegno.worker`.

    Args:
        concurrency: The most runs that it has at once. A parked run does not count.
        drain: How long the active runs get to end after `stop`. The rest are left for the next worker.
    """

    async def _serve(self) -> None:
        pool = RunPool(self.pipeline, self.concurrency)
        location = self.pipeline.runs.store.location
        log.info("Working on %r in %s, %d at a time.", self.pipeline.name, location, self.concurrency)
        await self._work(pool, _Poller(self, pool).fill)


class _Poller:
    """Fills the pool with the runs that are due, oldest first."""

    def __init__(self, worker: Worker, pool: RunPool) -> None:
        self._worker, self._pool = worker, pool
        self._pauses: dict[tuple[str, int], float] = {}  # until when to skip a run with no new events

    async def fill(self) -> None:
        active_ids = self._pool.run_ids
        self._pauses = {run: until for run, until in self._pauses.items() if until > time.monotonic()}
        if free_slots := self._worker.concurrency - len(active_ids):
            for entry in await in_thread(self._next, free_slots, active_ids):
                self._pool.take(entry.run_id).add_done_callback(partial(self._on_done, entry))

    def _next(self, free_slots: int, active_ids: set[str]) -> list[IndexEntry]:
        pipeline = self._worker.pipeline
        due = Catalog(pipeline.runs.store).due(pipeline.name)
        free = (e for e in due if e.run_id not in active_ids and (e.run_id, e.last) not in self._pauses)
        return [*islice(free, free_slots)]

    def _on_done(self, entry: IndexEntry, active: asyncio.Task[NextCheck]) -> None:
        is_refused = not active.cancelled() and active.result().is_refused
        pause = active.result().seconds if is_refused else WORK_POLL_INTERVAL
        self._pauses[entry.run_id, entry.last] = time.monotonic() + pause
        self._worker.wake()
