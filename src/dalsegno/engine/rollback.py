"""Undoing a run's finished calls, newest first. An undo is a side effect like any other."""

from collections.abc import Sequence
from dataclasses import replace

from dalsegno.engine.changes import check_pipeline
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.results import describe, tool_of
from dalsegno.engine.task_scope import Execution, TaskScope
from dalsegno.engine.tool_calls import perform
from dalsegno.engine.unknown_outcomes import outcome_unknown
from dalsegno.errors import RunMismatchError, ToolExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.journal import endings
from dalsegno.journal.events import JournalEvent, RollbackStarted
from dalsegno.journal.fold import undo_id
from dalsegno.journal.state import Call, RunState
from dalsegno.journal.view import unsettled_call
from dalsegno.outputs import ExitReason, RollbackOutput
from dalsegno.spec.plan import Plan
from dalsegno.spec.tools import AnyTool, as_tool
from dalsegno.spec.type_codecs import SchemaError


def claim(plan: Plan, run: RunState, owner: str) -> Sequence[JournalEvent]:
    check_pipeline(run, plan)
    doubtful = [call for call in run.in_doubt if call.is_unsettled or _may_need_undo(run, plan, call)]
    if doubtful and not run.rolled_back:
        error = outcome_unknown(doubtful[0])
        error.task_name, error.run_id = doubtful[0].task, run.run_id
        error.output = replace(describe(run, plan), unsettled_calls=[*map(unsettled_call, doubtful)])
        error.effects = error.output.effects
        error.then = f"roll back again: ensemble.rollback({run.run_id!r})"
        raise error
    for call in run.finished_calls.values():
        if call.intent and tool_of(run, plan, call) is None:
            raise RunMismatchError(
                f"Task {call.task!r} called {call.tool!r}, which the pipeline no longer has, so "
                "its undo can't be found. Put it back."
            )
    return [RollbackStarted(pipeline=plan.name, owner=owner)]


def _may_need_undo(run: RunState, plan: Plan, call: Call) -> bool:
    tool = tool_of(run, plan, call)
    return tool is None or any(each.undo for each in tool.chain)


async def roll_back(execution: Execution) -> RollbackOutput:
    run, plan = execution.owner.journal.state, execution.plan
    output = RollbackOutput(run_id=run.run_id, undone=[], failures=[], without_undo=[])
    for call in reversed([call for call in run.finished_calls.values() if undo_id(call.id) in run.calls]):
        tool = tool_of(run, plan, call)
        if tool and tool.undo:
            if failure := await _undo(
                TaskScope(execution, plan.tasks[call.task]), call, tool, as_tool(tool.undo)
            ):
                output.failures.append(failure.replace(source=tool.name))
            else:
                output.undone.append(tool.name)
        elif tool and call.took_effect:
            output.without_undo.append(tool.name)

    cause = "It was rolled back." + "".join(f"\nThe undo of {failure}" for failure in output.failures)
    if output.without_undo:
        cause += f"\nThese have no undo: {', '.join(output.without_undo)}."
    step = "Start a new run to try again."
    if output.failures:
        step = "Mend the cause, settle any undo whose outcome is unknown, then roll back again."
    reason = ExitReason.ERROR if output.failures else ExitReason.USER_EXIT_EARLY
    await execution.owner.write(
        lambda run: [endings.finished(run, reason, cause, step, bool(output.failures))]
    )
    return output


async def _undo(scope: TaskScope, call: Call, tool: AnyTool, undo: AnyTool) -> Failure | None:
    assert call.result
    codec, undoing = tool.signature.returns, scope.run.calls[undo_id(call.id)]
    if undoing.result:
        return None
    try:
        result = codec.load(codec.fit(call.result.value))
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
