"""The HTTP client of a wrapped SDK client. It makes model requests steps, and passes on all others."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from dalsegno.integrations.clients.api import Api
from dalsegno.integrations.clients.chat import Chat
from dalsegno.integrations.clients.envelope import Envelope
from dalsegno.integrations.clients.exchange import Exchange
from dalsegno.integrations.clients.history import History
from dalsegno.integrations.clients.messages import Messages
from dalsegno.integrations.clients.offers import DeclaredTools
from dalsegno.integrations.clients.responses import Responses
from dalsegno.integrations.clients.streams import byte_stream
from dalsegno.integrations.clients.upstream import Upstream
from dalsegno.models.formats.values import as_object

APIS: dict[str, tuple[Api, ...]] = {"openai": (Chat(), Responses()), "anthropic": (Messages(),)}

latest_envelope: ContextVar[Envelope | None] = ContextVar("dalsegno_envelope", default=None)


class Gateway:
    """The SDK never sees a failed model request, so its own retries apply only to the other endpoints."""

    def __init__(self, http_client: Any, sdk: str, declared: DeclaredTools) -> None:
        earlier = getattr(http_client.send, "__self__", None)  # a client may be wrapped twice
        self._upstream: Upstream = (
            earlier._upstream if isinstance(earlier, Gateway) else Upstream(http_client)
        )
        self._sdk, self.declared, self.is_async = sdk, declared, self._upstream.is_async

    def http_client(self) -> Any:
        """The SDKs take only the library's own class. This one has no connections: the user's has them."""
        library, inner = self._upstream.library, self._upstream.client
        if self.is_async:
            client = library.AsyncClient(transport=library.AsyncBaseTransport(), trust_env=False)
            client.send, client.aclose = self._send_async, inner.aclose
        else:
            client = library.Client(transport=library.BaseTransport(), trust_env=False)
            client.send, client.close = self._send, inner.close
        client.build_request = self._upstream.build_request
        return client

    def around(self, request: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the SDK client's `request`, so that it raises a model request's own error."""

        def in_sync(*args: Any, **options: Any) -> Any:
            with _unpacked():
                return request(*args, **options)

        async def in_async(*args: Any, **options: Any) -> Any:
            with _unpacked():
                return await request(*args, **options)

        return in_async if self.is_async else in_sync

    def answer(self, exchange: Exchange) -> Any:
        """Take the step, and return the reply's body or else a response that streams it."""
        if exchange.is_streamed:
            return self._streamed(exchange, byte_stream(self._upstream.library, False)(exchange))
        return exchange.body(exchange.turn.step.wait())

    async def answer_async(self, exchange: Exchange) -> Any:
        if exchange.is_streamed:
            return self._streamed(exchange, await byte_stream(self._upstream.library, True)(exchange).begin())
        return exchange.body(await exchange.turn.step)

    def _send(self, request: Any, **options: Any) -> Any:
        with _packed():
            if exchange := self._exchange(request, options):
                return self._response(request, self.answer(exchange))
        return self._upstream.send(request, **options)

    async def _send_async(self, request: Any, **options: Any) -> Any:
        with _packed():
            if exchange := self._exchange(request, options):
                return self._response(request, await self.answer_async(exchange))
        return await self._upstream.send(request, **options)

    def _exchange(self, request: Any, options: dict[str, Any]) -> Exchange | None:
        api = next((api for api in APIS[self._sdk] if request.url.path.endswith(api.wire.path)), None)
        if api is None or request.method != "POST":
            return None
        body = as_object(json.loads(request.content))
        latest_envelope.set(envelope := Envelope(api, self._upstream, request, body, options))
        return Exchange(envelope, History(api, body.get(api.history)), self.declared, request.content)

    def _response(self, request: Any, answer: Any) -> Any:
        if not isinstance(answer, dict):
            return answer
        headers, content = {"content-type": "application/json"}, json.dumps(answer).encode()
        return self._upstream.library.Response(200, headers=headers, content=content, request=request)

    def _streamed(self, exchange: Exchange, stream: object) -> Any:
        headers, request = {"content-type": "text/event-stream"}, exchange.envelope.request
        return self._upstream.library.Response(200, headers=headers, stream=stream, request=request)


class _PastTheSdk(BaseException):
    """Carries an error, since an SDK may take any `Exception` of `send` for a lost connection and retry."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@contextmanager
def _packed() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _PastTheSdk(error) from None


@contextmanager
def _unpacked() -> Iterator[None]:
    try:
        yield
    except _PastTheSdk as carrier:
        raise carrier.error from carrier.error.__cause__
