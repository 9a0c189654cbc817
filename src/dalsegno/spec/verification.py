"""The results that a tool's `verify` function may return."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Done:
    """A `verify` function's answer that the call took effect, with the `result` that it would have had."""

    result: Any = None


@dataclass(frozen=True)
class NotDone:
    """A `verify` function's answer that the call has not taken effect."""
