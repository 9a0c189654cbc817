"""Turn what a tool returned into the journal's data, and that into what the graph takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from langchain_core.messages import BaseMessage, ToolCall, ToolMessage
from langgraph.prebuilt.tool_node import msg_content_output
from langgraph.types import Command

from dalsegno.integrations.langchain.packing import pack, unpack
from dalsegno.integrations.langchain.transcript import label
from dalsegno.journal.envelopes import opened
from dalsegno.workflows.external import as_data, storable


def answer(call: ToolCall, content: Any, status: str = "success") -> ToolMessage:
    return ToolMessage(content, tool_call_id=call["id"], name=call["name"], status=status)


def message_in(result: object, call_id: str | None) -> ToolMessage | None:
    """Find the answer to this call, which a tool may have put in a `Command` or a list."""
    if isinstance(result, Command):
        update = result.update
        return message_in(update.get("messages") if isinstance(update, Mapping) else update, call_id)
    if isinstance(result, list):
        return next(filter(None, (message_in(each, call_id) for each in reversed(result))), None)
    return result if isinstance(result, ToolMessage) and result.tool_call_id == call_id else None


def to_data(result: Any, returned: object, call: ToolCall, history: Sequence[BaseMessage]) -> Any:
    """Return the function's own result, beside the graph's if that can't be built from it."""
    is_for_the_graph = isinstance(returned, Command | ToolMessage) or not isinstance(result, ToolMessage)
    message = message_in(result, call["id"])
    own = as_data(message and message.content if is_for_the_graph else returned)
    is_plain = not is_for_the_graph and result.artifact is None and result.content == msg_content_output(own)
    if is_plain and not label(result):
        return storable(own)
    try:
        packed = pack(result, history)
    except RecursionError:  # it holds itself
        packed = pack(answer(call, message.content if message else own))
    return storable(own, {"call": call["id"], "packed": packed})


def from_data(data: Any, call: ToolCall, history: Sequence[BaseMessage]) -> Any:
    """Build the answer to `call`, whose id need not be that of the call that was made."""
    own, envelope = opened(data)
    if envelope is None:
        return answer(call, msg_content_output(own))
    result = unpack(envelope["packed"], history)
    if message := message_in(result, envelope["call"]):
        message.tool_call_id = call["id"] or ""
    return result


def add_label(result: Any, call: ToolCall, **entries: object) -> Any:
    if entries and (message := message_in(result, call["id"])):
        message.response_metadata["dalsegno"] = label(message) | entries
    return result
