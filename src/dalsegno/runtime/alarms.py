"""Share one timer among the timeouts of a loop's calls, since nearly all of them end in time."""

import asyncio
import math
import weakref
from collections.abc import Callable
from contextvars import Context


class Alarms:
    """The timer is set for the earliest deadline, and stays set when that alarm is removed."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._deadlines: dict[Callable[[], object], float] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = math.inf

    def add(self, call: Callable[[], object], delay: float) -> None:
        deadline = self._deadlines[call] = self._loop.time() + delay
        if deadline < self._rings_at:
            self._set(deadline)

    def remove(self, call: Callable[[], object]) -> None:
        self._deadlines.pop(call, None)

    def _set(self, deadline: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._rings_at = self._loop.call_at(deadline, self._ring, context=Context()), deadline

    def _ring(self) -> None:
        now, self._rings_at = max(self._loop.time(), self._rings_at), math.inf
        due = [call for call, deadline in self._deadlines.items() if deadline <= now]
        for call in sorted(due, key=self._deadlines.__getitem__):
            del self._deadlines[call]
            call()
        if self._deadlines:
            self._set(min(self._deadlines.values()))


_alarms: weakref.WeakValueDictionary[int, Alarms] = weakref.WeakValueDictionary()  # by the loop's id


def alarms_of(loop: asyncio.AbstractEventLoop) -> Alarms:
    """Call this on the loop, whose timer then keeps the object."""
    if (alarms := _alarms.get(id(loop))) is None:
        alarms = _alarms[id(loop)] = Alarms(loop)
    return alarms
