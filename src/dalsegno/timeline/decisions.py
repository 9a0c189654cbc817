"""Each review and each settlement of a run: what was asked, who decided what, and what came of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

from dalsegno.failures.json_text import json_in
from dalsegno.journal import events, view
from dalsegno.journal.codec import moment
from dalsegno.journal.entries import Entry
from dalsegno.journal.fold import apply
from dalsegno.journal.state import Call, Gate, Phase, RunState
from dalsegno.outputs import Action, ReviewRequest, UnsettledCall
from dalsegno.spec.templates import render
from dalsegno.timeline.items import DECISIONS, settlement_text

_MOST_FINDINGS = 8


@dataclass(frozen=True)
class EarlierResult:
    """A tool's result, or an earlier task's output, that the task had when it asked."""

    name: str
    arguments: Any
    result: Any


@dataclass(frozen=True)
class ReviewRecord:
    """One request, open or closed.

    Attributes:
        gate: The same for a request that asks again after a refused edit, a stop or an expiry.
        verdict: Who decided what, or why nobody did. It is empty while the request is open.
        consequence: What has come of that so far.
        is_unchecked: The run has yet to go on from the decision, and may still refuse an edit.
        edit: The text of its edit, unless a guardrail has blocked it or has yet to see it.
        refused_edit: The same, of the request before it.
    """

    request: ReviewRequest
    gate: str
    task: str
    findings: list[EarlierResult]
    earlier_findings: int
    closed_at: datetime | None = None
    action: Action | None = None
    verdict: str = ""
    reason: str = ""
    consequence: str = ""
    made_with: dict[str, Any] | None = None
    is_unchecked: bool = False
    is_refused: bool = False
    edit: str | None = field(default=None, repr=False)
    refused_edit: str | None = field(default=None, repr=False)

    @property
    def question(self) -> object:
        """Equal for requests that ask the very same thing."""
        request = self.request
        return request.task_name, self.gate, request.tool_name, request.arguments


@dataclass(frozen=True)
class Settlement:
    """A person's decision on whether one attempt of a call took effect."""

    call: UnsettledCall
    at: datetime
    verdict: str
    attempt: int


def settlements(entries: Sequence[Entry]) -> Iterator[Settlement]:
    if not any(isinstance(entry.event, events.CallSettled) for entry in entries):
        return
    state = RunState(entries[0].run_id)
    for entry in entries:
        event = entry.event
        if (
            isinstance(event, events.CallSettled)
            and event.by != "dalsegno"
            and state.calls[event.call].intent
        ):
            call = state.calls[event.call]
            yield Settlement(view.unsettled_call(call), entry.at, settlement_text(event), call.attempts)
        apply(state, event, entry.at.timestamp())


def review_records(entries: Sequence[Entry], now: float, *, shows_inputs: bool) -> list[ReviewRecord]:
    """Return the run's reviews in the order in which they were asked, each as it was then. Not redacted."""
    if not any(isinstance(entry.event, events.ReviewRequested) for entry in entries):
        return []
    state, asked = RunState(entries[0].run_id), []
    closed_at: dict[str, datetime] = {}
    open_gates: list[Gate] = []
    for entry in entries:
        apply(state, entry.event, entry.at.timestamp())
        closed_at |= {gate.request.id: entry.at for gate in open_gates if not gate.is_open}
        open_gates = [gate for gate in open_gates if gate.is_open]
        if isinstance(entry.event, events.ReviewRequested):
            open_gates.append(state.gates[entry.event.id])
            asked.append(_asked(state, open_gates[-1], shows_inputs))

    records: list[ReviewRecord] = []
    latest: dict[tuple[str, str], int] = {}
    for record in asked:
        gate, key = state.gates[record.request.id], (record.request.task_name, record.gate)
        if gate.request.problem and key in latest:
            refused = records[latest[key]] = _refused(state, records[latest[key]], gate.request)
            record = replace(record, refused_edit=refused.edit)
        latest[key] = len(records)
        if gate.is_overdue(now):
            closed_at[gate.request.id] = moment(gate.request.deadline or now)
        at = closed_at.get(gate.request.id)
        records.append(_closed(state, gate, replace(record, closed_at=at)) if at else record)
    return records


