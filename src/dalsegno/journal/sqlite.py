"""The default store: one SQLite file, shared by the processes of one machine."""

import errno
import os
import sqlite3
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from dalsegno.errors import StoreError
from dalsegno.journal.events import FORMAT
from dalsegno.journal.owners import FileLockOwners
from dalsegno.journal.sql import SQLConnection, SQLStore, schema
from dalsegno.journal.sql_facts import fact_schema
from dalsegno.journal.sql_files import file_schema
from dalsegno.journal.sqlite_guard import LockGuard
from dalsegno.journal.working_folder import working_folder

MEMORY = ":memory:"

_APPLICATION_ID = int.from_bytes(b"dsgn")

_UPGRADE = (*file_schema(blob="BLOB"), f"PRAGMA user_version = {FORMAT}")
_FACTS = fact_schema(number="INTEGER", compact="WITHOUT ROWID")
_SCHEMA = (
    *schema(serial="INTEGER PRIMARY KEY", compact="WITHOUT ROWID"),
    f"PRAGMA application_id = {_APPLICATION_ID}",
    *_UPGRADE,
    *_FACTS,
)
_SETTINGS = (
    "PRAGMA synchronous = FULL",
    "PRAGMA fullfsync = ON",  # on macOS, a plain fsync leaves the data in the drive's cache
    "PRAGMA checkpoint_fullfsync = ON",
    "PRAGMA secure_delete = ON",
)

_FULL = "can't grow: the disk is full. Free some space, then resume."
_UNWRITABLE = "can't be opened for writing. Make the file and its folder writable, or name another store."
_LOCKED = "is locked by another program. Close that program, then resume."
_DAMAGED = "is damaged, or is no SQLite file. Restore it from a backup, or name another store."
_ADVICE: dict[int, str] = {
    sqlite3.SQLITE_FULL: _FULL,
    sqlite3.SQLITE_READONLY: _UNWRITABLE,
    sqlite3.SQLITE_CANTOPEN: _UNWRITABLE,
    sqlite3.SQLITE_PERM: _UNWRITABLE,
    sqlite3.SQLITE_BUSY: _LOCKED,
    sqlite3.SQLITE_CORRUPT: _DAMAGED,
    sqlite3.SQLITE_NOTADB: _DAMAGED,
    sqlite3.SQLITE_IOERR: "met a disk error. Check that the disk is sound and not full, then resume.",
}
_SYSTEM_ADVICE: dict[int | None, str] = {errno.ENOSPC: _FULL, errno.EDQUOT: _FULL, errno.EAGAIN: _LOCKED}

# A tool may leave a connection of its own open. Later ones in this process share its view of the log,
# so the latest stores in which tools ran stay open, and keep other processes from deleting that log.
_kept_open: deque["SQLiteStore"] = deque(maxlen=8)


