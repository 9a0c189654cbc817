"""The model that an agent sees: each request to it is a step."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Any

from pydantic_ai import RunContext
from pydantic_ai import messages as ai
from pydantic_ai.capabilities import ModelFallback
from pydantic_ai.models import (
    Model,
    ModelRequestContext,
    ModelRequestParameters,
    ModelResolutionContext,
    StreamedResponse,
    infer_model,
)
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from dalsegno.integrations.pydantic_ai.agent_run import AgentRun
from dalsegno.integrations.pydantic_ai.model_copies import alternatives, innermost
from dalsegno.integrations.pydantic_ai.refusals import check_request, check_transport
from dalsegno.integrations.pydantic_ai.replies import as_response
from dalsegno.integrations.pydantic_ai.requests import (
    as_request,
    count_system_parts,
    operation_key,
    options_key,
)
from dalsegno.integrations.pydantic_ai.sender import AgentRequest, Sender
from dalsegno.integrations.pydantic_ai.streams import RelayedResponse, TextRelay
from dalsegno.models import Message
from dalsegno.workflows.external import ModelCall


async def journaled(attempt: ModelRequestContext, run: AgentRun, ctx: RunContext[Any]) -> Model:
    """Wrap the attempt's model once. The models of a `ModelFallback` join its ladder."""
    inner = model = attempt.model
    while isinstance(inner, WrapperModel):
        if isinstance(inner, JournaledModel):
            return model
        inner = inner.wrapped
    spares = [each for c in ctx.capabilities.values() if isinstance(c, ModelFallback) for each in c.models]
    places = [n for n, each in enumerate(spares) if each is model or each == attempt.model_id]
    if places and attempt.attempt > 1:  # the capability itself has moved on, as when it rejects a reply
        reason = f"ModelFallback put {model.model_id} in place of the agent's own model."
        run.session.note_undone(reason)
    later = [await _resolved(each, ctx) for each in spares[max(places, default=-1) + 1 :]]
    return JournaledModel(model, [*map(FallbackModel, later)], run)


async def _resolved(model: Model | str, ctx: RunContext[Any]) -> Model:
    if isinstance(model, Model):
        return model
    assert ctx.root_capability
    assert ctx.agent
    resolving = ModelResolutionContext(agent=ctx.agent, deps=ctx.deps)
    return await ctx.root_capability.resolve_model_id(resolving, model_id=model) or infer_model(model)


class JournaledModel(WrapperModel):
    def __init__(self, wrapped: Model, fallbacks: list[Model], run: AgentRun) -> None:
        super().__init__(wrapped)
        self._ladder = [each for model in (wrapped, *fallbacks) for each in alternatives(model)]
        self._run = run

    async def request(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ai.ModelResponse:
        request = AgentRequest(messages, model_settings or {}, model_request_parameters)
        return as_response(await self._run.session.ask(self._call(request)))

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ai.ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: RunContext[Any] | None = None,
    ) -> AsyncGenerator[StreamedResponse]:
        relay, first = TextRelay(), innermost(self.wrapped)
        call = self._call(
            AgentRequest(messages, model_settings or {}, model_request_parameters, run_context, relay)
        )
        parameters = first.prepare_request(model_settings, model_request_parameters)[1]
        step = asyncio.create_task(self._ask(call))
        try:
            yield RelayedResponse(step, relay, parameters, first.model_name, self._run.name)
        finally:
            relay.has_reader = False
            await self._finish(step, has_read=relay.taken > 0)

    async def _finish(self, step: asyncio.Task[Message], *, has_read: bool) -> None:
        """A reader who stops early has acted on the text, so a replay needs the reply on record.

        A debounce stops by cancelling its own task, more than once. Only a cancel of the agent's run counts.
        """
        task, cancel = asyncio.current_task(), None
        while not step.done():
            is_needed = has_read and not self._run.session.host.inside
            if self._run.is_cancelled or (task and task.cancelling() and not is_needed):
                step.cancel()
            try:
                await asyncio.wait([step])
            except asyncio.CancelledError as error:
                cancel = error
        _ = step.cancelled() or step.exception()  # the run has it, so asyncio need not log it
        if cancel:
            raise cancel

    async def compact_messages(
        self, request_context: ModelRequestContext, *, instructions: str | None = None
    ) -> ai.ModelResponse:
        async def compact() -> object:
            context = replace(request_context, model=self.wrapped)
            response = await self.wrapped.compact_messages(context, instructions=instructions)
            return ai.ModelMessagesTypeAdapter.dump_python([response], mode="json")

        run, key = self._run, operation_key([self.model_id, request_context.messages, instructions])
        data = await run.session.run(f"{run.name}.compact", key, compact, idempotent=True)
        [response] = ai.ModelMessagesTypeAdapter.validate_python(data)
        assert isinstance(response, ai.ModelResponse)
        return response

    def _call(self, request: AgentRequest) -> ModelCall:
        senders = [Sender(model, request) for model in self._ladder]
        wanted, first = request.parameters, senders[0]
        for each in senders:
            check_transport(each.core)
            check_request(each.core, each.settings, wanted, self._run.idempotent)
        messages, fingerprint = self._run.history.read(request.messages)
        return ModelCall(
            agent=self._run.name,
            request=as_request(messages, first.settings, wanted),
            models=senders,
            key=[options_key(first.name, first.settings, wanted), fingerprint],
            step_tools={
                t.name for t in wanted.function_tools if t.kind == "function" and t.durable is not False
            },
            system_messages=count_system_parts(request.messages),
            is_held=wanted.output_mode != "text",
        )

    async def _ask(self, call: ModelCall) -> Message:
        return await self._run.session.ask(call)
