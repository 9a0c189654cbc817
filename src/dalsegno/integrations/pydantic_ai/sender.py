"""Make one request through a pydantic-ai model."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from pydantic_ai import RunContext, exceptions
from pydantic_ai import messages as ai
from pydantic_ai.models import Model, ModelRequestParameters
from pydantic_ai.models.fallback import ResponseRejected
from pydantic_ai.settings import ModelSettings

from dalsegno.failures import Failure, Kind, classify
from dalsegno.integrations.pydantic_ai.model_copies import for_attempt, innermost
from dalsegno.integrations.pydantic_ai.replies import as_reply, finish_reason
from dalsegno.integrations.pydantic_ai.requests import with_correction
from dalsegno.integrations.pydantic_ai.streams import TextRelay
from dalsegno.models import Finish, Reply
from dalsegno.models.addresses import model_address
from dalsegno.models.base import UNREPORTED, OnText
from dalsegno.models.sdk_clients import lost_with_its_loop
from dalsegno.models.streams import unfinished
from dalsegno.outputs import Usage
from dalsegno.workflows.external import ExternalModel

_NO_REPLY = (exceptions.ModelEmptyResponseError, exceptions.ModelInvalidResponseError)


@dataclass(frozen=True)
class AgentRequest:
    """What the framework has asked of its model. `relay` is set if it wants a stream."""

    messages: list[ai.ModelMessage]
    settings: ModelSettings
    parameters: ModelRequestParameters
    context: RunContext[Any] | None = None
    relay: TextRelay | None = None


class Sender(ExternalModel):
    def __init__(self, model: Model, request: AgentRequest) -> None:
        self._model, self._request = model, request
        self.core = core = innermost(model)
        self.settings: dict[str, Any] = {**(core.settings or {}), **request.settings}
        self.name = core.model_id
        if core.provider:
            key = getattr(core.provider.client, "api_key", None)
            self.address = model_address(core.system, core.model_name, core.base_url, key)

    async def send(self, correction: str | None, on_text: OnText | None) -> Reply:
        """It runs on the workflow's event loop, so the runs of a batch can share the model's connections."""
        relay = self._request.relay
        try:
            reply = self._read(await self._respond(correction, on_text))
        except Exception as error:
            if not isinstance(cause := _underlying(error), ResponseRejected):
                if relay:
                    relay.delivered.note_failure(classify(cause))
                raise cause from cause.__cause__
            reply = self._rejected(error)
        return relay.noted(reply) if relay else reply

    async def _respond(self, correction: str | None, on_text: OnText | None) -> ai.ModelResponse:
        request, (model, no_retries) = self._request, for_attempt(self._model)
        settings = request.settings | no_retries
        messages = with_correction(request.messages, correction) if correction else request.messages
        if request.relay is None:
            return await model.request(messages, settings, request.parameters)
        async with model.request_stream(messages, settings, request.parameters, request.context) as stream:
            await request.relay.follow(stream, on_text)
        return stream.get()

    def _read(self, response: ai.ModelResponse) -> Reply:
        is_chat = any(cls.__name__ == "OpenAIChatModel" for cls in type(self.core).__mro__)
        reason = finish_reason(response, is_invented=is_chat)
        if reason is None and self.core.provider is None:  # a function or a test model need not give one
            reason = "stop"
        reply = as_reply(response, self._usage(response), reason, self.settings.get("max_tokens"))
        may_be_stream = self._request.relay or not is_chat  # Anthropic's model streams a long reply by itself
        if reason is None and may_be_stream and reply.finish is not Finish.COMPLETE:
            return replace(reply, failure=unfinished())
        return reply

    def _rejected(self, group: Any) -> Reply:
        """The reply was paid for. The user wants the next model, and not this one again."""
        attempt = group.attempts[-1]
        response = ai.ModelResponse(
            [], usage=attempt.usage, model_name=attempt.model_name, provider_name=attempt.provider_name
        )
        failure = Failure(Kind.CONTENT_FILTER, "The reply was rejected by fallback_on.")
        return Reply(usage=self._usage(response), failure=failure)

    def _usage(self, response: ai.ModelResponse) -> Usage:
        used = response.usage
        if used.unmeasured_requests or not (used.input_tokens or used.output_tokens):
            return UNREPORTED
        if used.cost is None and self.has_price:  # the framework keeps it, and does not work it out again
            with suppress(LookupError, ValueError):  # odd counts must not lose a reply that was paid for
                used.cost = response.cost().total_price
        return Usage(
            1, used.input_tokens, used.output_tokens, None if used.cost is None else float(used.cost)
        )


def _underlying(error: Exception) -> Exception:
    """Return the error that says most about the fault."""
    while isinstance(error, exceptions.FallbackExceptionGroup):
        error = error.exceptions[0]
    if lost := lost_with_its_loop(error):
        return lost
    if isinstance(error, exceptions.ContentFilterError):
        return Failure(Kind.CONTENT_FILTER, error.message)
    if isinstance(error, _NO_REPLY) or type(error) is exceptions.UnexpectedModelBehavior:
        return Failure(Kind.MALFORMED_OUTPUT, getattr(error, "message", str(error)))
    if type(error) is exceptions.ModelAPIError and isinstance(error.__cause__, ValueError):  # a broken body
        return Failure(Kind.MALFORMED_OUTPUT, error.message)
    return error
