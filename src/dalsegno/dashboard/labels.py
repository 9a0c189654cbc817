"""The dashboard's words for states and faults."""

from dalsegno.failures import Kind
from dalsegno.formatting import NEEDS

_STATES = {
    "user_exit_early": "stopped",
    "timeout": "timed out",
    **{f"needs-{need}": words for need, words in NEEDS.items()},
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


def filter(name: str, text: str) -> str:
    return f"{name.replace('_', ' ')}: {state(text) if name == 'state' else text}"


def fault(kind: str) -> str:
    """The likely cause of a kind of failure, as a short label."""
    return next((fault for fault, kinds in _FAULTS.items() if kind in kinds), "Severe fault")
