"""Notices the function's own timeouts, since one may leave a step running, as `shield` and `wait` do.

Each branch counts the timeouts that it outlasts. The next step's start records that count for the step that
was under way, and a replay holds the step's outcome back until the count has been reached again.
"""

from __future__ import annotations

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from dalsegno.workflows.branches import (
    SETTLE,
    Branch,
    Branches,
    current_branch,
    outside_the_function,
    waiters_of,
)
from dalsegno.workflows.replay import Replay
from dalsegno.workflows.task_waits import (
    error_of,
    future_awaited,
    is_own_timeout,
    loses_to_cancel,
    loses_to_timeout,
    plain_future_awaited,
    task_limited_by,
)


class _Timeouts:
    """Those of one execution."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._live = replay, replay.branches.live
        self._due: list[tuple[Branch, asyncio.TimerHandle, Callable[[], object]]] = []

    def set_timer(self, schedule: Any, when: float, branch: Branch, expire: Callable[[], object]) -> Any:
        def on_time() -> None:
            if len(self._live) < 2 or timer.cancelled():  # a drill's loop cancels each timer as it fires it
                self._expire([(branch, expire)])
                return
            if not self._due:  # as a result does, it waits for its turn, so it never meets one halfway
                self._replay.sequencer.take_next_turn(self._expire_due)
            self._due.append((branch, timer, expire))

        timer = schedule(when, on_time)
        return timer

    def _expire_due(self) -> None:
        due, self._due = self._due, []
        self._expire([(branch, expire) for branch, timer, expire in due if not timer.cancelled()])

    def _expire(self, due: list[tuple[Branch, Callable[[], object]]]) -> None:
        links = self._links()
        for start, number in Counter(each for branch, _ in due for each in _with_makers(branch)).items():
            for branch in _reached_from(start, links):
                branch.timeouts += number
                if branch.step and branch.step_name:
                    self._replay.setbacks.note_outlasted(branch.step_name, branch.timeouts)
        for _, expire in due:
            expire()

    def _links(self) -> dict[Branch, list[Branch]]:
        """The branches that each one has started or waits for. A child workflow counts as one step."""
        links = defaultdict(list)
        for branch in self._live.values():
            for waiter in waiters_of(branch.task):
                links[waiter].append(branch)
            if parent := next((each for each in branch.above() if each.task in self._live), None):
                links[parent].append(branch)
        return links

    def follow(self, branch: Branch, task: asyncio.Task[Any], turns_left: int = SETTLE // 2) -> None:
        """Follow the outcome of a task that has ended, until its parent is about to wake.

        A deadline that has passed already sets no timer, so it takes no turn and may overtake the outcome.
        """
        parent, error = branch.parent, error_of(task)
        if not (parent and parent.task) or parent.step:
            return
        above = [each.task for each in branch.above() if each.task]
        if loses_to_timeout(above) or (error and loses_to_cancel(parent.task, error)):
            self._replay.setbacks.note_overtaken(branch.step_name, branch.timeouts + 1)
        elif (awaited := future_awaited(parent.task)) is None or awaited.done():
            parent.step_name = branch.step_name  # it is followed further if the parent ends too
        elif turns_left:
            task.get_loop().call_soon(
                self.follow, branch, task, turns_left - 1, context=outside_the_function()
            )


def _with_makers(branch: Branch) -> set[Branch]:
    """A branch may have been handed the shield that it waits for. Then its timeout is also the maker's."""
    return {branch} | waiters_of(plain_future_awaited(branch.task) if branch.task else None)


def _reached_from(start: Branch, links: dict[Branch, list[Branch]]) -> set[Branch]:
    found, left = {start}, [start]
    while left:
        new = set(links.get(left.pop(), ())) - found
        found |= new
        left += new
    return found - {start}


@contextmanager
def watching_timeouts(replay: Replay) -> Iterator[None]:
    """Have the loop report the function's timeouts. It still sets the timers, and is left as it was."""
    is_asyncios = isinstance(replay.loop, asyncio.BaseEventLoop)  # whose `call_later` uses `call_at`
    names = ["call_at"] if is_asyncios else ["call_at", "call_later"]
    hooks, timeouts = [_TimerHook.on(replay.loop, name) for name in names], _Timeouts(replay)
    for hook in hooks:
        hook.users[replay.branches] = timeouts
    replay.branches.on_outcome = timeouts.follow
    try:
        yield
    finally:
        replay.branches.on_outcome = None
        for hook in hooks:
            hook.release(replay.branches)


class _TimerHook:
    """Stands in for one method of a loop, for all the workflows that run on it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, name: str) -> None:
        self._loop, self._name, self._inner = loop, name, getattr(loop, name)
        self._was_replaced = name in getattr(loop, "__dict__", ())
        self.users: dict[Branches, _Timeouts] = {}

    @classmethod
    def on(cls, loop: asyncio.AbstractEventLoop, name: str) -> _TimerHook:
        if isinstance(hook := getattr(getattr(loop, name), "__self__", None), cls):
            return hook
        hook = cls(loop, name)
        with suppress(AttributeError):  # a loop that can't be changed shows no timeouts
            setattr(loop, name, hook.schedule)
        return hook

    def release(self, branches: Branches) -> None:
        del self.users[branches]
        if self.users or getattr(self._loop, self._name) != self.schedule:
            return
        if self._was_replaced:
            setattr(self._loop, self._name, self._inner)
        else:
            delattr(self._loop, self._name)

    def schedule(self, when: float, callback: Any, *args: Any, context: Any = None) -> Any:
        branch = current_branch.get()
        if not (branch and branch.branches in self.users and is_own_timeout(callback)):
            return self._inner(when, callback, *args, context=context)
        task = task_limited_by(callback)  # another task may move its deadline
        owner = branch.branches.live.get(task, branch) if task else branch
        return self.users[branch.branches].set_timer(self._inner, when, owner, partial(callback, *args))
