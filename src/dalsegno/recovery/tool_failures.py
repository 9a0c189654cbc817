"""What follows when a tool that a model called has failed for good."""

from typing import Literal

from dalsegno.failures import Category, Failure, Kind

Remedy = Literal["same_call", "same_tool", "any_tool"]
"""Whose later success makes a failed call good, so that it no longer degrades the output."""


def is_out_of_service(failure: Failure) -> bool:
    """Whether no other call would fare better. A tool with a side effect then stops its task."""
    return failure.category in (Category.SERVICE_UNAVAILABLE, Category.TRANSIENT)


def remedy_for(failure: Failure, *, is_read_only: bool) -> Remedy:
    """A lookup that the model got wrong may be put right with other arguments. Nothing else may."""
    is_mistake = is_read_only and failure.kind in (Kind.BAD_REQUEST, Kind.NOT_FOUND)
    return "same_tool" if is_mistake else "same_call"
