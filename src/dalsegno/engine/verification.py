"""The rules for a tool's `verify` function. The engine and the LangChain middleware share them."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from itertools import count
from typing import Any

from dalsegno.engine.attempts import MeasuredRung
from dalsegno.failures import Failure, Kind
from dalsegno.recovery.ladder import Diagnosis, Ladder, diagnose_tool
from dalsegno.runtime.clock import Duration, current_clock, seconds
from dalsegno.runtime.threads import call_within
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.verification import Done, NotDone

Finding = Done | NotDone


class Inconclusive(Exception):
    """The `verify` function can't settle the call. The message tells a person why."""


class VerifyRung(MeasuredRung[Finding]):
    """Calls a `verify` function. `bind` returns it with fresh arguments, once for each attempt."""

    def __init__(self, tool_name: str, verifier: AnyTool, bind: Callable[[], Callable[[], Any]]) -> None:
        self.name = f"verify of {tool_name}"
        self._verifier, self._bind = verifier, bind

    async def attempt(self) -> Finding:
        found = await call_within(self._bind(), seconds(self._verifier.timeout))
        if isinstance(found, Finding):
            return found
        problem = f"It returned a {type(found).__name__}, not Done(result) or NotDone()."
        raise Failure(Kind.MALFORMED_OUTPUT, problem)

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        return diagnose_tool(error, failure, idempotent=True)

    async def ask(self, ladder: Ladder[Finding]) -> Finding:
        try:
            return (await ladder.climb([self])).value
        except Failure:
            raise Inconclusive(f"Its verify function failed: {ladder.account()}") from None


def has_twin(verifier: AnyTool, arguments: Mapping[str, Any], others: Iterable[Mapping[str, Any]]) -> bool:
    """Whether another call of the tool is the same as this one in all that `verifier` is given."""
    given = verifier.signature.selected(arguments)
    return any(verifier.signature.selected(other) == given for other in others)


async def check_until_certain(
    ask: Callable[[], Awaitable[Finding]], has_ended: Callable[[], Awaitable[bool]], verify_after: Duration
) -> Finding:
    """Ask at once, and again after each wait.

    `Done` counts at once. `NotDone` counts `verify_after` after the attempt was seen to end.

    Raises:
        Inconclusive: The attempt is still running after one wait, or `ask` has failed.
    """
    is_over = False
    for waits in count():
        is_final = is_over  # it was seen to end before the last wait
        is_over = is_over or await has_ended()
        finding = await ask()
        if isinstance(finding, Done) or is_final:
            break
        if waits and not is_over:
            raise Inconclusive("Its verify function finds nothing, but the call may still be running.")
        await current_clock().sleep(seconds(verify_after))
    return finding
