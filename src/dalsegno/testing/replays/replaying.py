"""`replay`: run a pipeline against a recording, in place of its models and tools."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from functools import partial
from typing import Any, cast

from dalsegno.chat import Chat
from dalsegno.chat.chat import pipeline_of
from dalsegno.engine.context_window import EarlierTurns
from dalsegno.engine.program import Program, ResumeOptions
from dalsegno.engine.task_list import TaskList
from dalsegno.engine.task_scope import Execution
from dalsegno.ensemble import Ensemble
from dalsegno.errors import TaskExecutionError
from dalsegno.journal.store import Store
from dalsegno.outputs import EnsembleOutput
from dalsegno.pipeline import Pipeline
from dalsegno.recovery import Recovery
from dalsegno.runtime.threads import in_thread, run_sync
from dalsegno.spec.budget import Budget
from dalsegno.spec.plan import Plan
from dalsegno.spec.task import Task
from dalsegno.testing.drills.fake_workflows import fake_workflow
from dalsegno.testing.drills.trial_runner import FakeRunner
from dalsegno.testing.drills.virtual_time import VirtualClock
from dalsegno.testing.replays.fakes import ReplayFakes
from dalsegno.testing.replays.player import Asker, Player, ReplayStopped
from dalsegno.testing.replays.reading import read_recording
from dalsegno.testing.replays.script import ReplayScript
from dalsegno.testing.swapping import key_name
from dalsegno.validation import Validator
from dalsegno.workflows.workflow import Workflow


@dataclass(frozen=True, kw_only=True, repr=False)
class ReplayOutput(EnsembleOutput):
    """The output of a replayed run.

    Attributes:
        unchecked: By task, a diff of what it was given after a live task. It answered as recorded anyway.
    """

    unchecked: dict[str, str] = field(default_factory=dict)


def replay(
    file: str | os.PathLike[str],
    pipeline: Pipeline | Chat,
    *,
    live: Sequence[str | Task] = (),
    tools: Mapping[Any, Callable[..., Any]] | None = None,
    deps: Any = None,
) -> ReplayOutput:
    """Run the pipeline on an exported run's inputs, with its recorded replies, results and decisions.

    No tool, handler, reviewer or listener is called, and no store is opened.

    Of your code, only guardrails, `only_if`, types and a workflow's own function run. Failed attempts and
    decisions happen again with no waiting. A resumed run plays in one go, without the failures that stopped
    it. In a comparison, `[redacted]` matches any one word; if a type refuses it, write a dummy value into the
    file. A run that was stored in format 1 has only its messages compared.

    In a workflow, a name in `live` may be a step, an agent's role, a child, or a child's task such as
    "shop/reply". A live task's call gets the recorded result of an equal call, and any other fails the replay
    unless `tools` answers it. Reviews of its output and of its new calls are approved.

    Args:
        live: The tasks or steps whose real models are asked.
        tools: By a tool or its name, a function that answers the calls which the recording lacks.
        deps: For guardrails, conditions and a workflow's own code. No deps function is called.

    Raises:
        ReplayMismatchError: A request, a call or a review differs from the recording, or was not made.
        TaskExecutionError: The run failed, as it does again if the recorded one did.
    """
    return run_sync(areplay(file, pipeline, live=live, tools=tools, deps=deps))


async def areplay(
    file: str | os.PathLike[str],
    pipeline: Pipeline | Chat,
    *,
    live: Sequence[str | Task] = (),
    tools: Mapping[Any, Callable[..., Any]] | None = None,
    deps: Any = None,
) -> ReplayOutput:
    """The async version of `replay`."""
    pipeline = pipeline_of(pipeline)
    with Validator("replay") as problems:
        problems.expect(isinstance(file, str | os.PathLike), "the file", file, "the path of a recording")
        problems.instance("the pipeline", pipeline, Pipeline, "an Ensemble or a workflow", optional=False)
        problems.instance("tools", tools, Mapping, "a dict by name")
    read = await in_thread(read_recording, file)
    run = read.recording.run
    pipeline.program.check_owns(run)
    player = Player(read.script, _live_names(live, pipeline, read.script))
    fakes = ReplayFakes(player, {key_name(key): function for key, function in (tools or {}).items()})
    program = _fake_program(pipeline, fakes, read.earlier)
    runner = FakeRunner(
        program=program,
        store=cast(Store, read.recording.new_store(program)),
        recovery=pipeline.recovery or Recovery(),
        budget=pipeline.budget or Budget(),
        reviewer=player.decide,
        listeners=(),
        deps=deps,
        make_deps=None,
    )

    async def play() -> EnsembleOutput | None:
        try:
            return await runner.run(run.run_id, None, ResumeOptions())
        except (ReplayStopped, TaskExecutionError):
            if not player.error:
                raise
        return None

    output = await (play() if live else VirtualClock(run.started_at).run(play))
    if player.error:
        raise player.error
    assert output
    player.check_all_played()
    return ReplayOutput(**vars(output), unchecked=player.unchecked)


def _live_names(live: Sequence[str | Task], pipeline: Pipeline, script: ReplayScript) -> list[str]:
    """An ensemble's tasks are those of its code. A workflow's steps are known only from the recording."""
    tasks = pipeline.plan.tasks if isinstance(pipeline, Ensemble) else {}
    asking = [each for each in script.exchanges if each.kind == "model" and not tasks]
    known = dict.fromkeys(name for name, planned in tasks.items() if planned.resolved_agent)
    for each in asking:
        parents = [each.task[:n] for n, character in enumerate(each.task) if character == "/"]
        known |= dict.fromkeys([each.subject, each.task, *parents])
    names = []
    with Validator("replay") as problems:
        for given in problems.items("live", live):
            own = (name for name, planned in tasks.items() if planned.task is given)
            names.append(name := str(next(own, given.name) if isinstance(given, Task) else given))
            if name not in known:
                close = get_close_matches(name, known, n=1)
                cure = (
                    f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(known) or 'none'}."
                )
                problems.add(f"live has {name!r}, and no task of that name asks a model. {cure}")
    return names


def _fake_program(pipeline: Pipeline, fakes: ReplayFakes, earlier: EarlierTurns) -> Program:
    if isinstance(pipeline, Workflow):
        return fake_workflow(pipeline, fakes, real_deps=False).program
    assert isinstance(pipeline, Ensemble)
    tasks = {name: fakes.task(each, partial(Asker, name, name)) for name, each in pipeline.plan.tasks.items()}
    return _Tasks(replace(pipeline.plan, tasks=tasks, resolved_agents=[]), earlier)


class _Tasks(TaskList):
    """A chat's turn gets its earlier turns from the recording, and not from a store."""

    def __init__(self, plan: Plan, earlier: EarlierTurns) -> None:
        super().__init__(plan)
        self._earlier = earlier

    async def execute(self, execution: Execution) -> TaskExecutionError | None:
        return await super().execute(replace(execution, earlier=self._earlier))
