"""A timeline's item on one line, for live progress and for the tree of `show`."""

from rich.text import Text

from dalsegno.cli.terminal import preview, styled
from dalsegno.formatting import tokens_and_cost
from dalsegno.timeline.items import TimelineItem, Tone

STYLES: dict[Tone, str] = {
    "good": "green",
    "warn": "yellow",
    "bad": "red",
    "person": "cyan",
    "plain": "dim",
    "running": "cyan",
}

_MARKS: dict[Tone, str] = {"good": "✓", "warn": "!", "bad": "✗", "person": "»", "plain": "·", "running": "…"}


def item_line(item: TimelineItem, *, in_full: bool = False) -> Text:
    text = styled(f"{_MARKS[item.tone]} {item.title}", "" if item.tone == "good" else STYLES[item.tone])
    if item.note and item.tone == "bad":
        text += styled(f" → {item.note}", "yellow")
    elif item.note:
        text += styled(f"  {item.note}", "dim")
    if item.usage:
        text += styled(f" · {tokens_and_cost(item.usage)}", "dim")
    if item.message:
        text += styled(f"  {item.message if in_full else preview(item.message)}", "dim")
    return text
