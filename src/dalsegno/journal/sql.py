"""The tables and statements of a store, in SQL that both SQLite and PostgreSQL accept."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from dalsegno.errors import StoreError
from dalsegno.journal import sql_facts, sql_files
from dalsegno.journal.batching import Batcher
from dalsegno.journal.codec import EventRow
from dalsegno.journal.events import FORMAT
from dalsegno.journal.sql_appends import TotalChanges, add_totals, append_rows, try_append
from dalsegno.journal.store import (
    Append,
    FailureSum,
    Group,
    IndexEntry,
    IndexRecord,
    PeriodLength,
    Query,
    Store,
)
from dalsegno.runtime.futures import Promise

_PAGE = 50
_MAX_IDS = 500  # in one statement
_ENTRY = "r.number, r.run_id, r.last, r.started_at, r.updated_at, r.summary, r.owner, r.lapses_at"
_NO_RECORD = IndexRecord("", (), {})


def schema(*, serial: str, key: str = "TEXT", compact: str = "") -> list[str]:
    """Return the statements that create a store. `events` is the source, and the other tables index it.

    Args:
        serial: The type of a primary key that counts up by itself.
        key: A type of text that sorts by code point.
        compact: The suffix of the definition of a table with small rows.
    """
    return [
        f"""CREATE TABLE events (
            run_id {key} NOT NULL, seq BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL,
            format INTEGER NOT NULL, type TEXT NOT NULL, data TEXT NOT NULL, PRIMARY KEY (run_id, seq))""",
        f"""CREATE TABLE runs (
            number {serial}, run_id {key} NOT NULL UNIQUE, last BIGINT NOT NULL,
            started_at DOUBLE PRECISION NOT NULL, updated_at DOUBLE PRECISION NOT NULL,
            summary TEXT NOT NULL DEFAULT '', tags TEXT NOT NULL DEFAULT '[]',
            tallies TEXT NOT NULL DEFAULT '{{}}', owner TEXT, lapses_at DOUBLE PRECISION)""",
        "CREATE INDEX runs_by_lapse ON runs (lapses_at, number) WHERE lapses_at IS NOT NULL",
        f"""CREATE TABLE tags (
            tag {key} NOT NULL, number BIGINT NOT NULL, PRIMARY KEY (tag, number)) {compact}""",
        f"""CREATE TABLE totals (
            span INTEGER NOT NULL, start BIGINT NOT NULL, name {key} NOT NULL, amount BIGINT NOT NULL,
            PRIMARY KEY (span, start, name)) {compact}""",
    ]


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Any]: ...


class SQLConnection(Protocol):
    """A database connection. Statements mark parameters with `?`, and hold no other `?` and no `%`."""

    def execute(self, statement: str, values: Sequence[Any], /) -> Cursor: ...

    def executemany(self, statement: str, values: Iterable[Sequence[Any]], /) -> object: ...


class SQLStore(Store):
    """A store on SQL. A subclass provides the connection and the owners. "Read committed" is enough."""

    def __init__(self) -> None:
        self._appends: Batcher[Append, bool] = Batcher()
        self._last_reads: Batcher[str, int] = Batcher()
        self._has_facts = False

    @abstractmethod
    def _transaction(self, *, write: bool) -> AbstractContextManager[SQLConnection]:
        """Commit at the end, roll back on an error, and turn the driver's errors into `StoreError`."""

    @abstractmethod
    def _read_format(self, db: SQLConnection) -> int:
        """Return the store's format stamp: the newest format that its events may have."""

    @abstractmethod
    def _raise_format(self, db: SQLConnection) -> None:
        """Stamp the store with `FORMAT` and add the tables that it lacks, as a part of this transaction."""

    @abstractmethod
    def _lacks_facts(self, db: SQLConnection) -> bool:
        """Whether the store was made before the tables of `sql_facts` were."""

    @abstractmethod
    def _add_facts(self, db: SQLConnection) -> None: ...

    def _upgrade_index(self) -> None:
        """Add the index's newer tables. The stamp stays, since an older release can work beside them."""
        if not self._has_facts:
            with self._transaction(write=True) as db:
                self._refuse_newer(self._read_format(db))
                if self._lacks_facts(db):
                    self._lock_tables(db)
                    self._add_facts(db)
            self._has_facts = True

    def _prepare_queries(self) -> None:
        """This only reads, unless an older release may have been the last to write."""
        with self._transaction(write=False) as db:
            self._has_facts = self._has_facts or not self._lacks_facts(db)
            is_older = self._read_format(db) < FORMAT
        self._upgrade_index()
        if is_older:
            changes = TotalChanges()
            with self._transaction(write=True) as db:
                sql_facts.drop_orphans(db, changes.failures)
                add_totals(db, changes)

    def _refuse_newer(self, stamp: int) -> None:
        if stamp > FORMAT:
            raise StoreError(
                f"The store {self.location} is from a newer dalsegno (journal format {stamp}; this one "
                f"reads {FORMAT}). It was left untouched. Upgrade dalsegno."
            )

    def _is_absent(self) -> bool:
        """Whether the store has yet to be made. Reading does not make it."""
        return False

    def _lock_tables(self, db: SQLConnection) -> None:
        """Keep other writers out until this transaction ends, where writing does not do so anyway."""

    def append(self, append: Append) -> Promise[bool]:
        return self._appends.submit(append, self._commit)

    def last(self, run_id: str) -> Promise[int]:
        return self._last_reads.submit(run_id, self.lasts)

    def read(self, run_id: str, after: int = 0) -> tuple[list[EventRow], int]:
        found = self._select(  # one statement, so that both parts see one moment
            "SELECT r.last, e.seq, e.at, e.format, e.type, e.data FROM runs r "
            "LEFT JOIN events e ON e.run_id = r.run_id AND e.seq > ? WHERE r.run_id = ? ORDER BY e.seq",
            [after, run_id],
        )
        last, seq = found[0][:2] if found else (0, None)
        if seq is None:
            return [], last
        for n, row in enumerate(found):  # in place, since a long run has many
            found[n] = EventRow(*row[1:])
        return found, last

    def read_file(self, sha256: str) -> bytes:
        found = self._select("SELECT data FROM files WHERE sha256 = ?", [sha256])
        if not found:
            raise StoreError(
                f"The file {sha256[:12]} is no longer in {self.location}. A file is removed with the last "
                "run that uses it."
            )
        return bytes(found[0][0])

    def delete(self, lasts: Mapping[str, int], *, unless_exists: str | None = None) -> bool:
        self._upgrade_index()
        changes, runs = TotalChanges(), sorted(lasts.items())
        with self._transaction(write=True) as db:
            self._refuse_newer(stamp := self._read_format(db))
            if not all(try_append(db, Append(run_id, last, (), None), changes) for run_id, last in runs):
                return False
            if db.execute("SELECT 1 FROM runs WHERE run_id = ?", [unless_exists]).fetchall():
                return False
            for run_id, last in runs:
                try_append(db, Append(run_id, last, (), _NO_RECORD), changes)
                db.execute("DELETE FROM runs WHERE run_id = ?", [run_id])
                db.execute("DELETE FROM events WHERE run_id = ?", [run_id])
            if stamp >= sql_files.SINCE_FORMAT:
                sql_files.release_files(db, lasts)
            add_totals(db, changes)
            return True

    def scan(
        self, *tags: str, prefix: str = "", past: str | None = None, oldest_first: bool = False
    ) -> Iterator[IndexEntry]:
        source, number = ("tags t JOIN runs r USING (number)", "t.number") if tags else ("runs r", "r.number")
        conditions = ["t.tag = ?" for _ in tags[:1]]
        conditions += [
            "EXISTS (SELECT 1 FROM tags o WHERE o.tag = ? AND o.number = t.number)" for _ in tags[1:]
        ]
        values = [*tags]
        if prefix:
            conditions.append("r.run_id >= ? AND r.run_id < ?")
            values += [prefix, f"{prefix}\U0010ffff"]
        return self._in_order(source, number, conditions, values, past, oldest_first)

    def search(
        self, query: Query, *, past: str | None = None, oldest_first: bool = False
    ) -> Iterator[IndexEntry]:
        source, conditions, values = sql_facts.selection(query)
        number = "t.number" if query.tags else "f.number"
        return self._in_order(
            f"{source} JOIN runs r USING (number)", number, conditions, values, past, oldest_first
        )

    def outdated(self) -> Iterator[IndexEntry]:
        if not self._select("SELECT 1", []):  # there is no store yet
            return iter(())
        self._prepare_queries()
        return self._in_order("runs r", "r.number", [sql_facts.OUTDATED], [], None, oldest_first=True)

    def groups(self, query: Query, span: int) -> list[Group]:
        return [
            Group(start, state, runs, [*zip(map(int, sums[::2]), sums[1::2], strict=True)])
            for start, state, runs, *sums in self._select(*sql_facts.groups(query, span))
        ]

    def failure_sums(self, query: Query, since: float) -> list[FailureSum]:
        return _failure_sums(self._select(*sql_facts.failure_sums(query, since)))

    def failure_totals(self, span: PeriodLength, since: float = 0) -> list[FailureSum]:
        return _failure_sums(self._select(*sql_facts.failure_totals(span, since)))

    def lapsing(self) -> Iterator[IndexEntry]:
        return self._pages(
            "runs r WHERE r.lapses_at IS NOT NULL AND (r.lapses_at, r.number) > (?, ?) "
            "ORDER BY r.lapses_at, r.number",
            lambda last: [last.lapses_at, last.number] if last else [-1.0, 0],
        )

    def totals(self, span: PeriodLength, since: float = 0) -> list[tuple[int, str, int]]:
        return self._select(
            "SELECT start, name, amount FROM totals WHERE span = ? AND start >= ?",
            [span.value, span.floor(since)],
        )

    def reset_index(self) -> None:
        if self._is_absent():
            return
        self._upgrade_index()
        with self._transaction(write=True) as db:
            self._refuse_newer(self._read_format(db))
            self._lock_tables(db)
            for statement in _RESET:
                db.execute(statement, [])

    def _commit(self, appends: Sequence[Append]) -> list[bool]:
        """Write a batch in one transaction, and return which appends succeeded.

        Every writer locks runs, then files, then totals, each in order of key, so none can deadlock.
        """
        self._upgrade_index()
        with self._transaction(write=True) as db:
            stamp, first = self._read_format(db), appends[0]
            if stamp == FORMAT and len(appends) == 1 and not (first.record or first.files):
                return [append_rows(db, first)]  # as most do, which change nothing but a run's events
            self._refuse_newer(stamp)
            changes, results, added = TotalChanges(), [False] * len(appends), []
            for n in sorted(range(len(appends)), key=lambda n: appends[n].run_id):
                results[n] = try_append(db, append := appends[n], changes)
                if results[n] and append.rows:
                    added.append(append)
            if stamp < FORMAT and added:
                self._raise_format(db)
                sql_facts.drop_orphans(db, changes.failures)
            sql_files.add_files(db, added)
            add_totals(db, changes)
        return results

    def lasts(self, run_ids: Sequence[str]) -> list[int]:
        found: dict[str, int] = {}
        for start in range(0, len(run_ids), _MAX_IDS):
            some = run_ids[start : start + _MAX_IDS]
            marks = ", ".join("?" * len(some))
            found.update(self._select(f"SELECT run_id, last FROM runs WHERE run_id IN ({marks})", some))
        return [found.get(run_id, 0) for run_id in run_ids]

    def _select(self, query: str, values: Sequence[Any]) -> list[Any]:
        if self._is_absent():
            return []
        with self._transaction(write=False) as db:
            return db.execute(query, values).fetchall()

    def _in_order(
        self,
        source: str,
        number: str,
        conditions: list[str],
        values: list[Any],
        past: str | None,
        oldest_first: bool,
    ) -> Iterator[IndexEntry]:
        beyond, order, first = (">", "ASC", 0) if oldest_first else ("<", "DESC", 2**62)
        if past is not None:
            if not (found := self._select("SELECT number FROM runs WHERE run_id = ?", [past])):
                return iter(())
            [(first,)] = found
        where = " AND ".join([*conditions, f"{number} {beyond} ?"])
        return self._pages(
            f"{source} WHERE {where} ORDER BY {number} {order}",
            lambda last: [*values, last.number if last else first],
        )

    def _pages(self, source: str, values: Callable[[IndexEntry | None], list[Any]]) -> Iterator[IndexEntry]:
        last = None
        while True:
            rows = self._select(f"SELECT {_ENTRY} FROM {source} LIMIT {_PAGE}", values(last))
            page = [IndexEntry(*row) for row in rows]
            yield from page
            if len(page) < _PAGE:
                return
            last = page[-1]


_RESET = (
    *(f"DELETE FROM {table}" for table in ("tags", "totals", "facts", "failures", "failure_totals")),
    "DELETE FROM runs WHERE NOT EXISTS (SELECT 1 FROM events e WHERE e.run_id = runs.run_id)",
    """INSERT INTO runs (run_id, last, started_at, updated_at)
        SELECT run_id, 0, min(at), 0 FROM events e
        WHERE NOT EXISTS (SELECT 1 FROM runs r WHERE r.run_id = e.run_id) GROUP BY run_id ORDER BY 3, 1""",
    """UPDATE runs SET summary = '', tags = '[]', tallies = '{}', owner = NULL, lapses_at = 0,
        started_at = (SELECT at FROM events e WHERE e.run_id = runs.run_id ORDER BY seq LIMIT 1),
        (last, updated_at) = (
            SELECT seq, at FROM events e WHERE e.run_id = runs.run_id ORDER BY seq DESC LIMIT 1)""",
)


def _failure_sums(rows: Iterable[Sequence[Any]]) -> list[FailureSum]:
    return [
        FailureSum(kind, origin, source, bool(recovered), int(amount), first, last)
        for kind, origin, source, recovered, amount, first, last in rows
    ]
