"""The record by which a model gets the same side effect once, in steps or inside one."""

from __future__ import annotations

import asyncio
import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from dalsegno.journal.state import Call, RunState
from dalsegno.recovery.repeats import RepeatKind, classify_repeat
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.task_waits import future_awaited


@dataclass(eq=False)
class Effect:
    """A side effect that a model has asked for.

    Attributes:
        identity: Equal for the same tool and arguments.
        reply: Equal for the calls of one reply.
        asker: The run that asked for it. A retry shares the earlier run's effects.
        step: The step that makes it, whose outcome is in the journal. Inside a step it has none, and is
            added once it has its `result`, or an `error` that leaves it in doubt.
    """

    identity: str
    call_id: str = ""
    reply: object = None
    step: str = ""
    result: Any = None
    error: Exception | None = None
    asker: SideEffects | None = None

    def recorded_call(self, run: RunState) -> Call | None:
        return run.tasks[self.step].handler_call if self.step in run.steps else None


class SideEffects:
    """The side effects of one agent's run and its delegates. `lock` has their steps made one at a time.

    A run is unfinished from when its caller may have left it, until the caller gets its end. A run with the
    same opening that the function starts after it has last driven the unfinished one is a retry. That may
    also be the same words with another customer's `deps`, so a person decides on a repeat.

    Args:
        unfinished: The function's unfinished runs that have no retry yet, by their opening.
        born: The tick at which this run was started.
    """

    def __init__(self, unfinished: dict[str, dict[SideEffects, None]], born: int) -> None:
        self.lock, self.opening = asyncio.Lock(), ""
        self._by_identity: defaultdict[str, list[Effect]] = defaultdict(list)
        self._unfinished, self._born = unfinished, born
        self._driven_at: float = math.inf  # a tick, while the run is unfinished
        self._left_in: list[Branch] = []
        self._is_unheard = False

    def begin(self, opening: str, branch: Branch) -> None:
        """Share the side effects of the run that this one may retry. `branch` is taking the first step."""
        equal = self._unfinished.setdefault(opening, {})
        for earlier in [*equal]:  # a sync agent's thread may change them
            moment = earlier._driven_at
            if moment < self._born and any(branch.has_seen(each, int(moment)) for each in earlier._left_in):
                equal.pop(earlier, None)
                self._by_identity, self.lock = earlier._by_identity, earlier.lock  # it may still be acting
                break
        self.opening = opening
        if self._left_in:
            equal[self] = None
        if branch.task and (thread := future_awaited(branch.task)):
            thread.add_done_callback(lambda _: self._note_unheard(branch) if thread.cancelled() else None)

    def note_driven(self, branch: Branch) -> None:
        """The caller is driving the run from that branch, and may leave it without a sign."""
        if not self._is_unheard:
            self._leave(branch.branches.tick(), [branch])

    def note_error(self, branch: Branch) -> None:
        """A run that was left may fail only after its retry has begun, so this does not count as driving."""
        if self._left_in:
            self._left_in.append(branch)
        else:
            self._leave(self._born, [branch])

    def note_end(self) -> None:
        if not self._is_unheard:
            self._driven_at, self._left_in = math.inf, []
            self._unfinished.get(self.opening, {}).pop(self, None)

    def _note_unheard(self, branch: Branch) -> None:
        """The branch has stopped waiting for the run's thread, which goes on and ends for nobody."""
        self._is_unheard = True
        self.note_error(branch)

    def _leave(self, tick: int, branches: list[Branch]) -> None:
        self._driven_at, self._left_in = tick, branches
        if self.opening:
            self._unfinished[self.opening][self] = None

    def add(self, effect: Effect) -> None:
        effect.asker = self
        self._by_identity[effect.identity].append(effect)

    def _is_same_work(self, other: SideEffects | None) -> bool:
        """Whether it is this run, or one of the two retries the other. If both go on, neither does."""
        return (
            other is None or other is self or other._driven_at < self._born or self._driven_at < other._born
        )

    def find_repeat(self, run: RunState, asked: Effect) -> tuple[Effect, RepeatKind] | None:
        def is_made(each: Effect) -> bool:
            has_acted = not each.step or bool((call := each.recorded_call(run)) and call.took_effect)
            return has_acted and self._is_same_work(each.asker)

        def ended_at(each: Effect) -> int:
            return (each.step and run.steps[each.step].ended_seq) or run.seq

        earlier = max(filter(is_made, self._by_identity[asked.identity]), key=ended_at, default=None)
        if earlier is None:
            return None
        others = (each for group in [*self._by_identity.values()] for each in group if is_made(each))
        is_resent = bool(asked.call_id) and (earlier.call_id, earlier.reply) == (asked.call_id, asked.reply)
        is_latest = max(others, key=ended_at) is earlier and earlier.asker is self
        return earlier, classify_repeat(is_resent=is_resent, is_latest_effect=is_latest)
