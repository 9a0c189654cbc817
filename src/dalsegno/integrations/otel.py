"""OpenTelemetry spans, drawn from a run's events by the GenAI semantic conventions.

Spans hold names, counts and kinds of failure. They hold no text of a prompt, a result or an error.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from dalsegno.extras import require
from dalsegno.journal import events
from dalsegno.journal.entries import Entry, UnhandledFailure, is_workflow, unhandled_after
from dalsegno.outputs import Event, ExitReason
from dalsegno.recovery.ladder import Move

require("opentelemetry.trace", extra="otel")

from opentelemetry import trace  # noqa: E402
from opentelemetry.trace import Span, SpanKind, StatusCode  # noqa: E402

__all__ = ["Tracing"]

MAX_OPEN_RUNS = 10_000  # a run that loses its store never reports an ending

_OPERATION = "gen_ai.operation.name"
_STATUSES = {
    events.RunFinished: "finished",
    events.RunParked: "waiting",
    events.RunInterrupted: "interrupted",
}
_OUTCOMES = {
    events.TaskFinished: "finished",
    events.ChildReturned: "finished",
    events.TaskSkipped: "skipped",
    events.TaskDeclined: "declined",
    events.TaskFailed: "failed",
    events.StepFailed: "failed",
    events.StepAbandoned: "abandoned",
}
_UNKNOWN_ERROR = "_OTHER"
_ATTEMPTS = events.ModelReplied | events.AttemptFailed | events.CallStarted | events.CallFinished
_Opening = events.RunStarted | events.RunResumed | events.RollbackStarted
# Where LangChain's name for a provider is not the conventions'.
_PROVIDERS = {
    "amazon_bedrock": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google_genai": "gcp.gemini",
    "google_vertexai": "gcp.vertex_ai",
    "mistral": "mistral_ai",
    "xai": "x_ai",
}


class Tracing:
    """A listener that makes a span of each run, task or step, model call and tool call.

    One instance serves any number of pipelines and runs. By default it uses the global tracer provider.

    The spans have these attributes:

    - A run: `gen_ai.workflow.name`, `dalsegno.run.id`, `dalsegno.status`, `dalsegno.exit_reason`,
      `dalsegno.degraded`, `dalsegno.needs_human_review` and `dalsegno.steps.unreached`. Its events are
      `dalsegno.run_raised` and `dalsegno.effect_waived`.
    - A task or a step: `dalsegno.task.name`, `dalsegno.task.outcome`, any `gen_ai.agent.name` and, if it was
      rejected, `dalsegno.task.stops_dependants`. Its events are reviews, corrections, repeated calls, the
      findings of `verify`, and models that a circuit breaker skipped.
    - A step also: `dalsegno.step.kind`, and `dalsegno.step.replaces` if it drifted. A cancelled one has the
      outcome `abandoned`, and is no error. A child has `gen_ai.workflow.name`, and the `error.type` `_OTHER`
      for an exception of its own.
    - A request: `gen_ai.provider.name`, `gen_ai.request.model`, `server.address`, `server.port`,
      `gen_ai.usage.input_tokens`, `gen_ai.usage.output_tokens`, `dalsegno.cost` and `dalsegno.fallback`. The
      host decides the provider, and an unknown one is `custom`. A LangChain model with no address has
      LangChain's name for it.
    - A tool's attempt: `gen_ai.tool.name`, `gen_ai.tool.call.id`, and `dalsegno.tool.read_only` if an
      idempotent tool had no side effect. A check has `dalsegno.check`.
    - A failed attempt also: `dalsegno.recovery.move`, `dalsegno.recovery.wait` and any
      `http.response.status_code`.
    """

    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("dalsegno", version("dalsegno"), tracer_provider)
        self._runs: dict[str, _RunSpans] = {}
        self._lock = threading.Lock()

    def __call__(self, public: Event) -> None:
        entry = Entry.from_public(public)
        with self._lock:
            if isinstance(entry.event, _Opening):
                if entry.event.owner is not None:  # or it was only submitted
                    self._open(entry, entry.event)
            elif type(entry.event) in _STATUSES and entry.run_id in self._runs:
                self._runs.pop(entry.run_id).finish(entry)
            elif entry.run_id in self._runs:
                self._runs[entry.run_id].record(entry)

    def _open(self, entry: Entry, event: _Opening) -> None:
        if entry.run_id in self._runs:
            self._runs.pop(entry.run_id).close(entry, "interrupted")
        elif len(self._runs) >= MAX_OPEN_RUNS:
            self._runs.pop(next(iter(self._runs))).close(entry, "interrupted")
        self._runs[entry.run_id] = _RunSpans(self._tracer, entry, event)


class _RunSpans:
    """The open spans of one run, from its start or resume to its next ending."""

    def __init__(self, tracer: trace.Tracer, entry: Entry, event: _Opening) -> None:
        self._tracer = tracer
        attributes = {
            _OPERATION: "invoke_workflow",
            "gen_ai.workflow.name": event.pipeline or None,
            "dalsegno.run.id": entry.run_id,
            "dalsegno.run.began_as": entry.type,
        }
        self._run = _start(tracer, f"invoke_workflow {event.pipeline}".strip(), None, entry, attributes)
        self._is_resumed_workflow = isinstance(event, events.RunResumed) and is_workflow(event)
        self._tasks: dict[str, _TaskSpans] = {}
        self._parents: dict[str, str] = {}
        self._failed: set[str] = set()
        self._failure: UnhandledFailure | None = None

    def record(self, entry: Entry) -> None:
        self._failure = unhandled_after(entry.event, self._failure)
        match event := entry.event:
            case events.StepStarted():
                self._start_step(entry, event)
            case events.StepFailed() if event.task in self._failed:  # its task's failure has ended its span
                self._failed.remove(event.task)
            case events.TaskEvent() if type(event) in _OUTCOMES:
                self._end_task(entry, event)
            case events.TaskStarted():
                self._task(entry, event.task, event.agent_role)
            case events.EffectWaived():
                details = {"dalsegno.task.name": event.task, "gen_ai.tool.call.id": event.call}
                self._run.add_event("dalsegno.effect_waived", details, _time(entry))
            case events.RunReturned():
                self._run.set_attribute("dalsegno.steps.unreached", len(event.unreached))
            case events.RunRaised():
                self._run.add_event(
                    "dalsegno.run_raised", {"error.type": event.failure.kind.value}, _time(entry)
                )
            case events.TaskEvent() if isinstance(event, _ATTEMPTS) or _span_event(event) is not None:
                self._task(entry, event.task).record(entry)

    def finish(self, entry: Entry) -> None:
        event, error = entry.event, None
        self._run.set_attribute("dalsegno.status", _STATUSES[type(event)])
        if isinstance(event, events.RunFinished):
            self._run.set_attribute("dalsegno.exit_reason", event.exit_reason.value)
            self._run.set_attribute("dalsegno.degraded", event.degraded)
            self._run.set_attribute("dalsegno.needs_human_review", event.needs_human_review)
            error = {ExitReason.ERROR: self._error, ExitReason.TIMEOUT: "timeout"}.get(event.exit_reason)
        self.close(entry, error)

    def close(self, entry: Entry, error: str | None) -> None:
        for task in self._tasks.values():
            task.close(entry, error)
        _end(self._run, entry, error)

    @property
    def _error(self) -> str:
        return self._failure.kind.value if self._failure and self._failure.kind else _UNKNOWN_ERROR

    def _start_step(self, entry: Entry, step: events.StepStarted) -> None:
        self._parents |= {step.task: step.parent, **dict.fromkeys(step.tasks, step.task)}
        span = self._task(entry, step.task, step.subject if step.kind == "ask" else None).span
        span.set_attributes(
            _given({"dalsegno.step.kind": step.kind, "dalsegno.step.replaces": step.replaces})
        )
        if step.kind == "run":
            span.update_name(f"invoke_workflow {step.subject}")
            span.set_attributes({_OPERATION: "invoke_workflow", "gen_ai.workflow.name": step.subject})
        elif step.kind != "ask":  # named without the step's number, so that spans can be grouped
            span.update_name(f"task {step.subject}")

    def _task(self, entry: Entry, name: str, role: str | None = None) -> _TaskSpans:
        """Get a task's spans. Any event opens them, since a task that is resumed does not start again."""
        if name not in self._tasks:
            parent = self._task(entry, above).span if (above := self._parent(name)) else self._run
            attributes = {"dalsegno.task.name": name, "gen_ai.agent.name": role}
            attributes |= {_OPERATION: "invoke_agent"} if role else {}
            title = f"invoke_agent {role}" if role else f"task {name}"
            self._tasks[name] = _TaskSpans(
                self._tracer, _start(self._tracer, title, parent, entry, attributes)
            )
        return self._tasks[name]

    def _parent(self, name: str) -> str:
        """A step that started before this resume shows its parent only in its name, as "child/task"."""
        return self._parents.get(name, name.rpartition("/")[0] if self._is_resumed_workflow else "")

    def _end_task(self, entry: Entry, event: events.TaskEvent) -> None:
        span, error = self._task(entry, event.task).span, None
        span.set_attribute("dalsegno.task.outcome", _OUTCOMES[type(event)])
        match event:
            case events.TaskDeclined():
                span.set_attribute("dalsegno.task.stops_dependants", event.stops)
            case events.TaskFailed():
                span.set_attribute("dalsegno.error.class", event.error)
                self._failed.add(event.task)
                error = event.failure.kind.value
            case events.StepFailed():
                error = self._error
            case events.ChildReturned():
                span.set_attribute("dalsegno.steps.unreached", len(event.unreached))
        if isinstance(event, events.StepFailed | events.StepAbandoned):
            for name in [name for name in self._tasks if name.startswith(f"{event.task}/")]:
                self._tasks.pop(name).close(entry, None)
        self._tasks.pop(event.task).close(entry, error)


