"""Choose the messages of a request, and shrink them when no model can fit them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from dalsegno.journal.state import Conversation, clipped
from dalsegno.models import Message
from dalsegno.models.corrections import restore_corrections

SHORTEST_CLIP = 400  # characters


@dataclass(frozen=True)
class EarlierTurns:
    """The messages of each turn of a chat before this one, oldest first.

    Attributes:
        turns: Those that may be sent.
        left_out: How many others there are. They were deleted, or the model has shown that they do not fit.
        note: JSON data from which `turns.as_noted` finds the same messages again.
        keys_in_doubt: By signature, the idempotency keys of their calls that may have taken effect.
    """

    turns: Sequence[tuple[Message, ...]] = ()
    left_out: int = 0
    note: dict[str, Any] | None = None
    keys_in_doubt: Mapping[str, str] = field(default_factory=dict)


class ContextWindow:
    """The earlier turns that still fit, and then the task's own messages.

    Attributes:
        clipped_to: The length that this window has cut tool results to, if it has.
        dropped_turns: How many earlier turns the model does not see.
    """

    def __init__(self, earlier: EarlierTurns, own: tuple[Message, ...], conversation: Conversation) -> None:
        self.clipped_to: int | None = None
        self.dropped_turns = max(conversation.dropped_turns, earlier.left_out)
        self._turns = earlier.turns[self.dropped_turns - earlier.left_out :]
        self._own, self._limit = own, conversation.clipped_to

    @property
    def messages(self) -> tuple[Message, ...]:
        earlier = [*chain.from_iterable(self._turns)]
        earlier = clipped(earlier, self._limit) if self._limit else earlier
        own = clipped([*self._own], self.clipped_to) if self.clipped_to else self._own
        return restore_corrections((*earlier, *own))

    def shrink(self) -> bool:
        """Clip the largest tool results, or else drop the older half of the turns. Return whether it could.

        Where turns are left to drop, results are clipped only while they are a good part of the text.
        """
        messages = self.messages
        results = [len(message.text) for message in messages if message.role == "tool"]
        is_worth_it = not self._turns or sum(results) * 4 > sum(len(message.text) for message in messages)
        if is_worth_it and max(results, default=0) > SHORTEST_CLIP:
            self.shrink_to(max(max(results) // 4, SHORTEST_CLIP), self.dropped_turns)
            return True
        count = (len(self._turns) + 1) // 2
        self.shrink_to(self.clipped_to, self.dropped_turns + count)
        return count > 0

    def shrink_to(self, clipped_to: int | None, dropped_turns: int) -> None:
        count = max(dropped_turns - self.dropped_turns, 0)
        self._turns, self.dropped_turns = self._turns[count:], self.dropped_turns + count
        self.clipped_to, self._limit = clipped_to, clipped_to or self._limit
