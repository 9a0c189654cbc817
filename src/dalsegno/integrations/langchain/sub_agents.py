"""Pass the status of an agent that a tool runs on to the agent that called the tool."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.outputs import LLMResult
from langchain_core.tracers.context import register_configure_hook

from dalsegno.integrations.langchain.transcript import Transcript, labelled
from dalsegno.models import Finish
from dalsegno.models.langchain_replies import reply_from_message

# The latest status of each agent's turn inside the running tool, by the id of its human message.
Statuses = dict[str | None, dict[str, bool]]
statuses_inside: ContextVar[Statuses | None] = ContextVar("dalsegno_langchain_statuses", default=None)


class ReplyWatch(BaseCallbackHandler):
    """Sees the replies that a tool gets from models, other than through the middleware."""

    run_inline = ignore_agent = ignore_chain = True
    is_cut_off = False

    def on_llm_end(self, response: LLMResult, **_: Any) -> None:
        for each in (each for choices in response.generations for each in choices):
            if isinstance(message := getattr(each, "message", None), AIMessage):
                self.is_cut_off |= reply_from_message(message).finish in (Finish.TRUNCATED, Finish.FILTERED)


reply_watch: ContextVar[ReplyWatch | None] = ContextVar("dalsegno_langchain_reply_watch", default=None)
register_configure_hook(reply_watch, inheritable=False)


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
