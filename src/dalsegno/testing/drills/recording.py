"""From a run's journal to the calls that stand-ins will play.

A recording keeps the way that worked. Failed attempts, answers that were sent back, and calls that never
ran are left out, so that a trial's own fault is the only one in it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from dalsegno.engine.task_list import TaskList
from dalsegno.journal import events
from dalsegno.journal.codec import EventRow, decode_event
from dalsegno.journal.fold import apply
from dalsegno.journal.state import Call, Phase, RunState
from dalsegno.journal.view import arguments_of
from dalsegno.outputs import Usage
from dalsegno.spec.plan import Plan, PlannedTask, ResolvedAgent

PLACEHOLDER = "(no recording)"

StepKind = Literal["model", "tool", "handler"]


@dataclass(frozen=True)
class Performer:
    """Who takes a step: an agent's model, by the agent's role, or a tool or a handler, by its name."""

    task: str
    kind: StepKind
    name: str


@dataclass(frozen=True, eq=False)
class Take:
    """One recorded step. `number` counts its performer's steps from 1, and `cue` is unique in the run.

    Attributes:
        signature: Equal for a tool's calls with the same arguments.
        read_key: Whether the tool read its idempotency key.
        has_twin: Whether an identical call had taken effect before it.
    """

    performer: Performer
    number: int
    cue: str
    result: Any
    seconds: float
    usage: Usage = field(default_factory=Usage)
    calls: list[tuple[str, str]] = field(default_factory=list)  # a model's: each tool's name and cue
    signature: str = ""
    read_key: bool = False
    has_twin: bool = False


@dataclass
class Recording:
    """The steps of one run, fitted to the pipeline as it is now.

    Attributes:
        scripts: What to play for each cue: a conversation's turns, or a function's one result.
        cues: The cue with which each task that has a recording opens.
        servers: By task, the names of the models and fallbacks that have really answered.
        notes: Where the recording and the pipeline fall short of each other.
    """

    run_id: str
    takes: list[Take] = field(default_factory=list)
    scripts: dict[str, list[Take]] = field(default_factory=dict)
    cues: dict[str, str] = field(default_factory=dict)
    servers: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    notes: list[str] = field(default_factory=list)


def recording_of(run_id: str, rows: Sequence[EventRow], plan: Plan) -> Recording:
    reader = _Reader(run_id, rows)
    TaskList(plan).check_owns(reader.run)
    for step in plan.tasks.values():
        reader.read_task(step)
    return reader.recording


class _Reader:
    def __init__(self, run_id: str, rows: Sequence[EventRow]) -> None:
        self.run, self.recording = RunState(run_id), Recording(run_id)
        self._turns: defaultdict[str, list[tuple[events.ModelReplied, list[Call]]]] = defaultdict(list)
        self._seconds: dict[str, float] = {}
        self._signatures: dict[str, str] = {}  # by call, also of one that failed
        self._counts: defaultdict[Performer, int] = defaultdict(int)
        for row in rows:
            event = decode_event(run_id, row)
            apply(self.run, event, row.at)
            if isinstance(event, events.ModelReplied):
                calls = self.run.tasks[event.task].conversations[event.scope].calls
                self._turns[event.task].append((event, calls))
            elif isinstance(event, events.CallFinished):
                self._seconds[event.call] = event.seconds
            elif isinstance(event, events.CallAnswered):
                self._signatures[event.call] = event.signature
            elif isinstance(event, events.TaskReset):
                self._turns.pop(event.task, None)

    def read_task(self, step: PlannedTask) -> None:
        if reason := self._why_unplayable(step):
            self.recording.notes.append(f"Task {step.name!r} was not drilled: {reason}.")
            return
        task = self.run.tasks[step.name]
        cue = self.recording.cues[step.name] = f"task-{len(self.recording.cues)}"
        if task.fallback_call and task.fallback_call.result:
            self.recording.servers[step.name].add(task.fallback_call.tool)
        if step.resolved_agent:
            self._read_conversation(step.name, step.resolved_agent, events.ROOT, cue)
        elif step.handler and task.handler_call:
            self._read_call(Performer(step.name, "handler", step.handler.name), task.handler_call, cue)

    def _why_unplayable(self, step: PlannedTask) -> str | None:
        task = self.run.tasks[step.name]
        if task.started is None:
            return "the run did not have it"
        if (task.started.agent_role is None) != (step.resolved_agent is None):
            return "it has changed between an agent and a handler"
        has_worked = self._turns[step.name] or any(call.result for call in task.calls)
        if task.phase in (Phase.SKIPPED, Phase.DECLINED) and not has_worked:
            return "it was skipped" if task.phase is Phase.SKIPPED else "a reviewer declined it"
        return None

    def _read_conversation(self, task: str, resolved_agent: ResolvedAgent, scope: str, cue: str) -> None:
        performer = Performer(task, "model", resolved_agent.agent.role)
        turns = [(reply, calls) for reply, calls in self._turns[task] if reply.scope == scope]
        self.recording.servers[task].update(reply.model for reply, _ in turns)
        for reply, calls in turns:
            if made := list(self._made(calls, resolved_agent)):
                take = self._add(performer, cue, reply.text, reply.seconds, usage=reply.usage)
                for name, call in made:
                    take.calls.append((name, call.id))
                    if name in resolved_agent.delegates:
                        self._read_conversation(task, resolved_agent.delegates[name], call.id, call.id)
                    else:
                        self._read_call(Performer(task, "tool", name), call, call.id)
        if turns and not (answer := turns[-1][0]).tool_calls:
            self._add(performer, cue, answer.text, answer.seconds, usage=answer.usage)
        else:
            self._add_placeholder(performer, cue)

    def _made(self, calls: list[Call], resolved_agent: ResolvedAgent) -> Iterator[tuple[str, Call]]:
        """The calls that really ran, and that the agent could still make."""
        for call in calls:
            has_run = call.result or call.attempts or call.id in self.run.tasks[call.task].conversations
            if not (call.request and has_run):
                continue
            if (name := call.request.name) in resolved_agent.tools or name in resolved_agent.delegates:
                yield name, call
            else:
                self.recording.notes.append(f"Calls of {name} were left out: the agent no longer has it.")

    def _read_call(self, performer: Performer, call: Call, cue: str) -> None:
        about = {
            "signature": self._signatures.get(call.id) or cue,
            "read_key": call.used_key or call.took_effect,
            "has_twin": self._has_twin(call),
        }
        if call.result is None:
            self._add_placeholder(performer, cue, **about)
            return
        self.recording.servers[call.task].add(call.fallback or call.tool)
        self._add(performer, cue, call.result.value, self._seconds.get(call.id, 0), **about)

    def _has_twin(self, call: Call) -> bool:
        earlier = takewhile(lambda each: each is not call, self.run.finished_calls.values())
        alike = (each for each in earlier if each.took_effect and each.tool == call.tool)
        return call.took_effect and any(arguments_of(each) == arguments_of(call) for each in alike)

    def _add_placeholder(self, performer: Performer, cue: str, **about: Any) -> None:
        self._add(performer, cue, PLACEHOLDER, 0, **about)
        self.recording.notes.append(
            f"In task {performer.task!r}, {performer.name} failed in the run. A placeholder is its result."
        )

    def _add(self, performer: Performer, cue: str, result: Any, seconds: float, **about: Any) -> Take:
        self._counts[performer] += 1
        take = Take(performer, self._counts[performer], cue, result, seconds, **about)
        self.recording.takes.append(take)
        self.recording.scripts.setdefault(cue, []).append(take)
        return take
