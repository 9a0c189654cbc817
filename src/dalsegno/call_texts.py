"""Format tool calls for a message."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

_SHOWN = 10


def call_text(tool_name: str, arguments: Mapping[str, Any], width: float = math.inf) -> str:
    """Format a call as Python would write it, with its arguments cut to `width` characters."""
    text = ", ".join(f"{name}={value!r}" for name, value in arguments.items())
    return f"{tool_name}({text if len(text) <= width else text[: int(width) - 1] + '…'})"


def calls_text(calls: Sequence[object], tool_names: Sequence[str]) -> str:
    """Format calls on one line. Past ten, the rest are counted by tool."""
    rest = (f"{count} more of {name}" for name, count in Counter(tool_names[_SHOWN:]).items())
    return ", ".join([*map(str, calls[:_SHOWN]), *rest])


def inside_lines(done: Sequence[str], begun: Sequence[str]) -> list[str]:
    """Say what is known of the calls inside an unsettled one."""
    return [
        f"Calls inside it that {what}: {calls_text(calls, [call.partition('(')[0] for call in calls])}."
        for what, calls in (("took effect", done), ("may have taken effect", begun))
        if calls
    ]
