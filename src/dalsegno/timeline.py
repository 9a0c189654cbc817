"""A run's events as a timeline: its tasks, and under each its attempts, waits, fallbacks and reviews.

Models' replies, handlers' results and reviewers' edits are left out: a guardrail may have blocked them.
What passed the guardrails is the task's output. The command and the dashboard only draw this.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from dalsegno.formatting import duration
from dalsegno.outputs import EnsembleOutput, Event, TaskOutput, Usage

Tone = Literal["good", "warn", "bad", "person", "plain"]

_MOVES = {"fall_back": "falling back", "give_up": "giving up", "skip": "known to be down, so skipped"}
_THEN = {
    "stop": "The task failed",
    "fall_back": "The task's fallback takes over",
    "go_on": "Going on without it",
}
_TOLD = {
    "correction": "The answer was sent back",
    "reminder": "Reminded of a required delegate",
    "loop_warning": "Warned that it is repeating itself",
    "revision": "Asked to revise",
}
_VERDICTS = {
    "reused": "not run again; it got the recorded result",
    "repeated": "asked for again, and not run; it got the recorded result",
    "duplicate": "sent twice by the provider, and run once",
    "invalid": "an invalid call, sent back",
    "failed": "the model was told that it failed",
    "declined": "declined",
    "sent_back": "sent back by the reviewer",
    "over_cap": "refused, over its cap",
}
_DECIDED = {
    "approve": "Approved",
    "edit": "Edited",
    "revise": "Sent back",
    "reject": "Rejected",
    "stop": "Stopped",
}


@dataclass(frozen=True)
class Step:
    event: Event
    tone: Tone
    title: str
    note: str = ""
    message: str = ""
    usage: Usage | None = None
    details: dict[str, Any] = field(default_factory=dict)  # for whoever asks for more
    within: tuple["Request", ...] = ()  # the calls to the delegates that it is a step of, outermost first


@dataclass(frozen=True)
class Request:
    """A call that a model asked for."""

    id: str
    name: str
    arguments: str
    within: tuple["Request", ...]


@dataclass(frozen=True)
class TaskTimeline:
    """One task's part of the timeline."""

    name: str
    tone: Tone
    standing: str
    steps: list[Step]
    output: TaskOutput | None


def task_timelines(run: EnsembleOutput, events: Sequence[Event]) -> list[TaskTimeline]:
    """While a run goes on, either of `run` and `events` may be the newer."""
    by_task: defaultdict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.task_name:
            by_task[event.task_name].append(event)
    claims = [event for event in events if event.type in ("run_started", "run_resumed")]
    outputs = {output.task_name: output for output in (*run.completed_outputs, *run.pending_outputs)}
    found = []
    for name in dict.fromkeys([*claims[-1].data["tasks"], *by_task]):
        tone, standing = _standing(run, name, by_task[name][-1] if by_task[name] else None)
        found.append(
            TaskTimeline(name, tone, standing, [*_steps(by_task[name], claims[1:])], outputs.get(name))
        )
    return found


def step_of(event: Event, request: Request | None = None) -> Step | None:
    """`None` if the event tells a person nothing new. It may be a listener's, which has no content."""
    return _of_a_model(event) or _of_a_call(event, request) or _of_a_person(event)


def _standing(run: EnsembleOutput, name: str, last: Event | None) -> tuple[Tone, str]:
    if name in run:
        return ("warn", "done, degraded") if run[name].degraded else ("good", "done")
    if name in run.missing:
        return ("plain", "skipped") if last and last.type == "task_skipped" else ("warn", "no output")
    if any(call.task_name == name for call in run.unsettled_calls):
        return "bad", "outcome unknown"
    if any(review.task_name == name for review in run.pending_reviews):
        return "person", "waiting for review"
    if not last:
        return "plain", "not started"
    if last.type == "task_failed" and last.data["then"] == "stop":
        return "bad", "failed"
    return "plain", "running" if run.status == "running" else "unfinished"


def _steps(events: Sequence[Event], resumes: Sequence[Event]) -> Iterator[Step]:
    requests: dict[str, Request] = {}
    previous = events[0].seq if events else 0
    for event in events:
        for resume in [each for each in resumes if previous < each.seq < event.seq][-1:]:
            yield Step(resume, "plain", "The run resumed")
        previous, data = event.seq, event.data
        request, delegation = requests.get(data.get("call") or ""), requests.get(data.get("scope", ""))
        within = request.within if request else (*delegation.within, delegation) if delegation else ()
        for n, asked in enumerate(data.get("tool_calls", ()), 1):
            call_id = f"{event.seq}.{n}"
            requests[call_id] = Request(call_id, asked["name"], asked["arguments"], within)
        if step := step_of(event, request):
            yield replace(step, within=within)


