"""Answer queries about many runs from the index.

Two things change a run without an event: its owner dies, or a review's deadline passes. So an index record
names its owner and its next deadline, and the first reader that finds it outdated rewrites it.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, takewhile

from dalsegno.errors import RunNotFoundError, StoreError
from dalsegno.journal import counters, index, view
from dalsegno.journal.codec import moment
from dalsegno.journal.log import Journal
from dalsegno.journal.store import Append, IndexEntry, PeriodLength, Store
from dalsegno.outputs import ReviewRequest, RunSummary, Stats, Status
from dalsegno.runtime.clock import current_clock

_BATCH = 500
_HOURLY_UP_TO = 3 * PeriodLength.DAY


class Catalog:
    """A view of a store's runs at the time that this object is made. The methods block."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._now = current_clock().now()

    def summaries(self, tags: Sequence[str], before: str | None) -> Iterator[RunSummary]:
        if tags:  # a plain list writes nothing, so it works on a full disk too
            self.catch_up()
        for entry in self._store.scan(*tags, past=before):
            with suppress(RunNotFoundError):
                yield self._summary(entry)

    def reviews(self) -> Iterator[ReviewRequest]:
        self.catch_up()
        without_deadline = (
            e for e in self._store.scan(index.ASKING, oldest_first=True) if e.lapses_at is None
        )
        for entry in chain(self._store.lapsing(), without_deadline):
            if loaded := self._load(entry):
                journal, is_owned = loaded
                yield from view.run_output(journal.state, is_owned=is_owned, now=self._now).pending_reviews

    def due(self, pipeline: str) -> Iterator[IndexEntry]:
        """Return the pipeline's runs that are due for a worker, oldest first. Another may claim one first."""
        self.catch_up()
        return self._store.scan(index.DUE, *index.tags(pipeline=pipeline), oldest_first=True)

    def stats(self, last: float | None) -> Stats:
        self.catch_up()
        if last is None:
            return counters.stats_of(self._store.totals(PeriodLength.EVER), starts=())
        span = PeriodLength.HOUR if last <= _HOURLY_UP_TO else PeriodLength.DAY
        end = span.floor(self._now) + span
        starts = range(max(0, end - math.ceil(last / span) * span), end, span)
        return counters.stats_of(self._store.totals(span, starts[0]), starts)

    def is_owned(self, entry: IndexEntry) -> bool:
        if not entry.summary:
            return bool((loaded := self._load(entry)) and loaded[1])
        return entry.owner is not None and self._store.is_alive(entry.owner)

    def catch_up(self) -> None:
        """Rewrite the index records whose owner has died or whose deadline has passed."""
        lapsed = takewhile(self._has_lapsed, self._store.lapsing())
        running = self._store.scan(*index.tags(status=Status.RUNNING))
        for stale in lapsed, (entry for entry in running if not self.is_owned(entry)):
            appends = filter(None, map(self._correction, stale))
            while batch := [*islice(appends, _BATCH)]:
                for written in [self._store.append(append) for append in batch]:
                    written.result()  # false if the run has new events, whose writer updated the record

    def _has_lapsed(self, entry: IndexEntry) -> bool:
        return entry.lapses_at is not None and entry.lapses_at <= self._now

    def _correction(self, entry: IndexEntry) -> Append | None:
        if not (loaded := self._load(entry)):
            return None
        journal, is_owned = loaded
        record = index.record_of(journal.state, is_owned=is_owned, now=self._now)
        return Append(entry.run_id, journal.state.seq, (), record)

    def _load(self, entry: IndexEntry) -> tuple[Journal, bool] | None:
        """Return the journal and whether its owner is alive.

        A damaged run gives `None`, so that it does not hide the others.
        """
        try:
            journal = Journal.load(self._store, entry.run_id)
            return journal, journal.is_owned()
        except StoreError:
            self._store.read(entry.run_id, after=entry.last)  # raises if the fault is the whole store's
            return None

    def _summary(self, entry: IndexEntry) -> RunSummary:
        recorded = index.summary_of(entry)
        if recorded and entry.owner is None and not self._has_lapsed(entry):
            return recorded
        try:
            journal = Journal.load(self._store, entry.run_id)
            is_owned = journal.is_owned()
        except RunNotFoundError:
            raise
        except StoreError as error:
            return RunSummary(
                run_id=entry.run_id,
                pipeline=recorded.pipeline if recorded else "",
                status=Status.INTERRUPTED,
                started_at=moment(entry.started_at),
                needs_human_review=True,
                cause=str(error),
            )
        return view.summarize(journal.state, view.run_output(journal.state, is_owned=is_owned, now=self._now))
