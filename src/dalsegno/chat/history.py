"""A thread as people see it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from dalsegno.engine.turns import sent_by_user
from dalsegno.errors import RunNotFoundError
from dalsegno.files import File
from dalsegno.journal import threads, view
from dalsegno.journal.log import Journal
from dalsegno.journal.store import Store
from dalsegno.outputs import Effect, ExitReason, Status


@dataclass(frozen=True, kw_only=True)
class ChatMessage:
    """The user's message in a turn, or the assistant's. Both tell how the turn stands.

    Attributes:
        text: The assistant's is empty unless the turn has completed.
        effects: On the assistant's message, the side effects of the turn, also of one that failed.
    """

    role: Literal["user", "assistant"]
    text: str
    files: tuple[File, ...] = ()
    effects: list[Effect] = field(default_factory=list)
    run_id: str
    message_id: str
    status: Status
    exit_reason: ExitReason | None
    degraded: bool


def read_history(store: Store, thread_id: str) -> Iterator[ChatMessage]:
    for entry in threads.turns_of(store, thread_id):
        with suppress(RunNotFoundError):
            journal = Journal.load(store, entry.run_id)
            if journal.state.start.is_turn:
                yield from _messages(journal)


def _messages(journal: Journal) -> Iterator[ChatMessage]:
    output = view.whole_output(journal.state, is_owned=journal.is_owned())
    message = partial(
        ChatMessage,
        run_id=output.run_id,
        message_id=output.labels["message_id"],
        status=output.status,
        exit_reason=output.exit_reason,
        degraded=output.degraded,
    )
    text, files = sent_by_user(journal)
    yield message(role="user", text=text, files=files)
    replies = [each.raw for each in output.completed_outputs]
    yield message(role="assistant", text="".join(replies), effects=output.effects)
