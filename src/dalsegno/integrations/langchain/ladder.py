"""The ladder outside a run, which logs its failures, and advice that does not mention resuming."""

from collections.abc import Sequence
from typing import TypeVar

from dalsegno.engine.dispatcher import log
from dalsegno.failures import Failure, Kind
from dalsegno.recovery.ladder import Ladder, Move, Outcome, Rung

T = TypeVar("T")

HAS_TWIN = "The conversation has an identical call, which its verify function could take for this one."
NO_PERSON_NEXT_TIME = (
    "To need no person next time, list the tool in RecoveryMiddleware(tools=[dalsegno.tool(the_tool, ...)]) "
    "with idempotent=True if repeating it is harmless, refusals=[...] for the errors that mean it did "
    "nothing, or a verify= function that looks the effect up"
)
_ADVICE = {
    Kind.TRUNCATED: "Raise the model's max_tokens, or ask for a shorter answer",
    Kind.UNEXPECTED: "Fix the bug (error.failure.traceback shows where it is)",
    Kind.OUTCOME_UNKNOWN: "Find out whether the call took effect before you run the agent again. "
    + NO_PERSON_NEXT_TIME,
}


class LoggedLadder(Ladder[T]):
    async def report(self, rung: Rung[T], failure: Failure, move: Move, wait: float) -> None:
        log.warning("%s -> %s%s", failure, move, f" in {wait:.1f} s" if wait else "")

    async def result(self, rungs: Sequence[Rung[T]]) -> Outcome[T] | Failure:
        """Return the failure instead of raising it, so that the error built from it has no chain."""
        try:
            return await self.climb(rungs)
        except Failure as failure:
            return failure.replace()


def advice(failure: Failure) -> str | None:
    return _ADVICE.get(failure.kind)
