"""The interface of a store. It keeps rows and an index of runs, and does not interpret them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from enum import IntEnum

from dalsegno.journal.codec import EventRow


class PeriodLength(IntEnum):
    """The length of a period, in seconds, over which counters are summed. A period begins on a multiple."""

    EVER = 0
    HOUR = 3_600
    DAY = 86_400

    def floor(self, at: float) -> int:
        return int(at // self) * self if self else 0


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


@dataclass(frozen=True)
class Append:
    """Rows to add if the run's last event is still number `after`. A `record` replaces the run's.

    With no rows, it only brings the index up to date. `files` has the bytes, by hash, of the files that the
    run now refers to for the first time.
    """

    run_id: str
    after: int
    rows: Sequence[EventRow]
    record: IndexRecord | None
    files: Mapping[str, bytes] = field(default_factory=dict, repr=False)


class Store(ABC):
    """Stores journals. Methods are thread-safe, block unless they say not, and raise only `StoreError`."""

    location: str  # safe to print

    @abstractmethod
    def append(self, append: Append) -> Future[bool]:
        """Start an append. The future is true once the rows are durable, and false if `after` is outdated."""

    @abstractmethod
    def last(self, run_id: str) -> Future[int]:
        """Start a query for the number of the run's last event, which is 0 if there is no such run."""

    @abstractmethod
    def read(self, run_id: str, after: int = 0) -> tuple[list[EventRow], int]:
        """Return the rows past number `after`, and the number of the run's last event at that moment."""

    @abstractmethod
    def read_file(self, sha256: str) -> bytes: ...

    @abstractmethod
    def delete(self, run_id: str, last: int) -> bool:
        """Remove a run and the files that only it uses, if its last event is still number `last`."""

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
    def is_alive(self, owner: str) -> bool: ...

    def is_usable(self) -> bool:
        """Whether this object still reaches what its location names."""
        return True
