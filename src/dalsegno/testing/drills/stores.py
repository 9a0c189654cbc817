"""Reading the real store without touching it, and the scratch journal that trials write to."""

import sqlite3
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from dalsegno.errors import RunNotFoundError, StoreError, ValidationError
from dalsegno.journal.codec import EventRow, decode_event
from dalsegno.journal.events import FileStored
from dalsegno.journal.sqlite import MEMORY, SQLiteStore
from dalsegno.journal.store import Append, Store
from dalsegno.outputs import ExitReason
from dalsegno.runs import Runs
from dalsegno.runtime.futures import Promise

T = TypeVar("T")


@dataclass(frozen=True)
class StoredRun:
    """A run's journal, and the bytes of its files by hash."""

    run_id: str
    rows: list[EventRow]
    files: dict[str, bytes]


def read_run(store: Store, pipeline: str, run: str | None) -> StoredRun:
    """Read a completed run: `run`, else the pipeline's latest. This blocks.

    Merely opening and closing a SQLite file may write to it, so a copy is opened in its place.
    """
    if not isinstance(store, SQLiteStore) or store.location == MEMORY or not Path(store.location).exists():
        return _read(store, store.location, pipeline, run)
    with TemporaryDirectory(prefix="dalsegno-drill-", ignore_cleanup_errors=True) as folder:
        copy = Path(folder, "runs.db")
        _copy(Path(store.location), copy)
        try:
            return _read(SQLiteStore(copy), store.location, pipeline, run)
        except StoreError as error:
            raise type(error)(str(error).replace(str(copy.resolve()), store.location)) from None


def _copy(source: Path, target: Path) -> None:
    """Even a read-only connection makes side files, or updates them, unless it is told not to."""
    mode = "mode=ro" if Path(f"{source}-wal").exists() else "immutable=1"
    if Path(f"{source}-shm").exists():
        mode += "&readonly_shm=1"
    try:
        with (
            closing(sqlite3.connect(f"{source.as_uri()}?{mode}", uri=True)) as original,
            closing(sqlite3.connect(target)) as copy,
        ):
            original.backup(copy)
    except sqlite3.Error as error:
        raise StoreError(
            f"The store {source} can't be copied for reading ({error}). Check the file, and that the "
            "temporary folder has room for it."
        ) from None


def _read(store: Store, location: str, pipeline: str, run: str | None) -> StoredRun:
    runs = Runs(store)
    if run is None:
        latest = runs.list(pipeline=pipeline, exit_reason=ExitReason.COMPLETED, limit=1)
        run = latest[0].run_id if latest else None
    if run is None:
        raise RunNotFoundError(
            f"A drill replays a completed run, and {location} has none of the pipeline {pipeline!r}. "
            "Run it to its end once, or name another store."
        )
    output = runs.get(runs.find(run))
    if not output.is_complete:
        state = "rolled back" if output.rolled_back else output.exit_reason or output.status
        raise ValidationError(
            f"A drill replays a completed run, and {output.run_id!r} is not one ({state}). Name another."
        )
    rows = store.read(output.run_id)[0]
    events = (decode_event(output.run_id, row) for row in rows if row.type == "file_stored")
    files = {event.sha256: store.read_file(event.sha256) for event in events if isinstance(event, FileStored)}
    return StoredRun(output.run_id, rows, files)


class ScratchStore:
    """The part of a `Store` that the engine needs, for one run."""

    location = MEMORY

    def __init__(self, rows: Iterable[EventRow] = (), files: Mapping[str, bytes] | None = None) -> None:
        self.rows = list(rows)
        self._files = dict(files or {})

    def append(self, append: Append) -> Promise[bool]:
        is_next = append.after == len(self.rows)
        if is_next:
            self.rows += append.rows
            self._files |= append.files
        return _done(is_next)

    def last(self, run_id: str) -> Promise[int]:
        return _done(len(self.rows))

    def lasts(self, run_ids: Sequence[str]) -> list[int]:
        return [len(self.rows)] * len(run_ids)

    def read(self, run_id: str, after: int = 0) -> tuple[list[EventRow], int]:
        return self.rows[after:], len(self.rows)

    def read_file(self, sha256: str) -> bytes:
        return self._files[sha256]

    def hold(self) -> str:
        return f"drill:{len(self.rows)}"

    def release(self, owner: str) -> None:
        pass

    def is_alive(self, owner: str) -> bool:
        return False  # a resume only ever follows an ending or a crash


def _done(value: T) -> Promise[T]:
    future: Promise[T] = Promise()
    future.set_result(value)
    return future
