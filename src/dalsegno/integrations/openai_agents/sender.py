"""Make one attempt at a request, with the user's model."""

from __future__ import annotations

from dataclasses import replace
from itertools import product

from agents import Model, ModelBehaviorError, OpenAIChatCompletionsModel, OpenAIResponsesModel
from openai import AsyncOpenAI

from dalsegno.context_vars import Setting
from dalsegno.engine.requests.notes import given
from dalsegno.failures import Failure, Kind, classify, classify_response
from dalsegno.integrations.openai_agents.agent_run import AgentRun
from dalsegno.integrations.openai_agents.handoffs import DurableHandoff
from dalsegno.integrations.openai_agents.replies import blank_text, body_of, hosted_calls, recordable
from dalsegno.integrations.openai_agents.requests import ModelRequest
from dalsegno.integrations.openai_agents.streams import EventRelay
from dalsegno.integrations.openai_agents.tap import Tap, current_tap
from dalsegno.models import Reply
from dalsegno.models.addresses import model_address
from dalsegno.models.base import Finish, OnText
from dalsegno.models.formats.base import NotAReplyError
from dalsegno.models.sdk_clients import lost_with_its_loop
from dalsegno.models.streams import unfinished
from dalsegno.models.thinking import split_thinking
from dalsegno.workflows.external import ExternalModel


class Sender(ExternalModel):
    def __init__(self, model: Model, request: ModelRequest, relay: EventRelay | None, run: AgentRun) -> None:
        self._model, self._request, self._relay = model, request, relay
        self.name = name if isinstance(name := getattr(model, "model", None), str) else type(model).__name__
        self.timeout = run.model_timeout or self.timeout
        is_openai = isinstance(model, OpenAIChatCompletionsModel | OpenAIResponsesModel)
        client = getattr(model, "_client", None) if is_openai else None
        self._client = client if isinstance(client, AsyncOpenAI) else None
        url, key = (self._client.base_url, self._client.api_key) if self._client else (None, None)
        self.address = model_address("openai", self.name, url, key)

    async def send(self, correction: str | None, on_text: OnText | None) -> Reply:
        request = self._request.corrected(correction) if correction else self._request
        try:
            with Setting(current_tap, Tap(self._model, self._client)) as tap:
                reply = await self._attempt(tap, request, on_text)
        except Exception as error:
            failure = _classified(error)
            if self._relay:
                self._relay.delivered.note_failure(failure)
            if failure is error:
                raise
            raise failure from error
        if self._relay:
            self._relay.delivered.note_failure(reply.flaw())
        return reply

    async def _attempt(self, tap: Tap, request: ModelRequest, on_text: OnText | None) -> Reply:
        try:
            if self._relay:
                data = await tap.read_stream(request, self._relay.begin_attempt(on_text))
            else:
                data = body_of(await tap.model.get_response(**vars(request)))
        except Exception as error:
            # The SDK turns some endings into errors, and trips over a body that holds no reply.
            if tap.body is not None and (reply := tap.reply(self.address.tariff)).flaw():
                return reply
            if isinstance(error, ModelBehaviorError) and tap.is_unfinished:
                raise unfinished() from None
            raise
        if tap.is_unfinished:
            raise unfinished()
        reply = tap.reply(self.address.tariff, data)
        calls = reply.tool_calls or (() if reply.text else hosted_calls(data))
        blank_text(data)
        data = recordable(data) | given(pieces=self._relay and [*self._relay.pieces])
        return _typed(replace(reply, tool_calls=calls, provider_data=data), request)


def _classified(error: Exception) -> Failure:
    if isinstance(error, NotAReplyError):
        return classify_response(200, {}, error.body)
    if isinstance(error, ModelBehaviorError):
        return Failure(Kind.MALFORMED_OUTPUT, str(error))
    return lost_with_its_loop(error) or classify(error)


def _typed(reply: Reply, request: ModelRequest) -> Reply:
    """An answer or a handoff that does not fit its type must not be recorded, or each replay would fail."""
    for handoff, call in product(request.handoffs, reply.tool_calls):
        if isinstance(handoff, DurableHandoff) and handoff.fails_on(call) and not reply.flaw():
            detail = f"its call of {call.name} does not fit the handoff's input_type"
            return replace(reply, finish=Finish.MALFORMED, detail=detail)
    if not request.typed_output or reply.tool_calls or reply.flaw():
        return reply
    if answer := split_thinking(reply.text)[1]:
        try:
            request.typed_output.validate_json(answer)
        except ModelBehaviorError:
            detail = f"it does not fit the output_type {request.typed_output.name()}"
            return replace(reply, finish=Finish.MALFORMED, detail=detail)
    return reply
