"""Translate between a LangChain agent's messages and the checks that every reply has to pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from langchain_core.tools import BaseTool
from pydantic_core import PydanticSerializationError, to_json

from dalsegno.engine.prompts import LOOP_WARNING
from dalsegno.failures import Kind
from dalsegno.integrations.langchain.transcript import label, labelled
from dalsegno.models import Finish, Message, Reply, Request, ToolCall, ToolSchema
from dalsegno.models import langchain_clients as clients
from dalsegno.models.checks import CheckedReply, check_model_reply
from dalsegno.models.corrections import NO_ANSWER
from dalsegno.models.langchain_replies import as_json, with_text
from dalsegno.models.surrogates import clean_data

_MEDIA = {"image", "audio", "video", "file"}


def check_message(
    message: AIMessage, reply: Reply, request: Request, *, is_retry: bool
) -> tuple[AIMessage, CheckedReply]:
    """Check the reply that was read from `message`, and return that with its thinking moved to its label."""
    checked = check_model_reply(reply, request, is_retry=is_retry)
    if checked.reply.text != reply.text:
        content = with_text(message.content, checked.reply.text)
        message = labelled(message.model_copy(update={"content": content}), reasoning=checked.reply.reasoning)
    is_malformed = checked.failure is not None and checked.failure.kind is Kind.MALFORMED_OUTPUT
    is_textless = is_malformed and reply.finish is Finish.COMPLETE and not checked.reply.text.strip()
    if is_textless and any(block["type"] in _MEDIA for block in message.content_blocks):
        return message, replace(checked, failure=None, correction=None)
    return message, checked


def messages_to_send(
    history: Sequence[AnyMessage], correction: str | None, *, loop_warning: bool
) -> list[AnyMessage]:
    """Return the history as the model is sent it, with this attempt's warning and correction at the end.

    Both stay out of the agent's state, but are sent again before the reply that they led to, since the
    signature of that reply's thinking covers them.
    """
    messages: list[AnyMessage] = []

    def add(correction: str | None, loop_warning: bool) -> None:
        if loop_warning and messages and isinstance(messages[-1], ToolMessage):
            messages[-1] = _with_loop_warning(messages[-1])
        if correction:  # some providers refuse a user's message after a tool's, or two in a row
            messages.extend([AIMessage(NO_ANSWER), HumanMessage(correction)])

    for message in history:
        entries = label(message)
        if "correction" in entries or "loop_warning" in entries:
            add(entries.get("correction"), entries.get("loop_warning", False))
        messages.append(message)
    add(correction, loop_warning)
    try:
        to_json([(each.content, vars(each).get("tool_calls")) for each in messages], fallback=id)
    except PydanticSerializationError:
        return [*map(_without_surrogates, messages)]
    return messages


def format_specs(request: ModelRequest[Any]) -> list[Any]:
    """Return LangChain's description of each type that `response_format` allows."""
    match request.response_format:
        case AutoStrategy(schema=schema):
            return ToolStrategy(schema).schema_specs
        case ToolStrategy(schema_specs=specs):
            return specs
        case ProviderStrategy(schema_spec=spec):
            return [spec]
    return []


def _with_loop_warning(result: ToolMessage) -> ToolMessage:
    content, block = result.content, {"type": "text", "text": LOOP_WARNING}
    warned = f"{content}\n\n{LOOP_WARNING}" if isinstance(content, str) else [*content, block]
    return result.model_copy(update={"content": warned})


def _without_surrogates(message: AnyMessage) -> AnyMessage:
    fields = {name: getattr(message, name) for name in ("content", "tool_calls") if hasattr(message, name)}
    cleaned = clean_data(fields)
    return message if cleaned == fields else message.model_copy(update=cleaned)


def as_request(request: ModelRequest[Any]) -> Request:
    """Describe the request for the checks and the journal: its messages, its tools and its limits."""
    specs = format_specs(request)
    is_typed_text = specs and not isinstance(request.response_format, ToolStrategy)
    return Request(
        system=str(request.system_message.text) if request.system_message else "",
        messages=tuple(map(_as_message, request.messages)),
        tools=tuple(_tools(request)),
        output_schema=specs[0].json_schema if is_typed_text else None,
        settings=clients.settings_of(request.model, request.model_settings),
    )


def _as_message(message: AnyMessage) -> Message:
    text = message.content if isinstance(message.content, str) else str(message.text)
    fields = vars(message)  # `isinstance` and a missing attribute are slow on pydantic's models
    if "tool_call_id" in fields:
        return Message(
            "tool", text, tool_call_id=fields["tool_call_id"], is_error=fields["status"] == "error"
        )
    if "tool_calls" not in fields:
        return Message("user", text)
    calls = (ToolCall(each["id"] or "", each["name"], as_json(each["args"])) for each in fields["tool_calls"])
    return Message("assistant", text, tuple(calls))


def _tools(request: ModelRequest[Any]) -> Iterator[ToolSchema]:
    for tool in request.tools:
        if isinstance(tool, BaseTool):
            yield ToolSchema(tool.name, tool.description, {})
        elif (spec := tool.get("function", tool)).get("name"):
            yield ToolSchema(spec["name"], spec.get("description") or "", {})