def _asked(state: RunState, gate: Gate, shows_inputs: bool) -> ReviewRecord:
    task = state.tasks[gate.request.task]
    started = task.started
    earlier = [
        name for name in (started.after if started else ()) if state.tasks[name].phase is Phase.FINISHED
    ]
    calls = [call for call in task.calls if call.request and call.result and call.answer is not None]
    findings = [
        EarlierResult(name, None, view.task_output(state, name).raw) for name in earlier[-_MOST_FINDINGS:]
    ]
    findings = [*findings, *map(_finding, calls[-_MOST_FINDINGS:])][-_MOST_FINDINGS:]
    inputs = {} if state.start.is_workflow else state.start.inputs
    step = state.steps.get(gate.request.task)
    is_bare_review = step is not None and step.started.kind == "review"  # its task is only a placeholder
    description = (
        render(started.description, inputs) if started and shows_inputs and not is_bare_review else ""
    )
    request = view.review_request(state, gate)
    return ReviewRecord(
        request, gate.request.gate, description, findings, len(earlier) + len(calls) - len(findings)
    )


def _finding(call: Call) -> EarlierResult:
    """The result is as the model was told it, which a reviewer may have edited or withheld."""
    assert call.request
    arguments = view.arguments_of(call) if call.intent else json_in(call.request.arguments)
    return EarlierResult(call.request.name, arguments, json_in(call.answer) or call.answer)


def _closed(state: RunState, gate: Gate, record: ReviewRecord) -> ReviewRecord:
    decision, asked = gate.decision, gate.request
    if decision is None:
        is_late = gate.expired or not gate.withdrawn
        return replace(
            record, verdict="Nobody answered in time" if is_late else "Withdrawn without an answer"
        )
    is_answer = asked.tool == "ask_human" and decision.action in (Action.APPROVE, Action.EDIT)
    verdict = f"{'Answered' if is_answer else DECISIONS[decision.action]} by {decision.by}"
    record = replace(record, action=decision.action, verdict=verdict)
    if decision.action is not Action.EDIT or is_answer:
        record = replace(record, reason=decision.text)
    elif asked.call or ((draft := state.tasks[asked.task].draft) and draft.raw == decision.text):
        record = replace(record, edit=decision.text)
    else:
        record = replace(record, is_unchecked=True, consequence="The edit is checked when the run goes on.")
    if not asked.call or record.request.output or asked.tool == "ask_human":
        return record
    call = state.calls[asked.call]
    if decision.action not in (Action.APPROVE, Action.EDIT):
        return replace(record, consequence="" if gate.says_stop else f"{asked.tool} was not called.")
    if state.tasks[asked.task].gates.get(asked.gate, gate) is not gate:
        return replace(record, consequence="The call has changed since, so the run asked again.")
    is_due = not (call.attempts or call.result or call.answer)
    made_with = view.arguments_of(call) if call.intent else None
    return replace(
        record, consequence=f"{asked.tool} {progress_of(call)}", made_with=made_with, is_unchecked=is_due
    )


def progress_of(call: Call) -> str:
    """Where a call stands, as the end of a sentence about it."""
    if call.result:
        return "took effect." if call.intent else "returned."
    if call.intent:
        again = f" (attempt {call.attempts})" if call.attempts > 1 else ""
        return f"was started{again}, and has no result yet."
    if call.withdrawn_intent and call.answer is None:
        return "is to be made again."
    if call.last_failure:
        return f"failed: {call.last_failure.message}"
    return "has not been called yet." if call.answer is None else "was not called."


def _refused(state: RunState, record: ReviewRecord, again: events.ReviewRequested) -> ReviewRecord:
    decision = state.gates[record.request.id].decision
    may_show = again.call or again.refused_by == "type"
    return replace(
        record,
        is_unchecked=False,
        is_refused=True,
        consequence=f"The edit was refused: {again.problem}",
        made_with=None,
        edit=decision.text if decision and may_show else None,
    )
