"""The dashboard's words for states, faults, times and amounts."""

from dalsegno.failures import Kind
from dalsegno.outputs import Usage

_STATES = {
    "user_exit_early": "stopped",
    "timeout": "timed out",
    "needs-settling": "outcome unknown",
    "needs-review": "waiting for review",
    "needs-attention": "escalated",
    "needs-resume": "waiting for a resume",
    "needs-worker": "queued",
}

_FAULTS = {
    "Configuration": (Kind.AUTH, Kind.NOT_FOUND),
    "Out of quota": (Kind.QUOTA,),
    "Rate limit": (Kind.RATE_LIMIT,),
    "Outage": (Kind.OVERLOADED, Kind.CONNECTION, Kind.CONNECTION_LOST, Kind.TIMEOUT, Kind.UNAVAILABLE),
    "Bad request": (Kind.BAD_REQUEST, Kind.CONTEXT_OVERFLOW),
    "Refused content": (Kind.CONTENT_FILTER,),
    "Bad output": (Kind.MALFORMED_OUTPUT, Kind.TRUNCATED),
    "Bug": (Kind.UNEXPECTED,),
    "Outcome unknown": (Kind.OUTCOME_UNKNOWN,),
}


def state(name: str) -> str:
    return _STATES.get(name, name)


def fault(kind: str) -> str:
    """What a kind of failure points to."""
    return next((fault for fault, kinds in _FAULTS.items() if kind in kinds), "Severe fault")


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


def spent(usage: Usage) -> str:
    if not usage.model_calls:
        return "no model calls"
    cost = "cost unknown" if usage.cost is None else dollars(usage.cost)
    return f"{counted(usage.model_calls, 'model call')} · {tokens(usage)} · {cost}"
