"""Recorded results, as the types that the pipeline's code gives them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dalsegno.errors import RunMismatchError
from dalsegno.journal import view
from dalsegno.journal.events import ROOT
from dalsegno.journal.state import Call, Phase, RunState
from dalsegno.outputs import EnsembleOutput, TaskOutput, no_output
from dalsegno.spec.plan import Plan, PlannedTask, ResolvedAgent
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError, TypeCodec


def tool_that_answered(tool: AnyTool, call: Call) -> AnyTool:
    """Which of a tool and its fallbacks gave the call's result."""
    return next((each for each in tool.chain[1:] if each.name == call.fallback), tool)


def tool_of(run: RunState, plan: Plan, call: Call) -> AnyTool | None:
    """The tool that the pipeline now has for a recorded call: the fallback, if one gave its result."""
    planned = plan.tasks.get(call.task)
    if planned is None:
        return None
    if call.request:
        resolved_agent = _agent_in(run, planned.resolved_agent, call.conversation_id)
        tool = resolved_agent.tools.get(call.request.name) if resolved_agent else None
    else:
        role = call.intent.signature if call.intent else call.signature
        tool = planned.fallback if role == "fallback" else planned.handler
    return tool_that_answered(tool, call) if tool else None


def _agent_in(run: RunState, manager: ResolvedAgent | None, conversation_id: str) -> ResolvedAgent | None:
    if conversation_id == ROOT:
        return manager
    delegation = run.calls[conversation_id]
    resolved_agent = _agent_in(run, manager, delegation.conversation_id)
    return (
        resolved_agent.delegates.get(delegation.request.name)
        if resolved_agent and delegation.request
        else None
    )


def codec_of(run: RunState, planned: PlannedTask, call: Call | None) -> TypeCodec | None:
    """The type of a task's output, when `call` (or, with none, the agent) gave it."""
    if planned.output or call is None:
        return planned.output
    tool = planned.fallback if call is run.tasks[planned.name].fallback_call else planned.handler
    return tool_that_answered(tool, call).signature.returns if tool else None


def typed(run: RunState, planned: PlannedTask, output: TaskOutput) -> TaskOutput:
    draft = run.tasks[planned.name].draft
    if not draft or draft.no_result or not (codec := codec_of(run, planned, draft.call)):
        return output
    try:
        return replace(output, parsed=codec.load(output.parsed))
    except SchemaError as error:
        raise RunMismatchError(
            f"The recorded output of task {planned.name!r} does not fit {codec.name} as it is now ({error}). "
            f"Restore the type, or redo the task with from_task={planned.name!r}."
        ) from None


def describe(run: RunState, plan: Plan, *, is_stale: bool = False) -> EnsembleOutput:
    """The run as its owner leaves it. A stale result that no longer fits its type stays JSON data."""
    output = view.describe(run, is_owned=False, now=run.updated_at)

    def with_type(output: TaskOutput) -> TaskOutput:
        planned = plan.tasks.get(output.task_name)
        try:
            return typed(run, planned, output) if planned else output
        except RunMismatchError:
            if not is_stale:
                raise
            return output

    completed = [*map(with_type, output.completed_outputs)]
    return replace(
        output,
        stale=is_stale or output.stale,
        effects=view.effects(run),
        completed_outputs=completed,
        pending_outputs=[*map(with_type, output.pending_outputs)],
        parsed=None if output.raw is None else completed[-1].parsed,
    )


class FinishedOutputs(Mapping[str, TaskOutput]):
    """The tasks finished so far. Each look gives a fresh copy, so no reader can change another's."""

    def __init__(self, run: RunState, plan: Plan) -> None:
        self._run, self._plan = run, plan
        self._names = dict.fromkeys(name for name in plan.tasks if run.tasks[name].phase is Phase.FINISHED)

    def __getitem__(self, name: str) -> TaskOutput:
        if name not in self._names:
            raise no_output(name, view.missing(self._run))
        return typed(self._run, self._plan.tasks[name], view.task_output(self._run, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<outputs of {list(self)}>"
