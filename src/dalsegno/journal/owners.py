"""Track which owners are alive on this machine, with file locks.

An owner locks one byte of a shared file, and its token names that byte. The system drops the lock
the moment the process dies and keeps it while the process is merely frozen, so there is no lease to tune.
"""

import errno
import os
import secrets
import threading
from pathlib import Path

from dalsegno.journal.file_locks import ByteLock

# For each file, the bytes that this process has locked, and the one descriptor that holds those locks.
_mutex = threading.Lock()
_held: dict[Path | None, tuple[int | None, set[int]]] = {}


def _leave_to_parent() -> None:
    """Close a forked child's descriptors, which would keep its parent's runs owned after the parent died."""
    for fd, _ in _held.values():
        if fd is not None:
            os.close(fd)
    _held.clear()
    _mutex.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_mutex.acquire, after_in_parent=_mutex.release, after_in_child=_leave_to_parent
    )


class FileLockOwners:
    """The owners that hold locks in the file at `path`. With no path, it knows only this process's."""

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def hold(self) -> str:
        with _mutex:
            if self._path not in _held:
                opened = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600) if self._path else None
                _held[self._path] = opened, set()
            fd, ours = _held[self._path]
            owner = f"{os.getpid()}:{secrets.randbits(48)}"
            if fd is not None and not ByteLock(fd, _offset(owner)).try_take():
                raise BlockingIOError(errno.EAGAIN, "its file of owners is locked")
            ours.add(_offset(owner))
        return owner

    def release(self, owner: str) -> None:
        with _mutex:
            fd, ours = _held.get(self._path, (None, set()))
            ours.discard(_offset(owner))
            if fd is not None:
                ByteLock(fd, _offset(owner)).release()
                if not ours:
                    del _held[self._path]
                    os.close(fd)

    def is_alive(self, owner: str) -> bool:
        offset = _offset(owner)
        with _mutex:
            if self._path in _held and offset in _held[self._path][1]:
                return True
            if self._path is None or not self._path.exists():
                return False
            with self._path.open("rb", buffering=0) as file:
                if not (lock := ByteLock(file.fileno(), offset, shared=True)).try_take():
                    return True
                lock.release()
                return False


def _offset(owner: str) -> int:
    """Return the byte that the owner locks. It is bounded, since Windows has to seek to it in the file."""
    return int(owner.rpartition(":")[2]) % 2**40
