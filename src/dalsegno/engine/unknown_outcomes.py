"""Settle a side effect whose outcome is unknown, with the tool's `verify` function or by asking a person."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from dalsegno.call_texts import inside_lines
from dalsegno.engine.attempts import JournaledLadder
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.verification import Finding, Inconclusive, VerifyRung, check_until_certain, has_twin
from dalsegno.errors import OutcomeUnknownError
from dalsegno.failures import Failure, Kind
from dalsegno.journal.events import CallVerified, JournalEvent
from dalsegno.journal.state import Call, RunState
from dalsegno.journal.view import arguments_of, unsettled_call
from dalsegno.recovery import Recovery
from dalsegno.runtime.threads import in_thread
from dalsegno.spec.foreign import is_mcp
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.spec.verification import Done, NotDone

_CURES = (
    "To need no person next time, give the tool idempotent=True if repeating it is harmless, "
    "{}, or a verify= function that looks the effect up."
)
CURES = _CURES.format("refusals=[...] for the errors that mean it did nothing")
_MCP_CURES = _CURES.format("refusals=True if its MCP server reports an error only when it did nothing")
_SPLIT_UP = "To need no person next time, move those calls out of it, so that each is recorded by itself."
SETTLE_THE_REST = (
    "A retry makes the whole call again. Finish its work by hand and settle it as done, or undo what took "
    "effect and settle it to be retried"
)
BELIED = "Its verify function found no effect, but part of it is done."


def cures_for(tool: AnyTool | None) -> str:
    return _MCP_CURES if tool and is_mcp(tool.function) else CURES


def outcome_unknown(call: Call, remark: str = "", *, tool: AnyTool | None = None) -> OutcomeUnknownError:
    """Build the error that asks a person.

    Args:
        remark: Why `verify` could not settle the call.
        tool: The tool that was called, if it is known, so that the advice fits it.
    """
    open_call = unsettled_call(call)
    name, failure = open_call.tool_name, call.last_failure
    if failure is None or failure.kind is not Kind.OUTCOME_UNKNOWN:
        failure = Failure(Kind.OUTCOME_UNKNOWN, "It was started, and no result was recorded.", source=name)
    if not remark and call.intent and not call.intent.verifiable and not (tool and tool.idempotent):
        remark = _SPLIT_UP if call.done_inside else cures_for(tool and tool.attempted_in(call.intent))
    lines = [
        f"{name!r} (call {call.id}) may or may not have taken effect. {failure.message}",
        *inside_lines(open_call.done_inside, open_call.begun_inside),
        remark,
    ]
    advice = SETTLE_THE_REST if call.done_inside else None
    problem = "\n".join(lines).rstrip()
    return OutcomeUnknownError(failure, problem, advice, tool_name=name, tool_input=open_call.arguments)


async def verify(scope: TaskScope, invocation: Invocation, recovery: Recovery) -> AnyTool:
    """Settle an unsettled call, and return the tool or the fallback that had made the attempt.

    Raises:
        OutcomeUnknownError: A person has to settle it.
    """
    call = invocation.call
    tool = invocation.tool.attempted_in(call.intent)
    if tool is None or tool.verifier is None:
        raise outcome_unknown(call, tool=invocation.tool)
    if not tool.verifier.signature.takes_context and _has_twin(scope.run, call, tool.verifier):
        raise outcome_unknown(
            call, "The run has an identical call, and a verify function needs the Context to tell them apart."
        )
    ask, has_ended = partial(_ask, scope, invocation, tool, recovery), partial(_has_ended, scope, call)
    with scope.timeout_paused():
        try:
            finding = await check_until_certain(ask, has_ended, tool.verify_after)
        except Inconclusive as error:
            raise outcome_unknown(call, str(error)) from None
        if isinstance(finding, NotDone) and call.done_inside and not call.result:
            raise outcome_unknown(call, BELIED)
        if not call.result:
            await scope.execution.owner.write(partial(_record_if_unsettled, call, finding))
    return tool


def _has_twin(run: RunState, call: Call, verifier: AnyTool) -> bool:
    assert call.intent
    others = (each for each in run.calls.values() if each is not call)
    same_tool = (each for each in others if each.intent and each.intent.tool == call.intent.tool)
    return has_twin(verifier, arguments_of(call), map(arguments_of, same_tool))


async def _has_ended(scope: TaskScope, call: Call) -> bool:
    """Whether the latest attempt is over. An owner stays alive for as long as an attempt of its own runs."""
    owner = scope.execution.owner
    if owner.is_still_running(call.id) or call.intent_owner in scope.run.displaced_owners:
        return False
    if call.intent_owner == owner.token:
        return True
    return not await in_thread(owner.journal.store.is_alive, call.intent_owner)


async def _ask(scope: TaskScope, invocation: Invocation, tool: AnyTool, recovery: Recovery) -> Finding:
    call = invocation.call
    await scope.execution.owner.journal.refresh()
    if call.result:  # the attempt has returned late
        return Done(call.result)
    ladder: JournaledLadder[Finding] = JournaledLadder(
        scope, recovery, call.conversation_id, call.id, "verify"
    )
    return await _StoringRung(scope, invocation, tool).ask(ladder)


def _record_if_unsettled(call: Call, finding: Finding, run: RunState) -> Sequence[JournalEvent]:
    verified = CallVerified(task=call.task, call=call.id, done=isinstance(finding, Done))
    if isinstance(finding, Done) and finding.result:
        verified = replace(verified, result=finding.result.value, details=finding.result.details)
    return [verified] if run.calls[call.id].is_unsettled else []


class _StoringRung(VerifyRung):
    """Gives the result of a `Done` as the journal will keep it."""

    def __init__(self, scope: TaskScope, invocation: Invocation, tool: AnyTool) -> None:
        assert tool.verifier
        context = partial(scope.context, invocation.key, invocation.call.attempts)
        super().__init__(tool.name, tool.verifier, partial(invocation.applied, tool.verifier, context))
        self._scope, self._invocation, self._tool = scope, invocation, tool

    async def prepare(self) -> None:
        self._scope.checkpoint()
        self.begin()

    async def attempt(self) -> Finding:
        finding = await super().attempt()
        if isinstance(finding, NotDone) or finding.result is None:
            return finding
        try:
            return Done(self._invocation.stored(self._tool, finding.result))
        except SchemaError as error:
            problem = (
                f"The call took effect, but Done's result is not one that the tool could return: {error}"
            )
            raise Failure(Kind.MALFORMED_OUTPUT, problem) from None