def _of_a_model(event: Event) -> Step | None:
    data = event.data
    match event.type:
        case "task_started":
            role = data["agent_role"]
            return Step(event, "plain", f"Started by {role}" if role else "Started")
        case "model_replied":
            calls = ", ".join(dict.fromkeys(asked["name"] for asked in data.get("tool_calls", ())))
            did = f"asked for {calls}" if calls else "answered" if "tool_calls" in data else "replied"
            caveats = ["fallback"] * data["fallback"] + ["context clipped"] * bool(data["clipped_to"])
            note, usage = " · ".join([*caveats, duration(data["seconds"])]), Usage(**data["usage"])
            return Step(event, "warn" if caveats else "good", f"{data['model']} {did}", note, usage=usage)
        case "model_told":
            return Step(event, "warn", _TOLD[data["purpose"]], message=_message(data))
        case "attempt_failed":
            failure = data["failure"]
            status = f" (HTTP {failure['status_code']})" if failure["status_code"] else ""
            move = _MOVES.get(data["move"], f"retrying in {duration(data['wait'])}")
            move = "it may have taken effect" if failure["kind"] == "outcome_unknown" else move
            source = (
                f"The guardrail {failure['source']}" if data["check"] == "guardrail" else failure["source"]
            )
            title = f"{source}: {failure['kind']}{status}"
            return Step(event, "bad", title, move, _message(data), details=_traceback(data))
        case "task_failed":
            return Step(event, "bad", _THEN[data["then"]], data["error"], details=_traceback(data))
        case "task_declined" if data["stops"]:
            return Step(event, "warn", "The tasks that depend on this one do not run")
        case "task_reset":
            return Step(event, "warn", "Starting over")
    return None


def _of_a_call(event: Event, request: Request | None) -> Step | None:
    data = event.data
    match event.type:
        case "call_started":
            note = "idempotent, and may have a side effect" if data["repeatable"] else "a side effect"
            return Step(event, "plain", f"Calling {data['fallback'] or data['tool']}", note)
        case "call_finished":
            name = f"{data['fallback']}, in place of {data['tool']}," if data["fallback"] else data["tool"]
            title = f"{name} was undone" if data["call"].startswith("undo") else f"{name} returned"
            note = (
                duration(data["seconds"]) + " · late" * data["late"] + " · no side effect" * data["read_only"]
            )
            return Step(
                event, "warn" if data["fallback"] else "good", title, note, details=_exchange(request, data)
            )
        case "call_verified":
            found = "took effect" if data["done"] else "did not take effect"
            title = f"Verified that {request.name if request else 'the call'} {found}"
            details = _exchange(request, data) if data["done"] else {}
            return Step(
                event, "good" if data["done"] else "warn", title, "by its verify function", details=details
            )
        case "key_expired":
            return Step(event, "bad", "The idempotency key has expired, so the outcome is unknown")
        case "call_answered" if data["verdict"] in _VERDICTS:
            title = f"{data['tool']}: {_VERDICTS[data['verdict']]}"
            return Step(
                event, "plain" if data["verdict"] == "duplicate" else "warn", title, message=_message(data)
            )
    return None


def _of_a_person(event: Event) -> Step | None:
    data = event.data
    match event.type:
        case "review_requested":
            return Step(event, "person", f"Asked for a review of {data['tool'] or 'the task'}")
        case "review_decided":
            reason = "" if data["action"] == "edit" else data.get("text", "")
            return Step(event, "person", f"{_DECIDED[data['action']]} by {data['by']}", message=reason)
        case "review_expired":
            return Step(event, "warn", "Nobody answered in time")
        case "call_settled":
            title = f"Settled as {'done' if data['done'] else 'not done'} by {data['by']}"
            return Step(event, "person", title, f"call {data['call']}")
    return None


def _exchange(request: Request | None, data: dict[str, Any]) -> dict[str, Any]:
    return {"arguments": request.arguments, "result": data["result"]} if request else {}


def _message(data: dict[str, Any]) -> str:
    return str(data["failure"]["message"]) if data["failure"] else ""


def _traceback(data: dict[str, Any]) -> dict[str, str]:
    """That of a tool or a bug. A provider's refusal has nothing to add to its message."""
    failure = data["failure"]
    is_of_use = failure["traceback"] and (data.get("call") or failure["category"] == "severe")
    return {"traceback": failure["traceback"].rstrip()} if is_of_use else {}
