"""What a store does. It keeps rows and an index of runs, and knows nothing of their meaning."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from dalsegno.journal.codec import Row


@dataclass(frozen=True)
class Heading:
    """What listing needs of a run. It follows from the run's events. `summary` is JSON text."""

    status: str
    exit_reason: str | None
    summary: str


@dataclass(frozen=True)
class IndexEntry:
    number: int  # counts up in the order that runs were started
    run_id: str
    last: int
    started_at: float
    updated_at: float
    heading: Heading


@dataclass(frozen=True)
class Append:
    """Rows to add if the run's last event is still number `after`. A `heading` replaces the run's."""

    run_id: str
    after: int
    rows: Sequence[Row]
    heading: Heading | None


class Store(ABC):
    """Methods are safe in any thread, may block unless they say otherwise, and raise only `StoreError`."""

    location: str  # safe to print

    @abstractmethod
    def append(self, append: Append) -> Future[bool]:
        """Return at once. The future is true once the rows are durable, and false if the run has moved on."""

    @abstractmethod
    def read(self, run_id: str, after: int = 0) -> tuple[list[Row], int]:
        """The rows past number `after`, and the number of the run's last event (0 for no such run)."""

    @abstractmethod
    def scan(
        self, *, finished: bool | None = None, exit_reason: str | None = None, prefix: str = ""
    ) -> Iterator[IndexEntry]:
        """The matching index entries, newest first, fetched as they are needed."""

    @abstractmethod
    def delete(self, run_id: str, last: int) -> bool:
        """Remove a run, if its last event is still number `last`."""

    @abstractmethod
    def hold(self) -> str:
        """Make a new owner's token. It is alive until it is released or this process dies."""

    @abstractmethod
    def release(self, owner: str) -> None:
        """Never blocks for long, and never fails."""

    @abstractmethod
    def is_alive(self, owner: str) -> bool: ...

    def is_usable(self) -> bool:
        """Whether this object still reaches what its location names."""
        return True
