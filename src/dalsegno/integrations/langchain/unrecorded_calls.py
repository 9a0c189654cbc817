"""Make a tool call on the ladder with no journal, and settle an unknown outcome with `verify`."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

from langgraph.errors import is_invalid_resume

from dalsegno.call_texts import inside_lines
from dalsegno.context_vars import Setting
from dalsegno.engine import prompts
from dalsegno.engine.unknown_outcomes import BELIED
from dalsegno.engine.verification import Finding, Inconclusive, VerifyRung, check_until_certain
from dalsegno.errors import OutcomeUnknownError
from dalsegno.failures import Failure, Kind
from dalsegno.integrations.langchain.ladder import HAS_TWIN, LoggedLadder, advice
from dalsegno.integrations.langchain.tool_attempts import PendingCall
from dalsegno.integrations.langchain.tool_results import answer
from dalsegno.integrations.langchain.transcript import labelled
from dalsegno.journal.codec import as_text
from dalsegno.recovery.ladder import Diagnosis, Rung, diagnose_tool
from dalsegno.runtime.futures import Promise
from dalsegno.runtime.threads import call_within
from dalsegno.spec.context import Context
from dalsegno.spec.inner_effects import InnerEffect, done_and_begun, effects_inside, refused_too_late
from dalsegno.spec.interception import stand_in
from dalsegno.spec.verification import Done
from dalsegno.workflows.external import as_data


class _ToolRung(Rung[Any]):
    def __init__(self, pending: PendingCall) -> None:
        self.name, self._pending = pending.call["name"], pending
        self.attempts = 0
        self.abandoned: Promise[Any] | None = None  # done when an attempt that timed out has really ended
        self.effects_inside: list[InnerEffect] = []

    async def attempt(self) -> Any:
        pending, self.attempts, self.abandoned = self._pending, self.attempts + 1, None
        attempt = pending.aattempt if pending.is_async else pending.attempt
        function: Callable[[], Any] = partial(attempt, pending.call["args"])
        options, self.effects_inside = pending.options, []
        if options.declared:  # so that it does not count as a call inside itself
            function = stand_in(options.declared, Context, function)
        with (
            InnerEffect(options.as_tool, (), pending.call["args"], self.name),
            Setting(effects_inside, (*effects_inside.get(), self.effects_inside)),
        ):
            return (await call_within(function, options.timeout, on_abandon=self._on_abandon)).result

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        if is_invalid_resume(error):  # the caller's answer to an interrupt is wrong, not the tool
            raise error
        options = self._pending.options
        diagnosis = diagnose_tool(error, failure, idempotent=options.idempotent, refusals=options.refusals)
        if diagnosis.is_refusal and self.effects_inside and not options.idempotent:
            return Diagnosis(refused_too_late(failure, self.effects_inside))
        has_attempts_left = self.attempts < options.recovery.attempts  # a `NotDone` starts another climb
        return replace(diagnosis, may_retry=diagnosis.may_retry and has_attempts_left)

    def _on_abandon(self, outcome: Promise[Any]) -> None:
        """An async call is never seen to end, since LangChain may have handed its work to a thread."""
        self.abandoned = Promise() if self._pending.is_async else outcome


async def perform_unrecorded(pending: PendingCall) -> Any:
    rung, recovery = _ToolRung(pending), pending.options.recovery
    while rung.attempts < recovery.attempts:
        ladder: LoggedLadder[Any] = LoggedLadder(recovery)
        outcome = await ladder.result([rung])
        if not isinstance(outcome, Failure):
            return outcome.value
        if outcome.kind is not Kind.OUTCOME_UNKNOWN:
            return pending.failed(outcome, ladder.account())
        try:
            finding = await _verify(pending, rung.abandoned)
        except Inconclusive as error:
            raise _outcome_unknown(pending, outcome, rung, str(error)) from None
        if isinstance(finding, Done):
            text = prompts.DONE_WITHOUT_RESULT if finding.result is None else as_text(as_data(finding.result))
            return labelled(answer(pending.call, text), verified=True)
        if any(each.is_done for each in rung.effects_inside):
            raise _outcome_unknown(pending, outcome, rung, BELIED)
        last = outcome.message
    problem = f"Its verify function found that none of its attempts ({rung.attempts}) took effect."
    return pending.failed(Failure(Kind.UNAVAILABLE, f"{problem} The last: {last}", source=rung.name))


async def _verify(pending: PendingCall, abandoned: Promise[Any] | None) -> Finding:
    """Raises `Inconclusive` if a person has to settle it, with no message if the tool has no `verify`."""
    call, options, verifier = pending.call, pending.options, pending.options.verifier
    if verifier is None:
        raise Inconclusive
    if pending.transcript.has_twin(call, verifier):
        raise Inconclusive(HAS_TWIN)

    def bind() -> Callable[[], Any]:
        return verifier.signature.applied(deepcopy(pending.transcript.arguments(call).values), Context)

    async def has_ended() -> bool:
        return abandoned is None or abandoned.done()

    rung = VerifyRung(call["name"], verifier, bind)
    return await check_until_certain(
        lambda: rung.ask(LoggedLadder(options.recovery)), has_ended, options.verify_after
    )


def _outcome_unknown(
    pending: PendingCall, failure: Failure, rung: _ToolRung, remark: str
) -> OutcomeUnknownError:
    call, inside = pending.call, inside_lines(*done_and_begun(rung.effects_inside))
    problem = "\n".join(
        [f"{call['name']!r} may or may not have taken effect. {failure.message}", *inside, remark]
    )
    next_step = "Find out whether the call took effect before you run the agent again"
    return OutcomeUnknownError(
        failure,
        problem.rstrip(),
        next_step if remark or inside else advice(failure),
        tool_name=call["name"],
        tool_input=call["args"],
    )
