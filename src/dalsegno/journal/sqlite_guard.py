"""Keep an SQLite file safe in a process that can lose SQLite's own locks at any moment.

SQLite takes ordinary POSIX locks, which vanish when a tool closes any descriptor of the store's files. So
each lock that matters is backed by one that survives (see `file_locks`).

A shared lock is taken on SQLite's own byte, and so binds every program that uses SQLite. An exclusive one
would shut out our own connection there, so it is taken on a spare byte, and binds dalsegno's processes.
SQLite's bytes are part of its file format: https://sqlite.org/walformat.html
"""

import errno
import os
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from dalsegno.journal.file_locks import ByteLock

# In the database file, on the page that SQLite keeps free for locks.
_LOG_IN_USE = 2**30 + 2  # a connection that closes deletes the log unless somebody shares this
_CONNECTING = 2**30 + 512  # spare
_WRITING = 2**30 + 513  # spare

# In the log's index, the "-shm" file. SQLite needs a byte to itself in order to:
_RECOVER = 122  # rebuild the index
_CHECKPOINT = 123  # copy the log into the database file
_RESTART = 127  # write over the log from its start
_RESET = 128  # empty the index, as the first connection does

_LOSES_LOCKS = sys.platform != "win32"


class LockGuard:
    """The extra locks of one connection. With no path, there is nothing to lock.

    Its methods raise `BlockingIOError` after waiting `timeout` seconds for a lock.
    """

    def __init__(self, path: Path | None, timeout: float) -> None:
        self._path, self._timeout = path, timeout
        self._file: int | None = None
        self._index: int | None = None
        self._is_read_only = False
        self._held: list[ByteLock] = []  # by the transaction that is under way
        self._prepare_locks()

    @contextmanager
    def connecting(self) -> Iterator[None]:
        """Keep the log from being deleted from now on, and let no other process connect or close."""
        if self._path and self._file is None:
            self._is_read_only = not _is_writable(self._path)
            self._file = os.open(self._path, os.O_RDONLY if self._is_read_only else os.O_RDWR)
            self._prepare_locks()
        with _holding(self._in_file(_CONNECTING), self._timeout):
            if Path(f"{self._path}-wal").exists():
                self._keep_log()
            yield

    def start_log(self, db: sqlite3.Connection) -> None:
        """While `connecting`, put the file in WAL mode, and keep its index from being emptied from now on."""
        if self._path is None or self._is_read_only:
            return
        if not _has_log(db):
            self._release_log()  # the switch needs the file to itself
            if _is_writable(self._path.parent):
                db.execute("PRAGMA journal_mode = WAL")
        if _has_log(db) and _LOSES_LOCKS:
            self._keep_log()
            if self._index is None:
                self._index = os.open(f"{self._path}-shm", os.O_RDONLY)
                self._prepare_locks()
            _wait_for(ByteLock(self._index, _RESET, shared=True), self._timeout)

    def begin(self, db: sqlite3.Connection, *, write: bool) -> None:
        """Writers take turns and make the checkpoints. Readers delay only checkpoints.

        Call `end` afterwards, also if this raises.
        """
        if write:
            self._take(self._writing)
            db.execute("BEGIN IMMEDIATE")
            self._take(self._no_recovery)
        else:
            self._take(self._no_checkpoint)
            self._take(self._no_restart)
            db.execute("BEGIN")

    def end(self, db: sqlite3.Connection, *, commit: bool) -> None:
        """Commit, or else roll back, and release the transaction's locks."""
        try:
            with db:  # it rolls back if the commit fails
                if db.in_transaction:
                    db.execute("COMMIT" if commit else "ROLLBACK")
        finally:
            while self._held:
                self._held.pop().release()

    def close(self, db: sqlite3.Connection) -> None:
        """Close the connection. The last one on the file moves the log into it, and deletes the log."""
        with closing(db), suppress(OSError), _holding(self._in_file(_CONNECTING), timeout=1):
            self._release_log()
            db.close()
        self.forget()

    def forget(self) -> None:
        """Close the descriptors. In a forked child, the parent keeps its locks."""
        for fd in (self._file, self._index):
            if fd is not None:
                os.close(fd)
        self._file = self._index = None
        self._prepare_locks()

    def _prepare_locks(self) -> None:
        self._writing = self._in_file(_WRITING)
        self._no_recovery, self._no_checkpoint, self._no_restart = (
            None if self._index is None else ByteLock(self._index, byte, shared=True)
            for byte in (_RECOVER, _CHECKPOINT, _RESTART)
        )

    def _take(self, lock: ByteLock | None) -> None:
        if lock:
            if not lock.try_take():
                _wait_for(lock, self._timeout)
            self._held.append(lock)

    def _keep_log(self) -> None:
        if _LOSES_LOCKS and self._file is not None:
            _wait_for(ByteLock(self._file, _LOG_IN_USE, shared=True), self._timeout)

    def _release_log(self) -> None:
        if _LOSES_LOCKS and self._file is not None:
            ByteLock(self._file, _LOG_IN_USE).release()

    def _in_file(self, byte: int) -> ByteLock | None:
        """An exclusive lock. A read-only file takes only a shared one, but is never written to."""
        return None if self._file is None else ByteLock(self._file, byte, shared=self._is_read_only)


@contextmanager
def _holding(lock: ByteLock | None, timeout: float) -> Iterator[None]:
    if lock:
        _wait_for(lock, timeout)
    try:
        yield
    finally:
        if lock:
            lock.release()


def _wait_for(lock: ByteLock, timeout: float) -> None:
    give_up, pause = time.monotonic() + timeout, 0.0005
    while not lock.try_take():
        if time.monotonic() > give_up:
            raise BlockingIOError(errno.EAGAIN, "database is locked")
        time.sleep(pause := min(2 * pause, 0.02))


def _is_writable(path: Path) -> bool:
    return os.access(path, os.W_OK, effective_ids=os.access in os.supports_effective_ids)


def _has_log(db: sqlite3.Connection) -> bool:
    """Whether the file is in WAL mode. Reading from such a file opens its log and its index."""
    db.execute("PRAGMA user_version").fetchall()
    return db.execute("PRAGMA journal_mode").fetchall() == [("wal",)]
