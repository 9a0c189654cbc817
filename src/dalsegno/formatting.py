"""Text for people: counts, times, money, needs and stored text, in the command and the dashboard alike."""

import re

from dalsegno.outputs import Need, Usage

NEEDS = {
    Need.SETTLING: "outcome unknown",
    Need.REVIEW: "waiting for review",
    Need.ATTENTION: "escalated",
    Need.RESUME: "waiting for a resume",
    Need.WORKER: "queued",
}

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
    return f"${cost:,.2f}" if cost >= 1 or not cost else f"${cost:.4f}"


def tokens(usage: Usage) -> str:
    if usage.total_tokens is None:
        return "tokens unknown"
    return f"{usage.input_tokens:,} tokens in, {usage.output_tokens:,} out"


def tokens_and_cost(usage: Usage) -> str:
    return f"{tokens(usage)} · {'cost unknown' if usage.cost is None else dollars(usage.cost)}"


def spent(usage: Usage) -> str:
    calls = counted(usage.model_calls, "model call")
    return f"{calls} · {tokens_and_cost(usage)}" if usage.model_calls else "no model calls"
