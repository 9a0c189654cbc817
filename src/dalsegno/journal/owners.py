"""Who is alive on this machine.

An owner locks one byte of a shared file, and its token names that byte. The system drops the lock
the moment the process dies and keeps it while the process is merely frozen, so there is no lease to tune.
"""

import errno
import os
import secrets
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _lock(fd: int, offset: int) -> None:
        os.lseek(fd, offset, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)

    def _unlock(fd: int, offset: int) -> None:
        os.lseek(fd, offset, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)

    _probe = _lock
else:
    import fcntl

    def _lock(fd: int, offset: int) -> None:
        fcntl.lockf(fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)

    def _unlock(fd: int, offset: int) -> None:
        fcntl.lockf(fd, fcntl.LOCK_UN, 1, offset)

    def _probe(fd: int, offset: int) -> None:
        fcntl.lockf(fd, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, offset)


# POSIX locks belong to the process, and closing any descriptor of a file drops them all.
# So the whole process shares one descriptor for each file, and remembers its own locks.
_mutex = threading.Lock()
_open: dict[Path | None, tuple[int | None, set[int]]] = {}


def _forget() -> None:
    global _mutex
    _mutex = threading.Lock()
    _open.clear()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_forget)


class Owners:
    """The owners that meet in the file at `path`. With no path, only those of this process."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def hold(self) -> str:
        owner = f"{os.getpid()}:{secrets.randbits(48)}"
        offset = _offset(owner)
        with self._file() as (fd, ours):
            if fd is not None:
                _lock(fd, offset)
            ours.add(offset)
        return owner

    def release(self, owner: str) -> None:
        with self._file() as (fd, ours):
            ours.discard(_offset(owner))
            if fd is not None:
                _unlock(fd, _offset(owner))

    def is_alive(self, owner: str) -> bool:
        offset = _offset(owner)
        with self._file() as (fd, ours):
            if offset in ours or fd is None:
                return offset in ours
            try:
                _probe(fd, offset)
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return True
                raise
            _unlock(fd, offset)
            return False

    @contextmanager
    def _file(self) -> Iterator[tuple[int | None, set[int]]]:
        with _mutex:
            if self._path not in _open:
                opened = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600) if self._path else None
                _open[self._path] = (opened, set())
            fd, ours = _open[self._path]
            try:
                yield fd, ours
            finally:
                if not ours:
                    del _open[self._path]
                    if fd is not None:
                        os.close(fd)


def _offset(owner: str) -> int:
    """Windows has to seek there, and a file system has a largest offset."""
    return int(owner.rpartition(":")[2]) % 2**40
