"""Pass the status of an agent that a tool runs on to the agent that called the tool."""

from __future__ import annotations

from contextvars import ContextVar

from langchain_core.messages import AIMessage, BaseMessage

from dalsegno.integrations.langchain.transcript import Transcript, labelled

# The latest status of each agent's turn inside the running tool, by the id of its human message.
Statuses = dict[str | None, dict[str, bool]]
statuses_inside: ContextVar[Statuses | None] = ContextVar("dalsegno_langchain_statuses", default=None)


def with_status(message: BaseMessage, transcript: Transcript) -> BaseMessage:
    """Label a reply, and tell the tool that its agent is inside."""
    if not isinstance(message, AIMessage):
        return message
    status = {"degraded": transcript.is_degraded, "needs_human_review": transcript.needs_human_review}
    if (statuses := statuses_inside.get()) is not None:
        statuses[transcript.request_id] = status
    return labelled(message, **status)


def inherited(statuses: Statuses) -> dict[str, bool]:
    """Return the label for the tool's result."""
    return {name: True for status in [*statuses.values()] for name, is_set in status.items() if is_set}
