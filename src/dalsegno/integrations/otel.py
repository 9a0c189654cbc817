"""OpenTelemetry spans, drawn from a run's events by the GenAI semantic conventions.

Spans hold names, counts and kinds of failure. They hold no text of a prompt, a result or an error.
"""

from __future__ import annotations

import threading
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

from dalsegno.extras import require
from dalsegno.outputs import Event

require("opentelemetry.trace", extra="otel")

from opentelemetry import trace  # noqa: E402
from opentelemetry.trace import Span, SpanKind, StatusCode  # noqa: E402

__all__ = ["Tracing"]

MAX_OPEN_RUNS = 10_000  # a run that loses its store never reports an ending

_OPERATION = "gen_ai.operation.name"
_OPENINGS = {"run_started", "run_resumed", "rollback_started"}
_ENDINGS = {"run_finished": "finished", "run_parked": "waiting", "run_interrupted": "interrupted"}
_TASK_ENDINGS = {"task_finished", "task_skipped", "task_declined", "task_failed"}
_NOTED = {"review_requested", "review_decided", "review_expired", "model_told", "call_answered"}
_NOTED |= {"call_verified", "key_expired"}
_NOTED_FIELDS = ("action", "purpose", "verdict", "done")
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
    """A listener that makes a span of each run, task, model call and tool call.

    One instance serves any number of ensembles and runs. By default it uses the global tracer provider.
    """

    def __init__(self, tracer_provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("dalsegno", version("dalsegno"), tracer_provider)
        self._runs: dict[str, _RunSpans] = {}
        self._lock = threading.Lock()

    def __call__(self, event: Event) -> None:
        with self._lock:
            if event.type in _OPENINGS and event.data["owner"] is not None:  # else it only joined a queue
                self._open(event)
            elif event.type in _ENDINGS and event.run_id in self._runs:
                self._runs.pop(event.run_id).finish(event)
            elif event.task_name and event.run_id in self._runs:
                self._runs[event.run_id].follow(event, event.task_name)

    def _open(self, event: Event) -> None:
        if event.run_id in self._runs:
            self._runs.pop(event.run_id).abandon(event)
        elif len(self._runs) >= MAX_OPEN_RUNS:
            self._runs.pop(next(iter(self._runs))).abandon(event)
        self._runs[event.run_id] = _RunSpans(self._tracer, event)


class _RunSpans:
    """The open spans of one run, from its start or resume to its next ending."""

    def __init__(self, tracer: trace.Tracer, event: Event) -> None:
        self._tracer = tracer
        name = event.data.get("pipeline")
        attributes = {
            _OPERATION: "invoke_workflow",
            "gen_ai.workflow.name": name or None,
            "dalsegno.run.id": event.run_id,
            "dalsegno.run.began_as": event.type,
        }
        self._run = self._start(f"invoke_workflow {name or ''}".strip(), None, _time(event), attributes)
        self._tasks: dict[str, Span] = {}
        self._delegates: dict[tuple[str, str], Span] = {}  # by task and call
        self._calls: dict[tuple[str, str], Span] = {}
        self._error = "_OTHER"

    def follow(self, event: Event, task: str) -> None:
        data = event.data
        if event.type in _TASK_ENDINGS:
            self._end_task(event, task)
        elif event.type == "task_started":
            self._task(event, task)
        elif event.type == "attempt_failed" and data["check"]:
            _end_attempt(self._check_span(event, task), event)
        elif event.type == "model_replied" or (event.type == "attempt_failed" and data["call"] is None):
            self._model_call(event, task)
        elif event.type == "call_started":
            self._calls[task, data["call"]] = self._tool_span(event, task)
        elif event.type in ("call_finished", "attempt_failed"):
            begun = self._calls.pop((task, data["call"]), None)
            _end_attempt(begun or self._tool_span(event, task), event)
        elif event.type == "call_answered" and (task, data["call"]) in self._delegates:
            span = self._delegates.pop((task, data["call"]))
            span.update_name(f"invoke_agent {data['tool']}")
            span.end(_time(event))
        elif event.type in _NOTED and data.get("verdict") != "result":
            details = {f"dalsegno.{name}": data[name] for name in _NOTED_FIELDS if name in data}
            self._task(event, task).add_event(f"dalsegno.{event.type}", details, _time(event))

    def finish(self, event: Event) -> None:
        ending = {
            f"dalsegno.{k}": event.data.get(k) for k in ("exit_reason", "degraded", "needs_human_review")
        }
        self._run.set_attributes(_given({"dalsegno.status": _ENDINGS[event.type], **ending}))
        reason = event.data.get("exit_reason")
        self._close(event, {"error": self._error, "timeout": "timeout"}.get(reason or ""))

    def abandon(self, event: Event) -> None:
        self._close(event, "interrupted")

    def _close(self, event: Event, error: str | None) -> None:
        for task in list(self._tasks):
            self._close_task(event, task, error)
        _end(self._run, event, error)

    def _task(self, event: Event, task: str) -> Span:
        """A task that a resume takes up again has no start of its own, so any of its events opens it."""
        if task not in self._tasks:
            role = event.data.get("agent_role")
            attributes = {"dalsegno.task.name": task, "gen_ai.agent.name": role}
            attributes |= {_OPERATION: "invoke_agent"} if role else {}
            name = f"invoke_agent {role}" if role else f"task {task}"
            self._tasks[task] = self._start(name, self._run, _began(event), attributes)
        return self._tasks[task]

    def _end_task(self, event: Event, task: str) -> None:
        self._task(event, task).set_attribute("dalsegno.task.outcome", event.type.removeprefix("task_"))
        if event.type == "task_declined":
            self._tasks[task].set_attribute("dalsegno.task.stops_dependants", event.data["stops"])
        error = event.data["failure"]["kind"] if event.type == "task_failed" else None
        if error:
            self._tasks[task].set_attribute("dalsegno.error.class", event.data["error"])
            self._error = error if event.data["then"] == "stop" else self._error
        self._close_task(event, task, error)

    def _close_task(self, event: Event, task: str, error: str | None) -> None:
        for spans, kind in ((self._calls, "outcome_unknown"), (self._delegates, error)):
            for key in [key for key in spans if key[0] == task]:
                _end(spans.pop(key), event, kind)
        _end(self._tasks.pop(task), event, error)

    def _model_call(self, event: Event, task: str) -> None:
        data, parent = event.data, self._task(event, task)
        if scope := data["scope"]:
            if (task, scope) not in self._delegates:
                attributes = {_OPERATION: "invoke_agent"}
                self._delegates[task, scope] = self._start("invoke_agent", parent, _began(event), attributes)
            parent = self._delegates[task, scope]
        name = data.get("model") or data["failure"]["source"]
        provider, model = name.split(":", 1) if ":" in name else ("custom", name)
        about = {"gen_ai.provider.name": _PROVIDERS.get(provider, provider), "gen_ai.request.model": model}
        if data.get("move") == "skip":  # the breaker was open, and no request was made
            parent.add_event("dalsegno.model_skipped", about, _time(event))
            return
        usage = data["usage"] if "model" in data or data["usage"]["input_tokens"] else {}
        about |= {f"gen_ai.usage.{count}": usage.get(count) for count in ("input_tokens", "output_tokens")}
        about |= {
            _OPERATION: "chat",
            "dalsegno.cost": usage.get("cost"),
            "dalsegno.fallback": data.get("fallback"),
        }
        _end_attempt(self._start(f"chat {model}", parent, _began(event), about, SpanKind.CLIENT), event)

    def _tool_span(self, event: Event, task: str) -> Span:
        data = event.data
        name = data.get("fallback") or data.get("tool") or data["failure"]["source"]
        attributes = {
            _OPERATION: "execute_tool",
            "gen_ai.tool.name": name,
            "gen_ai.tool.type": "function",
            "gen_ai.tool.call.id": data["call"],
        }
        return self._start(f"execute_tool {name}", self._task(event, task), _began(event), attributes)

    def _check_span(self, event: Event, task: str) -> Span:
        """A guardrail or a verify function failed, which is no fault of the model or the tool."""
        attributes = {"dalsegno.check": event.data["check"], "gen_ai.tool.call.id": event.data["call"]}
        name = f"check {event.data['failure']['source']}"
        return self._start(name, self._task(event, task), _began(event), attributes)

    def _start(
        self,
        name: str,
        parent: Span | None,
        at: int,
        attributes: Mapping[str, Any],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        context = trace.set_span_in_context(parent) if parent else None  # else the caller's current span
        return self._tracer.start_span(name, context, kind, _given(attributes), start_time=at)


def _end_attempt(span: Span, event: Event) -> None:
    failure = event.data.get("failure")
    if event.data.get("read_only"):
        span.set_attribute("dalsegno.tool.read_only", True)
    if failure:
        recovery = {
            "dalsegno.recovery.move": event.data["move"],
            "dalsegno.recovery.wait": event.data["wait"],
        }
        span.set_attributes(_given({**recovery, "http.response.status_code": failure["status_code"]}))
    _end(span, event, failure and failure["kind"])


def _end(span: Span, event: Event, error: str | None) -> None:
    if error:
        span.set_attribute("error.type", error)
        span.set_status(StatusCode.ERROR)
    span.end(_time(event))


def _time(event: Event) -> int:
    return round(event.at.timestamp() * 1e6) * 1000


def _began(event: Event) -> int:
    return _time(event) - int(event.data.get("seconds", 0) * 1e9)


def _given(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value is not None}
