"""Build a run's index record, which lets runs be found and counted without reading their journals."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import fields

from dalsegno.journal import counters, events, view
from dalsegno.journal.codec import dumps, moment
from dalsegno.journal.fold import apply, undo_id
from dalsegno.journal.state import RunState, TaskState
from dalsegno.journal.store import IndexEntry, IndexRecord
from dalsegno.outputs import EnsembleOutput, ExitReason, Need, RunSummary, Status, Usage

ASKING = "asking"  # it has an open review
DUE = "due"  # a worker should take it
SPENT = "spent"  # it is complete or rolled back, so it can't go on
TURN = "turn"  # of a chat

_BY_PEOPLE = events.ReviewRequested | events.ReviewDecided | events.ReviewExpired | events.CallSettled
_ORDINARY = events.TaskEvent | events.TimeRead | events.RunReturned | events.RunRaised | events.WorkLeftUndone
_SUMMARY = [field.name for field in fields(RunSummary) if field.name not in ("run_id", "started_at")]


def record_after(run: RunState, new: Sequence[events.JournalEvent], now: float) -> IndexRecord | None:
    """Return the record after `new` is appended, or `None` to skip the work for an owner's routine events."""
    if run.owner and all(isinstance(e, _ORDINARY) and not isinstance(e, _BY_PEOPLE) for e in new):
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
    after.finished_calls, after.gates, after.steps = (
        dict(run.finished_calls),
        dict(run.gates),
        dict(run.steps),
    )
    if not all(isinstance(event, _BY_PEOPLE) for event in new):  # an ending withdraws the open reviews
        after.gates = {request_id: copy(gate) for request_id, gate in run.gates.items()}
    for name in {event.task for event in new if isinstance(event, _BY_PEOPLE)}:
        task = after.tasks[name] = deepcopy(after.tasks[name])
        after.calls |= {call.id: call for call in task.calls}
        after.gates |= {gate.request.id: gate for gate in task.gates.values()}
    return after


def _changes_one_task_at_most(event: events.JournalEvent) -> bool:
    if isinstance(event, events.RunResumed):
        return not event.kept
    if isinstance(event, events.CallSettled):  # an undo's call belongs to no task
        return not event.call.startswith(undo_id(""))
    return isinstance(event, _BY_PEOPLE) or not isinstance(event, _ORDINARY)


def record_of(run: RunState, *, is_owned: bool, now: float) -> IndexRecord:
    output = view.without_outputs(run, is_owned=is_owned, now=now)
    need = need_of(output)
    flags = {
        ASKING: output.pending_reviews,
        TURN: run.start.is_turn,
        DUE: not is_owned and run.is_due(now),
        SPENT: run.ending
        and output.exit_reason is (ExitReason.USER_EXIT_EARLY if run.rolled_back else ExitReason.COMPLETED),
    }
    found_by = tags(
        status=output.status,
        exit_reason=output.exit_reason,
        need=need,
        labels=output.labels,
        pipeline=output.pipeline,
        degraded=output.degraded,
    )
    deadlines = [gate.request.deadline for gate in view.open_gates(run, now)]
    return IndexRecord(
        summary=dumps({name: getattr(output, name) for name in _SUMMARY}),
        tags=[*found_by, *(flag for flag, holds in flags.items() if holds)],
        counters=counters.of_run(run, output, need),
        owner=run.owner if is_owned else None,
        lapses_at=min((deadline for deadline in deadlines if deadline is not None), default=None),
    )


def need_of(run: EnsembleOutput) -> Need | None:
    needs = {
        Need.SETTLING: run.unsettled_calls and run.needs_human_review,  # or its `verify` will settle it
        Need.REVIEW: run.pending_reviews,
        Need.ATTENTION: run.needs_human_review,
        Need.RESUME: run.status is Status.INTERRUPTED,
        Need.WORKER: run.status is Status.WAITING,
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


def _digest(value: object) -> str:
    """Hash users' text for a tag, since database keys limit the length and the characters."""
    return hashlib.blake2b(dumps(value).encode(), digest_size=10).hexdigest()


def summary_of(entry: IndexEntry) -> RunSummary | None:
    """Return the entry's summary, or `None` if it is empty or damaged."""
    try:
        given = json.loads(entry.summary)
        typed = {
            "status": Status(given["status"]),
            "exit_reason": given["exit_reason"] and ExitReason(given["exit_reason"]),
            "usage": Usage(**given["usage"]),
        }
        return RunSummary(run_id=entry.run_id, started_at=moment(entry.started_at), **given | typed)
    except (KeyError, TypeError, ValueError):
        return None
