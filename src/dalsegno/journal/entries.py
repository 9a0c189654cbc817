"""Typed events with their number and time, for the code that shows, traces or announces a run."""

from dataclasses import MISSING, dataclass, fields
from datetime import datetime

from dalsegno.failures import Failure, Kind
from dalsegno.journal import events
from dalsegno.journal.codec import EventRow, decode_event, dumps, moment
from dalsegno.journal.log import not_found
from dalsegno.journal.store import Store
from dalsegno.outputs import Event
from dalsegno.validation import Validator

# Empty values for the required content fields, which a listener does not get.
_EMPTY_CONTENT = {
    name: {f.name: "" if f.type is str else {} for f in fields(cls) if f.metadata and f.default is MISSING}
    for name, cls in events.TYPES.items()
}


@dataclass(frozen=True, slots=True, repr=False)
class Entry:
    """One event of a run. It is not redacted.

    Attributes:
        type: The event's stored name.
        has_content: False for a listener's event, whose prompts, arguments and outputs are empty.
    """

    run_id: str
    seq: int
    at: datetime
    type: str
    event: events.JournalEvent
    has_content: bool = True

    @classmethod
    def from_public(cls, public: Event) -> "Entry":
        """Read the `Event` that a listener was given."""
        data = dumps(_EMPTY_CONTENT[public.type] | public.data)
        event = decode_event(public.run_id, EventRow(public.seq, 0, events.FORMAT, public.type, data))
        return cls(public.run_id, public.seq, public.at, public.type, event, has_content=False)


def read_entries(store: Store, run_id: str, after: int = 0) -> list[Entry]:
    """Read a run's events past number `after`. This blocks."""
    with Validator() as problems:
        problems.identifier("run_id", run_id)
    rows, last = store.read(run_id, after)
    if not last:
        raise not_found(store, run_id)
    return [Entry(run_id, row.seq, moment(row.at), row.type, decode_event(run_id, row)) for row in rows]


def is_workflow(event: events.RunStarted | events.RunResumed) -> bool:
    """An ensemble lists its tasks at each start and resume, and a workflow has none to list."""
    return not event.tasks


@dataclass(frozen=True)
class UnhandledFailure:
    """A failure that the run has not gone past, and so the likely reason for an error ending.

    Attributes:
        task: `None` if a workflow's function raised an exception of its own.
        error: The name of the exception's class.
        kind: `None` if a child raised an exception of its own, and the event has no content.
    """

    task: str | None
    error: str
    kind: Kind | None


def is_within(task: str | None, step: str) -> bool:
    """Whether the task is this step, or belongs to the child that this step runs."""
    return task is not None and f"{task}/".startswith(f"{step}/")


def unhandled_after(event: events.JournalEvent, before: UnhandledFailure | None) -> UnhandledFailure | None:
    """Fold one event into the run's latest unhandled failure."""
    match event:
        case events.TaskFailed(then="stop"):
            return UnhandledFailure(event.task, event.error, event.failure.kind)
        case events.StepFailed() if not (before and is_within(before.task, event.task)):
            kind = Failure.from_dict(event.error["failure"]).kind if event.error else None
            return UnhandledFailure(event.task, event.error.get("type", ""), kind)
        case events.RunRaised():
            return UnhandledFailure(None, "WorkflowError", event.failure.kind)
        case events.StepStarted() if before and any(is_within(before.task, step) for step in event.follows):
            return None
        case events.ChildReturned() if before and is_within(before.task, event.task):
            return None
        case events.RunReturned() | events.RunResumed() | events.RollbackStarted():
            return None
    return before
