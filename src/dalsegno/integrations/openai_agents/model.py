"""Make each of the SDK's model calls a step."""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import Any

from agents import Model, ModelProvider, ModelResponse, ModelSettings

from dalsegno.errors import ValidationError
from dalsegno.integrations.openai_agents.agent_run import current_run
from dalsegno.integrations.openai_agents.refusals import model_problems
from dalsegno.integrations.openai_agents.replies import model_response, with_new_call_ids
from dalsegno.integrations.openai_agents.requests import ModelRequest
from dalsegno.integrations.openai_agents.sender import Sender
from dalsegno.integrations.openai_agents.streams import EventRelay
from dalsegno.integrations.openai_agents.tools import step_tools
from dalsegno.models import Message
from dalsegno.workflows.external import ModelCall


class DurableProvider(ModelProvider):
    def __init__(self, inner: ModelProvider) -> None:
        self._inner = inner

    def get_model(self, model_name: str | None) -> Model:
        return DurableModel(self._inner.get_model(model_name))


class DurableModel(Model):
    def __init__(self, inner: Model) -> None:
        self.inner: Model = inner.inner if isinstance(inner, DurableModel) else inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "inner"), name)

    def get_default_model_settings(self) -> ModelSettings | None:
        return self.inner.get_default_model_settings()

    def _get_request_settings(self, settings: ModelSettings, **facts: Any) -> ModelSettings:
        return self.inner._get_request_settings(settings, **facts)

    async def get_response(self, *args: Any, **kwargs: Any) -> ModelResponse:
        return model_response(await self._ask(ModelRequest(*args, **kwargs), None))

    def stream_response(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        relay = EventRelay(current_run())
        return relay.events(lambda: self._ask(ModelRequest(*args, **kwargs), relay))

    async def _ask(self, request: ModelRequest, relay: EventRelay | None) -> Message:
        if problems := model_problems(self.inner):
            raise ValidationError(*problems)
        run = current_run()
        history = run.history = run.history.extended_to(request.input, run.call_ids)
        checked = request.for_checks(history)
        sender = Sender(self.inner, request.as_sent(history), relay, run)
        call = ModelCall(
            agent=run.agent.name,
            request=checked,
            models=[sender],
            key=[sender.name, request.key(history, checked)],
            step_tools=step_tools(request.tools),
            system_messages=history.system_messages,
            is_held=run.is_guarded or bool(run.agent.output_guardrails),
        )
        return with_new_call_ids(await run.session.ask(call), run.call_ids)
