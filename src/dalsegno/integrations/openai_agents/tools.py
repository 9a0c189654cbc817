"""Make each call of a function tool a step."""

from __future__ import annotations

import asyncio
import copy
import inspect
import json
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from agents import (
    AgentsException,
    FunctionTool,
    RunConfig,
    ToolErrorFormatterArgs,
    default_tool_error_function,
)
from agents.tool import resolve_function_tool_failure_error_function, set_function_tool_failure_error_function
from agents.tool_context import ToolContext

from dalsegno.errors import ToolExecutionError, ValidationError
from dalsegno.failures import EnsembleError, Failure, Kind
from dalsegno.integrations.openai_agents.agent_run import current_run
from dalsegno.integrations.openai_agents.mcp_servers import on_durable_server, reported_errors
from dalsegno.integrations.openai_agents.refusals import has_own_invoker, tool_problem
from dalsegno.integrations.openai_agents.signatures import as_function_tool, data_or_text, signature_of
from dalsegno.journal.envelopes import opened
from dalsegno.models import ToolCall
from dalsegno.models.surrogates import clean_data, clean_text
from dalsegno.runtime.records import with_fields
from dalsegno.spec.tools import AnyTool, Tool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.workflows.external import ExternalTool, declared_tool, on_loop, storable

if TYPE_CHECKING:
    from dalsegno.integrations.openai_agents.agent import Family


def durable_tools(tools: list[Any], family: Family) -> list[Any]:
    """Return what the SDK is to offer in this turn."""
    offered = []
    for given in tools:
        if problem := tool_problem(given, family.idempotent):
            raise ValidationError(problem)
        tool = as_function_tool(given) if isinstance(given, Tool) else given
        if not isinstance(tool, FunctionTool):
            offered.append(tool)
        elif tool._is_agent_tool:
            offered.append(_offered(tool, partial(_delegate, tool)))
        else:
            declared = given if isinstance(given, Tool) else declared_tool(tool_function(tool))
            offered.append(_offered(tool, partial(_call, tool, declared, family)))
    return offered


def step_tools(offered: list[Any]) -> set[str]:
    return {tool.name for tool in offered if isinstance(tool, FunctionTool) and not tool._is_agent_tool}


def tool_function(tool: FunctionTool) -> Callable[..., Any] | None:
    return getattr(tool, "__wrapped__", None)


def _offered(tool: FunctionTool, invoke: Callable[..., Awaitable[Any]]) -> FunctionTool:
    """The SDK must turn neither our errors nor a stop of the run into text for the model."""
    offered = with_fields(tool, on_invoke_tool=invoke, timeout_seconds=None)
    if callable(tool.needs_approval) and tool_function(tool):
        offered.needs_approval = partial(_needs_approval, tool)
    return set_function_tool_failure_error_function(offered, None)


async def _needs_approval(tool: Any, context: Any, arguments: dict[str, Any], call_id: str) -> bool:
    """The SDK asks for approval if validation would change what the policy has seen, and so do we."""
    prepared = tool.on_invoke_tool.prepare_arguments(json.dumps(arguments), tool.name)
    return not prepared.unchanged or bool(await resolved(tool.needs_approval(context, arguments, call_id)))


async def _unhandled(tool: FunctionTool, context: ToolContext[Any], text: str) -> Any:
    """Invoke the tool, and raise the error that the SDK would turn into its result."""
    bare = copy.copy(with_fields(tool, strict_json_schema=False))  # which binds the invoker to the copy
    set_function_tool_failure_error_function(bare, None)
    if not has_own_invoker(tool):
        return await bare.on_invoke_tool(context, text)
    handled: list[ToolErrorFormatterArgs[Any]] = []  # by another tool's invoker, which this one may wrap
    config = context.run_config
    context.run_config = with_fields(config or RunConfig(), tool_error_formatter=handled.append)
    try:
        result = await bare.on_invoke_tool(context, text)
    finally:
        context.run_config = config
    for each in handled:
        if each.error and each.call_id == context.tool_call_id:
            raise each.error
    return result


async def _call(
    tool: FunctionTool, declared: AnyTool | None, family: Family, context: ToolContext[Any], text: str
) -> Any:
    run, signature = current_run(), signature_of(tool, tool_function(tool))
    watch = run.watch(context.context if signature.takes_context else None)
    loop = asyncio.get_running_loop()

    async def invoke(arguments: dict[str, Any]) -> Any:
        with watch:
            result = await on_loop(loop, _invoke(tool, context, json.dumps(arguments)))
        return storable(data_or_text(result), watch.changes)

    external = ExternalTool(
        name=tool.qualified_name,
        invoke=invoke,
        parameters=tool.params_json_schema,
        check=signature.check,
        declared=declared,
        idempotent=not family.idempotent.isdisjoint({tool.name, tool.qualified_name}),
        refusals=reported_errors() if tool.name in family.refusals else (),
        timeout=tool.timeout_seconds,
    )
    try:
        step = run.session.call(ToolCall(context.tool_call_id, tool.name, text or "{}"), external)
    except SchemaError as error:
        mistake = f"The call was not made, because its arguments are not valid: {error}"
        return await _told(tool, context, Failure(Kind.BAD_REQUEST, mistake), mistake, may_raise=False)
    outcome = await step
    if outcome.failure:
        await watch.record_failed(tool.name, [context.tool_call_id, text], outcome)
        return await _told(tool, context, outcome.failure, outcome.text or "")
    result, changes = opened(outcome.data)
    if not outcome.is_repeat:
        watch.restore(changes, outcome)
    return signature.load(clean_data(result)) if outcome.text is None else clean_text(outcome.text)


async def _invoke(tool: FunctionTool, context: ToolContext[Any], text: str) -> Any:
    try:
        return await _unhandled(on_durable_server(tool), context, text)
    except AgentsException as error:
        if type(error) is not AgentsException or not isinstance(cause := error.__cause__, Exception):
            raise
    raise cause  # what an MCP server's call raised, which the SDK has wrapped


async def _delegate(tool: FunctionTool, context: ToolContext[Any], text: str) -> Any:
    """An agent tool is no step itself: the runner makes steps of its agent's calls."""
    try:
        return await _unhandled(tool, context, text)
    except EnsembleError:
        raise
    except Exception as error:
        problem = f"The agent tool {tool.name!r} failed with {type(error).__name__}."
        told = await _told(tool, context, error, problem)
        current_run().session.note_undone(problem)
        return told


async def _told(
    tool: FunctionTool, context: ToolContext[Any], error: Exception, text: str, *, may_raise: bool = True
) -> Any:
    """Let the tool's own `failure_error_function` word an error that the model may be told."""
    word = resolve_function_tool_failure_error_function(tool)
    if word is None and may_raise:
        if isinstance(error, Failure):
            raise ToolExecutionError(error, tool_name=tool.name, tool_input=context.tool_arguments)
        raise error
    return text if word in (None, default_tool_error_function) else await resolved(word(context, error))


async def resolved(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
