"""A conversation in one provider's format. It is written once, and each request adds only the new turns."""

from collections.abc import Callable, Iterable
from typing import Any

from dalsegno.models.base import Message, Request
from dalsegno.models.history import Mender
from dalsegno.models.transport import encode

Turn = dict[str, Any]


class Transcript:
    """The `turns` of a request, and each of them `encoded`.

    Args:
        write: Makes turns of the messages that come next.
        opening: Turns that stand for no message.
    """

    def __init__(
        self, mender: Mender, write: Callable[[list[Message]], Iterable[Turn]], opening: Iterable[Turn] = ()
    ) -> None:
        self.turns = list(opening)
        self.encoded = [*map(encode, self.turns)]
        self._mender, self._write = mender, write
        self._messages: tuple[Message, ...] = ()

    def leads_to(self, messages: tuple[Message, ...]) -> bool:
        """Only an assistant's message leaves the turn before it as it was."""
        known = len(self._messages)
        return messages[:known] == self._messages and all(m.role == "assistant" for m in messages[known:][:1])

    def extend_to(self, messages: tuple[Message, ...]) -> None:
        turns = list(self._write(self._mender.mend(messages[len(self._messages) :])))
        self.encoded += [*map(encode, turns)]
        self.turns += turns
        self._messages = messages


def transcript_of(
    request: Request, writer: object, basis: object, begin: Callable[[], Transcript]
) -> Transcript:
    """The writer's transcript of the request: the last one, if that can go on, or else one begun anew.

    Args:
        basis: All that the turns depend on, other than the messages.
    """
    had_basis, transcript = request.memo.pop(writer, (None, None))  # so that one that fails is not kept
    if not (
        isinstance(transcript, Transcript) and had_basis == basis and transcript.leads_to(request.messages)
    ):
        transcript = begin()
    transcript.extend_to(request.messages)
    request.memo[writer] = basis, transcript
    return transcript
