"""A side effect may or may not have happened. The tool's `verify` function settles that, or a person."""

from collections.abc import Sequence
from functools import partial

from dalsegno.engine.attempts import JournaledLadder, MeasuredRung
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.job import Job
from dalsegno.errors import OutcomeUnknownError
from dalsegno.failures import Failure, Kind
from dalsegno.journal.facts import CallVerified, Fact
from dalsegno.journal.state import Call, RunState
from dalsegno.journal.view import arguments_of, unsettled_call
from dalsegno.recovery import Recovery
from dalsegno.recovery.ladder import Diagnosis, diagnose_tool
from dalsegno.runtime.clock import current_clock, seconds
from dalsegno.runtime.threads import call_within, in_thread
from dalsegno.spec.shapes import Misfit
from dalsegno.spec.tools import AnyTool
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


async def verify(job: Job, invocation: Invocation, recovery: Recovery) -> AnyTool:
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
    if not tool.verifier.signature.takes_context and _has_twin(job.run, call):
        raise outcome_unknown(
            call, "The run has an identical call, and a verify function needs the Context to tell them apart."
        )
    is_done = partial(_is_done, job, invocation, tool, recovery)
    pause = partial(current_clock().sleep, seconds(tool.verify_after))
    has_ended = await _has_ended(job, call)
    if await is_done():
        return tool
    if not has_ended:
        await pause()
        has_ended = await _has_ended(job, call)
        if await is_done():
            return tool
    if not has_ended:
        raise outcome_unknown(
            call, "Its verify function finds no effect yet, but the call may still be running."
        )
    await pause()
    if not await is_done():
        await _record(job, call, CallVerified(task=job.name, call=call.id, done=False))
    return tool


def _has_twin(run: RunState, call: Call) -> bool:
    """Whether another call's effect could pass for this one's."""

    def identity(each: Call) -> object:
        return each.intent and (each.intent.tool, arguments_of(each))

    return any(other is not call and identity(other) == identity(call) for other in run.calls.values())


async def _has_ended(job: Job, call: Call) -> bool:
    """Whether the latest attempt is over. An owner stays alive for as long as an attempt of its own runs."""
    owner = job.execution.owner
    if owner.is_still_running(call.id) or call.intent_owner in job.run.displaced_owners:
        return False
    if call.intent_owner == owner.token:
        return True
    return not await in_thread(owner.journal.store.is_alive, call.intent_owner)


async def _is_done(job: Job, invocation: Invocation, tool: AnyTool, recovery: Recovery) -> bool:
    """Ask the `verify` function once, and record a `Done`."""
    call = invocation.call
    await job.execution.owner.journal.refresh()
    if call.result:  # it has come late
        return True
    ladder: JournaledLadder[CallVerified | None] = JournaledLadder(
        job, recovery, call.scope, call.id, "verify"
    )
    try:
        done = (await ladder.climb([_VerifyRung(job, invocation, tool)])).value
    except Failure:
        raise outcome_unknown(call, f"Its verify function failed: {ladder.account()}") from None
    if done:
        await _record(job, call, done)
    return done is not None


async def _record(job: Job, call: Call, verified: CallVerified) -> None:
    def plan(_: RunState) -> Sequence[Fact]:
        return [verified] if call.is_unsettled else []

    await job.execution.owner.write(plan)


class _VerifyRung(MeasuredRung[CallVerified | None]):
    def __init__(self, job: Job, invocation: Invocation, tool: AnyTool) -> None:
        assert tool.verifier
        self.name = f"verify of {tool.name}"
        self._job, self._invocation, self._tool, self._verifier = job, invocation, tool, tool.verifier

    async def prepare(self) -> None:
        self._job.checkpoint()
        self.begin()

    async def attempt(self) -> CallVerified | None:
        invocation, call = self._invocation, self._invocation.call
        context = partial(self._job.context, invocation.key, call.attempts)
        function = self._verifier.signature.applied(invocation.values, context)
        match await call_within(function, seconds(self._verifier.timeout)):
            case NotDone():
                return None
            case Done(result):
                return CallVerified(task=self._job.name, call=call.id, done=True, result=self._stored(result))
            case other:
                raise Failure(
                    Kind.MALFORMED_OUTPUT,
                    f"It returned a {type(other).__name__}, not Done(result) or NotDone().",
                )

    def _stored(self, result: object) -> object:
        try:
            return None if result is None else self._invocation.stored(self._tool, result)
        except Misfit as misfit:
            problem = (
                f"The call took effect, but Done's result is not one that the tool could return: {misfit}"
            )
            raise Failure(Kind.MALFORMED_OUTPUT, problem) from None

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        return diagnose_tool(error, failure, idempotent=True)
