"""Make each call of a tool a step.

The call goes through pydantic-ai's own operation for a tool, which records what the tool enqueues, emits and
writes to a capability's state. The step is around that operation, and the tool's function is inside it.
"""

from __future__ import annotations

import json
import traceback
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import AbstractToolset, RunContext, ToolsetTool, WrapperToolset
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.toolsets.function import FunctionToolsetTool
from pydantic_ai.usage import RunUsage

from dalsegno.failures import Failure, Kind
from dalsegno.failures.refusals import DoubtfulError
from dalsegno.integrations.pydantic_ai import results
from dalsegno.integrations.pydantic_ai.agent_run import AgentRun, tool_retries
from dalsegno.integrations.pydantic_ai.delegates import watching_delegates
from dalsegno.integrations.pydantic_ai.replies import as_sent
from dalsegno.models import ToolCall
from dalsegno.runtime.records import with_fields
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.workflows.external import (
    ExternalTool,
    ToolOutcome,
    as_data,
    declared_tool,
    find_host,
    is_same_data,
)
from dalsegno.workflows.external.context_changes.watch import Watch

_RETRY_PREFIX = "ModelRetry: "  # how a failure's message names the exception


@dataclass
class Execution:
    """A call that the framework is executing, and its arguments before any hook could change them."""

    run: AgentRun
    call: ToolCallPart
    arguments: dict[str, Any]
    is_step: bool = False


executing: ContextVar[Execution | None] = ContextVar("dalsegno_pydantic_ai_call", default=None)


@dataclass
class JournaledToolset(WrapperToolset[Any]):
    """Wraps a toolset that runs its own tools. `carrier` is the durable toolset that the base class made."""

    carrier: AbstractToolset[Any]

    @property
    def id(self) -> str | None:
        return self.wrapped.id

    def visit_and_replace(
        self, visitor: Callable[[AbstractToolset[Any]], AbstractToolset[Any]]
    ) -> AbstractToolset[Any]:
        return self

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        return await self.wrapped.get_tools(
            with_fields(ctx, max_retries=tool_retries(ctx.max_retries, find_host()))
        )

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if tool.tool_def.durable is False or (execution := executing.get()) is None:
            with watching_delegates(name):
                return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        execution.is_step = True
        step = ToolStep(execution, partial(self.wrapped.call_tool, name), name, tool_args, ctx, tool)
        carried = _CarriedTool(
            toolset=self.carrier,
            tool_def=with_fields(tool.tool_def, timeout=None),
            max_retries=tool.max_retries,
            args_validator=tool.args_validator,
            call_func=step.call_function,
            is_async=True,
            step=step,
        )
        return step.told(await self.carrier.call_tool(name, {}, ctx, carried))


@dataclass(kw_only=True)
class _CarriedTool(FunctionToolsetTool[Any]):
    step: ToolStep


class _Raised(Exception):
    """Takes a tool's exception past the operation, which would turn some into results."""


