"""Translate between a LangChain agent's messages and the checks that every reply has to pass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from langchain.agents.middleware import ModelRequest
from langchain.agents.structured_output import AutoStrategy, ProviderStrategy, ToolStrategy
from langchain_core.messages import AIMessage
from langchain_core.tools import BaseTool

from dalsegno.failures import Kind
from dalsegno.integrations.langchain.history import History
from dalsegno.integrations.langchain.transcript import labelled
from dalsegno.models import Finish, Reply, Request, ToolSchema
from dalsegno.models import langchain_clients as clients
from dalsegno.models.checks import CheckedReply, check_model_reply
from dalsegno.models.langchain_replies import with_text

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


def as_request(request: ModelRequest[Any], model: object, history: History) -> Request:
    """Describe the request for the checks and the journal: its messages, its tools and its limits."""
    specs = format_specs(request)
    is_typed_text = specs and not isinstance(request.response_format, ToolStrategy)
    return Request(
        system=str(request.system_message.text) if request.system_message else "",
        messages=history.view(),
        tools=tuple(_tools(request)),
        output_schema=specs[0].json_schema if is_typed_text else None,
        settings=clients.settings_of(model, request.model_settings),
    )


def _tools(request: ModelRequest[Any]) -> Iterator[ToolSchema]:
    for tool in request.tools:
        if isinstance(tool, BaseTool):
            yield ToolSchema(tool.name, tool.description, {})
        elif (spec := tool.get("function", tool)).get("name"):
            yield ToolSchema(spec["name"], spec.get("description") or "", {})
