"""Upgrade events from older journal formats.

Stored events are never rewritten. Each is brought up to the current format as it is read, one format at a
time, so a run that an older release began may hold events of several formats.
"""

import re
from collections.abc import Callable
from typing import Any

from dalsegno.journal.events import FORMAT

_Data = dict[str, Any]

_CANCELLED = r"Cancelled by (.+)\."  # format 1 has only this sentence to show for a cancel


def _from_format_1(type_name: str, data: _Data) -> tuple[str, _Data]:
    """Add what format 2 records: what makes a failed call good, what a guardrail holds, and who cancelled."""
    if type_name == "run_finished" and (cancel := re.fullmatch(_CANCELLED, data.get("cause") or "")):
        return type_name, {**data, "cancelled_by": cancel[1]}
    if type_name == "model_replied":
        return type_name, {**data, "is_held": True}
    if type_name == "task_failed":
        return type_name, {**data, "blocked": data["error"] == "GuardrailViolationError"}
    if type_name == "call_answered" and data["verdict"] == "failed":
        return type_name, {**data, "made_good_by": "same_tool" if data.get("idempotent") else "same_call"}
    return type_name, data


_STEPS: dict[int, Callable[[str, _Data], tuple[str, _Data]]] = {1: _from_format_1}


def upgraded(stored_format: int, type_name: str, data: _Data) -> tuple[str, _Data]:
    """Return an event's type and data as the current format would have stored them."""
    for older in range(stored_format, FORMAT):
        type_name, data = _STEPS[older](type_name, data)
    return type_name, data
