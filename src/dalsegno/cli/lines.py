"""A step in one line, for live progress and for the tree of `show`."""

from rich.text import Text

from dalsegno.cli.terminal import preview, styled
from dalsegno.formatting import tokens_and_cost
from dalsegno.timeline import Step, Tone

STYLES: dict[Tone, str] = {"good": "green", "warn": "yellow", "bad": "red", "person": "cyan", "plain": "dim"}

_MARKS: dict[Tone, str] = {"good": "✓", "warn": "!", "bad": "✗", "person": "»", "plain": "·"}


def line(step: Step, *, in_full: bool = False) -> Text | None:
    """`None` for a step that is not worth a line, since the next one says as much."""
    if step.event.type in ("task_started", "call_started"):
        return None
    text = styled(f"{_MARKS[step.tone]} {step.title}", "" if step.tone == "good" else STYLES[step.tone])
    if step.note and step.tone == "bad":
        text += styled(f" → {step.note}", "yellow")
    elif step.note:
        text += styled(f"  {step.note}", "dim")
    if step.usage:
        text += styled(f" · {tokens_and_cost(step.usage)}", "dim")
    if step.message:
        text += styled(f"  {step.message if in_full else preview(step.message)}", "dim")
    return text
