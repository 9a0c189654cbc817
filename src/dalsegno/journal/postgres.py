"""The PostgreSQL store, for several machines. It uses the schema `dalsegno`."""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

from dalsegno.errors import StoreError
from dalsegno.journal.events import FORMAT
from dalsegno.journal.postgres_client import SCHEMA, PostgresClient, PostgresSession
from dalsegno.journal.postgres_owners import AdvisoryLockOwners
from dalsegno.journal.sql import Cursor, SQLConnection, SQLStore, schema
from dalsegno.journal.sql_facts import fact_schema
from dalsegno.journal.sql_files import file_schema
from dalsegno.journal.store import Append

_SET_UP_LOCK = int.from_bytes(b"dsgn"), 0
_FILES = file_schema(blob="BYTEA")
_FACTS = fact_schema(number="BIGINT")
_SCHEMA = (
    *schema(serial="BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", key='TEXT COLLATE "C"'),
    *_FILES,
    *_FACTS,
    "CREATE TABLE store (format INTEGER NOT NULL, id TEXT NOT NULL)",
)


class PostgresStore(SQLStore):
    """A store in PostgreSQL. The first write makes the tables. A process uses at most five connections.

    Args:
        patience: Seconds for which a read or a write waits for a server that has become unreachable.
    """

    def __init__(self, url: str, *, patience: float = 60) -> None:
        super().__init__()
        self._client = PostgresClient(url, patience)
        self.location = self._client.location
        self._owners = AdvisoryLockOwners(self._client)
        self._id: str | None = None
        _stores.add(self)

    def identify(self) -> str:
        """Return a short id that is unique to this store, whichever URL reaches it."""
        return self._id or self._client.with_retries(self._set_up)

    def delete(self, lasts: Mapping[str, int], *, unless_exists: str | None = None) -> bool:
        delete, attempts = super().delete, 0

        def attempt() -> bool:
            nonlocal attempts
            attempts += 1
            return delete(lasts, unless_exists=unless_exists)

        return self._client.with_retries(attempt) or (attempts > 1 and not self.last(min(lasts)).result())

    def reset_index(self) -> None:
        self._client.with_retries(super().reset_index)

    def hold(self) -> str:
        self.identify()
        return self._owners.hold()

    def release(self, owner: str) -> None:
        self._owners.release(owner)

    def is_alive(self, owner: str) -> bool:
        return self._owners.is_alive(owner)

    def is_silent(self, owner: str) -> bool:
        """Whether a live owner has sent nothing to the server for some seconds, as when it is frozen."""
        return self._owners.is_silent(owner)

    def _after_fork(self) -> None:
        """Give a forked child its own threads and connections. It must not use its parent's sessions."""
        self._owners.leave_to_parent()
        _inherited.append(self._owners)
        super().__init__()
        self._client = self._client.clone()
        self._owners = AdvisoryLockOwners(self._client)

    def _commit(self, appends: Sequence[Append]) -> list[bool]:
        """Commit, with retries.

        A commit that was not acknowledged may have succeeded. Its repeat is then refused as out of date, so
        the rows are looked up.
        """
        commit, attempts = super()._commit, 0

        def attempt() -> list[bool]:
            nonlocal attempts
            attempts += 1
            return commit(appends)

        results = self._client.with_retries(attempt)
        return [
            is_added or (attempts > 1 and self._has(append))
            for append, is_added in zip(appends, results, strict=True)
        ]

    def _has(self, append: Append) -> bool:
        rows, _ = self.read(append.run_id, append.after)
        return bool(append.rows) and rows[: len(append.rows)] == list(append.rows)

    def _select(self, query: str, values: Sequence[Any]) -> list[Any]:
        select = super()._select
        return self._client.with_retries(lambda: select(query, values))

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[SQLConnection]:
        """Open a transaction. The driver's errors propagate to `PostgresClient.with_retries`."""
        if write and self._id is None:
            self._set_up()
        with self._client.transaction() as session:
            yield _SessionAdapter(session)

    def _read_format(self, db: SQLConnection) -> int:
        return int(db.execute("SELECT format FROM store", []).fetchall()[0][0])

    def _raise_format(self, db: SQLConnection) -> None:
        db.execute("UPDATE store SET format = greatest(format, ?)", [FORMAT])  # other upgraders now wait
        for statement in _FILES:
            db.execute(statement, [])

    def _lacks_facts(self, db: SQLConnection) -> bool:
        listed = "SELECT 1 FROM pg_tables WHERE schemaname = ? AND tablename = 'facts'"
        return not db.execute(listed, [SCHEMA]).fetchall()

    def _add_facts(self, db: SQLConnection) -> None:
        for statement in _FACTS:
            db.execute(statement, [])

    def _prepare_queries(self) -> None:
        self._client.with_retries(super()._prepare_queries)

    def _lock_tables(self, db: SQLConnection) -> None:
        assert isinstance(db, _SessionAdapter)
        db.allow_minutes()
        db.execute("LOCK TABLE runs, tags, totals IN EXCLUSIVE MODE", [])

    def _is_absent(self) -> bool:
        if self._id is None:
            with self._client.transaction() as session:
                self._id = self._read_id(session)
        return self._id is None

    def _set_up(self) -> str:
        """Create the tables if need be, and return the store's id. Workers that start together take turns."""
        with self._client.transaction() as session:
            session.execute("SELECT pg_advisory_xact_lock(%s::integer, %s::integer)", _SET_UP_LOCK)
            found = self._read_id(session) or self._create(session)
        self._id = found
        return found

    def _read_id(self, session: PostgresSession) -> str | None:
        listed = session.execute("SELECT tablename FROM pg_tables WHERE schemaname = %s", [SCHEMA])
        tables = {name for (name,) in listed}
        if not tables:
            return None
        about = "store" in tables and session.execute(f"SELECT format, id FROM {SCHEMA}.store").fetchone()
        if not about:
            raise StoreError(
                f"The schema {SCHEMA!r} of {self.location} is another program's. Name another database."
            )
        self._refuse_newer(about[0])
        return str(about[1])

    def _create(self, session: PostgresSession) -> str:
        if session.info.parameter_status("server_encoding") not in ("UTF8", "SQL_ASCII"):
            raise StoreError(f"The database {self.location} can't hold all text. Create one in UTF8.")
        if not session.execute("SELECT 1 FROM pg_namespace WHERE nspname = %s", [SCHEMA]).fetchone():
            session.execute(f"CREATE SCHEMA {SCHEMA}")  # IF NOT EXISTS would need the right to create it
        for statement in _SCHEMA:
            session.execute(statement)
        name = secrets.token_hex(4)
        session.execute("INSERT INTO store VALUES (%s, %s)", [FORMAT, name])
        return name


_stores: WeakSet[PostgresStore] = WeakSet()
# A forked child keeps these, since closing their pools would wait on the parent's locks.
_inherited: list[AdvisoryLockOwners] = []


def _after_fork() -> None:
    for store in _stores:
        store._after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class _SessionAdapter:
    """Adapts a session to the statements of `sql`, which mark their parameters with `?`."""

    def __init__(self, session: PostgresSession) -> None:
        self._session = session

    def allow_minutes(self) -> None:
        """Raise this transaction's timeouts to ten minutes, for work on every run at once."""
        self._session.execute("SET LOCAL statement_timeout = '10min'")
        self._session.extra_time = 600

    def execute(self, statement: str, values: Sequence[Any], /) -> Cursor:
        return self._session.execute(statement.replace("?", "%s"), values)

    def executemany(self, statement: str, values: Iterable[Sequence[Any]], /) -> None:
        if rows := list(values):
            self._session.cursor().executemany(statement.replace("?", "%s"), rows)
