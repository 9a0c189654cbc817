"""The interface of a store. It keeps rows and an index of runs, and does not interpret them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple

from dalsegno.journal.codec import EventRow
from dalsegno.runtime.futures import Promise
from dalsegno.runtime.records import record

CURRENT_SUMMARY = '{"index":2,'  # how a summary begins, unless its record is an older release's


class PeriodLength(IntEnum):
    """The length of a period, in seconds, over which counters are summed. A period begins on a multiple."""

    EVER = 0
    HOUR = 3_600
    DAY = 86_400

    def floor(self, at: float) -> int:
        return int(at // self) * self if self else 0


class FailureRow(NamedTuple):
    kind: str
    origin: str
    source: str
    recovered: bool
    at: float


class FailureSum(NamedTuple):
    kind: str
    origin: str
    source: str
    recovered: bool
    amount: int
    first_at: float
    last_at: float


class Group(NamedTuple):
    """The runs in one state and period. Each amount has its sum, and how many of the runs know it."""

    start: int
    state: str
    runs: int
    amounts: Sequence[tuple[int, int]]


@dataclass(frozen=True)
class Facts:
    """What a `Query` finds a run by, beside its tags, and what it adds to its `Group`."""

    state: str
    amounts: Sequence[int | None]
    failures: Sequence[FailureRow]
    words: str


@dataclass(frozen=True)
class Query:
    """The runs that meet all of these conditions.

    Attributes:
        tags: The rarest should come first.
        search: A part of its `words`.
        failure: Fields of one of its `FailureRow`s.
        since: That failure is this recent. If none is described, any failure is, or the run's start.
    """

    tags: Sequence[str] = ()
    search: str = ""
    failure: Mapping[str, str | int] = field(default_factory=dict)
    since: float | None = None
    started_after: float | None = None
    started_before: float | None = None

    def __bool__(self) -> bool:
        times = self.since, self.started_after, self.started_before
        return bool(self.tags or self.search or self.failure) or times != (None, None, None)


@dataclass(frozen=True)
class IndexRecord:
    """What the index holds about one run. It is derived from the run's events.

    Attributes:
        summary: JSON text, for listing. It is empty while the index is being rebuilt.
        tags: The tags that `scan` finds the run by.
        counters: What the run adds to `totals`, in the periods in which it started.
        owner: The record is valid only while this owner is alive.
        lapses_at: The record is valid only until this time.
    """

    summary: str
    tags: Sequence[str]
    counters: Mapping[str, int]
    owner: str | None = None
    lapses_at: float | None = None
    facts: Facts | None = None


@dataclass(frozen=True)
class IndexEntry:
    number: int  # counts up in the order that runs were started
    run_id: str
    last: int
    started_at: float
    updated_at: float
    summary: str
    owner: str | None
    lapses_at: float | None


@record
class Append:
    """Rows to add if the run's last event is still number `after`. A `record` replaces the run's.

    With no rows, it only brings the index up to date. `files` has the bytes, by hash, of the files that the
    run now refers to for the first time. With `refreshes`, the run may have gone on, provided that this
    is still its summary and the record's owner still has it.
    """

    run_id: str
    after: int
    rows: Sequence[EventRow]
    record: IndexRecord | None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    refreshes: str | None = None


class Store(ABC):
    """Stores journals. Methods are thread-safe, block unless they say not, and raise only `StoreError`."""

    location: str  # safe to print

    @abstractmethod
    def append(self, append: Append) -> Promise[bool]:
        """Start an append. The result is true once the rows are durable, and false if `after` is outdated."""

    @abstractmethod
    def last(self, run_id: str) -> Promise[int]:
        """Start a query for the number of the run's last event, which is 0 if there is no such run."""

    @abstractmethod
    def lasts(self, run_ids: Sequence[str]) -> list[int]:
        """Return what `last` gives for each of many runs."""

    @abstractmethod
    def read(self, run_id: str, after: int = 0) -> tuple[list[EventRow], int]:
        """Return the rows past number `after`, and the number of the run's last event at that moment."""

    @abstractmethod
    def read_file(self, sha256: str) -> bytes:
        """Return the bytes of the stored file that has this hash."""

    @abstractmethod
    def delete(self, lasts: Mapping[str, int], *, unless_exists: str | None = None) -> bool:
        """Remove all these runs, and the files that only they use, or else nothing.

        Args:
            lasts: The number that each run's last event must still have, by the run's id.
            unless_exists: The id of a run that needs them.
        """

    @abstractmethod
    def scan(
        self, *tags: str, prefix: str = "", past: str | None = None, oldest_first: bool = False
    ) -> Iterator[IndexEntry]:
        """Iterate lazily over the entries that have all the tags, newest first.

        Args:
            tags: The rarest should come first.
            prefix: What the run's id must start with.
            past: Begin with the entry that follows this run's. There are none if it is gone.
        """

    @abstractmethod
    def search(
        self, query: Query, *, past: str | None = None, oldest_first: bool = False
    ) -> Iterator[IndexEntry]:
        """Like `scan`, for the runs that a query selects. This and the sums need `outdated` called first."""

    @abstractmethod
    def outdated(self) -> Iterator[IndexEntry]:
        """Add the index's tables if they are missing, and iterate over the entries of older releases."""

    @abstractmethod
    def groups(self, query: Query, span: int) -> list[Group]:
        """Sum the runs that a query selects, in periods of `span` seconds, or in one if that is 0."""

    @abstractmethod
    def failure_sums(self, query: Query, since: float) -> list[FailureSum]:
        """Count the failures that the selected runs have had since that time."""

    @abstractmethod
    def failure_totals(self, span: PeriodLength, since: float = 0) -> list[FailureSum]:
        """Count all runs' failures, from the period that begins at `since`."""

    @abstractmethod
    def lapsing(self) -> Iterator[IndexEntry]:
        """Iterate lazily over the entries that have a `lapses_at`, soonest first."""

    @abstractmethod
    def totals(self, span: PeriodLength, since: float = 0) -> list[tuple[int, str, int]]:
        """Return each nonzero sum as (period's start, name, amount), from the period that holds `since`."""

    @abstractmethod
    def reset_index(self) -> None:
        """Clear the index, and give every run that has events an empty record that has lapsed."""

    @abstractmethod
    def hold(self) -> str:
        """Make a new owner's token. It is alive until it is released or this process dies."""

    @abstractmethod
    def release(self, owner: str) -> None:
        """Release an owner's token. This never blocks for long, and never fails."""

    @abstractmethod
    def is_alive(self, owner: str) -> bool:
        """Whether the owner with this token still holds its lock."""

    def is_usable(self) -> bool:
        """Whether this object still reaches what its location names."""
        return True
