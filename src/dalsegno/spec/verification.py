"""The results that a tool's `verify` function may return."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Done:
    """The call took effect. `result` is what the tool would have returned."""

    result: Any = None


@dataclass(frozen=True)
class NotDone:
    """The call has not taken effect."""
