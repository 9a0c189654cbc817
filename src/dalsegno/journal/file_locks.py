"""Byte-range locks that belong to one open file, and not to the whole process.

A process loses all its ordinary POSIX locks on a file when it closes any descriptor of that file, as a
tool does that merely reads it. Open file description (OFD) locks survive that, and so do Windows' locks.
A forked child shares its parent's OFD locks, so it must close the descriptors that it inherits.
"""

import os
import struct
import sys
from functools import lru_cache

if sys.platform == "win32":
    import msvcrt

    def _lock(fd: int, offset: int, shared: bool) -> None:
        os.lseek(fd, offset, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_NBLCK, 1)  # it has no shared locks

    def unlock(fd: int, offset: int) -> None:
        os.lseek(fd, offset, os.SEEK_SET)
        msvcrt.locking(fd, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    _OFD_SETLK = 90 if sys.platform == "darwin" else 37  # a Python built on an old system lacks the constant

    def _lock(fd: int, offset: int, shared: bool) -> None:
        fcntl.fcntl(fd, _OFD_SETLK, _flock(offset, fcntl.F_RDLCK if shared else fcntl.F_WRLCK))

    def unlock(fd: int, offset: int) -> None:
        fcntl.fcntl(fd, _OFD_SETLK, _flock(offset, fcntl.F_UNLCK))

    @lru_cache(maxsize=32)
    def _flock(offset: int, kind: int) -> bytes:
        if sys.platform == "darwin":
            return struct.pack("qqihh", offset, 1, 0, kind, os.SEEK_SET)
        return struct.pack("hhqqi0q", kind, os.SEEK_SET, offset, 1, 0)


def try_lock(fd: int, offset: int, *, shared: bool = False) -> bool:
    """Lock one byte, or return `False` at once if another open file's lock is in the way."""
    try:
        _lock(fd, offset, shared)
    except (BlockingIOError, PermissionError):
        return False
    return True
