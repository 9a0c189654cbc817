"""Find the mistakes in a reply that the graph would mishandle, and send them back to the model."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from functools import lru_cache
from operator import attrgetter
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.messages import AIMessage, BaseMessage, ToolCall, ToolMessage
from langchain_core.tools import BaseTool

from dalsegno.engine import prompts
from dalsegno.integrations.langchain.replies import format_specs
from dalsegno.integrations.langchain.streams import mark_as_shown
from dalsegno.integrations.langchain.transcript import (
    FORMAT_MISTAKE,
    error_message,
    labelled,
    mistake_message,
)
from dalsegno.models.history import with_distinct_ids
from dalsegno.models.langchain_replies import as_json, calls_in
from dalsegno.models.surrogates import clean_json
from dalsegno.spec.arguments import load_arguments, read_arguments
from dalsegno.spec.langchain_tools import check_arguments, parameters_of
from dalsegno.spec.type_codecs import SchemaError, TypeCodec

_codec = lru_cache(maxsize=64)(TypeCodec)
_ANSWER_IN_TEXT = "That is not a tool. Give the answer as your reply's text, in the response format."
_SIBLING_IS_INVALID = "Not run, because another call of this turn was invalid. Make it again."


def sent_back(
    reply: AIMessage, response: ModelResponse[Any], history: Sequence[BaseMessage], request: ModelRequest[Any]
) -> tuple[AIMessage, list[ToolMessage]]:
    """Return the reply with well-formed calls and ids. If it has a mistake, also answer each of its calls."""
    reply, mistakes = _mistakes(_with_own_id(reply, history), response, request)
    return reply, [_send_back(call, mistakes, request) for call in reply.tool_calls if mistakes]


def _with_own_id(reply: AIMessage, history: Sequence[BaseMessage]) -> AIMessage:
    """The graph replaces a message whose id it knows, so a loop of those would never be seen."""
    if reply.id is None or reply.id not in map(attrgetter("id"), history):
        return reply
    reply = reply.model_copy(update={"id": str(uuid.uuid4())})
    mark_as_shown(reply)
    return reply


def _mistakes(
    reply: AIMessage, response: ModelResponse[Any], request: ModelRequest[Any]
) -> tuple[AIMessage, dict[str | None, str]]:
    """Return the reply with well-formed calls, and what is wrong with those that the graph would mishandle.

    The graph takes a reply with only unparsable calls for an answer, corrects a structured output without
    end, passes a tool `true` for a number, fails on the result of a call that has no id, and gives the error
    of a `return_direct` tool to the user. It handles the other mistakes itself.
    """
    tools = _tools_of(request)
    calls: list[ToolCall] = []
    mistakes: dict[str | None, str] = {}
    for call in with_distinct_ids(calls_in(reply), keep_duplicates=False):
        try:
            arguments = _read(call.arguments, tools.get(call.name))
        except SchemaError as error:
            mistakes[call.id], arguments = (
                prompts.invalid_arguments(error),
                {"invalid_arguments": call.arguments},
            )
        calls.append(ToolCall(id=call.id, name=call.name or "unnamed", args=arguments, type="tool_call"))
    if request.response_format:
        mistakes = _format_mistakes(calls, response, request) | mistakes
    return reply if calls == reply.tool_calls else _with_calls(reply, calls), mistakes


def _with_calls(reply: AIMessage, calls: list[ToolCall]) -> AIMessage:
    """An integration sends back the copies of the calls in the content, so those have to change too."""
    due = {call["id"]: call for call in calls}

    def mended(block: Any) -> Any:
        match block:
            case {"type": "function_call", "call_id": call_id}:
                return (call := due.pop(call_id, None)) and {**block, "arguments": as_json(call["args"])}
            case {"type": "tool_use", "id": call_id}:
                return (call := due.pop(call_id, None)) and {**block, "input": call["args"]}
            case {"type": "tool_call" | "invalid_tool_call", "id": call_id}:
                return (call := due.pop(call_id, None)) and {**block, **call}
        return block

    content = reply.content if isinstance(reply.content, str) else [*filter(None, map(mended, reply.content))]
    extras = {name: value for name, value in reply.additional_kwargs.items() if name != "tool_calls"}
    fields = {"content": content, "tool_calls": calls, "invalid_tool_calls": [], "additional_kwargs": extras}
    return reply.model_copy(update=fields)


def _read(text: str, tool: BaseTool | None) -> dict[str, Any]:
    schema = parameters_of(tool) if tool else {}
    arguments = read_arguments(load_arguments(clean_json(text)), schema)
    if tool and tool.return_direct:
        check_arguments(tool, arguments)
    return arguments


def _format_mistakes(
    calls: Sequence[ToolCall], response: ModelResponse[Any], request: ModelRequest[Any]
) -> dict[str | None, str]:
    """Say what is wrong with each call that gives the `response_format`."""
    specs = {spec.name: spec for spec in format_specs(request)}
    answers = [call for call in calls if call["name"] in specs]
    if response.structured_response is None:  # the graph would leave a call that it has not read unanswered
        said: dict[str | None, str] = {
            each.tool_call_id: str(each.text) for each in response.result if isinstance(each, ToolMessage)
        }
        return {**{call["id"]: _ANSWER_IN_TEXT for call in answers}, **said}
    problems = ((call["id"], unknown_keys(specs[call["name"]], as_json(call["args"]))) for call in answers)
    return {call_id: problem for call_id, problem in problems if problem}


def unknown_keys(spec: Any, text: str) -> str | None:
    try:
        if spec.schema_kind != "json_schema":  # for which LangChain drops no key
            _codec(spec.schema).check_keys(text)
    except SchemaError as error:
        return f"The output is not valid as {spec.name}: {error}."
    return None


def _tools_of(request: ModelRequest[Any]) -> dict[str, BaseTool]:
    return {tool.name: tool for tool in request.tools if isinstance(tool, BaseTool)}


def _send_back(call: ToolCall, mistakes: dict[str | None, str], request: ModelRequest[Any]) -> ToolMessage:
    """Answer one call of a reply that has a mistake. None of its calls is run."""
    tools, problem = _tools_of(request), mistakes.get(call["id"])
    if call["name"] in {spec.name for spec in format_specs(request)}:
        if problem:
            return mistake_message(call, FORMAT_MISTAKE, problem)
        return error_message(call, _SIBLING_IS_INVALID)
    if call["name"] not in tools:
        return mistake_message(call, "unknown_tool", prompts.unknown_tool(call["name"], tools))
    if problem := problem or _argument_problem(tools[call["name"]], call):
        return mistake_message(call, "arguments", problem)
    return labelled(error_message(call, _SIBLING_IS_INVALID), remedy="same_call")


def _argument_problem(tool: BaseTool, call: ToolCall) -> str | None:
    try:
        check_arguments(tool, call["args"])
    except SchemaError as error:
        return prompts.invalid_arguments(error)
    return None