class _TaskSpans:
    """A task's span, and the open spans of its calls and delegates."""

    def __init__(self, tracer: trace.Tracer, span: Span) -> None:
        self._tracer, self.span = tracer, span
        self._calls: dict[str, Span] = {}  # by the call's id
        self._delegates: dict[str, Span] = {}  # by the id of the call that started each
        self._scopes: dict[str, str] = {}  # the conversation of each reply, by the reply's event number

    def record(self, entry: Entry) -> None:
        match event := entry.event:
            case events.AttemptFailed() if event.check:  # no fault of the model or the tool
                attributes = {"dalsegno.check": event.check, "gen_ai.tool.call.id": event.call}
                name = f"check {event.failure.source}"
                _end_attempt(
                    _start(self._tracer, name, self._caller(entry, event.call), entry, attributes), entry
                )
            case events.AttemptFailed(call=str(call)):
                span = self._calls.pop(call, None) or self._tool_span(entry, event.failure.source, call)
                _end_attempt(span, entry)
            case events.ModelReplied() | events.AttemptFailed():
                self._model_call(entry, event)
            case events.CallStarted():
                self._calls[event.call] = self._tool_span(entry, event.fallback or event.tool, event.call)
            case events.CallFinished():
                begun = self._calls.pop(event.call, None)
                _end_attempt(begun or self._tool_span(entry, event.fallback or event.tool, event.call), entry)
            case events.CallAnswered() if event.call in self._delegates:
                span = self._delegates.pop(event.call)
                span.update_name(f"invoke_agent {event.tool}")
                span.end(_time(entry))
            case _ if (details := _span_event(event)) is not None:
                self.span.add_event(f"dalsegno.{entry.type}", details, _time(entry))

    def close(self, entry: Entry, error: str | None) -> None:
        for span in self._calls.values():
            _end(span, entry, "outcome_unknown")
        for span in (*self._delegates.values(), self.span):
            _end(span, entry, error)

    def _model_call(self, entry: Entry, event: events.ModelReplied | events.AttemptFailed) -> None:
        parent, about = self._agent(entry, event.scope), _model_attributes(event)
        if isinstance(event, events.ModelReplied):
            self._scopes[str(entry.seq)] = event.scope
            about["dalsegno.fallback"] = event.fallback
        elif event.move is Move.SKIP:  # the breaker was open, and no request was made
            parent.add_event("dalsegno.model_skipped", about, _time(entry))
            return
        if isinstance(event, events.ModelReplied) or event.usage.input_tokens:
            about["gen_ai.usage.input_tokens"] = event.usage.input_tokens
            about["gen_ai.usage.output_tokens"] = event.usage.output_tokens
            about["dalsegno.cost"] = event.usage.cost
        about[_OPERATION] = "chat"
        name = f"chat {about['gen_ai.request.model']}"
        _end_attempt(_start(self._tracer, name, parent, entry, about, SpanKind.CLIENT), entry)

    def _agent(self, entry: Entry, scope: str) -> Span:
        """Get the span of a conversation: the task's own, or a delegate's."""
        if scope and scope not in self._delegates:
            parent, attributes = self._caller(entry, scope), {_OPERATION: "invoke_agent"}
            self._delegates[scope] = _start(self._tracer, "invoke_agent", parent, entry, attributes)
        return self._delegates.get(scope, self.span)

    def _caller(self, entry: Entry, call_id: str | None) -> Span:
        """Get the span of the agent that asked for a call. A call's id begins with its reply's number."""
        return self._agent(entry, self._scopes.get((call_id or "").partition(".")[0], events.ROOT))

    def _tool_span(self, entry: Entry, name: str | None, call_id: str) -> Span:
        attributes = {
            _OPERATION: "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": call_id,
        }
        return _start(self._tracer, f"execute_tool {name}", self._caller(entry, call_id), entry, attributes)


