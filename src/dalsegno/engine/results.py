"""Recorded results, as the types that the pipeline's code gives them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from dalsegno.errors import RunMismatchError
from dalsegno.journal import view
from dalsegno.journal.facts import ROOT
from dalsegno.journal.state import Call, Phase, RunState
from dalsegno.outputs import EnsembleOutput, TaskOutput, no_output
from dalsegno.spec.plan import Plan, Player, Step
from dalsegno.spec.shapes import Misfit, Shape
from dalsegno.spec.tools import AnyTool


def server_of(tool: AnyTool, call: Call) -> AnyTool:
    """Which of a tool and its fallbacks gave the call's result."""
    return next((each for each in tool.chain[1:] if each.name == call.fallback), tool)


def tool_of(run: RunState, plan: Plan, call: Call) -> AnyTool | None:
    """The tool that the pipeline now has for a recorded call: the fallback, if one gave its result."""
    step = plan.steps.get(call.task)
    if step is None:
        return None
    if call.request:
        player = _player_in(run, step.player, call.scope)
        tool = player.tools.get(call.request.name) if player else None
    else:
        role = call.intent.signature if call.intent else call.signature
        tool = step.fallback if role == "fallback" else step.handler
    return server_of(tool, call) if tool else None


def _player_in(run: RunState, manager: Player | None, scope: str) -> Player | None:
    if scope == ROOT:
        return manager
    delegation = run.calls[scope]
    player = _player_in(run, manager, delegation.scope)
    return player.delegates.get(delegation.request.name) if player and delegation.request else None


def shape_of(run: RunState, step: Step, call: Call | None) -> Shape | None:
    """The type of a task's output, when `call` (or, with none, the agent) gave it."""
    if step.output or call is None:
        return step.output
    tool = step.fallback if call is run.tasks[step.name].fallback_call else step.handler
    return server_of(tool, call).signature.returns if tool else None


def typed(run: RunState, step: Step, output: TaskOutput) -> TaskOutput:
    draft = run.tasks[step.name].draft
    if not draft or draft.no_result or not (shape := shape_of(run, step, draft.call)):
        return output
    try:
        return replace(output, parsed=shape.load(output.parsed))
    except Misfit as misfit:
        raise RunMismatchError(
            f"The recorded output of task {step.name!r} does not fit {shape.name} as it is now ({misfit}). "
            f"Restore the type, or redo the task with from_task={step.name!r}."
        ) from None


def describe(run: RunState, plan: Plan, *, is_stale: bool = False) -> EnsembleOutput:
    """The run as its owner leaves it. A stale result that no longer fits its type stays JSON data."""
    output = view.describe(run, is_owned=False, now=run.updated_at)

    def with_type(output: TaskOutput) -> TaskOutput:
        step = plan.steps.get(output.task_name)
        try:
            return typed(run, step, output) if step else output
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
        self._names = dict.fromkeys(name for name in plan.steps if run.tasks[name].phase is Phase.FINISHED)

    def __getitem__(self, name: str) -> TaskOutput:
        if name not in self._names:
            raise no_output(name, view.missing(self._run))
        return typed(self._run, self._plan.steps[name], view.task_output(self._run, name))

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<outputs of {list(self)}>"
