"""An event loop on which a trial's waits take no time, and still end in the right order.

The fakes and the ladder wait on the clock. A workflow's function waits on asyncio's own timers, as in `sleep`
and `wait_for`, so the loop moves those to the clock too. The engine's own timers stay on real time.
"""

import asyncio
import heapq
import selectors
from collections.abc import Callable, Coroutine
from contextvars import Context, copy_context
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, TypeVar

from dalsegno.runtime.threads import in_thread
from dalsegno.testing.clock import FakeClock
from dalsegno.workflows.branches import current_branch

T = TypeVar("T")

HEAD_START = 0.05  # real seconds, in which a rival step that runs in a thread can win its race again
_LEEWAY = 1.0  # real seconds, so that a slow machine does not set off a short timeout
_ENDS_A_SLEEP = "_set_result_unless_cancelled"  # asyncio's callback. The drill's tests fail if it is renamed


@dataclass(order=True)
class _Timer:
    due: float
    number: int
    fire: Callable[[], object] = field(compare=False)
    is_over: Callable[[], bool] = field(compare=False)
    is_sleep: bool = field(compare=False)


class VirtualClock(FakeClock):
    """Its time moves only when nothing is ready to run and something sleeps. `monotonic` starts at 0."""

    def __init__(self, start: float) -> None:
        super().__init__(0)
        self._start = start
        self._timers: list[_Timer] = []  # a heap
        self._numbers = count()

    def now(self) -> float:
        return self._start + self.monotonic()

    async def sleep(self, seconds: float) -> None:
        woken = asyncio.get_running_loop().create_future()
        self.add_timer(seconds, partial(woken.set_result, None), woken.done, is_sleep=True)
        await woken

    def add_timer(
        self, delay: float, fire: Callable[[], object], is_over: Callable[[], bool], *, is_sleep: bool
    ) -> None:
        due = self.monotonic() + max(delay, 0)
        heapq.heappush(self._timers, _Timer(due, next(self._numbers), fire, is_over, is_sleep))

    def skip_ahead(self) -> bool:
        """Fire the next timer, and return whether there was one. With no sleep, a thread may be at work."""
        while self._timers and self._timers[0].is_over():
            heapq.heappop(self._timers)
        if not any(timer.is_sleep and not timer.is_over() for timer in self._timers):
            return False
        timer = heapq.heappop(self._timers)
        self._now = timer.due
        timer.fire()
        return True

    async def run(self, main: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Run `main()` on this clock, in a thread with an event loop of its own."""

        def run() -> T:
            with self, asyncio.Runner(loop_factory=partial(_Loop, self)) as runner:
                return runner.run(main())

        return await in_thread(run)


class _Selector(selectors.DefaultSelector):
    def __init__(self, clock: VirtualClock) -> None:
        super().__init__()
        self._clock = clock

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        ready = super().select(0)
        return ready if ready or timeout == 0 or self._clock.skip_ahead() else super().select(timeout)


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, clock: VirtualClock) -> None:
        super().__init__(_Selector(clock))
        self._clock = clock

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:  # type: ignore[override]
        context = copy_context() if context is None else context
        if context.get(current_branch) is None:
            return super().call_at(when, callback, *args, context=context)

        def fire() -> None:
            if not handle.cancelled():
                handle.cancel()
                callback(*args)

        handle = super().call_at(when + _LEEWAY, fire, context=context)
        is_sleep = getattr(callback, "__name__", "") == _ENDS_A_SLEEP
        soon = partial(self.call_soon, fire, context=context)
        self._clock.add_timer(when - self.time(), soon, handle.cancelled, is_sleep=is_sleep)
        return handle
