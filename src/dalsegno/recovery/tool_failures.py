"""What follows when a tool that a model called has failed for good."""

from collections.abc import Sequence
from typing import Literal

from dalsegno.failures import Category, Kind

Remedy = Literal["same_call", "same_tool", "any_tool"]
"""Whose later success makes a failed call good, so that it no longer degrades the output."""


def is_out_of_service(kinds: Sequence[Kind]) -> bool:
    """Whether no other call would fare better. A tool with a side effect then stops its task.

    Args:
        kinds: How the tool failed in the end, and then how each of its fallbacks did.
    """
    is_down = any(kind.category in (Category.SERVICE_UNAVAILABLE, Category.TRANSIENT) for kind in kinds)
    return is_down and kinds[-1].category is not Category.INVALID_INPUT


def remedy_for(kinds: Sequence[Kind], *, is_read_only: bool) -> Remedy:
    """A lookup that the model got wrong may be put right with other arguments. Nothing else may."""
    is_mistake = is_read_only and all(kind in (Kind.BAD_REQUEST, Kind.NOT_FOUND) for kind in kinds)
    return "same_tool" if is_mistake else "same_call"
