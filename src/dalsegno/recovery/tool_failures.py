"""What follows when a tool that a model called has failed for good."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dalsegno.failures import Category, Kind

Remedy = Literal["same_call", "same_tool", "any_tool"]
"""Whose later success makes a failed call good, so that it no longer degrades the output."""


@dataclass(frozen=True)
class UnmetCall:
    """A failed call that the model was told of. It degrades the output until a success makes it good."""

    tool: str
    signature: str
    remedy: Remedy
    kinds: Sequence[Kind]

    def is_made_good_by(self, tool: str, signature: str, *, in_same_reply: bool) -> bool:
        """A different call of the same reply corrects nothing, since the model had not been told yet."""
        if self.remedy == "same_call" or in_same_reply:
            return signature == self.signature
        return self.remedy == "any_tool" or tool == self.tool


def still_unmet(
    unmet: Mapping[str, UnmetCall], tool: str, signature: str, same_reply: Container[str]
) -> dict[str, UnmetCall]:
    """Return the failed calls, by id, that a success of `tool` leaves unmet.

    Args:
        same_reply: The ids of the calls in the reply that the success belongs to.
    """
    return {
        call_id: call
        for call_id, call in unmet.items()
        if not call.is_made_good_by(tool, signature, in_same_reply=call_id in same_reply)
    }


def needs_operator(kinds: Iterable[Kind]) -> bool:
    """Whether one of these failures is a bad key or a spent quota, which only a person can fix."""
    return any(kind in (Kind.AUTH, Kind.QUOTA) for kind in kinds)


def remedy_for_mistake(mistake: str) -> Remedy:
    """A success of any tool makes an unknown tool good. Other mistakes need one of the same tool."""
    return "any_tool" if mistake == "unknown_tool" else "same_tool"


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
