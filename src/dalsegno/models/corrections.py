"""Add a correction to a conversation, for the attempt after a reply that was no answer.

The rejected reply is not shown to the model, which would tend to copy it.
"""

from dataclasses import replace
from typing import Any

from dalsegno.models.base import Message

NO_ANSWER = "(no answer)"  # replaces the rejected reply

_KEY = "dalsegno_correction"


def corrected(messages: tuple[Message, ...], correction: str) -> tuple[Message, ...]:
    """Some providers refuse a user's message straight after a tool's, so a turn is put between them."""
    between = [Message("assistant", NO_ANSWER)] if messages[-1].role == "tool" else []
    return (*messages, *between, Message("user", correction))


def remember_correction(
    provider_data: dict[str, Any] | None, correction: str | None
) -> dict[str, Any] | None:
    """Keep a correction with the thinking that followed it, whose signature covers the history before it."""
    return {**provider_data, _KEY: correction} if provider_data and correction else provider_data


def without_correction(message: Message) -> Message:
    data = message.provider_data
    if not (data and _KEY in data):
        return message
    return replace(message, provider_data={name: each for name, each in data.items() if name != _KEY})


def restore_corrections(messages: tuple[Message, ...]) -> tuple[Message, ...]:
    """Put each remembered correction back before the reply that it led to."""
    marked = [
        n for n, message in enumerate(messages) if message.provider_data and _KEY in message.provider_data
    ]
    for n in reversed(marked):
        data = dict(messages[n].provider_data or {})
        before = corrected(messages[:n], data.pop(_KEY))
        messages = (*before, replace(messages[n], provider_data=data), *messages[n + 1 :])
    return messages
