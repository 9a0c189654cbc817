"""Tell whether one run of an agent may be the function's retry of another."""

from __future__ import annotations

import asyncio

from dalsegno.workflows.branches import Branch
from dalsegno.workflows.task_waits import future_awaited


class Try:
    """One run of an agent, with its delegates.

    It is unfinished if it has failed or been cancelled, or if its caller has left it before its end.

    Attributes:
        born: The tick at which it was started.
        opening: The texts of its first request, without the instructions. Those may hold the time, or be
            the ones of another agent that stands in.
        lock: Has its side effects made one at a time.
    """

    def __init__(self, born: int) -> None:
        self.born, self.lock = born, asyncio.Lock()
        self.opening: tuple[str, ...] = ()
        self._branch: Branch | None = None
        self._driven: tuple[Branch, int] | None = None  # from where and at which tick, until its end
        self._has_ended = self._has_failed = self._is_unheard = False

    def begin(self, opening: tuple[str, ...], branch: Branch) -> None:
        """`branch` is taking the first step."""
        self.opening, self._branch = opening, branch
        if (task := branch.local.task) and (thread := future_awaited(task)):
            thread.add_done_callback(self._note_wait_ended)

    def _note_wait_ended(self, thread: asyncio.Future[object]) -> None:
        """If the branch stops waiting for the run's thread, that goes on and ends for nobody."""
        self._is_unheard = thread.cancelled()

    def note_driven(self, branch: Branch) -> None:
        """The caller is driving the run from that branch, and may leave it without a sign."""
        self._driven, self._has_ended = (branch, branch.branches.tick()), False

    def note_error(self) -> None:
        self._has_failed = True

    def note_failed_request(self) -> None:
        """The caller of a run that it drives may get that error and leave, or go on to the run's end."""
        self._has_failed |= self._driven is not None

    def note_end(self) -> None:
        self._driven, self._has_ended, self._has_failed = None, True, False

    def is_retried_by(self, later: Try) -> bool:
        """Whether it is unfinished, and the later run opens with its messages.

        That may also be the same words with another customer's `deps`, so a person decides on a repeat.
        """
        if not (later._branch and self.born < later.born):
            return False
        is_alike = later.opening[: len(self.opening)] == self.opening
        return is_alike and self.is_unfinished_for(later._branch, later.born)

    def is_unfinished_for(self, branch: Branch, tick: int) -> bool:
        if not self._branch:
            return False
        if self._has_failed or self._is_unheard or branch.has_left(self._branch):
            return True
        if not self._has_ended and branch.has_cancelled(self._branch):
            return True
        return bool(self._driven and self._driven[1] < tick and branch.has_seen(*self._driven))
