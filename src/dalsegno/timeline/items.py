"""The words for each event that a person should see."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import Any, Literal

from dalsegno.engine.requests.rebuild import is_request
from dalsegno.failures import Category, Failure, Kind
from dalsegno.failures.json_text import json_in
from dalsegno.formatting import counted, duration
from dalsegno.journal import events
from dalsegno.journal.call_fold import is_undo
from dalsegno.journal.codec import as_text, moment
from dalsegno.journal.entries import Entry
from dalsegno.journal.envelopes import own_result
from dalsegno.journal.events import CallVerdict, Purpose
from dalsegno.outputs import Action, Usage
from dalsegno.recovery.ladder import Move
from dalsegno.timeline.changes import changes

Tone = Literal["good", "warn", "bad", "person", "plain", "running"]

_MOVES = {
    Move.FALL_BACK: "falling back",
    Move.GIVE_UP: "giving up",
    Move.SKIP: "known to be down, so skipped",
}
_AFTER_FAILURE = {
    "stop": "The {} failed",
    "fall_back": "The {}'s fallback takes over",
    "go_on": "Going on without it",
}
_PURPOSES = {
    Purpose.CORRECTION: "The answer was sent back",
    Purpose.REMINDER: "Reminded of a required delegate",
    Purpose.LOOP_WARNING: "Warned that it is repeating itself",
    Purpose.REVISION: "Asked to revise",
}
_VERDICTS = {
    CallVerdict.REUSED: "not run again; it got the recorded result",
    CallVerdict.REPEATED: "asked for again, and not run; it got the recorded result",
    CallVerdict.DUPLICATE: "sent twice by the provider, and run once",
    CallVerdict.INVALID: "an invalid call, sent back",
    CallVerdict.FAILED: "the model was told that it failed",
    CallVerdict.DECLINED: "declined",
    CallVerdict.SENT_BACK: "sent back by the reviewer",
    CallVerdict.OVER_CAP: "refused, over its cap",
}
DECISIONS = {
    Action.APPROVE: "Approved",
    Action.EDIT: "Edited",
    Action.REVISE: "Sent back",
    Action.REJECT: "Rejected",
    Action.STOP: "Stopped",
}
_DRIFTS = {
    "ask": "Asked again, since its prompt has changed",
    "model": "Asked again, since its request has changed",
    "call": "Its arguments have changed",
    "review": "Asked again, since its prompt or text has changed",
    "run": "Run again, since its inputs have changed",
}


@dataclass(frozen=True)
class RequestedCall:
    """A call that a model asked for. `within` is the calls to delegates that led to it, outermost first."""

    id: str
    name: str
    arguments: str
    within: tuple[RequestedCall, ...]


@dataclass(frozen=True)
class TimelineItem:
    """One line of a timeline.

    Attributes:
        details: Shown only on request.
        within: The calls to the delegates that it belongs to, outermost first.
        is_minor: The terminal leaves it out, since other lines say as much.
        has_request: It is an attempt of a model, whose request can be rebuilt.
    """

    seq: int
    at: datetime
    tone: Tone
    title: str
    note: str = ""
    message: str = ""
    usage: Usage | None = None
    details: dict[str, Any] = field(default_factory=dict)
    within: tuple[RequestedCall, ...] = ()
    is_minor: bool = False
    has_request: bool = False


class ItemReader:
    """Turns a run's events into items. Give it each task's events in order."""

    def __init__(self, *, is_workflow: bool) -> None:
        self._is_workflow = is_workflow
        self._requests: dict[str, RequestedCall] = {}
        self._answers: dict[str, str] = {}  # the latest reply in each scope
        self._failed: set[str] = set()  # tasks whose failure already has an item
        self._reviews: dict[str, events.ReviewRequested] = {}

    def read(self, entry: Entry) -> TimelineItem | None:
        """Return `None` if the event tells a person nothing new."""
        event = entry.event
        request = self._requests.get(_call_id(event) or "")
        delegation = self._requests.get(_scope(event))
        within = request.within if request else (*delegation.within, delegation) if delegation else ()
        if isinstance(event, events.ModelReplied):
            self._answers[event.scope] = event.text
            for n, call in enumerate(event.tool_calls, 1):
                call_id = f"{entry.seq}.{n}"
                self._requests[call_id] = RequestedCall(call_id, call.name, call.arguments, within)
        elif isinstance(event, events.CallStarted) or (
            isinstance(event, events.ReviewRequested) and event.problem  # the edit does not count
        ):
            self._set_arguments(event.call, event.arguments)
        item = (
            _model_item(entry, request)
            or self._delegation_item(entry, request)
            or _call_item(entry, request)
            or self._review_item(entry)
            or self._task_item(entry)
            or _workflow_item(entry)
        )
        return replace(item, within=within) if item and within else item

    def _delegation_item(self, entry: Entry, request: RequestedCall | None) -> TimelineItem | None:
        event = entry.event
        if not (
            isinstance(event, events.CallAnswered) and event.verdict is CallVerdict.DELEGATED and request
        ):
            return None
        asked = json_in(request.arguments)
        question = asked.get("task", asked) if isinstance(asked, dict) else request.arguments
        details = {"question": question, "answer": self._answers.get(event.call, "")}
        return TimelineItem(entry.seq, entry.at, "good", f"{event.tool} answered", details=details)

    def _task_item(self, entry: Entry) -> TimelineItem | None:
        item = partial(TimelineItem, entry.seq, entry.at)
        match event := entry.event:
            case events.TaskStarted(agent_role=role):
                return item("plain", f"Started by {role}" if role else "Started", is_minor=True)
            case events.TaskFailed():
                self._failed.add(event.task)
                title = _AFTER_FAILURE[event.then].format("step" if self._is_workflow else "task")
                return item("bad", title, event.error, details=_traceback(event.failure))
            case events.StepFailed() if event.task in self._failed:
                self._failed.remove(event.task)
            case events.StepFailed():
                details = _traceback(Failure.from_dict(event.error["failure"])) if event.error else {}
                return item("bad", "The step failed", event.error.get("type", ""), details=details)
            case events.TaskDeclined(stops=True) if self._is_workflow:
                return item("warn", "The run stops here")
            case events.TaskDeclined(stops=True):
                return item("warn", "The tasks that depend on this one do not run")
            case events.TaskReset():
                return item("warn", "Starting over")
            case events.TurnClosed():
                return item("plain", "Closed by the thread's next message")
        return None

    def _review_item(self, entry: Entry) -> TimelineItem | None:
        item = partial(TimelineItem, entry.seq, entry.at)
        if isinstance(entry.event, events.ReviewRequested):
            self._reviews[entry.event.id] = entry.event
        match event := entry.event:
            case events.ReviewRequested() if event.problem or event.refused_by:
                return item("warn", "The edit was refused", "asked again", event.problem or "")
            case events.ReviewRequested(tool=None) if self._is_workflow:
                return item("person", "Asked for a review")
            case events.ReviewRequested():
                return item("person", f"Asked for a review of {event.tool or 'the task'}")
            case events.ReviewDecided():
                reason = self._follow_edit(event) if event.action is Action.EDIT else event.text
                return item("person", f"{DECISIONS[event.action]} by {event.by}", message=reason)
            case events.ReviewExpired():
                return item("warn", "Nobody answered in time")
            case events.CallSettled():
                return item("person", settlement_text(event), f"call {event.call}")
        return None

    def _follow_edit(self, edit: events.ReviewDecided) -> str:
        """Say what an edit of arguments changes. An edited output is shown once it has passed its checks."""
        asked, edited = self._reviews.get(edit.id), json_in(edit.text)
        if not (asked and asked.gate == f"before-{asked.call}" and isinstance(edited, dict)):
            return ""
        self._set_arguments(asked.call, edited)
        found = changes(asked.arguments or {}, edited)
        return f"Changed {'; '.join(map(str, found))}" if found else "Nothing was changed"

    def _set_arguments(self, call_id: str | None, arguments: dict[str, Any] | None) -> None:
        if call_id in self._requests and arguments is not None:
            self._requests[call_id] = replace(self._requests[call_id], arguments=as_text(arguments))


def _model_item(entry: Entry, request: RequestedCall | None) -> TimelineItem | None:
    item = partial(TimelineItem, entry.seq, entry.at, has_request=is_request(entry.event))
    match event := entry.event:
        case events.ModelReplied():
            calls = ", ".join(dict.fromkeys(call.name for call in event.tool_calls))
            verb = f"asked for {calls}" if calls else "answered" if entry.has_content else "replied"
            caveats = _caveats(event)
            note = " · ".join([*caveats, duration(event.seconds)])
            details, title = _given(thinking=event.reasoning, reply=event.text), f"{event.model} {verb}"
            return item("warn" if caveats else "good", title, note, usage=event.usage, details=details)
        case events.ModelTold():
            return item(
                "warn",
                _PURPOSES[event.purpose],
                message=_message(event.failure),
                details=_given(message=event.text),
            )
        case events.AttemptFailed(failure=failure):
            status = f" (HTTP {failure.status_code})" if failure.status_code else ""
            move = _MOVES.get(event.move, f"retrying in {duration(event.wait)}")
            move = "it may have taken effect" if failure.kind is Kind.OUTCOME_UNKNOWN else move
            source = f"The guardrail {failure.source}" if event.check == "guardrail" else failure.source
            details = _arguments(request) | _traceback(failure, is_users_code=bool(event.call))
            title, usage = f"{source}: {failure.kind}{status}", event.usage
            paid = usage if usage.total_tokens != 0 or usage.cost else None
            return item("bad", title, move, failure.message, usage=paid, details=details)
    return None


def _caveats(reply: events.ModelReplied) -> list[str]:
    caveats = []
    if reply.fallback:
        caveats.append("fallback")
    if reply.clipped_to:
        caveats.append("context clipped")
    if reply.dropped_turns:
        caveats.append(f"{counted(reply.dropped_turns, 'earlier turn')} not sent")
    return caveats


def _call_item(entry: Entry, request: RequestedCall | None) -> TimelineItem | None:
    item = partial(TimelineItem, entry.seq, entry.at)
    match event := entry.event:
        case events.CallStarted():
            note = "idempotent, and may have a side effect" if event.repeatable else "a side effect"
            return item("plain", f"Calling {event.fallback or event.tool}", note, is_minor=True)
        case events.CallFinished():
            name = f"{event.fallback}, in place of {event.tool}," if event.fallback else event.tool
            title = f"{name} was undone" if is_undo(event.call) else f"{name} returned"
            note = duration(event.seconds) + " · late" * event.late + " · no side effect" * event.read_only
            return item("warn" if event.fallback else "good", title, note, details=_exchange(request, event))
        case events.CallVerified():
            found = "took effect" if event.done else "did not take effect"
            title = f"Verified that {request.name if request else 'the call'} {found}"
            details = _exchange(request, event) if event.done else {}
            return item("good" if event.done else "warn", title, "by its verify function", details=details)
        case events.KeyExpired():
            return item("bad", "The idempotency key has expired, so the outcome is unknown")
        case events.EffectWaived():
            return item("warn", "Waived: the run goes on without this side effect", f"call {event.call}")
        case events.CallAnswered() if event.verdict in _VERDICTS:
            tone: Tone = "plain" if event.verdict is CallVerdict.DUPLICATE else "warn"
            title, details = (
                f"{event.tool}: {_VERDICTS[event.verdict]}",
                _arguments(request) | _given(message=event.text),
            )
            return item(tone, title, message=_message(event.failure), details=details)
    return None


def _workflow_item(entry: Entry) -> TimelineItem | None:
    item = partial(TimelineItem, entry.seq, entry.at)
    match event := entry.event:
        case events.StepStarted() if event.replaces:
            return item("warn", _DRIFTS[event.kind], f"in place of {event.replaces}")
        case events.StepMadeGood():
            return item("good", "Made good by a later call")
        case events.StepAbandoned():
            return item("warn", "Abandoned: the workflow cancelled it")
        case events.ChildReturned() | events.RunReturned() if event.unreached:
            return item("warn", f"Returned without reaching {counted(len(event.unreached), 'recorded step')}")
        case events.ChildReturned() | events.RunReturned():
            return item("good", "Returned", is_minor=True)
        case events.RunRaised(failure=failure):
            details = _traceback(failure, is_users_code=True)
            return item("bad", "The workflow raised an exception", message=failure.message, details=details)
        case events.WorkLeftUndone():
            return item("warn", "Work was left undone", message=event.failure.message)
        case events.TimeRead():
            note = f"{moment(event.time):%Y-%m-%d %H:%M:%S} UTC"
            return item("plain", "Read the time", note, is_minor=True)
    return None


def _call_id(event: events.JournalEvent) -> str | None:
    if isinstance(event, events.CallEvent | events.AttemptFailed | events.ReviewRequested):
        return event.call
    return None


def _scope(event: events.JournalEvent) -> str:
    if isinstance(event, events.ModelReplied | events.ModelTold | events.AttemptFailed):
        return event.scope
    return events.ROOT


def _exchange(
    request: RequestedCall | None, event: events.CallFinished | events.CallVerified
) -> dict[str, Any]:
    return {"arguments": request.arguments, "result": own_result(event.result)} if request else {}


def _arguments(request: RequestedCall | None) -> dict[str, Any]:
    return {"arguments": request.arguments} if request else {}


def _given(**details: str | None) -> dict[str, Any]:
    return {name: text for name, text in details.items() if text}


def _message(failure: Failure | None) -> str:
    return failure.message if failure else ""


def _traceback(failure: Failure, *, is_users_code: bool = False) -> dict[str, str]:
    """Keep the traceback of a tool or a bug. That of a provider's refusal adds nothing to its message."""
    if failure.traceback and (is_users_code or failure.category is Category.SEVERE):
        return {"traceback": failure.traceback.rstrip()}
    return {}


def settlement_text(event: events.CallSettled) -> str:
    return f"Settled as {'done' if event.done else 'not done'} by {event.by}"
