"""What a running task is waiting for, and since when."""

from collections.abc import Iterator, Sequence

from dalsegno.formatting import duration
from dalsegno.journal import events
from dalsegno.journal.entries import Entry
from dalsegno.journal.state import TaskState
from dalsegno.runtime.clock import current_clock
from dalsegno.timeline.items import TimelineItem


def running_items(task: TaskState, entries: Sequence[Entry]) -> Iterator[TimelineItem]:
    """`entries` are the task's, since the run last resumed, led by that resume."""
    calls = [call for each in task.conversations.values() for call in each.unanswered if not call.result]
    for call in calls:
        assert call.request
        asked_in = int(call.id.partition(".")[0])
        about = (
            e for e in reversed(entries) if e.seq == asked_in or getattr(e.event, "call", None) == call.id
        )
        yield _item(
            next(about, entries[0]), f"Waiting for {call.request.name}", arguments=call.request.arguments
        )
    if calls:
        return
    conversation = task.conversations.get(events.ROOT)
    is_models_turn = task.started and task.started.agent_role and not task.fallback_call
    if is_models_turn and not (conversation and conversation.answer):
        yield _item(entries[-1], "Waiting for the model")
    else:
        yield _item(entries[-1], "Running")


def _item(since: Entry, title: str, **details: str) -> TimelineItem:
    elapsed = duration(current_clock().now() - since.at.timestamp())
    return TimelineItem(since.seq, since.at, "running", title, f"{elapsed} so far", details=details)
