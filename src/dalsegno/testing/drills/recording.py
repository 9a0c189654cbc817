"""From a run's journal to the calls that the fakes replay.

A recording keeps the calls that worked. Failed attempts, rejected answers and calls that never ran are left
out, so that a trial's own fault is the only one in it.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from dalsegno.engine.program import Program
from dalsegno.engine.runner import NewRun
from dalsegno.journal import events
from dalsegno.journal.codec import decode_event, encode_event
from dalsegno.journal.fold import apply
from dalsegno.journal.state import Call, Phase, RunState
from dalsegno.journal.view import arguments_of
from dalsegno.models import Model, Reply
from dalsegno.outputs import Usage
from dalsegno.spec.data import digest
from dalsegno.spec.plan import PlannedTask, ResolvedAgent
from dalsegno.testing.drills.stores import ScratchStore, StoredRun

PLACEHOLDER = "(no recording)"

CalleeKind = Literal["model", "tool", "handler", "workflow"]


@dataclass(frozen=True)
class Callee:
    """What a task calls: an agent's model, by the agent's role, or a tool or a handler, by its name."""

    task: str
    kind: CalleeKind
    name: str


@dataclass(eq=False)
class RecordedCall:
    """One call of a model, a tool or a handler. `number` counts the calls of its callee from 1.

    Attributes:
        tool_calls: For a model's reply: the name of each tool that it calls, and the id of its script.
        signature: Equal for a tool's calls with the same arguments.
        read_key: Whether the tool read its idempotency key.
        is_repeat: Whether an identical call had taken effect before it.
    """

    callee: Callee
    number: int
    result: Any
    seconds: float
    details: events.Details = ()
    usage: Usage = field(default_factory=Usage)
    tool_calls: list[tuple[str, str]] = field(default_factory=list)
    signature: str = ""
    read_key: bool = False
    is_repeat: bool = False


def script_id(task: str) -> str:
    """The id of a task's own script. That of a tool or a delegate is the id of the call."""
    return f"task {task}"


def reply_of(event: events.ModelReplied) -> Reply:
    return Reply(
        event.text,
        event.tool_calls,
        event.usage,
        provider_data=event.provider_data,
        reasoning=event.reasoning,
    )


