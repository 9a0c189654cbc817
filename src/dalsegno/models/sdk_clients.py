"""Copy a provider's SDK client for one attempt at a request. The user's own keeps its settings.

The openai, anthropic and groq SDKs, among others, have clients of one shape, around an httpx client.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from dalsegno.failures import Failure, Kind
from dalsegno.runtime.records import with_fields

_OTHER_LOOP = ("Event loop is closed", "a different event loop", "attached to a different loop")
_owners: WeakKeyDictionary[Any, tuple[asyncio.AbstractEventLoop, object]] = WeakKeyDictionary()
_twins: WeakKeyDictionary[Any, tuple[object, Any]] = WeakKeyDictionary()
_unwrapped: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_lock = threading.Lock()


def for_one_attempt(client: Any, **options: object) -> Any:
    """Return a copy that makes no retries. If it is async, it works on the running event loop."""
    if (http := for_this_loop(without_retrying_transports(client._client))) is not client._client:
        return _copy(client, http_client=http, **options)
    plain = [each for each in vars(client).values() if isinstance(each, str | float)]
    settings = [options, plain, client.base_url, client.timeout, http]
    kept = _twins.get(client)  # a new copy's first request is slow
    if kept is None or kept[0] != settings:
        kept = _twins[client] = settings, _copy(client, **options)
    return kept[1]


def _copy(client: Any, **options: object) -> Any:
    copy = client.with_options(max_retries=0, **options)
    if type(copy).__name__ in ("OpenAI", "AzureOpenAI", "AsyncOpenAI", "AsyncAzureOpenAI"):
        from dalsegno.models.chat_resource import with_quick_chat  # which imports openai

        return with_quick_chat(copy)
    return copy


def retrying_transports(http: Any) -> list[Any]:
    """Find pydantic-ai's transports that retry in an httpx client. They would multiply with the ladder."""
    return [*filter(_is_retrying, _transports(http))] if hasattr(http, "_mounts") else []


def without_retrying_transports(http: Any) -> Any:
    if not retrying_transports(http):
        return http
    if http not in _unwrapped:
        _unwrapped[http] = _with_each_transport(http, _inside_retries)
    return _unwrapped[http]


def _is_retrying(transport: object) -> bool:
    return type(transport).__name__.endswith("TenacityTransport")


def _inside_retries(transport: Any) -> Any:
    return _inside_retries(transport.wrapped) if _is_retrying(transport) else transport


def _transports(http: Any) -> list[Any]:
    return [http._transport, *http._mounts.values()]


def _with_each_transport(http: Any, change: Callable[[Any], Any]) -> Any:
    mounts = {pattern: change(transport) for pattern, transport in http._mounts.items()}
    closing = {"aclose": _stay_open} if hasattr(http, "aclose") else {}
    return with_fields(http, _transport=change(http._transport), _mounts=mounts, **closing)


def for_this_loop(client: Any) -> Any:
    """Return the httpx client or, while another running loop uses it, a copy that keeps no connections.

    A pooled connection works only on the loop that opened it, and each `run()` has a loop of its own. On
    another loop, a request is sent and paid for, and its reply is lost.
    """
    if not (hasattr(client, "aclose") and hasattr(client, "_mounts")):  # it is sync, or not httpx's
        return client
    loop = asyncio.get_running_loop()
    with _lock:
        owner, _ = _owners.get(client, (None, None))
        if owner is None or owner.is_closed():
            pools = [each._pool for each in _transports(client) if hasattr(each, "_pool")]
            for pool in pools if owner else ():  # a loop that is closed by hand closes no generators
                pool._connections = []
            owner, _ = _owners[client] = loop, (lifetime := _closing_with_the_loop(pools))
            with suppress(StopIteration):
                anext(lifetime).send(None)
    return client if owner is loop else _with_each_transport(client, _unpooled)


async def _closing_with_the_loop(pools: list[Any]) -> AsyncGenerator[None, None]:
    """A client that is collected later would close its connections on another loop, which fails."""
    try:
        yield
    finally:
        for pool in pools:
            await pool.aclose()


async def _stay_open() -> None:
    """An SDK's HTTP client closes itself when it is collected, which may be before its stream is read."""


def lost_with_its_loop(error: BaseException) -> Failure | None:
    """The fault of a connection that the user's own code opened on another event loop."""
    if type(error) is RuntimeError and str(error).endswith(_OTHER_LOOP):
        return Failure(Kind.CONNECTION_LOST, "The connection belonged to another event loop.")
    return None


def _unpooled(transport: Any) -> Any:
    if not hasattr(transport, "_pool"):  # a transport of the user's own
        return transport
    pool = with_fields(transport._pool, _connections=[], _requests=[], _max_keepalive_connections=0)
    return with_fields(transport, _pool=pool)