class ToolStep:
    def __init__(
        self,
        execution: Execution,
        function: Callable[..., Awaitable[Any]],
        name: str,
        arguments: dict[str, Any],
        ctx: RunContext[Any],
        tool: ToolsetTool[Any],
    ) -> None:
        self._run, self._function, self._values = execution.run, function, arguments
        schema = _function_schema(tool)
        self._ctx, self._tool, self._declared = ctx, tool, declared_tool(getattr(schema, "function", None))
        deps = ctx.deps if getattr(schema, "takes_ctx", True) else None
        self._watch = Watch(deps, self._run.session)
        self._call = asked = as_sent(execution.call)
        if arguments != execution.arguments:  # a hook or a wrapper has made another call of it
            name = asked.name if asked.name.endswith(name) else name
            self._call = ToolCall(asked.id, name, json.dumps(as_data(arguments)))
        self._is_idempotent = self._call.name in self._run.idempotent
        self._asked = self._sent = json.loads(self._call.arguments or "{}")
        self._outcome = ToolOutcome()

    async def take(self, operation: Callable[[], Awaitable[Any]]) -> object:
        """Return the operation's result as the framework encodes it."""
        tool = ExternalTool(
            name=self._call.name,
            invoke=partial(self._invoke, operation),
            parameters=self._tool.tool_def.parameters_json_schema,
            check=self._validated,
            declared=self._declared,
            idempotent=self._is_idempotent,
            refusals=[ToolFailed],
        )
        try:
            pending = self._run.session.call(self._call, tool)
        except SchemaError as error:
            raise ModelRetry(f"The arguments are not valid: {error}") from None
        self._outcome = outcome = await pending
        envelope = results.envelope_of(outcome.data)
        if outcome.failure:
            await self._watch.record_failed(tool.name, [self._call.id, self._call.arguments], outcome)
        elif not outcome.is_repeat:
            self._watch.restore(envelope.get("deps"), outcome)
        if usage := envelope.get("usage"):
            self._ctx.usage.incr(JSON_CODEC.load(RunUsage, usage))
        return envelope["operation"]

    def told(self, decoded: Any) -> Any:
        """Return what the model is to get, or raise the framework's exception for a call that failed."""
        outcome = self._outcome
        if outcome.failure and outcome.failure.message.startswith(_RETRY_PREFIX):
            raise ModelRetry(outcome.failure.message.removeprefix(_RETRY_PREFIX))
        if outcome.is_error:
            raise ToolFailed(outcome.text or "")
        return outcome.text or results.restored(outcome.data, decoded)

    async def _invoke(self, operation: Callable[[], Awaitable[Any]], arguments: dict[str, Any]) -> Any:
        self._sent, self._result = arguments, None
        self._usage = copy(before := copy(self._ctx.usage))
        try:
            with self._watch:
                encoded = await self._run.on_own_loop(operation)
        except _Raised as raised:
            error = raised.args[0]
        else:
            has_delegated = self._usage.requests > before.requests
            used = JSON_CODEC.dump(RunUsage, self._usage - before) if has_delegated else None
            return results.stored(self._result, encoded, usage=used, deps=self._watch.changes)
        raise self._before_conversion(error)

    async def call_function(self, _: dict[str, Any], ctx: RunContext[Any]) -> Any:
        """A delegate counts in a copy of the usage, so that the step can record what it added."""
        try:
            with watching_delegates(self._call.name):
                result = await self._function(
                    self._validated(self._sent), with_fields(ctx, usage=self._usage), self._tool
                )
        except (ApprovalRequired, CallDeferred):
            raise
        except Exception as error:
            raise _Raised(error) from None
        self._result, needs_encoding = results.split(result)
        return needs_encoding

    def _validated(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if is_same_data(arguments, self._asked):
            return self._values
        try:
            values: dict[str, Any] = self._tool.args_validator.validate_json(
                json.dumps(arguments), context=self._ctx.validation_context
            )
        except ValidationError as error:
            raise SchemaError.of(error) from None
        return values

    def _before_conversion(self, error: Exception) -> Exception:
        """The framework raises its own refusals for a timeout and for any error of an MCP server's."""
        if not isinstance(error, ModelRetry | ToolFailed):
            return error
        *_, (frame, _) = traceback.walk_tb(error.__traceback__)
        if not frame.f_globals["__name__"].startswith(("pydantic_ai.mcp", "pydantic_ai.toolsets.function")):
            return error
        if isinstance(error.__context__, TimeoutError):
            return Failure(Kind.TIMEOUT, error.message)
        if self._call.name in self._run.refusals and error.__cause__ is None:  # a result with `isError`
            from dalsegno.integrations.mcp.faults import from_report  # which is slow to import

            reported = from_report(error.message)
            return reported if isinstance(reported, DoubtfulError) else error
        return error if self._is_idempotent else DoubtfulError(Failure(Kind.UNEXPECTED, error.message))


def _function_schema(tool: ToolsetTool[Any]) -> object:
    while source := getattr(tool, "source_tool", None):  # a dynamic toolset may return a combined one
        tool = source
    return getattr(tool.call_func, "__self__", None) if isinstance(tool, FunctionToolsetTool) else None
