"""Call a user's function on the ladder and record its result, without repeating a side effect."""

from collections.abc import Sequence
from functools import partial

from dalsegno.engine.attempts import JournaledLadder
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.tool_rungs import AttemptWithheld, EffectRung, ToolRung
from dalsegno.engine.unknown_outcomes import verify
from dalsegno.errors import ToolExecutionError
from dalsegno.failures import Failure, Kind, hiding_fields
from dalsegno.journal.events import CallFinished, JournalEvent
from dalsegno.journal.state import Call
from dalsegno.recovery import Recovery
from dalsegno.spec.tools import AnyTool


def may_have_effect(tool: AnyTool) -> bool:
    return tool.needs_intent or any(each.needs_intent for each in tool.chain)


def has_only_read(tool: AnyTool, call: Call) -> bool:
    """Whether a failed call was a lookup: its tool declares no side effect, and it has shown none."""
    return not (tool.has_effect or call.used_key or call.intent)


async def perform(scope: TaskScope, invocation: Invocation, recovery: Recovery, *extra: JournalEvent) -> None:
    """Make the call, unless it has a result. If it is made, `extra` is committed with its result.

    Raises:
        OutcomeUnknownError: It may have had its effect.
        ToolExecutionError: It failed, and had none.
    """
    call, recovery = invocation.call, invocation.tool.recovery or recovery
    tools: Sequence[AnyTool] = invocation.tool.chain
    if may_have_effect(invocation.tool) or call.intent:
        scope.verify_latest = partial(_verify_if_unsettled, scope, invocation, recovery)
    while not call.result:
        if call.is_unsettled:
            verified = await verify(scope, invocation, recovery)
            tools = () if call.result else _still_to_try(invocation, verified, recovery)
        elif finished := await _climb(scope, invocation, tools, recovery):
            await scope.record(finished, *extra, *scope.undone_by(call))


async def _verify_if_unsettled(scope: TaskScope, invocation: Invocation, recovery: Recovery) -> None:
    if invocation.call.is_unsettled:
        await verify(scope, invocation, recovery)


async def _climb(
    scope: TaskScope, invocation: Invocation, tools: Sequence[AnyTool], recovery: Recovery
) -> CallFinished | None:
    """Try the tools, and return the result to record. It is `None` if the call is unsettled or ended late."""
    call = invocation.call
    rungs = [
        (EffectRung if each.needs_intent else ToolRung)(scope, invocation, each, recovery) for each in tools
    ]
    ladder: JournaledLadder[CallFinished] = JournaledLadder(scope, recovery, call.conversation_id, call.id)
    try:
        with hiding_fields(invocation.shown):
            return (await ladder.climb(rungs)).value
    except AttemptWithheld:
        return None
    except Failure as failure:
        if call.result or call.is_unsettled:
            return None
        raise _failed(invocation, failure, ladder.account()) from None


def _still_to_try(invocation: Invocation, verified: AnyTool, recovery: Recovery) -> Sequence[AnyTool]:
    """Return the tools to try after a `NotDone`: the same one if it has attempts left, and its fallbacks."""
    call, chain = invocation.call, invocation.tool.chain
    attempts = call.recent_attempts.get(verified.name, 0)
    if attempts < recovery.attempts:
        return chain[chain.index(verified) :]
    if recovery.fall_back and (fallbacks := chain[chain.index(verified) + 1 :]):
        return fallbacks
    last = f" The last: {call.last_failure.message}" if call.last_failure else ""
    message = f"Its verify function found that none of its attempts ({attempts}) took effect.{last}"
    raise _failed(invocation, Failure(Kind.UNAVAILABLE, message, source=verified.name))


def _failed(invocation: Invocation, failure: Failure, problem: str | None = None) -> ToolExecutionError:
    return ToolExecutionError(failure, problem, tool_name=invocation.tool.name, tool_input=invocation.shown)
