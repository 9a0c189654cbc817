"""The life cycle that all workers share: start, poll, drain and stop."""

import asyncio
import logging
import math
import signal
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import wait
from contextlib import contextmanager, suppress

from dalsegno.chat import Chat
from dalsegno.chat.chat import pipeline_of
from dalsegno.engine.signals import GRACE
from dalsegno.failures import EnsembleError, classify
from dalsegno.pipeline import DEFAULT_CONCURRENCY, Pipeline
from dalsegno.runtime.clock import Duration, seconds
from dalsegno.runtime.threads import in_thread, run_sync, spawn
from dalsegno.validation import Validator
from dalsegno.workers.pool import RunPool

DEFAULT_DRAIN = 20.0

WORK_POLL_INTERVAL = 0.5
LAST_WRITES = 2.0  # seconds past the drain and the grace, to record the interruptions

log = logging.getLogger("dalsegno.worker")


class Service(ABC):
    """The base of the local and the Temporal worker. An instance runs only once."""

    def __init__(
        self,
        pipeline: Pipeline | Chat,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        drain: Duration = DEFAULT_DRAIN,
    ) -> None:
        pipeline = pipeline_of(pipeline)
        with Validator(type(self).__name__) as problems:
            problems.instance(
                "pipeline", pipeline, Pipeline, "an Ensemble, a workflow or a Chat", optional=False
            )
            problems.count("concurrency", concurrency)
            problems.duration("drain", drain, zero=True)
        self.pipeline, self.concurrency, self.drain = pipeline, concurrency, seconds(drain)
        self._drain_until = math.inf
        self._loop: asyncio.AbstractEventLoop | None = None
        self._woken = asyncio.Event()

    def run(self) -> None:
        """Work until stopped. In the main thread, SIGTERM or Ctrl-C stops it. A second skips the drain."""
        with _on_signals(self._on_signal):
            serving = spawn(lambda: run_sync(self.arun()))
            while not wait([serving], timeout=0.2).done:
                if time.monotonic() > self._drain_until + GRACE + LAST_WRITES + 2:
                    return  # an async tool is blocking the event loop
            serving.result()

    async def arun(self) -> None:
        """Work until stopped. Cancelling it interrupts its runs at once, and they stay resumable.

        Raises:
            ValidationError: No run could work, as when an API key is missing.
        """
        self._loop = asyncio.get_running_loop()
        await in_thread(self.pipeline.check)
        await self._serve()

    def stop(self) -> None:
        """Take no more runs, and give the active ones `drain` seconds to end. Safe in any thread."""
        self._drain_until = min(self._drain_until, time.monotonic() + self.drain)
        self.wake()

    def wake(self) -> None:
        """Look for work now, not at the next poll. Safe in any thread."""
        if self._loop:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._woken.set)

    @abstractmethod
    async def _serve(self) -> None: ...

    @property
    def _is_stopping(self) -> bool:
        return self._drain_until < math.inf

    def _on_signal(self) -> None:
        if self._is_stopping:
            self._drain_until = min(self._drain_until, time.monotonic())
        self.stop()

    async def _work(self, pool: RunPool, poll: Callable[[], Awaitable[None]]) -> None:
        """Call `poll` repeatedly until stopped, then drain the pool."""
        poller = asyncio.create_task(self._keep_polling(poll))
        try:
            while not self._is_stopping:  # a poll may hang on the store, and must not delay a stop
                await asyncio.sleep(0.1)
            poller.cancel()
            pool.close()
            if pool.run_ids:
                log.info("Stopping: up to %g s for the active runs (%d).", self.drain, len(pool.run_ids))
            await _until_empty(pool, lambda: self._drain_until)
            pool.interrupt(spare_effects=True)
            await _until_empty(pool, lambda: self._drain_until + GRACE)
        finally:
            poller.cancel()
            pool.close()
            pool.interrupt(spare_effects=False)
            give_up = time.monotonic() + LAST_WRITES
            await _until_empty(pool, lambda: give_up)

    async def _keep_polling(self, poll: Callable[[], Awaitable[None]]) -> None:
        fault = None
        while not self._is_stopping:
            self._woken.clear()
            began = time.monotonic()
            try:
                await poll()
            except Exception as error:
                if fault is None:
                    fault = error if isinstance(error, EnsembleError) else classify(error)
                    log.warning("The worker can't look for runs, and will keep trying. %s", fault)
            else:
                if fault:
                    log.info("The worker is looking for runs again.")
                fault = None
            with suppress(TimeoutError):  # a slow store is polled less often
                async with asyncio.timeout(min(WORK_POLL_INTERVAL + 4 * (time.monotonic() - began), 5)):
                    await self._woken.wait()


async def _until_empty(pool: RunPool, deadline: Callable[[], float]) -> None:
    while pool.run_ids and time.monotonic() < deadline():
        await asyncio.sleep(0.05)


@contextmanager
def _on_signals(handler: Callable[[], None]) -> Iterator[None]:
    is_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGTERM, signal.SIGINT) if is_main else ()
    before = {number: signal.signal(number, lambda *_: handler()) for number in numbers}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous)
