"""A worker that gets its runs from Temporal."""

import asyncio
import logging
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta

from temporalio import activity
from temporalio.worker import PollerBehaviorSimpleMaximum, UnsandboxedWorkflowRunner, Worker

from dalsegno.chat import Chat
from dalsegno.engine.signals import GRACE
from dalsegno.pipeline import DEFAULT_CONCURRENCY, Pipeline
from dalsegno.runtime.clock import Duration
from dalsegno.runtime.threads import Overdue, result_of, run_sync, spawn
from dalsegno.workers.pool import NextCheck, RunPool
from dalsegno.workers.service import DEFAULT_DRAIN, LAST_WRITES, Service
from dalsegno.workers.temporal.client import Temporal, require_postgres
from dalsegno.workers.temporal.forwarder import Forwarder
from dalsegno.workers.temporal.workflow import ACTIVITY, RunWorkflow

HEARTBEAT_EVERY = 2.0
MAX_SLEEP = 86_400.0  # so that a sleeping workflow closes after its run is cancelled or deleted

log = logging.getLogger("dalsegno.worker")


class TemporalWorker(Service):
    """A worker for a pipeline whose store is PostgreSQL. Temporal also replaces a worker that is frozen.

    Temporal is served from a thread and an event loop of its own, so a tool that blocks, even an async
    one, never holds up a heartbeat.

    Args:
        address: Temporal's `host:port`. `Temporal` says where the other settings come from.
    """

    def __init__(
        self,
        pipeline: Pipeline | Chat,
        address: str,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        drain: Duration = DEFAULT_DRAIN,
    ) -> None:
        super().__init__(pipeline, concurrency=concurrency, drain=drain)
        self._store = require_postgres(self.pipeline.runs.store)
        self._temporal = Temporal(address)
        # Temporal hands a run on when its heartbeats stop, which they also do when Temporal itself restarts.
        # An owner that PostgreSQL still hears from is left to finish.
        self._pool = RunPool(self.pipeline, concurrency, is_lost=self._store.is_silent)
        self._forwarder: Forwarder | None = None
        self._polling: Future[None] | None = None

    async def _serve(self) -> None:
        try:
            await self._work(self._pool, self._poll)
        finally:
            self.stop()
            if self._polling:
                with suppress(Exception):  # if Temporal is not told in time, the heartbeat times out
                    await result_of(self._polling, LAST_WRITES)

    async def _poll(self) -> None:
        if self._polling and self._polling.done():
            ended, self._polling, self._forwarder = self._polling, None, None
            async with self._temporal.guarded_request():
                ended.result()
        if self._forwarder is None:
            queue = await self._temporal.queue(self._store, self.pipeline.name)
            await queue.check()
            self._forwarder = Forwarder(self._store, self.pipeline.name, queue)
            self._polling = spawn(lambda: run_sync(self._run_sdk_worker(queue.name)))
            where = f"{self._store.location} and Temporal at {self._temporal.address}"
            log.info("Working on %r in %s, %d at a time.", self.pipeline.name, where, self.concurrency)
        await self._forwarder.forward(has_free_slot=len(self._pool.run_ids) < self.concurrency)

    async def _run_sdk_worker(self, queue: str) -> None:
        worker = Worker(
            await self._temporal.connect(),
            task_queue=queue,
            workflows=[RunWorkflow],
            activities=[self._advance],
            workflow_runner=UnsandboxedWorkflowRunner(),
            max_cached_workflows=0,  # or each wake-up would first wait for the worker that had it last
            max_concurrent_activities=self.concurrency,
            # Each open poll of a frozen worker swallows a task for as long as its timeout.
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(1),
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
            disable_eager_activity_execution=True,
            max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT_EVERY),
            graceful_shutdown_timeout=timedelta(seconds=self.drain + GRACE + LAST_WRITES),
        )
        polling = asyncio.create_task(worker.run())
        while True:
            await asyncio.wait([polling], timeout=0.1)
            if polling.done() or self._is_stopping:
                break
        if not polling.done():
            await worker.shutdown()
        await polling

    @activity.defn(name=ACTIVITY)
    async def _advance(self, run_id: str) -> float | None:
        """Take the run to its next ending or park. Return the seconds to sleep, or `None` if it is over.

        The run goes on if Temporal gives up on this attempt. The journal decides whether it still may.
        """
        assert self._loop
        active = asyncio.run_coroutine_threadsafe(self._take(run_id), self._loop)
        while True:
            try:
                next_check = await result_of(active, HEARTBEAT_EVERY / 2)
            except Overdue:
                activity.heartbeat()
            except asyncio.CancelledError:
                return 0
            else:
                return None if next_check.is_over else min(next_check.seconds, MAX_SLEEP)

    async def _take(self, run_id: str) -> NextCheck:
        active = self._pool.take(run_id)
        await asyncio.wait([active])
        return NextCheck() if active.cancelled() else active.result()
