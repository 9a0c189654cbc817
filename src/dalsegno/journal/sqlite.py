"""The default store: one SQLite file, shared by the processes of one machine."""

import errno
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dalsegno.errors import StoreError
from dalsegno.journal.facts import FORMAT
from dalsegno.journal.owners import Owners
from dalsegno.journal.sql import SQLStore, schema

MEMORY = ":memory:"

_APPLICATION_ID = int.from_bytes(b"dsgn")

_SCHEMA = (
    *schema(serial="INTEGER PRIMARY KEY", compact="WITHOUT ROWID"),
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {FORMAT}",
)

_FULL = "can't grow: the disk is full. Free some space, then resume."
_UNWRITABLE = "can't be opened for writing. Make the file and its folder writable, or name another store."
_DAMAGED = "is damaged, or is no SQLite file. Restore it from a backup, or name another store."
_WAYS_OUT: dict[int, str] = {
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_READONLY: _UNWRITABLE,
    sqlite3.SQLITE_CANTOPEN: _UNWRITABLE,
    sqlite3.SQLITE_PERM: _UNWRITABLE,
    sqlite3.SQLITE_BUSY: "is locked by another program. Close that program, then resume.",
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_IOERR: "met a disk error. Check that the disk is sound and not full, then resume.",
}


class SQLiteStore(SQLStore):
    """The file is made by the first write, so looking at a store that does not exist leaves no trace.

    Args:
        busy_timeout: Seconds to wait for another program's lock.
    """

    def __init__(self, path: str | os.PathLike[str], *, busy_timeout: float = 20) -> None:
        super().__init__()
        self._path = None if path == MEMORY else Path(path).expanduser().resolve()
        self.location = str(self._path or MEMORY)
        self._busy_timeout = busy_timeout
        self._owners = Owners(self._path and Path(f"{self._path}-owners"))
        self._mutex = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        _forks.watch(self)

    def hold(self) -> str:
        with self._translated(), self._mutex:
            self._connection()
            return self._owners.hold()

    def release(self, owner: str) -> None:
        with suppress(OSError):
            self._owners.release(owner)

    def is_alive(self, owner: str) -> bool:
        with self._translated():
            return self._owners.is_alive(owner)

    def is_usable(self) -> bool:
        return self._inode in (None, self._current_inode())

    def _current_inode(self) -> int:
        """Changes when the file is deleted or replaced."""
        try:
            return self._path.stat().st_ino if self._path else 0
        except OSError:
            return -1

    @contextmanager
    def _disconnected(self) -> Iterator[None]:
        """Nothing uses the store meanwhile, and the next use connects again."""
        with self._mutex:
            if self._path and self._db:
                self._closer.detach()
                self._db.close()
                self._db = None
            yield

    def _is_absent(self) -> bool:
        with self._translated():
            return self._db is None and not (self._path and self._path.exists())

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[sqlite3.Connection]:
        with self._translated(), self._mutex, self._connection() as db:
            db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            yield db

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            if self._path:
                _create_privately(self._path)
            db = sqlite3.connect(
                self.location, timeout=self._busy_timeout, isolation_level=None, check_same_thread=False
            )
            try:
                self._set_up(db)
            except BaseException:
                db.close()
                raise
            self._closer = weakref.finalize(self, _close, db, self._mutex)
            self._db, self._inode = db, self._current_inode()
        return self._db

    def _set_up(self, db: sqlite3.Connection) -> None:
        is_new = self._is_new(db)  # before any write, so that a file we refuse stays untouched
        self._switch_to_wal(db)
        db.execute("PRAGMA synchronous = FULL")
        db.execute("PRAGMA secure_delete = ON")
        if is_new:
            with db:
                db.execute("BEGIN IMMEDIATE")
                for statement in _SCHEMA if self._is_new(db) else ():
                    db.execute(statement)

    def _is_new(self, db: sqlite3.Connection) -> bool:
        application, version, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise StoreError(f"{self.location} is another program's database. Name another store.")
        if version > FORMAT:
            raise StoreError(
                f"The store {self.location} is from a newer dalsegno (journal format {version}; this one "
                f"reads {FORMAT}). It was left untouched. Upgrade dalsegno."
            )
        return not tables

    def _switch_to_wal(self, db: sqlite3.Connection) -> None:
        """When two processes make this switch at once, SQLite fails one of them without waiting."""
        give_up = time.monotonic() + self._busy_timeout
        while True:
            try:
                db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > give_up:
                    raise
                time.sleep(0.01)

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            way_out = _WAYS_OUT.get(_code(error), _DAMAGED)
            raise StoreError(f"The store {self.location} ({error}) {way_out}") from None
        except OSError as error:
            way_out = _FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else _UNWRITABLE
            raise StoreError(f"The store {self.location} ({error.strerror}) {way_out}") from None


class _Forks:
    """Keeps connections from crossing a fork.

    SQLite tracks its file locks per process. A child that inherits a connection believes that it holds the
    parent's locks and takes none, so the parent's exit would delete the log that the child is writing to.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
        self._held: dict[int, ExitStack] = {}  # by the thread that is forking
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._pause, after_in_parent=self._go_on, after_in_child=self._renew)

    def watch(self, store: SQLiteStore) -> None:
        with self._mutex:
            self._stores.add(store)

    def _pause(self) -> None:
        held = self._held[threading.get_ident()] = ExitStack()
        held.enter_context(self._mutex)
        for store in self._stores:
            held.enter_context(store._disconnected())

    def _go_on(self) -> None:
        self._held.pop(threading.get_ident()).close()

    def _renew(self) -> None:
        for store in self._stores:
            SQLStore.__init__(store)  # its threads, and what they had queued, stay with the parent
        self._go_on()


_forks = _Forks()


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _create_privately(path: Path) -> None:
    """SQLite would make the file readable by all. Its side files take this one's permissions."""
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.parent.name == ".dalsegno":
        (path.parent / ".gitignore").write_text("*\n")
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def _close(db: sqlite3.Connection, mutex: "threading.Lock") -> None:
    if mutex.acquire(timeout=1):
        db.close()
        mutex.release()
