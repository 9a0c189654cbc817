"""What a recording has for the pipeline to ask: each request, call and review, with its failed attempts.

A run that stopped and was resumed plays in one go, so the failures that a resume got past are left out.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from dalsegno.engine.recordings.requests import RequestData
from dalsegno.failures import Kind
from dalsegno.journal import events
from dalsegno.journal.call_fold import is_undo
from dalsegno.journal.codec import decode_event, dumps
from dalsegno.journal.state import Call, Gate, Result
from dalsegno.outputs import Action
from dalsegno.testing.drills.recording import Recording

ExchangeKind = Literal["model", "call", "review"]


@dataclass(eq=False)
class RecordedExchange:
    """One thing that a task asked for, and how that went.

    Attributes:
        subject: The task's name in its ensemble, or its step's agent or tool. Unlike a step's name, it does
            not depend on the order in which steps begin.
        name: The tool's.
        arguments: As JSON text.
        failures: The attempts that failed and have yet to be played.
        is_optional: It was made inside a step, whose own code is not played.
    """

    kind: ExchangeKind
    task: str
    subject: str
    name: str = ""
    requests: list[RequestData] = field(default_factory=list)
    arguments: str = "{}"
    failures: list[events.AttemptFailed] = field(default_factory=list)
    reply: events.ModelReplied | None = None
    call: Call | None = None
    gate: Gate | None = None
    seconds: float = 0
    is_optional: bool = False
    played_by: str | None = None
    is_over: bool = False
    last_failure: events.AttemptFailed | None = None

    @property
    def result(self) -> Result | None:
        return self.call.result if self.call else None

    @property
    def has_answer(self) -> bool:
        return bool(self.reply or self.result)

    @property
    def used_fallback(self) -> bool:
        return bool(self.reply.fallback if self.reply else self.call and self.call.fallback)

    @property
    def is_expected(self) -> bool:
        """Whether the same code is sure to ask for it again."""
        has_ended = self.has_answer or self.gate or (self.failures and (self.requests or self.call))
        return bool(has_ended) and not self.is_optional

    def __str__(self) -> str:
        what = {"model": "a request to its model", "call": f"a call of {self.name}", "review": "a review"}
        return f"{what[self.kind]} in task {self.task!r}"


class ReplayScript:
    """The exchanges of one run.

    Attributes:
        cancelled: The subjects of the steps that the workflow cancelled.
        settled_without_result: The tools of which a call was settled as done, with no result.
    """

    def __init__(self, recording: Recording, requests: Mapping[int, RequestData]) -> None:
        self.run = run = recording.run
        self._all: list[RecordedExchange] = []
        self._open: dict[object, RecordedExchange] = {}
        self._handled: set[str] = set()  # the tasks whose failure the workflow's function went on past
        for row in recording.rows:
            self._read(decode_event(run.run_id, row), requests.get(row.seq))
        self.exchanges = [each for each in self._all if not run.tasks[each.task].is_dropped]
        self.by_subject: defaultdict[tuple[ExchangeKind, str], list[RecordedExchange]] = defaultdict(list)
        for each in self.exchanges:
            self.by_subject[each.kind, each.subject].append(each)
        abandoned = (name for name, step in run.steps.items() if step.is_abandoned)
        self.cancelled = {self.subject_of(name) for step in abandoned for name in self._with_inner(step)}
        self.settled_without_result = {
            each.name for each in self.exchanges if each.result == Result(None, True)
        }

    def subject_of(self, task: str) -> str:
        step, parent = self.run.steps.get(task), self.run.tasks[task].parent
        return step.started.subject if step else task.removeprefix(f"{parent}/")

    def _read(self, event: events.JournalEvent, request: RequestData | None) -> None:
        match event:
            case events.ModelReplied():
                exchange = self._asking(event, request)
                exchange.reply, exchange.seconds = event, event.seconds
                del self._open[event.task, event.scope]
            case events.AttemptFailed(call=None, check=None):
                self._asking(event, request).failures.append(event)
            case events.AttemptFailed(call=str(call), check=None):
                self._calling(call).failures.append(event)
            case events.CallStarted():
                self._calling(event.call)
            case events.CallFinished() | events.CallSettled(done=True) | events.CallVerified(done=True):
                self._calling(event.call).seconds = getattr(event, "seconds", 0)
                self._settle(event.call)
                del self._open[event.call]
            case events.CallSettled() | events.CallVerified():
                self._settle(event.call)
            case events.CallAnswered():
                self._open.pop(event.call, None)
            case events.ReviewRequested():
                self._add_review(event)
            case events.TaskFailed() if event.then != "stop":
                self._open = {key: each for key, each in self._open.items() if each.task != event.task}
            case events.StepStarted():
                self._handled.update(name for step in event.follows for name in self._with_inner(step))
            case events.TaskReset():
                self._drop([each for each in self._all if each.task == event.task])
            case events.RunResumed():
                self._drop([each for each in self._open.values() if self._is_made_again(each)])

    def _with_inner(self, step: str) -> list[str]:
        return [step, *self.run.descendants(step)]

    def _is_made_again(self, exchange: RecordedExchange) -> bool:
        """A call whose outcome is still unknown is not, nor a step whose error its workflow has handled."""
        if exchange.call and exchange.call.is_unsettled:
            return False
        return exchange.task not in self._handled or self.run.tasks[exchange.task].is_over

    def _drop(self, exchanges: list[RecordedExchange]) -> None:
        self._all = [each for each in self._all if each not in exchanges]
        self._open = {key: each for key, each in self._open.items() if each not in exchanges}

    def _settle(self, call_id: str) -> None:
        """The call's outcome has become known, so it plays as if it always was."""
        if exchange := self._open.get(call_id):
            exchange.failures = [e for e in exchange.failures if e.failure.kind is not Kind.OUTCOME_UNKNOWN]

    def _add(self, kind: ExchangeKind, task: str, **fields: Any) -> RecordedExchange:
        self._all.append(RecordedExchange(kind, task, self.subject_of(task), **fields))
        return self._all[-1]

    def _asking(
        self, event: events.ModelReplied | events.AttemptFailed, request: RequestData | None
    ) -> RecordedExchange:
        if (key := (event.task, event.scope)) not in self._open:
            is_inside = event.scope != events.ROOT and event.scope not in self.run.calls
            self._open[key] = self._add("model", event.task, is_optional=is_inside)
        self._open[key].requests += [request] if request else []
        return self._open[key]

    def _calling(self, call_id: str) -> RecordedExchange:
        if call_id not in self._open:
            call = self.run.calls[call_id]
            name = call.request.name if call.request else self._tool_of(call)
            about = {"name": name, "call": call, "arguments": self._arguments(call)}
            self._open[call_id] = self._add("call", call.task, is_optional=is_undo(call_id), **about)
        return self._open[call_id]

    def _tool_of(self, call: Call) -> str:
        if intent := call.intent or call.withdrawn_intent:
            return intent.tool
        return call.tool or next((site.source for site in self.run.failure_sites if site.call is call), "")

    def _arguments(self, call: Call) -> str:
        """Those that a workflow gave, or else those that the model's call was made with."""
        if not call.request:
            return dumps(call.given or {})
        gate = self.run.tasks[call.task].gates.get(f"before-{call.id}")
        is_edited = gate and gate.decision and gate.decision.action is Action.EDIT
        return gate.decision.text if gate and gate.decision and is_edited else call.request.arguments

    def _add_review(self, request: events.ReviewRequested) -> None:
        """A review that ended its run is asked again by a resume."""
        same = (
            e for e in self._all if e.gate and (e.task, e.gate.request.gate) == (request.task, request.gate)
        )
        self._drop([each for each in same if each.gate and each.gate.withdrawn])
        gate, arguments = self.run.gates[request.id], dumps(request.arguments or {})
        self._add("review", request.task, name=request.tool or "", arguments=arguments, gate=gate)