class SQLiteStore(SQLStore):
    """A store in SQLite. The first write makes the file, so reading a missing store creates nothing.

    Args:
        busy_timeout: Seconds to wait for another program's lock.
    """

    def __init__(self, path: str | os.PathLike[str], *, busy_timeout: float = 20) -> None:
        super().__init__()
        self._path = None if path == MEMORY else Path(path).expanduser().resolve()
        self.location = str(self._path or MEMORY)
        self._busy_timeout = busy_timeout
        self._owners = FileLockOwners(self._path and Path(f"{self._path}-owners"))
        self._guard = LockGuard(self._path, busy_timeout)
        self._mutex = threading.Lock()
        self._db: sqlite3.Connection | None = None
        self._inode: int | None = None
        _forks.watch(self)

    def hold(self) -> str:
        with self._translated(), self._mutex:
            self._connection()
            owner = self._owners.hold()
        working_folder.run_started(owner)
        if self._path and self not in list(_kept_open):
            _kept_open.append(self)
        return owner

    def release(self, owner: str) -> None:
        working_folder.run_ended(owner)
        with suppress(OSError):
            self._owners.release(owner)

    def is_alive(self, owner: str) -> bool:
        with self._translated():
            return self._owners.is_alive(owner)

    def is_usable(self) -> bool:
        return self._inode in (None, self._current_inode())

    def _current_inode(self) -> int:
        """Return the file's inode, which changes when the file is deleted or replaced."""
        try:
            return self._path.stat().st_ino if self._path else 0
        except OSError:
            return -1

    @contextmanager
    def _disconnected(self) -> Iterator[None]:
        """Close the connection and keep others out for the block. The guard keeps the log in place."""
        with self._mutex:
            db, pid = self._db if self._path else None, os.getpid()
            if db:
                self._closer.detach()
                db.close()
                self._db = None
            yield
            if os.getpid() != pid or not self.is_usable():
                self._guard.forget()
            elif db:
                with suppress(StoreError), self._translated():  # the next use tries again, and reports it
                    self._connection()

    def _is_absent(self) -> bool:
        with self._translated():
            return self._db is None and not (self._path and self._path.exists())

    def _transaction(self, *, write: bool) -> "_Transaction":
        return _Transaction(self, write=write)

    def _read_format(self, db: SQLConnection) -> int:
        return int(db.execute("PRAGMA user_version", []).fetchall()[0][0])

    def _raise_format(self, db: SQLConnection) -> None:
        for statement in _UPGRADE:
            db.execute(statement, [])

    def _lacks_facts(self, db: SQLConnection) -> bool:
        return not db.execute("SELECT 1 FROM sqlite_master WHERE name = 'facts'", []).fetchall()

    def _add_facts(self, db: SQLConnection) -> None:
        for statement in _FACTS:
            db.execute(statement, [])

    def _connection(self) -> sqlite3.Connection:
        if self._db is None:
            if self._path:
                _create_privately(self._path)
            db = sqlite3.connect(
                self.location, timeout=self._busy_timeout, isolation_level=None, check_same_thread=False
            )
            try:
                with self._guard.connecting():
                    self._set_up(db)
            except BaseException:
                self._guard.close(db)
                raise
            self._closer = weakref.finalize(self, _close, weakref.ref(self), db, self._guard, self._mutex)
            self._closer.atexit = self._path is not None  # an exit handler may yet need what is in memory
            self._db, self._inode = db, self._current_inode()
        return self._db

    def _set_up(self, db: sqlite3.Connection) -> None:
        is_new = self._is_new(db)  # before any write, so that a file we refuse stays untouched
        for statement in _SETTINGS:
            db.execute(statement)
        self._guard.start_log(db)
        if is_new:
            is_made = False
            try:
                self._guard.begin(db, write=True)
                for statement in _SCHEMA:
                    db.execute(statement)
                is_made = True
            finally:
                self._guard.end(db, commit=is_made)

    def _is_new(self, db: sqlite3.Connection) -> bool:
        application, stamp, tables = db.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != _APPLICATION_ID:
            raise StoreError(f"{self.location} is another program's database. Name another store.")
        self._refuse_newer(stamp)
        return not tables

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            raise self._store_error(error) from None

    def _store_error(self, error: sqlite3.Error | OSError) -> StoreError:
        if isinstance(error, OSError):
            advice = _SYSTEM_ADVICE.get(error.errno, _UNWRITABLE)
            return StoreError(f"The store {self.location} ({error.strerror}) {advice}")
        return StoreError(f"The store {self.location} ({error}) {_ADVICE.get(_code(error), _DAMAGED)}")


class _Transaction:
    """Has the store's connection to itself. A class costs each commit less than a `contextmanager`."""

    _db: sqlite3.Connection | None = None

    def __init__(self, store: SQLiteStore, *, write: bool) -> None:
        self._store, self._write = store, write

    def __enter__(self) -> sqlite3.Connection:
        store = self._store
        store._mutex.acquire()
        try:
            self._db = store._db or store._connection()
            store._guard.begin(self._db, write=self._write)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self._db

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._db:
                self._store._guard.end(self._db, commit=error is None)
        except (sqlite3.Error, OSError) as failure:
            error = error or failure
        finally:
            self._store._mutex.release()
        if isinstance(error, (sqlite3.Error, OSError)):
            raise self._store._store_error(error) from None


class _Forks:
    """Keeps connections and their locks from crossing a fork.

    A child that inherits a connection believes that it holds its parent's SQLite locks. One that keeps a
    guard's descriptors would hold a lock for good if its parent died in the middle of a write.
    """

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._stores: weakref.WeakSet[SQLiteStore] = weakref.WeakSet()
        self._held: dict[int, ExitStack] = {}  # by the thread that is forking
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(before=self._pause, after_in_parent=self._resume, after_in_child=self._renew)

    def watch(self, store: SQLiteStore) -> None:
        with self._mutex:
            self._stores.add(store)

    def _pause(self) -> None:
        held = self._held[threading.get_ident()] = ExitStack()
        held.enter_context(self._mutex)
        for store in self._stores:
            held.enter_context(store._disconnected())

    def _resume(self) -> None:
        self._held.pop(threading.get_ident()).close()

    def _renew(self) -> None:
        for store in self._stores:
            SQLStore.__init__(store)  # its threads, and what they had queued, stay with the parent
        self._resume()


_forks = _Forks()


def _code(error: sqlite3.Error) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _create_privately(path: Path) -> None:
    """SQLite would make the file readable by all. Its side files take this one's permissions."""
    if path.is_dir():
        raise StoreError(f"The store {path} is a folder. Name a file in it, such as {path / 'runs.db'}.")
    if path.exists():
        return
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    if path.parent.name == ".dalsegno":
        (path.parent / ".gitignore").write_text("*\n")
    with suppress(FileExistsError):
        path.touch(mode=0o600, exist_ok=False)


def _close(
    store: weakref.ref[SQLiteStore], db: sqlite3.Connection, guard: LockGuard, mutex: "threading.Lock"
) -> None:
    if mutex.acquire(timeout=1):
        guard.close(db)
        if alive := store():  # the process is exiting, and a later exit handler connects again
            alive._db = None
        mutex.release()
