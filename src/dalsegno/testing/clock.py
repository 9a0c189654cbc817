"""A clock on which waiting takes no time."""

import asyncio
import random
from contextlib import ExitStack
from typing import Self

from dalsegno.runtime.clock import Clock, Duration, seconds, use_clock


class FakeClock(Clock):
    """Inside `with FakeClock() as clock:`, backoff is instant, jitter is seeded and breakers are fresh.

    Timeouts stay on real time, because they guard against code that really hangs.

    Attributes:
        sleeps: The length of every sleep so far, in seconds.
    """

    def __init__(self, start: float = 1_800_000_000.0, *, seed: int = 0) -> None:
        self.sleeps: list[float] = []
        self._now = start
        self._random = random.Random(seed)
        self._uses = ExitStack()

    def advance(self, duration: Duration) -> None:
        """Move the time forward, for example past a review's deadline."""
        self._now += seconds(duration)

    def now(self) -> float:
        return self._now

    def monotonic(self) -> float:
        return self._now

    async def sleep(self, seconds: float) -> None:
        self.sleeps.append(seconds)
        wake = self._now + seconds
        await asyncio.sleep(0)  # sleeps that start together overlap
        self._now = max(self._now, wake)

    def random(self) -> float:
        return self._random.random()

    def __enter__(self) -> Self:
        self._uses.enter_context(use_clock(self))
        return self

    def __exit__(self, *error: object) -> None:
        self._uses.close()
