"""Time, sleep and randomness, in one object that tests can replace."""

import asyncio
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta

Duration = float | timedelta


def seconds(duration: Duration) -> float:
    return duration.total_seconds() if isinstance(duration, timedelta) else duration


class Clock:
    """The real clock. `dalsegno.testing.FakeClock` is the other one."""

    def now(self) -> float:
        """Wall-clock time, in seconds since the Unix epoch."""
        return time.time()

    def monotonic(self) -> float:
        """Return seconds on a clock that never goes back, for measuring durations."""
        return time.monotonic()

    async def sleep(self, seconds: float) -> None:
        """Wait for this many seconds."""
        await asyncio.sleep(seconds)

    def random(self) -> float:
        """A number in [0, 1), for jitter."""
        return random.random()


_REAL = Clock()
_current: ContextVar[Clock] = ContextVar("dalsegno_clock")


def current_clock() -> Clock:
    return _current.get(_REAL)


@contextmanager
def use_clock(clock: Clock) -> Iterator[Clock]:
    """Make `clock` the clock of all that runs in this context. Each clock has breakers of its own."""
    token = _current.set(clock)
    try:
        yield clock
    finally:
        _current.reset(token)
