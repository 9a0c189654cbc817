"""The waits of a replay: for a result's turn, and for recorded steps that other branches have yet to reach.

Changed code may never reach what is waited for. That shows when every branch is blocked, or when no step has
moved for `PATIENCE` seconds. The wait that matters least is then given up.
"""

from __future__ import annotations

import asyncio
import heapq
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from itertools import count
from typing import NewType

from dalsegno.workflows.branches import SETTLE, Branch, outside_the_function
from dalsegno.workflows.live_branches import Activity, Branches

PATIENCE = 9.5  # seconds, so that a stuck replay has ended within ten
LOCK_GRACE = 0.2  # seconds for a lock or a queue to move, before a wait that can be given up is
POLL_EVERY = 0.005
QUIET_POLLS = 10  # in a row, to be sure of other threads, which may be about to wake

Moment = NewType("Moment", str)  # not a tuple, which the garbage collector would count


def start_of(step: str) -> Moment:
    return Moment(f"start of {step}")


def end_of(step: str) -> Moment:
    return Moment(f"end of {step}")


class Stall(Enum):
    """How sure it is that the replay can't go on by itself."""

    BLOCKED = auto()
    WAITING = auto()  # see `Activity.TIMED` and `Activity.WAITING`
    TIMED_OUT = auto()


class Concession(IntEnum):
    """The ways in which a wait is given up, the most harmless first."""

    MOVED_STEP = auto()  # take an equal step that was recorded in another branch
    NEW_STEP = auto()  # leave that one, and take a new step
    NO_CANCEL = auto()  # stop waiting for a recorded cancel
    RETRY = auto()  # settle a failed step that is being tried again, before the history has been reached


@dataclass(eq=False, slots=True)
class _Wait:
    branch: Branch | None
    future: asyncio.Future[Stall | None]
    condition: Callable[[], bool] = bool
    concession: Callable[[Stall], Concession | None] | None = None
    deadline: float = math.inf
    awaits_cancel: bool = False  # which any branch may send, however long it sleeps first


class Busy:
    """Counts the steps that are at work inside its `with` blocks. Their branches may yet reach anything."""

    steps = 0

    def __enter__(self) -> None:
        self.steps += 1

    def __exit__(self, *error: object) -> None:
        self.steps -= 1


