"""See the provider's own reply behind one of the SDK's models."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import aclosing
from contextvars import ContextVar
from typing import Any, cast

from agents import Model
from openai import AsyncOpenAI, AsyncStream, BaseModel
from openai.resources.responses import AsyncResponses

from dalsegno.integrations.openai_agents.requests import ModelRequest
from dalsegno.models import Reply
from dalsegno.models.chat_resource import quickly, with_quick_chat
from dalsegno.models.formats.base import Accumulator, Sent
from dalsegno.models.formats.chat import CHAT
from dalsegno.models.formats.responses import RESPONSES
from dalsegno.models.pricing import Tariff
from dalsegno.models.sdk_clients import for_one_attempt
from dalsegno.runtime.records import with_fields


class _Responses(AsyncResponses):
    async def create(self, **options: Any) -> Any:
        return await super().create(**quickly(options))


class Tap:
    """Serves one attempt, as the `current_tap`. The SDK drops the finish reason, which the checks need.

    Attributes:
        model: The user's model. An OpenAI one is a copy, whose client makes no retries.
    """

    def __init__(self, model: Model, client: AsyncOpenAI | None) -> None:
        self.model = model
        self._format = RESPONSES
        self._whole: object = None
        self._stream: Accumulator | None = None
        if client:
            self.model = with_fields(model, _client=_tapped(for_one_attempt(client)))

    def see(self, path: str, answer: Any, *, is_streamed: bool) -> Any:
        """Take what the client has got, and return what the model is to get."""
        self._format = CHAT if path.endswith(CHAT.path) else RESPONSES
        if isinstance(answer, AsyncStream) and self._format is CHAT:
            self._stream = CHAT.accumulator(Sent())
            return _fed_to(self._stream, answer)
        if not is_streamed:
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


current_tap: ContextVar[Tap] = ContextVar("dalsegno_openai_agents_tap")


def _tapped(single: AsyncOpenAI) -> AsyncOpenAI:
    """Return a copy of dalsegno's own client that shows each reply to the current tap. It is made once."""

    async def post(path: str, **options: Any) -> Any:
        tap, answer = current_tap.get(None), await single.post(path, **options)
        return tap.see(path, answer, is_streamed=bool(options.get("stream"))) if tap else answer

    if "_tapped" not in vars(single):
        copy: AsyncOpenAI = with_fields(single, post=post, with_options=lambda **_: copy)
        vars(copy).pop("chat", None)  # each resource is cached, with its client's `post`
        vars(copy)["responses"] = _Responses(copy)
        vars(single)["_tapped"] = with_quick_chat(copy)
    return cast(AsyncOpenAI, vars(single)["_tapped"])


async def _fed_to(accumulator: Accumulator, chunks: AsyncStream[Any]) -> AsyncIterator[Any]:
    async with chunks:
        async for chunk in chunks:
            accumulator.feed(_data(chunk))
            yield chunk


def _data(model: BaseModel) -> dict[str, Any]:
    return model.to_dict(mode="json", warnings=False)
