"""A run's entry in the index, which lets finished runs be listed without reading their journals."""

import json
from collections.abc import Sequence
from typing import Any

from dalsegno.journal import facts
from dalsegno.journal.codec import dumps, moment
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Heading, IndexEntry
from dalsegno.outputs import ExitReason, RunSummary, Status, Usage

_STATUS_AFTER: dict[type[facts.Fact], Status] = {
    facts.RunStarted: Status.RUNNING,
    facts.RunResumed: Status.RUNNING,
    facts.RollbackStarted: Status.RUNNING,
    facts.ResumeRequested: Status.WAITING,
    facts.RunParked: Status.WAITING,
    facts.RunInterrupted: Status.INTERRUPTED,
    facts.RunFinished: Status.FINISHED,
}


def heading_after(run: RunState, new: Sequence[facts.Fact]) -> Heading | None:
    """The heading once `new` is appended, or `None` if it stays as it is."""
    turning = [fact for fact in new if type(fact) in _STATUS_AFTER]
    if not turning:
        return None
    first, last = turning[0], turning[-1]
    start = first if isinstance(first, facts.RunStarted) else run.start
    summary: dict[str, Any] = {"pipeline": start.pipeline, "labels": start.labels}
    exit_reason = None
    if isinstance(last, facts.RunFinished):
        exit_reason = last.exit_reason.value
        summary |= {
            name: getattr(last, name) for name in ("degraded", "needs_human_review", "cause", "usage")
        }
        summary["rolled_back"] = run.rolled_back
    is_submitted = last is start and start.owner is None
    return Heading(Status.WAITING if is_submitted else _STATUS_AFTER[type(last)], exit_reason, dumps(summary))


def summary_of(entry: IndexEntry) -> RunSummary:
    """The run as last recorded, which is the whole truth only if it is finished."""
    heading = entry.heading
    fields = json.loads(heading.summary)
    return RunSummary(
        run_id=entry.run_id,
        status=Status(heading.status),
        started_at=moment(entry.started_at),
        exit_reason=ExitReason(heading.exit_reason) if heading.exit_reason else None,
        **fields | {"usage": Usage(**fields.get("usage", {}))},
    )
