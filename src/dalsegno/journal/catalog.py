"""Answer queries about many runs from the index.

Two things change a run without an event: its owner dies, or a review's deadline passes. So an index record
names its owner and its next deadline, and the first reader that finds it outdated rewrites it. A reader also
rewrites the records of an older release, and those of live runs, whose owners spend no time on the index.
"""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, islice, takewhile

from dalsegno.errors import RunNotFoundError, StoreError
from dalsegno.journal import counters, index, view
from dalsegno.journal.codec import moment
from dalsegno.journal.log import Journal
from dalsegno.journal.store import Append, IndexEntry, PeriodLength, Query, Store
from dalsegno.outputs import ReviewRequest, RunSummary, Stats, Status
from dalsegno.runtime.clock import current_clock

_BATCH = 500
_HOURLY_UP_TO = 3 * PeriodLength.DAY
_FIVE_MINUTES = 300
_CHANGED_BY_OWNERS = {index.RETRYING, *index.tags(degraded=True)}  # without a new record


class Catalog:
    """A view of a store's runs at the time that this object is made. The methods block."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._now = current_clock().now()

    def summaries(self, query: Query, before: str | None) -> Iterator[RunSummary]:
        # A plain list writes nothing, so it works on a full disk too.
        for entry in self.entries(query, past=before) if query else self._store.scan(past=before):
            with suppress(RunNotFoundError):
                yield self._summary(entry)

    def entries(
        self, query: Query, *, past: str | None = None, oldest_first: bool = False
    ) -> Iterator[IndexEntry]:
        self._update(
            live=bool(query.search or query.failure or query.since or _CHANGED_BY_OWNERS & {*query.tags})
        )
        return self._store.search(query, past=past, oldest_first=oldest_first)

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

    def stats(self, query: Query, last: float | None) -> Stats:
        """With `last`, count the runs that started in that time, and the failures that happened in it."""
        self._update(live=True)
        store, (span, starts) = self._store, self._periods(last)
        begin = starts[0] if starts else 0
        if not query and span != _FIVE_MINUTES:
            length = PeriodLength(span)
            return counters.stats_of(store.totals(length, begin), store.failure_totals(length, begin), starts)
        started = replace(query, started_after=max(begin, query.started_after or 0)) if starts else query
        failures = store.failure_sums(query, max(begin, query.since or 0))
        return counters.stats_of(counters.totals_of(store.groups(started, span)), failures, starts)

    def _periods(self, last: float | None) -> tuple[int, range]:
        """Return the length of the periods, and their starts. The one under way is the last."""
        if last is None:
            return 0, range(0)
        coarse = PeriodLength.HOUR if last <= _HOURLY_UP_TO else PeriodLength.DAY
        span = _FIVE_MINUTES if last <= PeriodLength.HOUR else coarse.value
        end = int(self._now // span + 1) * span
        return span, range(max(0, end - math.ceil(last / span) * span), end, span)

    def is_owned(self, entry: IndexEntry) -> bool:
        if not entry.summary:
            return bool((loaded := self._load(entry)) and loaded[1])
        return entry.owner is not None and self._store.is_alive(entry.owner)

    def catch_up(self) -> None:
        """Rewrite the index records whose owner has died or whose deadline has passed."""
        lapsed = takewhile(self._has_lapsed, self._store.lapsing())
        running = self._store.scan(*index.tags(status=Status.RUNNING))
        self._write(map(self._correction, lapsed))
        self._write(self._correction(entry) for entry in running if not self.is_owned(entry))

    def _update(self, *, live: bool) -> None:
        """Make the index fit for a query. With `live`, take in what running runs have done so far."""
        self._write(map(self._correction, self._store.outdated()))
        self.catch_up()
        if live:
            running = self._store.scan(*index.tags(status=Status.RUNNING))
            self._write(map(self._correction, filter(index.has_moved, running)))

    def _write(self, corrections: Iterable[Append | None]) -> None:
        appends = filter(None, corrections)
        while batch := [*islice(appends, _BATCH)]:
            for written in [self._store.append(append) for append in batch]:
                written.result()  # false if another writer has updated the record

    def _has_lapsed(self, entry: IndexEntry) -> bool:
        return entry.lapses_at is not None and entry.lapses_at <= self._now

    def _correction(self, entry: IndexEntry) -> Append | None:
        if not (loaded := self._load(entry)):
            return None
        journal, is_owned = loaded
        record = index.record_of(journal.state, is_owned=is_owned, now=self._now)
        refreshes = entry.summary if is_owned and entry.owner == record.owner else None
        return Append(entry.run_id, journal.state.seq, (), record, refreshes=refreshes)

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
        return index.summarize(
            journal.state, view.without_outputs(journal.state, is_owned=is_owned, now=self._now)
        )
