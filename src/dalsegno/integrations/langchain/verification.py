"""Settle a LangChain tool's unknown outcome with its `verify` function."""

from __future__ import annotations

from concurrent.futures import Future
from typing import Any

from dalsegno.failures import Failure, Kind
from dalsegno.integrations.langchain.ladder import LoggedLadder
from dalsegno.integrations.langchain.tool_options import ToolOptions
from dalsegno.recovery.ladder import Diagnosis, Rung, diagnose_tool
from dalsegno.runtime.clock import current_clock, seconds
from dalsegno.runtime.threads import call_within
from dalsegno.spec.context import Context
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.verification import Done, NotDone

Finding = Done | NotDone | str
"""Text says why a person has to settle the call."""


async def verify(options: ToolOptions, arguments: Arguments, abandoned: Future[Any] | None) -> Finding:
    """`Done` counts at once. `NotDone` counts `verify_after` after the attempt was seen to end.

    Args:
        abandoned: Done when an attempt that ran into its timeout has really ended.
    """
    finding = await _look_up(options, arguments)
    if not isinstance(finding, NotDone):
        return finding
    for _ in range(2):  # once for the attempt to end, and once for its effect to show
        has_ended = abandoned is None or abandoned.done()
        await current_clock().sleep(options.verify_after)
        finding = await _look_up(options, arguments)
        if has_ended or not isinstance(finding, NotDone):
            return finding
    return "Its verify function finds no effect yet, but the call may still be running."


async def _look_up(options: ToolOptions, arguments: Arguments) -> Finding:
    assert options.verifier
    ladder: LoggedLadder[Finding] = LoggedLadder(options.recovery)
    outcome = await ladder.result([_VerifyRung(options.verifier, arguments)])
    return (
        f"Its verify function failed: {ladder.account()}" if isinstance(outcome, Failure) else outcome.value
    )


class _VerifyRung(Rung[Finding]):
    def __init__(self, verifier: AnyTool, arguments: Arguments) -> None:
        self.name, self._verifier, self._arguments = verifier.name, verifier, arguments

    async def attempt(self) -> Finding:
        function = self._verifier.signature.applied(self._arguments.values, Context)
        found = await call_within(function, seconds(self._verifier.timeout))
        if isinstance(found, Done | NotDone):
            return found
        problem = f"It returned a {type(found).__name__}, not Done(result) or NotDone()."
        raise Failure(Kind.MALFORMED_OUTPUT, problem)

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        return diagnose_tool(error, failure, idempotent=True)
