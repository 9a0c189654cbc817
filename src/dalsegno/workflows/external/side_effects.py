"""The record by which a model gets the same side effect once, in steps or inside one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dalsegno.journal.state import Call, RunState
from dalsegno.recovery.repeats import RepeatKind, classify_repeat
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.external.tries import Try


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


@dataclass(eq=False)
class _Shared:
    """An effect as the function's other runs see it. `heir` is the latest retry to ask for it again."""

    effect: Effect
    asker: Try
    heir: Try


SharedEffects = dict[tuple[str, str], list[_Shared]]  # by the run's first message, and the effect's identity


def unfinished_calls(run: RunState, shared: SharedEffects, branch: Branch) -> Iterator[str]:
    """Yield the steps that unfinished runs have asked for."""
    tick = branch.branches.tick()
    for equal in [*shared.values()]:
        steps = (each.effect.step for each in equal if each.heir.is_unfinished_for(branch, tick))
        yield from (step for step in steps if step in run.steps)


class SideEffects:
    """The side effects of one run of an agent, and those of its other tries that it asks for again."""

    def __init__(self, attempt: Try, shared: SharedEffects) -> None:
        self.attempt, self._shared = attempt, shared
        self.calls: list[str] = []  # their steps, lookups too
        self._by_identity: defaultdict[str, list[Effect]] = defaultdict(list)

    def add(self, effect: Effect) -> None:
        self._by_identity[effect.identity].append(effect)

    def share(self, run: RunState, effect: Effect) -> None:
        """Show the effect to the run's retries, and inherit the equal ones of one run that it retries.

        So a person is asked once for each unfinished run, and no more after its retry has ended.
        """

        def has_begun(each: _Shared) -> bool:
            return bool((call := each.effect.recorded_call(run)) and call.intent)

        own, equal = self.attempt, self._equal_to(effect)
        if not any(each.heir is own for each in equal):
            retried = [each for each in equal if each.heir.is_retried_by(own)]
            earlier = max(retried, key=has_begun).heir if retried else None
            for each in retried:
                each.heir = own if each.heir is earlier else each.heir
        equal.append(_Shared(effect, own, own))

    def tries_with(self, effect: Effect) -> list[Try]:
        """This run, and its other tries that have asked for the same. The oldest comes first."""
        tries = {self.attempt, *(each.asker for each in self._of_other_tries(effect))}
        return sorted(tries, key=lambda each: each.born)

    def find_repeat(self, run: RunState, asked: Effect) -> tuple[Effect, RepeatKind] | None:
        def is_made(each: Effect) -> bool:
            return not each.step or bool((call := each.recorded_call(run)) and call.took_effect)

        def ended_at(each: Effect) -> int:
            return (each.step and run.steps[each.step].ended_seq) or run.seq

        earlier = max(filter(is_made, self._same_as(asked)), key=ended_at, default=None)
        if earlier is None:
            return None
        own = (each for group in [*self._by_identity.values()] for each in group if is_made(each))
        is_resent = bool(asked.call_id) and (earlier.call_id, earlier.reply) == (asked.call_id, asked.reply)
        is_latest = max(own, key=ended_at, default=None) is earlier
        return earlier, classify_repeat(is_resent=is_resent, is_latest_effect=is_latest)

    def retries_another_function(self, run: RunState, asked: Effect) -> bool:
        """Whether this call, or an equal one that was not made, has taken over a child's or a parent's."""
        return any(run.tasks[each.step].effects for each in self._same_as(asked) if each.step in run.steps)

    def is_own(self, effect: Effect) -> bool:
        return effect in self._by_identity[effect.identity]

    def _same_as(self, effect: Effect) -> list[Effect]:
        return [*self._by_identity[effect.identity], *(each.effect for each in self._of_other_tries(effect))]

    def _equal_to(self, effect: Effect) -> list[_Shared]:
        opening = self.attempt.opening
        return self._shared.setdefault((opening[0], effect.identity), []) if opening else []

    def _of_other_tries(self, effect: Effect) -> list[_Shared]:
        """A run that was left may still be acting after its retry has."""
        own = self.attempt
        others = (each for each in self._equal_to(effect) if each.asker is not own)
        return [each for each in others if each.heir is own or own.is_retried_by(each.asker)]
