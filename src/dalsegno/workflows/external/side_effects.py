"""The record by which a model gets the same side effect once, in steps or inside one."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from dalsegno.journal.state import Call, RunState
from dalsegno.recovery.repeats import RepeatKind, classify_repeat


@dataclass(eq=False)
class Effect:
    """A side effect that a model has asked for.

    Attributes:
        identity: Equal for the same tool and arguments.
        reply: Equal for the calls of one reply.
        step: The step that makes it, whose outcome is in the journal. Inside a step it has none, and is
            added once it has its `result`, or an `error` that leaves it in doubt.
    """

    identity: str
    call_id: str = ""
    reply: object = None
    step: str = ""
    result: Any = None
    error: Exception | None = None

    def recorded_call(self, run: RunState) -> Call | None:
        return run.tasks[self.step].handler_call if self.step in run.steps else None


class SideEffects:
    """The side effects of one agent's run and its delegates. `lock` has their steps made one at a time."""

    def __init__(self) -> None:
        self.lock = asyncio.Lock()
        self._by_identity: defaultdict[str, list[Effect]] = defaultdict(list)

    def add(self, effect: Effect) -> None:
        self._by_identity[effect.identity].append(effect)

    def find_repeat(self, run: RunState, asked: Effect) -> tuple[Effect, RepeatKind] | None:
        def is_made(each: Effect) -> bool:
            return not each.step or bool((call := each.recorded_call(run)) and call.took_effect)

        def ended_at(each: Effect) -> int:
            return (each.step and run.steps[each.step].ended_seq) or run.seq

        earlier = max(filter(is_made, self._by_identity[asked.identity]), key=ended_at, default=None)
        if earlier is None:
            return None
        others = (each for group in [*self._by_identity.values()] for each in group if is_made(each))
        is_resent = bool(asked.call_id) and (earlier.call_id, earlier.reply) == (asked.call_id, asked.reply)
        is_latest = max(others, key=ended_at) is earlier
        return earlier, classify_repeat(is_resent=is_resent, is_latest_effect=is_latest)
