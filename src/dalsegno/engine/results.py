"""Load recorded results as the types that the pipeline's code declares."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dalsegno.errors import RunMismatchError
from dalsegno.journal import view
from dalsegno.journal.events import ROOT
from dalsegno.journal.state import Call, Phase, RunState
from dalsegno.outputs import EnsembleOutput, TaskOutput, no_output
from dalsegno.spec.plan import PlannedTask, ResolvedAgent
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError, TypeCodec


def tool_that_answered(tool: AnyTool, call: Call) -> AnyTool:
    """Return the tool or the fallback that gave the call's result."""
    if call.fallback is None:
        return tool
    return next((each for each in tool.chain[1:] if each.name == call.fallback), tool)


def tool_of(run: RunState, planned: PlannedTask | None, call: Call) -> AnyTool | None:
    """Return the pipeline's current tool for a recorded call, or the fallback if that gave its result."""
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
    """Return the codec for a task's output, which came from `call` or, with none, from the agent."""
    if planned.output or call is None:
        return planned.output
    tool = planned.fallback if call is run.tasks[planned.name].fallback_call else planned.handler
    return tool_that_answered(tool, call).signature.returns if tool else None


def typed(run: RunState, planned: PlannedTask, output: TaskOutput) -> TaskOutput:
    draft = run.tasks[planned.name].draft
    if not draft or draft.no_result or not (codec := codec_of(run, planned, draft.call)):
        return output
    try:
        return replace(output, parsed=codec.restore(output.parsed, draft.details))
    except SchemaError as error:
        raise RunMismatchError(
            f"The recorded output of task {planned.name!r} does not fit {codec.name} as it is now ({error}). "
            f"Restore the type, or redo the task with from_task={planned.name!r}."
        ) from None


def typed_run_output(
    run: RunState, tasks: Mapping[str, PlannedTask], *, is_stale: bool = False
) -> EnsembleOutput:
    """Build the run's output with typed results. A stale one that no longer fits its type stays JSON data."""
    output = view.run_output(run, is_owned=False, now=run.updated_at)

    def with_type(output: TaskOutput) -> TaskOutput:
        planned = tasks.get(output.task_name)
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
        parsed=completed[-1].parsed if tasks and output.raw is not None else output.parsed,
    )


class FinishedOutputs(Mapping[str, TaskOutput]):
    """The outputs of the finished tasks. Each lookup returns a copy, so no reader can change another's."""

    def __init__(self, run: RunState, tasks: Mapping[str, PlannedTask]) -> None:
        self._run = run
        states = [(planned, run.tasks[name]) for name, planned in tasks.items()]
        self._finished = {each.local_name: each for each, state in states if state.phase is Phase.FINISHED}
        self.missing = {each.local_name: state.why_missing for each, state in states if state.why_missing}

    def __getitem__(self, name: str) -> TaskOutput:
        if (planned := self._finished.get(name)) is None:
            raise no_output(name, self.missing)
        return replace(typed(self._run, planned, view.task_output(self._run, planned.name)), task_name=name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._finished)

    def __len__(self) -> int:
        return len(self._finished)

    def __repr__(self) -> str:
        return f"<outputs of {list(self)}>"
