"""Build a run's index record, which lets runs be found and counted without reading their journals."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import fields, replace
from typing import Any

from dalsegno.failures import Kind
from dalsegno.journal import counters, events, search, view
from dalsegno.journal.call_fold import is_undo
from dalsegno.journal.codec import dumps, moment
from dalsegno.journal.fold import apply
from dalsegno.journal.state import Phase, RunState, TaskState
from dalsegno.journal.store import CURRENT_SUMMARY, Facts, IndexEntry, IndexRecord
from dalsegno.outputs import EnsembleOutput, ExitReason, Need, RunSummary, Status, Usage

ASKING = "asking"  # it has an open review
DUE = "due"  # a worker should take it
SPENT = "spent"  # it is complete or rolled back, so it can't go on
TURN = "turn"  # of a chat
HALTED = "halted"  # it has ended without completing, or was interrupted
UNFINISHED = "unfinished"
RETRYING = "retrying"

STOPPED = "stopped by a person"
OVER_BUDGET = "stopped by a budget"

_LOSSES = {  # by the step of a recovery path
    "fall_back": "a fallback stood in ({})",
    "skip": "a fallback stood in ({})",
    "task_fallback": "its fallback stood in ({})",
    "clipped": "tool results were cut to fit",
    "dropped_turns": "earlier turns did not fit",
    "partial_result": "a part of {}'s result was left out",
    "declined": "a reviewer declined {}",
    "repeated": "{} was asked for again, and not repeated",
}

_BY_PEOPLE = events.ReviewRequested | events.ReviewDecided | events.ReviewExpired | events.CallSettled
_ORDINARY = events.TaskEvent | events.TimeRead | events.RunReturned | events.RunRaised | events.WorkLeftUndone
_ROUTINE = {
    cls for cls in events.TYPES.values() if issubclass(cls, _ORDINARY) and not issubclass(cls, _BY_PEOPLE)
}
_SUMMARY = [field.name for field in fields(RunSummary) if field.name not in ("run_id", "started_at")]
_OF_OUTPUT = [field.name for field in fields(RunSummary) if field.name in EnsembleOutput.__annotations__]


def record_after(run: RunState, new: Sequence[events.JournalEvent], now: float) -> IndexRecord | None:
    """Return the record after `new` is appended, or `None` to skip the work for an owner's routine events."""
    if run.owner and _ROUTINE.issuperset(map(type, new)):
        return None
    after = _copy_for(run, new)
    for event in new:
        apply(after, event, now)
    return record_of(after, is_owned=after.owner is not None, now=now)


def _copy_for(run: RunState, new: Sequence[events.JournalEvent]) -> RunState:
    """Return a copy of the state to apply these events to. It shares the tasks that they do not change."""
    if not all(map(_changes_one_task_at_most, new)):
        return deepcopy(run)
    after = copy(run)
    after.tasks, after.calls = defaultdict(TaskState, run.tasks), dict(run.calls)
    after.finished_calls = dict(run.finished_calls)
    after.gates, after.steps = dict(run.gates), dict(run.steps)
    if not all(isinstance(event, _BY_PEOPLE) for event in new):  # an ending withdraws the open reviews
        after.gates = {request_id: copy(gate) for request_id, gate in run.gates.items()}
    for name in {event.task for event in new if isinstance(event, _BY_PEOPLE)}:
        task = after.tasks[name] = deepcopy(after.tasks[name])
        after.calls |= {call.id: call for call in task.calls}
        after.gates |= {gate.request.id: gate for gate in task.gates.values()}
        after.failure_sites = [
            replace(site, call=after.calls.get(site.call.id, site.call)) if site.call else site
            for site in after.failure_sites
        ]
    return after


def _changes_one_task_at_most(event: events.JournalEvent) -> bool:
    if isinstance(event, events.RunResumed):
        return not event.kept
    if isinstance(event, events.RunFinished):
        return not event.taken_back
    if isinstance(event, events.CallSettled):  # an undo's call belongs to no task
        return not is_undo(event.call)
    return isinstance(event, _BY_PEOPLE) or not isinstance(event, _ORDINARY)


def record_of(run: RunState, *, is_owned: bool, now: float) -> IndexRecord:
    output = view.without_outputs(run, is_owned=is_owned, now=now)
    summary, retried = summarize(run, output), counters.retried_source(run, output)
    is_halted = output.status in (Status.FINISHED, Status.INTERRUPTED) and not output.is_complete
    flags = {
        HALTED: is_halted,
        UNFINISHED: output.exit_reason is None,
        RETRYING: retried is not None,
        retrying_after(retried or ""): retried is not None,
        ASKING: output.pending_reviews,
        TURN: run.start.is_turn,
        DUE: not is_owned and run.is_due(now),
        SPENT: run.ending
        and output.exit_reason is (ExitReason.USER_EXIT_EARLY if run.rolled_back else ExitReason.COMPLETED),
    }
    found_by = tags(
        status=output.status,
        exit_reason=output.exit_reason,
        need=summary.need,
        labels=run.start.labels,
        pipeline=output.pipeline,
        degraded=output.degraded,
    )
    deadlines = [gate.request.deadline for gate in view.open_gates(run, now)]
    facts = Facts(
        state=counters.state_of(output, summary.need, retried),
        amounts=counters.amounts_of(output.usage),
        failures=counters.failures_of(run),
        words=search.words_of(run),
    )
    notes = {
        "seq": run.seq,
        "obstacle": _obstacle(run, output, now) if is_halted else None,
        "has_bad_key": any(f.kind in (Kind.AUTH, Kind.QUOTA) and not f.recovered for f in facts.failures),
    }
    return IndexRecord(
        summary=CURRENT_SUMMARY + dumps(notes | {name: getattr(summary, name) for name in _SUMMARY})[1:],
        tags=[*found_by, *(flag for flag, holds in flags.items() if holds)],
        counters=counters.of_run(facts.state, facts.amounts),
        owner=run.owner if is_owned else None,
        lapses_at=min((deadline for deadline in deadlines if deadline is not None), default=None),
        facts=facts,
    )


