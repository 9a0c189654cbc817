"""Refuse the options with which a replay would repeat something, or a bad reply would pass."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from agents import (
    Agent,
    ApplyPatchTool,
    ComputerTool,
    CustomTool,
    FunctionTool,
    LocalShellTool,
    RunConfig,
    ShellTool,
    SQLiteSession,
)

from dalsegno.errors import ValidationError
from dalsegno.spec.tools import Tool

if TYPE_CHECKING:
    from dalsegno.integrations.openai_agents.agent import DurableAgent
    from dalsegno.workflows.external import Host

_HIDE_THE_FINISH = ("LitellmModel", "AnyLLMModel")
_PASS_HISTORY = "Pass the history as the input, from result.to_input_list()."


_users: WeakKeyDictionary[SQLiteSession, object] = WeakKeyDictionary()  # the execution that has each


def check_run(agent: DurableAgent, config: RunConfig, options: Mapping[str, Any], host: Host) -> None:
    problems = [] if host.inside else [*_stored_history(options, host.shared(SQLiteSession, object))]
    problems += [
        f"RunConfig.{name} is not recorded, so a replay could not follow it. Leave it out."
        for name in ("sandbox", "input_queue")
        if getattr(config, name) is not None
    ]
    for each in _reachable(agent):
        problems += model_problems(config.model or vars(each)["model"])
        problems += filter(None, (tool_problem(tool, each.family.idempotent) for tool in each.tools))
    if problems:
        raise ValidationError(*dict.fromkeys(problems))


def _stored_history(options: Mapping[str, Any], execution: object) -> Iterator[str]:
    session = options.get("session")
    if session is not None and not (type(session) is SQLiteSession and str(session.db_path) == ":memory:"):
        yield (
            f"The session, a {type(session).__name__}, outlives the process, so a replay would read its own "
            f"turns and add them again. {_PASS_HISTORY}"
        )
    elif session is not None and _users.setdefault(session, execution) is not execution:
        yield (
            f"The SQLiteSession {session.session_id!r} was used before this execution, so a replay would "
            "read its own turns and add them again. Make the session inside the workflow's function."
        )
    if options.get("conversation_id"):
        yield f"With conversation_id, the server would keep each rejected reply too. {_PASS_HISTORY}"


def _reachable(first: DurableAgent) -> list[DurableAgent]:
    found = [first]
    for agent in found:
        targets = [each if isinstance(each, Agent) else each.target for each in agent.handoffs]
        targets += [getattr(tool, "_agent_instance", None) for tool in agent.tools]
        for view in map(agent.family.view, filter(None, targets)):
            if not any(view is each for each in found):
                found.append(view)
    return found


def model_problems(model: object) -> list[str]:
    return [
        f"{cls.__name__} does not say when a reply was cut off. Use an OpenAIChatCompletionsModel, with a "
        "client for the provider's OpenAI-compatible address."
        for cls in type(model).__mro__
        if cls.__name__ in _HIDE_THE_FINISH
    ]


def has_own_invoker(tool: FunctionTool) -> bool:
    return not type(tool.on_invoke_tool).__module__.startswith("agents.")


def tool_problem(tool: Any, idempotent: Collection[str]) -> str | None:
    if isinstance(tool, FunctionTool) and has_own_invoker(tool):
        if tool._mcp_server_ref is not None:
            return (
                f"The MCP tool {tool.name!r} has an on_invoke_tool of your own, which would hide the "
                "server's errors. Call the server from a function tool."
            )
        if tool._failure_error_function:
            return (
                f"The tool {tool.name!r} has an on_invoke_tool of your own, inside which its "
                "failure_error_function would hide its errors. Make it with failure_error_function=None."
            )
    if isinstance(tool, FunctionTool | Tool):
        return None
    if not hasattr(tool, "name"):
        return f"{getattr(tool, '__name__', tool)!r} is not a tool. Put @function_tool or @tool on it."
    is_local_shell = isinstance(tool, ShellTool) and tool.executor is not None
    if is_local_shell or isinstance(tool, ApplyPatchTool | ComputerTool | CustomTool | LocalShellTool):
        return (
            f"The calls of the {type(tool).__name__} {tool.name!r} are not recorded, so a replay would make "
            "them again. Offer it as a function tool."
        )
    if tool.name not in idempotent:
        return (
            f"The provider runs the tool {tool.name!r}, and would run it again in a retry. "
            f"If that is harmless, write durable(agent, idempotent=[{tool.name!r}])."
        )
    return None
