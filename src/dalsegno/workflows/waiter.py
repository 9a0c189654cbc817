"""Let a workflow's supervisor sleep through the steps that do not concern it."""

import asyncio
import math
from collections.abc import Callable


class Waiter:
    """One waiter's condition. Whoever may have made it true calls `check`."""

    def __init__(self) -> None:
        self._waiter: tuple[Callable[[], bool], asyncio.Future[None]] | None = None

    async def until(self, condition: Callable[[], bool], timeout: float) -> None:
        """Return when a `check` finds the condition true, or after `timeout` seconds."""
        loop = asyncio.get_running_loop()
        self._waiter = condition, (woken := loop.create_future())
        timer = loop.call_later(timeout, self._wake) if 0 < timeout < math.inf else None
        try:
            await woken
        finally:
            self._waiter = None
            if timer:
                timer.cancel()

    def check(self) -> None:
        if self._waiter and self._waiter[0]():
            self._wake()

    def _wake(self) -> None:
        if self._waiter and not self._waiter[1].done():
            self._waiter[1].set_result(None)
