"""Review a tool's or a handler's call before it is made, and choose the arguments to make it with."""

from dalsegno.engine.gates import ReviewQuestion, ReviewResult, ask
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import ToolExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.journal.codec import dumps
from dalsegno.journal.state import Call
from dalsegno.journal.view import arguments_of
from dalsegno.outputs import Action
from dalsegno.spec.data import digest
from dalsegno.spec.recorded_schemas import compact
from dalsegno.spec.review import Review
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError


async def review_call(
    scope: TaskScope,
    review: Review | None,
    call: Call,
    tool: AnyTool,
    arguments: Arguments,
    *,
    can_revise: bool,
) -> ReviewResult[Arguments]:
    """Ask a person about a call, if its review requires that. An edit is a JSON object of arguments."""

    async def read_edit(text: str) -> Arguments:
        try:
            return tool.signature.bind(text)
        except SchemaError as error:
            failure = Failure(Kind.BAD_REQUEST, f"The edit is no valid JSON object of arguments: {error}")
            raise ToolExecutionError(failure, failure.message, tool_name=tool.name, tool_input=text) from None

    has_begun = bool(call.result or call.intent)
    if _gate(call) not in scope.state.gates and (has_begun or review is None):
        return ReviewResult(Action.APPROVE)
    question = ReviewQuestion(
        gate=_gate(call),
        prompt=f"Call {tool.name}?" if call.request else f"Run task {scope.name!r}?",
        call=call,
        tool=tool.name,
        arguments=arguments.data,
        schema_digest=digest(tool.signature.schema) if tool.signature.names else "",
        parameters=compact(tool.signature.schema) if tool.signature.names else None,
        is_binding=not has_begun,
        can_revise=can_revise,
        read_edit=read_edit if arguments.data else None,
    )
    return await ask(scope, review, question)


def is_approved(scope: TaskScope, call: Call) -> bool:
    """Whether a person has let the call be made, or has asked for the rollback that it belongs to."""
    gate = scope.state.gates.get(_gate(call))
    return scope.run.rolled_back or bool(gate and gate.decision)


def as_recorded(scope: TaskScope, call: Call, tool: AnyTool, arguments: Arguments) -> Arguments:
    """Return the arguments that the call began with or that were approved, even if a default has changed."""
    gate = scope.state.gates.get(_gate(call))
    if call.intent and not call.result:
        recorded = arguments_of(call)
    elif gate and gate.decision and gate.decision.action is Action.APPROVE and not call.result:
        recorded = gate.request.arguments or {}
    else:
        return arguments
    try:
        return arguments if recorded == arguments.data else tool.signature.bind(dumps(recorded))
    except SchemaError as error:
        problem = f"The tool no longer takes the arguments that the call was recorded with: {error}"
        if call.is_unsettled:
            raise outcome_unknown(call, problem) from None
        failure = Failure(Kind.UNEXPECTED, problem)
        raise ToolExecutionError(
            failure, problem, "Restore the tool's parameters", tool_name=tool.name, tool_input=recorded
        ) from None


def _gate(call: Call) -> str:
    return f"before-{call.id}"