def summarize(run: RunState, output: EnsembleOutput) -> RunSummary:
    return RunSummary(
        started_at=moment(run.started_at),
        need=need_of(output, run),
        degraded_by=_why_degraded(run) if output.degraded else None,
        **{name: getattr(output, name) for name in _OF_OUTPUT},
    )


def _why_degraded(run: RunState) -> str:
    names = [name for name in run.tasks if run.is_degraded([name])]
    reasons = [f"{name or run.start.pipeline}: {_loss(run.tasks[name])}" for name in names[:3]]
    more = [f"and {len(names) - 3:,} more"] if names[3:] else []
    return "; ".join([*reasons, *more]) or "a side effect was waived"


def _loss(task: TaskState) -> str:
    """Say what a degraded task went without. No text of a model's or a reviewer's is quoted."""
    if task.phase is Phase.MISSING:
        return task.why_missing
    if task.phase is Phase.DECLINED:
        return "a reviewer declined it"
    for call in task.unmet.values():
        return (
            f"went on without {call.tool} ({call.kinds[-1]})" if call.kinds else "a call was never made good"
        )
    for step, _, detail in (step.partition(":") for step in reversed(task.recovery_path)):
        if step in _LOSSES:
            return _LOSSES[step].format(detail)
    if task.went_on_without:
        return "the workflow went on without it"
    return "settled with no result" if task.draft and task.draft.no_result else "some work was left undone"


def _obstacle(run: RunState, output: EnsembleOutput, now: float) -> str | None:
    """Say why a halted run is not to be resumed along with others."""
    gates = [gate for task in run.tasks.values() if not task.is_over for gate in task.gates.values()]
    has_expired = any((g.expired or g.is_overdue(now)) and g.request.on_timeout != "continue" for g in gates)
    obstacles = {
        "rolled back": run.rolled_back,
        "closed by a later message of their chat": run.is_closed,
        "that only their own agent can go on with": run.start.goes_on_by,
        "with an outcome to settle": need_of(output, run) is Need.SETTLING,
        STOPPED: output.exit_reason is ExitReason.USER_EXIT_EARLY,
        "with a review that nobody has answered": output.pending_reviews or has_expired,
        OVER_BUDGET: output.exit_reason
        and any(site.kind == "budget" and site.seq > run.claimed_seq for site in run.failure_sites),
    }
    return next((obstacle for obstacle, holds in obstacles.items() if holds), None)


def need_of(run: EnsembleOutput, state: RunState) -> Need | None:
    needs = {
        Need.SETTLING: run.unsettled_calls and run.needs_human_review,  # or its `verify` will settle it
        Need.REVIEW: run.pending_reviews,
        Need.ATTENTION: run.needs_human_review,
        Need.RESUME: run.status is Status.INTERRUPTED and not state.start.goes_on_by,
        Need.WORKER: run.status is Status.WAITING and not state.start.goes_on_by,
    }
    return next((need for need, holds in needs.items() if holds), None)


def tags(
    *,
    status: Status | None = None,
    exit_reason: ExitReason | None = None,
    need: Need | None = None,
    labels: Mapping[str, str] | None = None,
    pipeline: str | None = None,
    degraded: bool = False,
) -> list[str]:
    """Return the tags of a run with these properties, those likely to be rare first."""
    candidates = [
        *(f"label:{_digest(label)}" for label in (labels or {}).items()),
        need and f"need:{need}",
        degraded and "degraded",
        exit_reason and f"exit:{exit_reason}",
        status and f"status:{status}",
        pipeline and f"pipeline:{_digest(pipeline)}",
    ]
    return [tag for tag in candidates if isinstance(tag, str) and tag]


def retrying_after(source: str) -> str:
    return f"{RETRYING}:{_digest(source)}"


def _digest(value: object) -> str:
    """Hash users' text for a tag, since database keys limit the length and the characters."""
    return hashlib.blake2b(dumps(value).encode(), digest_size=10).hexdigest()


def summary_of(entry: IndexEntry) -> RunSummary | None:
    """Return the entry's summary, or `None` if it is empty, damaged or an older release's."""
    try:
        given = _stored(entry)
        typed: dict[str, Any] = {
            "status": Status(given["status"]),
            "exit_reason": given["exit_reason"] and ExitReason(given["exit_reason"]),
            "need": given["need"] and Need(given["need"]),
            "usage": Usage(**given["usage"]),
        }
        shown = {name: given[name] for name in _SUMMARY} | typed
        return RunSummary(run_id=entry.run_id, started_at=moment(entry.started_at), **shown)
    except (KeyError, TypeError, ValueError):
        return None


def has_moved(entry: IndexEntry) -> bool:
    """Whether the run has events that its record does not reflect, as an owner's routine ones."""
    return bool(_stored(entry).get("seq") != entry.last)


def prospects_of(entry: IndexEntry) -> tuple[str | None, bool]:
    """Return what keeps a halted run from being resumed with others, and whether a key has failed it."""
    given = _stored(entry)
    return given.get("obstacle", "damaged"), given.get("has_bad_key", False)


def _stored(entry: IndexEntry) -> dict[str, Any]:
    try:
        return dict(json.loads(entry.summary))
    except (TypeError, ValueError):
        return {}
