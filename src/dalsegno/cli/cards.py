"""A review as the terminal shows it: what is asked, what led there, and what an edit changes."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.text import Text

from dalsegno.cli.endings import request_text
from dalsegno.cli.terminal import preview, styled
from dalsegno.journal.codec import as_text
from dalsegno.outputs import ReviewRequest
from dalsegno.redacted_runs import RedactedRun
from dalsegno.timeline.changes import Change

_LONGEST_BACKGROUND = 500


def review_panel(
    request: ReviewRequest, shown: RedactedRun, title: str, *, with_deadline: bool
) -> RenderableType:
    """Frame a request, which this redacts, with its task, the run's inputs and what the task has found."""
    question = request_text(shown.redacted(request), with_deadline=with_deadline)
    body = Group(question, *_background(shown, request.id))
    return Panel(body, title=styled(title), title_align="left", border_style="cyan")


def _background(shown: RedactedRun, request_id: str) -> Iterator[Text]:
    record = shown.review(request_id)
    lines = [("Task", record.task), ("Inputs", shown.inputs)]
    lines += [(f"Found by {finding.name}", finding.result) for finding in record.findings]
    for label, value in lines:
        if value:
            yield styled(f"{label}: {preview(as_text(value), _LONGEST_BACKGROUND)}", "dim")


def change_lines(changes: list[Change]) -> str:
    lines = (f"  {change.place}: {change.before} → {change.after}" for change in changes)
    return "\n".join(lines) or "  The edit changes nothing that is shown."