class Recording:
    """The calls of one run, fitted to the pipeline as it is now, task by task.

    Attributes:
        tasks: The pipeline's present code for each task that has been added.
        scripts: By id, the turns of a conversation or the one call of a function.
        sources: By task, the names of the models and fallbacks that really answered.
        external_models: By the name of another framework's agent, its model and its fallbacks.
        notes: Where the recording and the pipeline differ.
    """

    def __init__(self, stored: StoredRun) -> None:
        self.run, self.rows, self.files = RunState(stored.run_id), stored.rows, stored.files
        self.tasks: dict[str, PlannedTask] = {}
        self.calls: list[RecordedCall] = []
        self.scripts: dict[str, list[RecordedCall]] = {}
        self.sources: defaultdict[str, set[str]] = defaultdict(set)
        self.external_models: dict[str, Sequence[Model]] = {}
        self.notes: dict[str, None] = {}
        self._turns: defaultdict[str, list[tuple[events.ModelReplied, list[Call]]]] = defaultdict(list)
        self._seconds: dict[str, float] = {}
        self._signatures: dict[str, str] = {}  # by call, also of one that failed
        self._counts = Counter[Callee]()
        for row in stored.rows:
            self._read(decode_event(stored.run_id, row), row.at)
        self._repeats = set(_repeated_effects(self.run))

    def _read(self, event: events.JournalEvent, at: float) -> None:
        apply(self.run, event, at)
        if isinstance(event, events.ModelReplied):
            calls = self.run.tasks[event.task].conversations[event.scope].calls
            self._turns[event.task].append((event, calls))
        elif isinstance(event, events.CallFinished):
            self._seconds[event.call] = event.seconds
        elif isinstance(event, events.CallAnswered):
            self._signatures[event.call] = event.signature
        elif isinstance(event, events.TaskReset):
            self._turns.pop(event.task, None)

    def new_store(self, program: Program) -> ScratchStore:
        """Its journal begins with the run's inputs and files, and with the times that `flow.now()` gave."""
        start = NewRun(inputs=self.run.start.inputs, labels={}).event(program, owner=None)
        times = (events.TimeRead(key=key, time=time) for key, time in self.run.times.items())
        files = (events.FileStored(sha256=sha256, size=len(data)) for sha256, data in self.files.items())
        numbered = enumerate([start, *files, *times], 1)
        return ScratchStore(
            [encode_event(event, seq, self.run.started_at) for seq, event in numbered], self.files
        )

    def add_task(self, name: str, planned: PlannedTask) -> bool:
        """Make the scripts of a recorded task, and return whether it can be replayed."""
        if name in self.tasks:
            return True
        if reason := self._why_not_replayable(name, planned):
            self.note_not_drilled(name, reason)
            return False
        self.tasks[name], task, script = planned, self.run.tasks[name], script_id(name)
        if task.fallback_call and task.fallback_call.result:
            self.sources[name].add(task.fallback_call.tool)
        if planned.external_role:
            replied, _ = self._turns[name][-1]
            self.sources[name].add(replied.model)
            callee = Callee(name, "model", planned.external_role)
            self._add(callee, script, reply_of(replied), replied.seconds, usage=replied.usage)
            return True
        if planned.resolved_agent:
            self._add_conversation(name, planned.resolved_agent, events.ROOT, script)
        elif planned.handler and task.handler_call:
            kind: CalleeKind = "tool" if name in self.run.steps else "handler"
            self._add_function_call(Callee(name, kind, planned.handler.name), task.handler_call, script)
        if self.run.start.is_workflow:  # its function gets what it got then, also from an edit or a fallback
            answer = task.draft and task.draft.raw
            self.scripts[script][-1].result = self.output_of(name) if planned.handler else answer
        return True

    def output_of(self, name: str) -> Any:
        """What a finished task gave, as JSON data."""
        planned, draft = self.tasks[name], self.run.tasks[name].draft
        return draft and (draft.raw if planned.resolved_agent and not planned.output else draft.parsed)

    def note_not_drilled(self, name: str, reason: str) -> None:
        what = "Step" if name in self.run.steps else "Task"
        self.notes[f"{what} {name!r} was not drilled: {reason}."] = None

    def _why_not_replayable(self, name: str, planned: PlannedTask) -> str | None:
        task = self.run.tasks[name]
        if task.started is None:
            return "the run did not have it"
        if (task.started.agent_role is None) != (planned.role is None):
            return "it has changed between an agent and a handler"
        is_workflow = self.run.start.is_workflow
        has_worked = self._turns[name] or any(call.result for call in task.calls)
        if task.phase in (Phase.SKIPPED, Phase.DECLINED) and (is_workflow or not has_worked):
            return "it was skipped" if task.phase is Phase.SKIPPED else "a reviewer declined it"
        if is_workflow and (task.draft is None or task.draft.no_result):
            return "it gave no result in the run"
        return None

    def _add_conversation(self, task: str, agent: ResolvedAgent, scope: str, script: str) -> None:
        callee = Callee(task, "model", agent.agent.role)
        turns = [(reply, calls) for reply, calls in self._turns[task] if reply.scope == scope]
        self.sources[task].update(reply.model for reply, _ in turns)
        for reply, calls in turns:
            if made := list(self._made(calls, agent)):
                turn = self._add(callee, script, reply.text, reply.seconds, usage=reply.usage)
                for name, call in made:
                    turn.tool_calls.append((name, call.id))
                    if name in agent.delegates:
                        self._add_conversation(task, agent.delegates[name], call.id, call.id)
                    else:
                        self._add_function_call(Callee(task, "tool", name), call, call.id)
        if turns and not (answer := turns[-1][0]).tool_calls:
            self._add(callee, script, answer.text, answer.seconds, usage=answer.usage)
        else:
            self._add_placeholder(callee, script)

    def _made(self, calls: list[Call], agent: ResolvedAgent) -> Iterator[tuple[str, Call]]:
        """The calls that really ran, and that the agent could still make."""
        for call in calls:
            has_run = call.result or call.attempts or call.id in self.run.tasks[call.task].conversations
            if not (call.request and has_run):
                continue
            if (name := call.request.name) in agent.tools or name in agent.delegates:
                yield name, call
            else:
                self.notes[f"Calls of {name} were left out: the agent no longer has it."] = None

    def _add_function_call(self, callee: Callee, call: Call, script: str) -> None:
        about = {
            "signature": self._signatures.get(call.id) or script,
            "read_key": call.used_key or call.took_effect,
            "is_repeat": call.id in self._repeats,
        }
        if call.result is None:
            self._add_placeholder(callee, script, **about)
            return
        self.sources[call.task].add(call.fallback or call.tool)
        recorded = self._add(callee, script, call.result.value, self._seconds.get(call.id, 0), **about)
        recorded.details = call.result.details

    def _add_placeholder(self, callee: Callee, script: str, **about: Any) -> None:
        self._add(callee, script, PLACEHOLDER, 0, **about)
        note = f"In task {callee.task!r}, {callee.name} failed in the run. A placeholder is its result."
        self.notes[note] = None

    def _add(self, callee: Callee, script: str, result: Any, seconds: float, **about: Any) -> RecordedCall:
        self._counts[callee] += 1
        call = RecordedCall(callee, self._counts[callee], result, seconds, **about)
        self.calls.append(call)
        self.scripts.setdefault(script, []).append(call)
        return call


def _repeated_effects(run: RunState) -> Iterator[str]:
    """The ids of the side effects that came after an identical one."""
    seen: set[str] = set()
    for call in run.finished_calls.values():
        if call.took_effect:
            identity = digest(call.tool, arguments_of(call))
            if identity in seen:
                yield call.id
            seen.add(identity)
