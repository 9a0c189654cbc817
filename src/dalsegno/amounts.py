"""Counts, times, tokens and money in words, for the command and the dashboard alike."""

from dalsegno.outputs import Usage


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def length(seconds: float) -> str:
    """Rounded down, so that nobody counts on time that they don't have."""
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
