"""Keep what a guardrail blocked out of a recording. A note of the guardrail's verdict takes its place."""

from collections.abc import Sequence

from dalsegno.errors import ValidationError
from dalsegno.journal import events
from dalsegno.journal.entries import Entry
from dalsegno.journal.fold import apply
from dalsegno.journal.state import RunState

_NOTE = "[blocked by a guardrail] "
_VERDICT = "an output guardrail blocked it: "


def verdict_in(text: object) -> str | None:
    """Return the guardrail's message, if the text stands for one that it blocked."""
    return text.removeprefix(_NOTE) if isinstance(text, str) and text.startswith(_NOTE) else None


def blocked_texts(entries: Sequence[Entry]) -> dict[str, str]:
    """Return the note for each reply, result or edit that no guardrail passed.

    Raises:
        ValidationError: The inputs are what was blocked.
    """
    run, notes = RunState(entries[0].run_id), dict[str, str]()
    latest: dict[str, str] = {}  # by task, the text that its guardrails see next
    unstarted: set[str] = set()
    for entry in entries:
        apply(run, event := entry.event, entry.at.timestamp())
        problem = None
        match event:
            case events.ModelReplied(scope=events.ROOT) | events.ReviewDecided():
                latest[event.task] = event.text
            case events.CallFinished() | events.CallSettled() | events.CallVerified():
                if result := run.calls[event.call].result:
                    latest[event.task] = result.raw
            case events.TaskDrafted() if draft := run.tasks[event.task].draft:
                notes.pop(draft.raw, None)
            case events.TaskStarted():
                unstarted.discard(event.task)
            case events.TaskFailed() if event.error.startswith("Guardrail"):
                unstarted |= set() if run.tasks[event.task].started else {event.task}
                problem = event.failure.message
            case events.ModelTold() if event.failure and event.failure.message.startswith(_VERDICT):
                problem = event.failure.message
            case events.ReviewRequested(refused_by="guardrail"):
                problem = event.problem
        if problem and isinstance(event, events.TaskEvent) and latest.get(event.task):
            notes[latest[event.task]] = _NOTE + problem.removeprefix(_VERDICT)
    if unstarted:
        raise ValidationError(
            f"A guardrail blocked the input of task {min(unstarted)!r}, and a recording would reveal it. "
            "Export another run."
        )
    return notes
