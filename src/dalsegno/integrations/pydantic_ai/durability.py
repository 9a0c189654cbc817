"""The capability, which is dalsegno as one of pydantic-ai's durable execution engines."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

from pydantic_ai import AbstractToolset, AgentRunResult, FunctionToolset, ModelResponse, RunContext
from pydantic_ai.agent import AbstractAgent, WrapperAgent
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, CombinedCapability
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    CapabilityOperationId,
    DurabilityEngineSpec,
    DurableOperationId,
    JournalCallableOperationBackend,
    RoleBasedOperationConfig,
)
from pydantic_ai.exceptions import UnexpectedModelBehavior
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.models import ModelRequestContext
from pydantic_ai.native_tools import AbstractNativeTool
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import ToolDefinition

from dalsegno.context_vars import Setting
from dalsegno.failures.secrets import hiding_for_the_run
from dalsegno.integrations.pydantic_ai.agent_run import AgentRun, tool_retries
from dalsegno.integrations.pydantic_ai.model import journaled
from dalsegno.integrations.pydantic_ai.refusals import check_capabilities, check_keys
from dalsegno.integrations.pydantic_ai.replies import as_sent
from dalsegno.integrations.pydantic_ai.requests import operation_key
from dalsegno.integrations.pydantic_ai.tools import Execution, JournaledToolset, ToolStep, executing
from dalsegno.validation import Validator
from dalsegno.workflows.external import Session, current_host, find_host, tool_names

_SUBJECT = "An agent with Durability"

_running: ContextVar[AgentRun] = ContextVar("dalsegno_pydantic_ai_run")


class Durability(BaseDurabilityCapability[Any]):
    """Makes each model and tool call of an agent a step of the workflow that runs it.

    What a tool enqueues, emits or changes in `deps` is recorded with its result. An agent that a tool runs is
    part of that tool's step, unless the tool has `durable=False`. `ApprovalRequired` and `CallDeferred` end a
    step with no effect. A reply that a `FallbackModel`'s `fallback_on` rejects counts as filtered.

    An agent's `retries` of 1, which is pydantic-ai's default, becomes `Recovery.corrections` for tools if
    that is more. A tool's own `max_retries` holds. If the output's `retries` are used up and that error ends
    the run, each resume asks once more for the last reply.

    Args:
        idempotent: What is harmless to repeat: tools or their names, provider-run tools, and capabilities'
            durable operations as "id.operation". All else has a side effect, unless its `@tool` says not.
        refusals: The names of the MCP tools that report an error only if they have done nothing.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="dalsegno",
        durable_unit_noun="step",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        wrapped_toolset_kinds=frozenset({"function"}),
    )

    def __init__(self, *, idempotent: Iterable[object] = (), refusals: Iterable[str] = ()) -> None:
        super().__init__()
        with Validator("Durability") as problems:
            listed = problems.items("idempotent", idempotent)
            named = [each.unique_id if isinstance(each, AbstractNativeTool) else each for each in listed]
            self._idempotent = tool_names(named, problems)
            self._refusals = tool_names(refusals, problems, "refusals")
        self._carrier: FunctionToolset[Any] = FunctionToolset(id="dalsegno")

    @property
    def in_durable_context(self) -> bool:
        return find_host() is not None

    def get_durable_operation_backend(self) -> _Backend:
        config = RoleBasedOperationConfig[ToolStep | None](
            model=None, event=None, capability=None, tool=None, resolve_tool=_step_of
        )
        return _Backend(agent_name=self.name, config=config)

    def for_agent(self, agent: AbstractAgent[Any, Any]) -> AbstractCapability[Any]:
        bound = super().for_agent(_Registration(agent, self._carrier))
        found: list[AbstractCapability[Any]] = []
        bound.apply(found.append)
        return CombinedCapability(
            [_AddedToolsets(next(c for c in found if isinstance(c, Durability))), bound]
        )

    async def wrap_run(
        self, ctx: RunContext[Any], *, handler: Callable[[], Awaitable[AgentRunResult[Any]]]
    ) -> AgentRunResult[Any]:
        with Setting(_running, self._run_of(ctx)) as run, hiding_for_the_run(ctx.deps):
            check_capabilities(ctx)
            run.watch_reader()
            try:
                return run.ended_with(await super().wrap_run(ctx, handler=handler))
            except BaseException as error:
                run.session.note_error()
                if isinstance(error, UnexpectedModelBehavior):
                    run.session.note_rejection(error)
                raise

    def _run_of(self, ctx: RunContext[Any]) -> AgentRun:
        host, caller = current_host(_SUBJECT), executing.get()

        def start() -> AgentRun:
            session = Session(host, caller.run.session if caller else None)
            return AgentRun(self.name, session, self._idempotent, self._refusals)

        return host.shared((Durability, host.inside, ctx.run_id), start)

    # The base class would hold a stream's text back until its end, and take only models that it has
    # registered. So these three hooks put our own model in place of its.

    async def wrap_model_request(
        self,
        ctx: RunContext[Any],
        *,
        request_context: ModelRequestContext,
        handler: Callable[[ModelRequestContext], Awaitable[ModelResponse]],
    ) -> ModelResponse:
        return await handler(await self.prepare_model_request(ctx, request_context))

    async def before_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        return await self.prepare_model_request(ctx, request_context)

    async def prepare_model_request(
        self, ctx: RunContext[Any], request_context: ModelRequestContext
    ) -> ModelRequestContext:
        if manager := ctx.tool_manager:  # its default counts the calls of unknown tools
            manager.default_max_retries = tool_retries(manager.default_max_retries, find_host())
        request_context.model = await journaled(request_context, self._run_of(ctx), ctx)
        return request_context

    async def wrap_output_validate(
        self,
        ctx: RunContext[Any],
        *,
        output_context: OutputContext,
        output: str | dict[str, Any],
        handler: Callable[[str | dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        value = await handler(output)
        if not ctx.partial_output:
            check_keys(output, output_context)
        return value

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        carrier = super().get_wrapper_toolset(self._carrier)
        assert carrier

        def wrap(leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
            return JournaledToolset(leaf, carrier)

        return toolset.visit_and_replace(wrap)

    async def wrap_tool_execute(
        self,
        ctx: RunContext[Any],
        *,
        call: ToolCallPart,
        tool_def: ToolDefinition,
        args: dict[str, Any],
        handler: Callable[[dict[str, Any]], Awaitable[Any]],
    ) -> Any:
        execution = Execution(self._run_of(ctx), call, dict(args))
        try:
            with Setting(executing, execution):
                return await super().wrap_tool_execute(
                    ctx, call=call, tool_def=tool_def, args=args, handler=handler
                )
        finally:
            if not execution.is_step:  # a hook or a wrapper has dealt with it, so it was no mistake
                execution.run.session.conduct.claim(as_sent(call))


class _AddedToolsets(AbstractCapability[Any]):
    """Journals the toolsets that other capabilities add around those that `Durability` has seen."""

    def __init__(self, durability: Durability) -> None:
        self._durability = durability

    def get_ordering(self) -> CapabilityOrdering:
        return CapabilityOrdering(position="outermost")

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return self._durability.get_wrapper_toolset(toolset)


class _Registration(WrapperAgent[Any, Any]):
    """The agent as the base class registers it.

    Engines that rebuild an agent in a worker need its name, its model and an id for each toolset. Our steps
    run in place, so one empty toolset carries the calls of all the others.
    """

    def __init__(self, agent: AbstractAgent[Any, Any], carrier: AbstractToolset[Any]) -> None:
        super().__init__(agent)
        self._carrier = carrier

    @property  # type: ignore[misc]
    def name(self) -> str:
        return self.wrapped.name or "Agent"

    @property
    def model(self) -> Any:
        return self.wrapped.model or "given-to-the-run"

    @property
    def toolsets(self) -> Sequence[AbstractToolset[Any]]:
        return [self._carrier]


def _step_of(operation: DurableOperationId, tool: object, name: str) -> ToolStep | None:
    step: ToolStep | None = getattr(tool, "step", None)
    return step


class _Backend(JournalCallableOperationBackend[ToolStep | None]):
    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: ToolStep | None,
    ) -> object:
        if config:
            return await config.take(body)
        if isinstance(operation_id, CapabilityOperationId):
            name = f"{operation_id.capability_id}.{operation_id.operation}"
        run = _running.get()
        key = operation_key([each for each in cache_key if not isinstance(each, RunContext)])
        work = partial(run.on_own_loop, body)
        return await run.session.run(name, key, work, idempotent=name in run.idempotent)
