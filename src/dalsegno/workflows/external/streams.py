"""Keep a retry from doubling the text that the reader of a stream already has."""

from __future__ import annotations

from collections.abc import Callable

from dalsegno.errors import AgentExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.models.thinking import ThinkingFilter


class DeliveredText:
    """One request's text, over all its attempts. No framework can take text back, so a retry must repeat it.

    Attributes:
        text: What the reader has been given.
    """

    def __init__(self) -> None:
        self.text = ""
        self._failure: Failure | None = None

    def follow(self) -> Callable[[str], str]:
        """Begin an attempt. The function takes each of its pieces, and returns what is new to the reader."""
        thinking, due, unsent = ThinkingFilter(), self.text, ""

        def take(piece: str) -> str:
            nonlocal due, unsent
            unsent += thinking.add(piece)
            if not unsent.startswith(due) or (unsent.isspace() and not self.text):
                return ""
            new, due, unsent = unsent[len(due) :], "", ""
            self.text += new
            return new

        return take

    def note_failure(self, failure: Failure | None) -> None:
        if self.text:
            self._failure = self._failure or failure

    def rest_of(self, text: str, agent: str) -> str:
        """Return what remains of the recorded reply's text. Raises if that does not go on from here."""
        if not text.startswith(self.text):
            raise diverged(self._failure, agent)
        return text[len(self.text) :]


def diverged(failure: Failure | None, agent: str) -> AgentExecutionError:
    """`failure` is that of the attempt whose text was delivered, unless the checks rejected it."""
    failure = failure or Failure(Kind.MALFORMED_OUTPUT, "The streamed text was no answer.")
    problem = f"A reply failed after some of its text was streamed, and the next began otherwise: {failure}"
    error = AgentExecutionError(failure, problem, "Discard that text, since the new reply is recorded whole")
    error.task_name = error.agent_role = agent
    return error
