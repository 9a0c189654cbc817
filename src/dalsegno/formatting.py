"""Text for people: counts, times, money, needs and stored text, in the command and the dashboard alike."""

import math
import re
from datetime import datetime

from dalsegno.outputs import ExitReason, Need, Selection, Stats, Status, Usage

NEEDS = {
    Need.SETTLING: "outcome unknown",
    Need.REVIEW: "waiting for review",
    Need.ATTENTION: "escalated",
    Need.RESUME: "waiting for a resume",
    Need.WORKER: "queued",
}

MODEL_IS_TOLD = "The model is told this, and may repeat it to a customer."
RESTART = (
    "A key was refused or out of quota. A worker reads its keys once, so restart any that began before "
    "the key changed."
)

# Control characters but tab and newline, the overrides of writing direction, and lone surrogates.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: str) -> str:
    """Escape the characters that could control a terminal or deceive a reader."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """Format a duration. It is rounded down, so that the time left is never overstated."""
    for unit, size in ("days", 86_400), ("h", 3_600), ("min", 60):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds // 1:.0f} s" if seconds >= 10 else f"{max(0, seconds):.1f} s"


def dollars(cost: float) -> str:
    """Format a cost with at least two significant digits, so that a tiny one never reads as nothing."""
    if not 0 < cost < 1:
        return f"${cost:,.2f}"
    return f"${cost:.{max(4, 1 - math.floor(math.log10(cost)))}f}"


def tokens(usage: Usage) -> str:
    if usage.total_tokens is None:
        return "tokens unknown"
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"


def tokens_and_cost(usage: Usage) -> str:
    return f"{tokens(usage)} · {'cost unknown' if usage.cost is None else dollars(usage.cost)}"


def spent(usage: Usage) -> str:
    calls = counted(usage.model_calls, "model call")
    return f"{calls} · {tokens_and_cost(usage)}" if usage.model_calls else "no model calls"


def total_spent(stats: Stats) -> str:
    """Format what some runs spent. A sum that leaves out an unknown figure says so."""
    usage, known = stats.usage, stats.known_usage
    if not known.model_calls:
        return spent(known)
    counts = tokens(known) if usage.total_tokens is not None else f"at least {tokens(known)}"
    cost = dollars(known.cost or 0)
    if usage.cost is None:
        cost = f"at least {cost}" if known.cost else "cost unknown"
    return f"{counted(known.model_calls, 'model call')} · {counts} · {cost}"


def progress(stats: Stats) -> str:
    """Format how far a batch has got with the runs that it has begun."""
    completed = stats.by_exit_reason.get(ExitReason.COMPLETED, 0)
    ended = stats.by_status.get(Status.FINISHED, 0)
    return (
        f"{completed:,} of {counted(stats.runs, 'run')} completed, {ended - completed:,} ended otherwise, "
        f"{stats.runs - ended:,} unfinished"
    )


def left_out_text(selection: Selection) -> str:
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in selection.left_out.items())
    return f"Left out: {reasons}." if reasons else ""


def local_time(moment: datetime) -> str:
    return f"{moment.astimezone():%Y-%m-%d %H:%M:%S}"
