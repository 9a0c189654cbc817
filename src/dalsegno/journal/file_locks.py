"""Byte-range locks that belong to one open file, and not to the whole process.

A process loses all its ordinary POSIX locks on a file when it closes any descriptor of that file, as a
tool does that merely reads it. Open file description (OFD) locks survive that, and so do Windows' locks.
A forked child shares its parent's OFD locks, so it must close the descriptors that it inherits.
"""

import os
import struct
import sys
from collections.abc import Callable
from functools import partial


class ByteLock:
    """The lock on one byte of an open file. A commit takes two, so their calls are prepared once."""

    def __init__(self, fd: int, offset: int, *, shared: bool = False) -> None:
        self._take, self.release = _calls(fd, offset, shared)

    def try_take(self) -> bool:
        """Return `False` at once if another open file's lock is in the way."""
        try:
            self._take()
        except (BlockingIOError, PermissionError):
            return False
        return True


_Call = Callable[[], object]

if sys.platform == "win32":
    import msvcrt

    def _calls(fd: int, offset: int, shared: bool) -> tuple[_Call, _Call]:
        def set_to(mode: int) -> None:
            os.lseek(fd, offset, os.SEEK_SET)
            msvcrt.locking(fd, mode, 1)

        return partial(set_to, msvcrt.LK_NBLCK), partial(set_to, msvcrt.LK_UNLCK)  # it has no shared locks

else:
    import fcntl

    def _calls(fd: int, offset: int, shared: bool) -> tuple[_Call, _Call]:
        kind = fcntl.F_RDLCK if shared else fcntl.F_WRLCK
        return _setter(fd, offset, kind), _setter(fd, offset, fcntl.F_UNLCK)

    def _setter(fd: int, offset: int, kind: int) -> _Call:
        """Prepare F_OFD_SETLK with a `struct flock`. A Python built on an old system lacks the constant."""
        if sys.platform == "darwin":
            return partial(fcntl.fcntl, fd, 90, struct.pack("qqihh", offset, 1, 0, kind, os.SEEK_SET))
        return partial(fcntl.fcntl, fd, 37, struct.pack("hhqqi0q", kind, os.SEEK_SET, offset, 1, 0))