def _model_attributes(event: events.ModelReplied | events.AttemptFailed) -> dict[str, Any]:
    """The server says who the provider is. A model's name shows only the wire format, where it has both."""
    name = event.model if isinstance(event, events.ModelReplied) else event.failure.source or ""
    prefix, model = name.split(":", 1) if ":" in name else (None, name)
    provider, host, port = event.server or (_PROVIDERS.get(prefix or "", prefix), None, None)
    about = {"gen_ai.provider.name": provider or "custom", "gen_ai.request.model": model}
    return _given({**about, "server.address": host, "server.port": port})


def _span_event(event: events.JournalEvent) -> dict[str, Any] | None:
    """The attributes of an event that is noted on its task's span, or `None` for any other."""
    match event:
        case events.ReviewRequested() | events.ReviewExpired() | events.KeyExpired():
            return {}
        case events.ReviewDecided():
            return {"dalsegno.action": event.action.value}
        case events.ModelTold():
            return {"dalsegno.purpose": event.purpose.value}
        case events.CallAnswered() if event.verdict is not events.CallVerdict.RESULT:
            return {"dalsegno.verdict": event.verdict.value}
        case events.CallVerified():
            return {"dalsegno.done": event.done}
    return None


def _start(
    tracer: trace.Tracer,
    name: str,
    parent: Span | None,
    entry: Entry,
    attributes: Mapping[str, Any],
    kind: SpanKind = SpanKind.INTERNAL,
) -> Span:
    """Start a span at the time when the event's work began."""
    context = trace.set_span_in_context(parent) if parent else None  # else the caller's current span
    return tracer.start_span(name, context, kind, _given(attributes), start_time=_began(entry))


def _end_attempt(span: Span, entry: Entry) -> None:
    event, error = entry.event, None
    if isinstance(event, events.CallFinished) and event.read_only:
        span.set_attribute("dalsegno.tool.read_only", True)
    if isinstance(event, events.AttemptFailed):
        recovery = {"dalsegno.recovery.move": event.move.value, "dalsegno.recovery.wait": event.wait}
        span.set_attributes(_given({**recovery, "http.response.status_code": event.failure.status_code}))
        error = event.failure.kind.value
    _end(span, entry, error)


def _end(span: Span, entry: Entry, error: str | None) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(_time(entry))


def _time(entry: Entry) -> int:
    return round(entry.at.timestamp() * 1e6) * 1000


def _began(entry: Entry) -> int:
    if isinstance(entry.event, events.ModelReplied | events.AttemptFailed | events.CallFinished):
        return _time(entry) - int(entry.event.seconds * 1e9)
    return _time(entry)


def _given(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
