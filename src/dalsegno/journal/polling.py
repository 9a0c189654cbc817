"""Look for what other processes have written to live runs, such as a cancel, in one query a second."""

import asyncio
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import Context, copy_context
from functools import partial

from dalsegno.journal.log import Journal
from dalsegno.journal.store import Store
from dalsegno.runtime.threads import spawn

POLL_INTERVAL = 1.0  # seconds

OnPoll = Callable[[bool], None]


class _Poller:
    """Polls for the runs of one loop in one store."""

    def __init__(self, loop: asyncio.AbstractEventLoop, store: Store) -> None:
        self.runs: dict[OnPoll, Journal] = {}
        self._loop, self._store = loop, store
        self.timer = loop.call_later(POLL_INTERVAL, self._ask, context=Context())

    def _ask(self) -> None:
        asked = dict(self.runs)
        run_ids = [journal.state.run_id for journal in asked.values()]

        def hand_over(answer: Future[list[int]]) -> None:
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._report, asked, answer)

        spawn(partial(self._store.lasts, run_ids)).add_done_callback(hand_over)

    def _report(self, asked: dict[OnPoll, Journal], answer: Future[list[int]]) -> None:
        if self.runs:
            self.timer = self._loop.call_later(POLL_INTERVAL, self._ask)
        lasts = None if answer.exception() else answer.result()  # the next write reports a lasting fault
        for n, (on_poll, journal) in enumerate(asked.items()):
            if on_poll in self.runs:
                on_poll(lasts is not None and lasts[n] > journal.stored)


_pollers: dict[tuple[asyncio.AbstractEventLoop, Store], _Poller] = {}


@contextmanager
def polled(journal: Journal, on_poll: OnPoll) -> Iterator[None]:
    """Call `on_poll` each second of the block, with whether the store has events that the journal lacks."""
    key = asyncio.get_running_loop(), journal.store
    poller = _pollers[key] = _pollers.get(key) or _Poller(*key)
    context = copy_context()  # it has the run's own clock

    def in_context(is_behind: bool) -> None:
        context.run(on_poll, is_behind)

    poller.runs[in_context] = journal
    try:
        yield
    finally:
        del poller.runs[in_context]
        if not poller.runs:
            _pollers.pop(key).timer.cancel()
