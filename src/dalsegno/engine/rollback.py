"""Undo a run's finished calls, newest first. An undo is a side effect like any other."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from dalsegno.engine.invocations import Invocation
from dalsegno.engine.ownership import Owner
from dalsegno.engine.results import tool_of
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.tool_calls import perform
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import OutcomeUnknownError, ToolExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.journal import endings
from dalsegno.journal.call_fold import is_undo, undo_id
from dalsegno.journal.state import Call
from dalsegno.journal.view import unsettled_call
from dalsegno.outputs import EnsembleOutput, ExitReason, RollbackOutput
from dalsegno.spec.tools import AnyTool, as_tool
from dalsegno.spec.type_codecs import SchemaError


def may_need_undo(call: Call, tool: AnyTool | None) -> bool:
    """Whether a call that left no result blocks a rollback."""
    return call.is_unsettled or tool is None or any(each.undo for each in tool.chain)


def unsettled_error(
    doubtful: Sequence[Call], output: EnsembleOutput, *, is_workflow: bool = False
) -> OutcomeUnknownError:
    error = outcome_unknown(doubtful[0])
    error.task_name, error.run_id, error.effects = doubtful[0].task, output.run_id, output.effects
    error.output = replace(output, unsettled_calls=[*map(unsettled_call, doubtful)])
    error.then = (
        f"roll back again: {output.pipeline if is_workflow else 'ensemble'}.rollback({output.run_id!r})"
    )
    return error


async def roll_back(owner: Owner, scopes: Mapping[str, TaskScope]) -> RollbackOutput:
    """Undo what the tasks in `scopes` did. Any other task's side effect is listed as a failure."""
    run = owner.journal.state
    output = RollbackOutput(run_id=run.run_id, undone=[], failures=[], without_undo=[])
    for call in reversed([call for call in run.finished_calls.values() if undo_id(call.id) in run.calls]):
        scope = scopes.get(call.task)
        tool = tool_of(run, scope.planned if scope else None, call)
        if scope and tool and tool.undo:
            if failure := await _undo(scope, call, tool, as_tool(tool.undo)):
                output.failures.append(failure.replace(source=tool.name))
            else:
                output.undone.append(tool.name)
        elif tool and call.took_effect:
            output.without_undo.append(tool.name)
        elif call.took_effect and not run.calls[undo_id(call.id)].result:
            problem = f"The code no longer reaches call {call.id} of {call.task!r}, so it has no undo."
            output.failures.append(Failure(Kind.NOT_FOUND, problem, source=call.tool))
    for call in run.in_doubt:  # an idempotent call with an undo, which only a replay could show
        scope = scopes.get(call.task)
        if scope and not is_undo(call.id) and may_need_undo(call, tool_of(run, scope.planned, call)):
            output.failures.append(outcome_unknown(call).failure)

    cause = "It was rolled back." + "".join(f"\nThe undo of {failure}" for failure in output.failures)
    if output.without_undo:
        cause += f"\nThese have no undo: {', '.join(output.without_undo)}."
    step = "Start a new run to try again."
    if output.failures:
        step = "Fix the cause, settle any undo whose outcome is unknown, then roll back again."
    reason = ExitReason.ERROR if output.failures else ExitReason.USER_EXIT_EARLY
    await owner.write(lambda run: [endings.finished(run, reason, cause, step, bool(output.failures))])
    return output


async def _undo(scope: TaskScope, call: Call, tool: AnyTool, undo: AnyTool) -> Failure | None:
    assert call.result
    codec, undoing = tool.signature.returns, scope.run.calls[undo_id(call.id)]
    if undoing.result:
        return None
    try:
        result = codec.restore(codec.fit(call.result.value), call.result.details)
    except SchemaError as error:
        return Failure(
            Kind.BAD_REQUEST, f"The result of call {call.id} is not valid as {codec.name}: {error}"
        )
    invocation = Invocation(
        call=undoing,
        tool=undo,
        values={"result": result},
        shown={"result": call.result.value},
        signature="undo",
        keeps_result=False,
        key=scope.key(undoing.id),
    )
    try:
        await perform(scope, invocation, scope.execution.recovery)
    except ToolExecutionError as error:
        return error.failure
    return None
