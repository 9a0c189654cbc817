"""The record by which a model gets the same side effect once, in steps or inside one."""

from __future__ import annotations

import asyncio
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dalsegno.journal.state import Call, RunState
from dalsegno.recovery.repeats import RepeatKind, classify_repeat
from dalsegno.spec.data import digest
from dalsegno.workflows.branches import Branch

if TYPE_CHECKING:
    from dalsegno.workflows.external.model_step import ModelCall


@dataclass(eq=False)
class Effect:
    """A side effect that a model has asked for.

    Attributes:
        identity: Equal for the same tool and arguments.
        reply: Equal for the calls of one reply.
        asker: When the run that asked for it was born. A retry shares the earlier run's effects.
        step: The step that makes it, whose outcome is in the journal. Inside a step it has none, and is
            added once it has its `result`, or an `error` that leaves it in doubt.
    """

    identity: str
    call_id: str = ""
    reply: object = None
    step: str = ""
    result: Any = None
    error: Exception | None = None
    asker: int | None = None

    def recorded_call(self, run: RunState) -> Call | None:
        return run.tasks[self.step].handler_call if self.step in run.steps else None


class SideEffects:
    """The side effects of one agent's run and its delegates. `lock` has their steps made one at a time.

    Args:
        broken_off: Those of the function's runs of agents that have failed, been cancelled or may have been
            left unread, with the branch and the tick. A replay breaks them off in the same way.
        born: The tick at which this run was started.
    """

    def __init__(self, broken_off: dict[SideEffects, tuple[Branch, int]], born: int) -> None:
        self.lock = asyncio.Lock()
        self._by_identity: defaultdict[str, list[Effect]] = defaultdict(list)
        self._broken_off, self._opening = broken_off, ""
        self._awaits_end, self._born = False, born

    def begin(self, call: ModelCall, branch: Branch) -> None:
        """Inherit the side effects of a run that broke off, if this one opens with the same messages.

        It may be a retry, or the same words with another customer's `deps`. So a person decides on a repeat.
        """
        if self._opening:
            return
        self._opening = digest(call.agent, [message.text for message in call.request.messages])
        for earlier, moment in [*self._broken_off.items()]:  # a sync agent's thread may add one
            runs_beside = earlier._awaits_end and moment[1] > self._born  # as this run itself does
            if earlier._opening == self._opening and not runs_beside and branch.has_seen(*moment):
                del self._broken_off[earlier]
                self._by_identity, self.lock = earlier._by_identity, earlier.lock  # it may still be acting
                return

    def note_break(self, branch: Branch) -> None:
        if self._opening and not self._awaits_end:
            self._broken_off[self] = branch, branch.branches.tick()

    def await_end(self, branch: Branch) -> None:
        """Count the run as broken off until `note_end`. Nothing shows when a stream's reader has left."""
        if not self._awaits_end:
            self._awaits_end, self._broken_off[self] = True, (branch, branch.branches.tick())

    def note_end(self) -> None:
        self._awaits_end = False
        self._broken_off.pop(self, None)

    def note_reply(self) -> None:
        """The run has gone on, so its framework or its loop has dealt with any break."""
        if not self._awaits_end:
            self._broken_off.pop(self, None)

    def add(self, effect: Effect) -> None:
        effect.asker = self._born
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
        is_latest = max(others, key=ended_at) is earlier and earlier.asker == self._born
        return earlier, classify_repeat(is_resent=is_resent, is_latest_effect=is_latest)
