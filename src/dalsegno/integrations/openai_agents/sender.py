"""Make one attempt at a request, with the user's model."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

from agents import Model, ModelBehaviorError, OpenAIChatCompletionsModel, OpenAIResponsesModel
from openai import AsyncOpenAI, AsyncStream, BaseModel

from dalsegno.engine.requests.notes import given
from dalsegno.failures import Failure, Kind, classify, classify_response
from dalsegno.integrations.openai_agents.agent_run import AgentRun
from dalsegno.integrations.openai_agents.handoffs import DurableHandoff
from dalsegno.integrations.openai_agents.replies import body_of, hosted_calls, recordable
from dalsegno.integrations.openai_agents.requests import ModelRequest
from dalsegno.integrations.openai_agents.streams import EventRelay
from dalsegno.models import Reply
from dalsegno.models.addresses import model_address
from dalsegno.models.base import Finish, OnText
from dalsegno.models.formats.base import Accumulator, NotAReplyError, Sent
from dalsegno.models.formats.chat import CHAT
from dalsegno.models.formats.responses import RESPONSES
from dalsegno.models.pricing import Tariff
from dalsegno.models.sdk_clients import copy_with, for_one_attempt, lost_with_its_loop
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
            reply = await self._attempt(request, on_text)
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

    async def _attempt(self, request: ModelRequest, on_text: OnText | None) -> Reply:
        tap = _Tap(self._model, self._client)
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
                raise Failure(Kind.CONNECTION_LOST, _UNFINISHED) from None
            raise
        if tap.is_unfinished:
            raise Failure(Kind.CONNECTION_LOST, _UNFINISHED)
        reply = tap.reply(self.address.tariff, data)
        calls = reply.tool_calls or (() if reply.text else hosted_calls(data))
        data = recordable(data) | given(pieces=self._relay and [*self._relay.pieces])
        return _typed(replace(reply, tool_calls=calls, provider_data=data), request)


_UNFINISHED = "The stream ended before the reply was finished."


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
    answer = split_thinking(reply.text)[1]
    if request.typed_output and answer and not (reply.tool_calls or reply.flaw()):
        try:
            request.typed_output.validate_json(answer)
        except ModelBehaviorError:
            detail = f"it does not fit the output_type {request.typed_output.name()}"
            return replace(reply, finish=Finish.MALFORMED, detail=detail)
    return reply


class _Tap:
    """Sees the provider's own reply to one attempt, since the SDK drops its finish reason.

    Attributes:
        model: The user's model. An OpenAI one is a copy, whose client makes no retries.
    """

    def __init__(self, model: Model, client: AsyncOpenAI | None) -> None:
        self.model = model
        self._format = RESPONSES
        self._whole: object = None
        self._stream: Accumulator | None = None
        if client:
            self.model = copy_with(model, _client=self._tapped(client))

    def _tapped(self, client: AsyncOpenAI) -> AsyncOpenAI:
        single = for_one_attempt(client)
        post = partial(self._post, single.post)
        copy: AsyncOpenAI = copy_with(single, post=post, with_options=lambda **_: copy)
        for resource in ("chat", "responses"):  # each is cached, with its client's `post`
            vars(copy).pop(resource, None)
        return copy

    async def _post(self, post: Any, path: str, **options: Any) -> Any:
        answer = await post(path, **options)
        self._format = CHAT if path.endswith(CHAT.path) else RESPONSES
        if isinstance(answer, AsyncStream) and self._format is CHAT:
            self._stream = CHAT.accumulator(Sent())
            return _fed_to(self._stream, answer)
        if not options.get("stream"):
            self._whole = _data(answer) if isinstance(answer, BaseModel) else answer or ""
        return answer

    async def read_stream(self, request: ModelRequest, on_event: Any) -> dict[str, Any]:
        joined = RESPONSES.accumulator(Sent())
        events: Any = self.model.stream_response(**vars(request))
        try:
            async with aclosing(events):
                async for event in events:
                    joined.feed(_data(event))
                    on_event(event)
        finally:
            self._stream = self._stream or joined
        return joined.body()

    @property
    def is_unfinished(self) -> bool:
        return bool(self._stream and not self._stream.is_finished)

    @property
    def body(self) -> object:
        return self._stream.body() if self._stream and self._stream.is_finished else self._whole

    def reply(self, tariff: Tariff | None, converted: object = None) -> Reply:
        """A model of the user's own class shows only the reply as it has `converted` it."""
        body = self.body
        return self._format.reply(converted if body is None else body, Sent(), tariff)


async def _fed_to(accumulator: Accumulator, chunks: AsyncStream[Any]) -> AsyncIterator[Any]:
    async with chunks:
        async for chunk in chunks:
            accumulator.feed(_data(chunk))
            yield chunk


def _data(model: BaseModel) -> dict[str, Any]:
    return model.to_dict(mode="json", warnings=False)