class Sequencer:
    """Lives on the run's event loop.

    Args:
        moments: What the journal has of each step's start and result, in order.
        on_stuck: Called when only waits are left that can't be given up.

    Attributes:
        has_made_good: A failed step has now succeeded, so the cancels that its error caused will not come.
    """

    def __init__(
        self,
        moments: Sequence[Moment],
        branches: Branches,
        busy: Busy,
        on_stuck: Callable[[], None],
    ) -> None:
        self._branches, self._busy, self._on_stuck = branches, busy, on_stuck
        self._positions = {moment: n for n, moment in enumerate(moments)}
        self._recorded = self._end_of_queue = len(moments)  # new moments come after the recorded ones
        self._passed: set[int] = set()
        self._next = 0  # the first moment that the replay has not passed
        self._turns: list[tuple[int, int, _Wait]] = []  # a heap, by position and then by arrival
        self._holds: dict[_Wait, None] = {}
        self._arrivals = count()
        self._is_settling = self._has_given_up = self.has_made_good = False
        self._moved_at, self._quiet_polls = time.monotonic(), 0
        self._loop = asyncio.get_running_loop()
        self._context = outside_the_function()
        self._poll: asyncio.TimerHandle | None = None

    def close(self) -> None:
        """Release nothing more."""
        self._turns, self._holds, self._on_stuck = [], {}, lambda: None

    def expect(self, moment: Moment) -> None:
        """A step has just ended. A replay will give it this place in the order, so it takes that now too."""
        self.mark_passed([moment])  # it gives up any place that it had
        if len(self._branches.live) > 1:
            self._positions[moment], self._end_of_queue = self._end_of_queue, self._end_of_queue + 1

    def mark_passed(self, moments: Iterable[Moment]) -> None:
        self._moved_at = time.monotonic()
        if self._positions or self._turns:
            self._passed.update(self._positions.pop(each) for each in moments if each in self._positions)
            self._release_next()

    def pass_over(self, steps: Iterable[str]) -> None:
        self.mark_passed(moment for step in steps for moment in (start_of(step), end_of(step)))

    async def take_turn(self, branch: Branch, moment: Moment, *, has_rivals: bool) -> None:
        """Wait until all that was recorded before this result has happened, in this execution.

        Args:
            has_rivals: Other steps are under way. Their results must keep their distance, as in a replay.
        """
        self._moved_at = time.monotonic()
        position = self._positions.get(moment, self._end_of_queue)
        is_next_live = self._recorded <= position <= self._next and not (self._turns or self._is_settling)
        if len(self._branches.live) == 1:  # no other branch could reach what lies before it
            self._next = max(self._next, position) if position < self._recorded else self._next
        elif not is_next_live:
            wait = _Wait(branch, self._loop.create_future())
            heapq.heappush(self._turns, (position, next(self._arrivals), wait))
            if not self._is_settling:  # the tasks that this branch has just made must get to start
                self._settle(SETTLE)
            await self._await(wait)
        elif has_rivals or position + 1 < self._end_of_queue:
            self._settle(SETTLE)
        self.mark_passed([moment])

    async def hold(
        self,
        branch: Branch | None,
        condition: Callable[[], bool],
        *,
        concession: Callable[[Stall], Concession | None] | None = None,
        timeout: float = math.inf,
        awaits_cancel: bool = False,
    ) -> Stall | None:
        """Wait for the condition. Return why, if the wait was given up, as its `concession` may allow."""
        if condition():
            return None
        deadline = time.monotonic() + timeout
        wait = _Wait(branch, self._loop.create_future(), condition, concession, deadline, awaits_cancel)
        self._holds[wait] = None
        return await self._await(wait)

    async def _await(self, wait: _Wait) -> Stall | None:
        if wait.branch:
            wait.branch.waits += 1
        self._quiet_polls = 0
        self._release_next()
        if self._poll is None:
            self._poll = self._loop.call_later(0, self._check, context=self._context)
        try:
            return await wait.future
        finally:
            if wait.future.cancelled():
                self._end(wait)

    def _end(self, wait: _Wait, stall: Stall | None = None) -> None:
        self._holds.pop(wait, None)
        if wait.branch:
            wait.branch.waits -= 1
            wait.branch = None
        if not wait.future.done():
            wait.future.set_result(stall)

    def _release_next(self) -> None:
        while self._next in self._passed:
            self._passed.remove(self._next)
            self._next += 1
        while self._turns and self._turns[0][2].future.done():  # it was cancelled
            heapq.heappop(self._turns)
        if self._turns and self._turns[0][0] <= self._next and not self._is_settling:
            self._release_first()

    def _release_first(self) -> None:
        self._end(heapq.heappop(self._turns)[2])
        self._settle(SETTLE)

    def _settle(self, turns_left: int) -> None:
        self._is_settling = turns_left > 0
        if self._is_settling:
            self._loop.call_soon(self._settle, turns_left - 1, context=self._context)
        else:
            self._release_next()

    def _check(self) -> None:
        self._poll, now = None, time.monotonic()
        self._release_next()
        # A recorded result that is on its way to the function may yet have a waiting step cancelled.
        is_delivering = self._is_settling and self._next <= self._recorded
        ended = {wait: None for wait in self._holds if not is_delivering and wait.condition()}
        overdue = {wait: Stall.TIMED_OUT for wait in self._holds if wait.deadline <= now}
        for wait, stall in (overdue | ended).items():
            self._end(wait, stall)
        is_idle = not (ended or overdue or self._is_settling)
        if is_idle and (self._turns or self._holds) and (stall := self._stall(now)):
            self._give_up(stall)
        if self._turns or self._holds:
            self._poll = self._loop.call_later(POLL_EVERY, self._check, context=self._context)

    def _stall(self, now: float) -> Stall | None:
        activity = self._branches.activity()
        self._quiet_polls = 0 if activity is Activity.ACTIVE else self._quiet_polls + 1
        if 0 < self._quiet_polls < QUIET_POLLS and self._branches.has_remote:
            activity = Activity.ACTIVE
        if activity is Activity.BLOCKED:
            return Stall.BLOCKED
        is_too_late = self.has_made_good and activity is Activity.WAITING
        awaits_cancel = not is_too_late and any(wait.awaits_cancel for wait in self._holds)
        if self._busy.steps > 0 or (awaits_cancel and activity is not Activity.WAITING):
            self._moved_at = now
        elif now - self._moved_at >= PATIENCE:
            return Stall.TIMED_OUT
        elif not awaits_cancel and (activity is not Activity.ACTIVE or self._may_hold_a_lock()):
            return Stall.WAITING if self._has_given_up or now - self._moved_at >= LOCK_GRACE else None
        return None

    def _may_hold_a_lock(self) -> bool:
        """A job that awaits its turn may have a `threading.Lock`, and those that want it look active."""
        branch = self._turns[0][2].branch if self._turns else None
        return bool(branch and branch.jobs())

    def _give_up(self, stall: Stall) -> None:
        if self._turns:
            position, self._has_given_up = self._turns[0][0], True
            if stall is Stall.TIMED_OUT:  # or each further gap would cost another wait
                self._next = max(self._next, self._recorded, position)
            elif position < self._recorded or self._next >= self._recorded:
                self._next = position  # otherwise a new result jumps the queue, and leaves it as it is
            self._release_first()
            return
        offers = {
            wait: offer for wait in self._holds if wait.concession and (offer := wait.concession(stall))
        }
        least = min(offers.values(), default=None)
        for wait in (wait for wait, offer in offers.items() if offer is least):
            self._has_given_up = True
            self._end(wait, stall)
        if not offers and stall is not Stall.WAITING:
            self._on_stuck()
