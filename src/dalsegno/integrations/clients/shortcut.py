"""Make a loop's next request without the SDK, which would read and encode the whole history again.

A `create` whose other arguments are those of the one before goes in the envelope that the SDK built for that.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from types import FunctionType
from typing import Any, NamedTuple

from pydantic import BaseModel

from dalsegno.integrations.clients.api import Api
from dalsegno.integrations.clients.envelope import Envelope
from dalsegno.integrations.clients.exchange import Exchange
from dalsegno.integrations.clients.gateway import Gateway, latest_envelope
from dalsegno.integrations.clients.history import History
from dalsegno.integrations.clients.plain_data import NotPlainError, is_plain
from dalsegno.models.snapshots import snapshot

_CLIENTS = {"OpenAI", "AzureOpenAI", "Anthropic"}  # others may sign a request's body
_INERT = {"_client", "_otel", "_lazy_tracer", "request", "_build_request", "copy", "with_options"}
_LEFT_OUT = ("Omit", "NotGiven")
_RESPONSE_IDS = ("_request_id", "_workspace_id")  # the SDKs set these from the response's headers


class _Precedent(NamedTuple):
    """A request that went through the SDK: what it was made of, and what came of it."""

    given: object  # a snapshot
    settings: dict[str, Any]
    envelope: Envelope
    typed: Callable[[Any], Any]  # makes the SDK's type of the gateway's answer


_precedent: ContextVar[tuple[Shortcut, _Precedent] | None] = ContextVar("dalsegno_precedent", default=None)


class Shortcut:
    """Serves the `create` of one resource of a wrapped client."""

    def __init__(self, client: Any, resource: Any, api: Api, gateway: Gateway) -> None:
        self._client, self._resource, self._api, self._gateway = client, resource, api, gateway

    def create(self) -> Callable[..., Any]:
        resource = self._resource

        def in_sync(**arguments: Any) -> Any:
            if known := self._like_the_last(arguments):
                exchange, typed = known
                return typed(self._gateway.answer(exchange))
            remember = self._remembering(arguments)
            return remember(type(resource).create(resource, **arguments))

        async def in_async(**arguments: Any) -> Any:
            if known := self._like_the_last(arguments):
                exchange, typed = known
                return typed(await self._gateway.answer_async(exchange))
            remember = self._remembering(arguments)
            return remember(await type(resource).create(resource, **arguments))

        return wraps(resource.create)(in_async if self._gateway.is_async else in_sync)

    def _like_the_last(self, arguments: dict[str, Any]) -> tuple[Exchange, Callable[[Any], Any]] | None:
        owner, last = _precedent.get() or (None, None)
        if not (last and owner is self and self._api.history in arguments):
            return None
        if not (last.given == self._given(arguments) and last.settings == vars(self._client)):
            return None
        try:
            history = History(self._api, arguments[self._api.history])
        except NotPlainError:
            return None
        return Exchange(last.envelope, history, self._gateway.declared), last.typed

    def _remembering(self, arguments: dict[str, Any]) -> Callable[[Any], Any]:
        """Note what the SDK is about to be given. The function takes its reply, and returns it."""
        given, settings = self._given(arguments), dict(vars(self._client))
        given = snapshot(given) if is_plain(given) else None
        latest_envelope.set(None)

        def remember(reply: Any) -> Any:
            envelope, typed = latest_envelope.get(), _maker_of(reply, self._client)
            is_replaced = self._api.history in (arguments.get("extra_body") or ())
            if given and envelope and typed and not is_replaced and self._builds_alike(envelope):
                now = vars(self._client)  # the SDK fills in some of its own at the first request
                filled = {name: each for name, each in now.items() if name in ("_platform", "_lazy_tracer")}
                _precedent.set((self, _Precedent(given, settings | filled, envelope, typed)))
            return reply

        return remember

    def _given(self, arguments: dict[str, Any]) -> object:
        given = {
            name: each
            for name, each in arguments.items()
            if name != self._api.history and type(each).__name__ not in _LEFT_OUT
        }
        return given, self._client._custom_headers, self._client._custom_query

    def _builds_alike(self, envelope: Envelope) -> bool:
        """Whether equal arguments make equal requests, and nothing expects to see them in the SDK.

        That is not so with a key that is fetched, a hook, middleware, tracing or a patched method.
        """
        client, kind = self._client, type(self._client)
        methods = (type(self._resource).create, kind.request, client.request)
        settings = (each for name, each in vars(client).items() if name not in _INERT)
        return (
            envelope.route.is_direct
            and "traceparent" not in envelope.route.headers
            and getattr(client, "_open_telemetry", {}).get("propagation", True)
            and not client._strict_response_validation
            and kind.__name__.removeprefix("Async") in _CLIENTS
            and all(map(_is_unpatched, methods))
            and all(map(_is_constant, settings))
        )


def _is_unpatched(method: object) -> bool:
    homes = ("openai.", "anthropic.", "dalsegno.")
    return type(method) is FunctionType and method.__globals__["__name__"].startswith(homes)


def _is_constant(setting: object) -> bool:
    """Whether it is data, a class or one of the client's resources."""
    is_resource = type(setting).__module__.startswith(("openai.resources", "anthropic.resources"))
    is_option = isinstance(setting, type | frozenset) or type(setting).__name__ in ("URL", "Timeout")
    return is_resource or is_option or is_plain(setting)


def _maker_of(reply: Any, client: Any) -> Callable[[Any], Any] | None:
    """It keeps no reference to the reply, since a stream is closed when its reader drops it."""
    kind = type(reply)
    if kind.__name__ in ("Stream", "AsyncStream"):
        parts = {"cast_to": reply._cast_to, "client": client, "options": reply._options}
        return lambda response: kind(response=response, **parts)
    if not isinstance(reply, BaseModel):  # a raw response
        return None
    ids = [name for name in _RESPONSE_IDS if hasattr(reply, name)]

    def whole(body: dict[str, Any]) -> Any:
        typed = kind.model_construct(**body)
        for name in ids:
            setattr(typed, name, None)
        return typed

    return whole
