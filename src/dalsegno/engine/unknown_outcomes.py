"""A side effect may or may not have happened. The tool's `verify` function settles that, or a person."""

from collections.abc import Sequence
from functools import partial
from itertools import count

from dalsegno.engine.attempts import JournaledLadder, MeasuredRung
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import OutcomeUnknownError
from dalsegno.failures import Failure, Kind
from dalsegno.journal.events import CallVerified, JournalEvent
from dalsegno.journal.state import Call, RunState
from dalsegno.journal.view import arguments_of, unsettled_call
from dalsegno.recovery import Recovery
from dalsegno.recovery.ladder import Diagnosis, diagnose_tool
from dalsegno.runtime.clock import current_clock, seconds
from dalsegno.runtime.threads import call_within, in_thread
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.spec.verification import Done, NotDone

CURES = (
    "To need no person next time, give the tool idempotent=True if repeating it is harmless, "
    "refusals=[...] for the errors that mean it did nothing (refusals=True for an MCP tool), "
    "or a verify= function that looks the effect up."
)


def outcome_unknown(call: Call, remark: str = "") -> OutcomeUnknownError:
    """The error that asks a person. A `remark` says why the tool's `verify` function could not settle it."""
    open_call = unsettled_call(call)
    name, failure = open_call.tool_name, call.last_failure
    if failure is None or failure.kind is not Kind.OUTCOME_UNKNOWN:
        failure = Failure(Kind.OUTCOME_UNKNOWN, "It was started, and no result was recorded.", source=name)
    if not remark and call.intent and not call.intent.verifiable:
        remark = CURES
    problem = f"{name!r} (call {call.id}) may or may not have taken effect. {failure.message}\n{remark}"
    return OutcomeUnknownError(failure, problem.rstrip(), tool_name=name, tool_input=open_call.arguments)


async def verify(scope: TaskScope, invocation: Invocation, recovery: Recovery) -> AnyTool:
    """Settle an unsettled call, and return the tool or the fallback that had made the attempt.

    `Done` counts at once. `NotDone` counts only when the attempt has ended, and its effect has had time
    to show.

    Raises:
        OutcomeUnknownError: A person has to settle it.
    """
    call = invocation.call
    tool = invocation.tool.attempted_in(call.intent)
    if tool is None or tool.verifier is None:
        raise outcome_unknown(call)
    if not tool.verifier.signature.takes_context and _has_twin(scope.run, call, tool.verifier):
        raise outcome_unknown(
            call, "The run has an identical call, and a verify function needs the Context to tell them apart."
        )
    with scope.off_the_clock():
        await _check_until_certain(scope, invocation, tool, recovery)
    return tool


async def _check_until_certain(
    scope: TaskScope, invocation: Invocation, tool: AnyTool, recovery: Recovery
) -> None:
    """Ask at once, and again after each wait. An attempt that is still running gets one wait to end in."""
    call, has_ended = invocation.call, False
    for waits in count():
        is_final = has_ended  # it was seen to end before the last wait
        has_ended = has_ended or await _has_ended(scope, call)
        await scope.execution.owner.journal.refresh()
        if call.result:  # it has come late
            return
        verified = await _ask(scope, invocation, tool, recovery)
        if verified.done or is_final:
            await scope.execution.owner.write(partial(_if_unsettled, verified))
            return
        if waits and not has_ended:
            raise outcome_unknown(
                call, "Its verify function finds nothing, but the call may still be running."
            )
        await current_clock().sleep(seconds(tool.verify_after))


def _has_twin(run: RunState, call: Call, verifier: AnyTool) -> bool:
    """Whether another call's effect could pass for this one's, in all that `verifier` is given."""

    def identity(each: Call) -> object:
        return each.intent and (each.intent.tool, verifier.signature.selected(arguments_of(each)))

    return any(other is not call and identity(other) == identity(call) for other in run.calls.values())


async def _has_ended(scope: TaskScope, call: Call) -> bool:
    """Whether the latest attempt is over. An owner stays alive for as long as an attempt of its own runs."""
    owner = scope.execution.owner
    if owner.is_still_running(call.id) or call.intent_owner in scope.run.displaced_owners:
        return False
    if call.intent_owner == owner.token:
        return True
    return not await in_thread(owner.journal.store.is_alive, call.intent_owner)


async def _ask(scope: TaskScope, invocation: Invocation, tool: AnyTool, recovery: Recovery) -> CallVerified:
    call = invocation.call
    ladder: JournaledLadder[CallVerified] = JournaledLadder(
        scope, recovery, call.conversation_id, call.id, "verify"
    )
    try:
        return (await ladder.climb([_VerifyRung(scope, invocation, tool)])).value
    except Failure:
        raise outcome_unknown(call, f"Its verify function failed: {ladder.account()}") from None


def _if_unsettled(verified: CallVerified, run: RunState) -> Sequence[JournalEvent]:
    return [verified] if run.calls[verified.call].is_unsettled else []


class _VerifyRung(MeasuredRung[CallVerified]):
    def __init__(self, scope: TaskScope, invocation: Invocation, tool: AnyTool) -> None:
        assert tool.verifier
        self.name = f"verify of {tool.name}"
        self._scope, self._invocation, self._tool, self._verifier = scope, invocation, tool, tool.verifier

    async def prepare(self) -> None:
        self._scope.checkpoint()
        self.begin()

    async def attempt(self) -> CallVerified:
        invocation, call = self._invocation, self._invocation.call
        context = partial(self._scope.context, invocation.key, call.attempts)
        function = invocation.applied(self._verifier, context)
        match await call_within(function, seconds(self._verifier.timeout)):
            case NotDone():
                return CallVerified(task=self._scope.name, call=call.id, done=False)
            case Done(result):
                return CallVerified(
                    task=self._scope.name, call=call.id, done=True, result=self._stored(result)
                )
            case other:
                raise Failure(
                    Kind.MALFORMED_OUTPUT,
                    f"It returned a {type(other).__name__}, not Done(result) or NotDone().",
                )

    def _stored(self, result: object) -> object:
        try:
            return None if result is None else self._invocation.stored(self._tool, result)
        except SchemaError as error:
            problem = (
                f"The call took effect, but Done's result is not one that the tool could return: {error}"
            )
            raise Failure(Kind.MALFORMED_OUTPUT, problem) from None

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        return diagnose_tool(error, failure, idempotent=True)
