"""A run's events as a timeline: its tasks, and under each its attempts, waits, fallbacks and reviews.

Models' replies, handlers' results and reviewers' edits are left out: a guardrail may have blocked them.
What passed the guardrails is shown as the task's output.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from dalsegno.dashboard import wording
from dalsegno.outputs import EnsembleOutput, Event, TaskOutput, Usage

_MOST_STEPS = 200  # of one task; the latest are kept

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
    at: datetime
    tone: str  # good, warn, bad, person or plain
    title: str
    note: str = ""
    message: str = ""
    details: dict[str, Any] = field(default_factory=dict)  # folded away
    delegate: str | None = None
    seq: int = 0


@dataclass(frozen=True)
class Chapter:
    """One task's part of the timeline."""

    name: str
    tone: str
    standing: str
    steps: list[Step]
    omitted: int
    output: TaskOutput | None


def chapters(run: EnsembleOutput, events: Sequence[Event]) -> list[Chapter]:
    by_task: defaultdict[str, list[Event]] = defaultdict(list)
    for event in events:
        if event.task_name:
            by_task[event.task_name].append(event)
    claims = [event for event in events if event.type in ("run_started", "run_resumed")]
    outputs = {output.task_name: output for output in (*run.completed_outputs, *run.pending_outputs)}
    found = []
    for name in dict.fromkeys([*claims[-1].data["tasks"], *by_task]):
        steps = [*_steps(by_task[name], resumes=claims[1:])]
        omitted = max(0, len(steps) - _MOST_STEPS)
        tone, standing = _standing(run, name, by_task[name])
        found.append(Chapter(name, tone, standing, steps[omitted:], omitted, outputs.get(name)))
    return found


def _standing(run: EnsembleOutput, name: str, events: Sequence[Event]) -> tuple[str, str]:
    if name in run:
        return ("warn", "done, degraded") if run[name].degraded else ("good", "done")
    if name in run.missing:
        return ("plain", "skipped") if events[-1].type == "task_skipped" else ("warn", "no output")
    if any(call.task_name == name for call in run.unsettled_calls):
        return "bad", "outcome unknown"
    if any(review.task_name == name for review in run.pending_reviews):
        return "person", "waiting for review"
    if not events:
        return "plain", "not started"
    if events[-1].type == "task_failed" and events[-1].data["then"] == "stop":
        return "bad", "failed"
    return "plain", "running" if run.status == "running" else "unfinished"


def _steps(events: Sequence[Event], resumes: Sequence[Event]) -> Iterator[Step]:
    asked: dict[
        str, dict[str, str]
    ] = {}  # by call id: the name and arguments that a model gave, and its scope
    previous = events[0].seq if events else 0
    for event in events:
        for resume in [each for each in resumes if previous < each.seq < event.seq][-1:]:
            yield Step(resume.at, "plain", "The run resumed", seq=resume.seq)
        previous, data = event.seq, event.data
        for n, request in enumerate(data.get("tool_calls", ()), 1):
            asked[f"{event.seq}.{n}"] = {**request, "scope": data["scope"]}
        request = asked.get(data.get("call") or "", {})
        if step := _of_a_model(event) or _of_a_call(event, request) or _of_a_person(event):
            delegation = asked.get(request.get("scope") or data.get("scope", ""))
            yield replace(step, seq=event.seq, delegate=delegation["name"] if delegation else None)


def _of_a_model(event: Event) -> Step | None:
    at, data = event.at, event.data
    match event.type:
        case "task_started":
            return Step(at, "plain", f"Started by {data['agent_role']}" if data["agent_role"] else "Started")
        case "model_replied":
            calls = ", ".join(dict.fromkeys(request["name"] for request in data["tool_calls"]))
            caveats = ["fallback"] * data["fallback"] + ["context clipped"] * bool(data["clipped_to"])
            notes = [*caveats, wording.length(data["seconds"]), wording.tokens(Usage(**data["usage"]))]
            title = f"{data['model']} asked for {calls}" if calls else f"{data['model']} answered"
            return Step(at, "warn" if caveats else "good", title, " · ".join(notes))
        case "model_told":
            return Step(at, "warn", _TOLD[data["purpose"]], message=_message(data))
        case "attempt_failed":
            failure = data["failure"]
            status = f" (HTTP {failure['status_code']})" if failure["status_code"] else ""
            move = _MOVES.get(data["move"], f"retrying in {wording.length(data['wait'])}")
            title = f"{failure['source']}: {failure['kind']}{status}"
            return Step(at, "bad", title, move, _message(data), _traceback(data))
        case "task_failed":
            return Step(at, "bad", _THEN[data["then"]], data["error"], details=_traceback(data))
        case "task_reset":
            return Step(at, "warn", "Starting over")
    return None


def _of_a_call(event: Event, request: dict[str, str]) -> Step | None:
    at, data = event.at, event.data
    match event.type:
        case "call_started":
            return Step(at, "plain", f"Calling {data['fallback'] or data['tool']}", "a side effect")
        case "call_finished":
            name = f"{data['fallback']}, in place of {data['tool']}," if data["fallback"] else data["tool"]
            title = f"{name} was undone" if data["call"].startswith("undo") else f"{name} returned"
            note = wording.length(data["seconds"]) + " · late" * data["late"]
            details = {"Arguments": request["arguments"], "Result": data["result"]} if request else {}
            return Step(at, "warn" if data["fallback"] else "good", title, note, details=details)
        case "call_answered" if data["verdict"] in _VERDICTS:
            return Step(at, "warn", f"{data['tool']}: {_VERDICTS[data['verdict']]}", message=_message(data))
    return None


def _of_a_person(event: Event) -> Step | None:
    at, data = event.at, event.data
    match event.type:
        case "review_requested":
            return Step(at, "person", f"Asked for a review of {data['tool'] or 'the task'}")
        case "review_decided":
            reason = "" if data["action"] == "edit" else data["text"]
            return Step(at, "person", f"{_DECIDED[data['action']]} by {data['by']}", message=reason)
        case "review_expired":
            return Step(at, "warn", "Nobody answered in time")
        case "call_settled":
            return Step(at, "person", f"Settled as {'done' if data['done'] else 'not done'} by {data['by']}")
    return None


def _message(data: dict[str, Any]) -> str:
    return str(data["failure"]["message"]) if data["failure"] else ""


def _traceback(data: dict[str, Any]) -> dict[str, str]:
    """That of a tool or a bug. A provider's refusal has nothing to add to its message."""
    failure = data["failure"]
    is_of_use = failure["traceback"] and (data.get("call") or failure["category"] == "severe")
    return {"Traceback": failure["traceback"]} if is_of_use else {}
