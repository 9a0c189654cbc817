"""Copy a provider's SDK client for one attempt at a request. The user's own keeps its settings.

The openai, anthropic and groq SDKs, among others, have clients of one shape, around an httpx client.
"""

import asyncio
import threading
from collections.abc import AsyncGenerator, Callable
from contextlib import suppress
from contextvars import Context
from typing import Any
from weakref import WeakKeyDictionary

from dalsegno.failures import Failure, Kind
from dalsegno.failures.exceptions import OTHER_LOOP, is_of_another_loop
from dalsegno.runtime.records import with_fields

_copies: WeakKeyDictionary[Any, dict[asyncio.AbstractEventLoop, Any]] = WeakKeyDictionary()
_twins: WeakKeyDictionary[Any, tuple[object, Any]] = WeakKeyDictionary()
_unwrapped: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()
_lock = threading.Lock()


def for_one_attempt(client: Any, **options: object) -> Any:
    """Return a copy that makes no retries. If it is async, it works on the running event loop."""
    http = for_this_loop(without_retrying_transports(client._client))
    plain = [each for each in vars(client).values() if isinstance(each, str | float)]
    settings = [options, plain, client.base_url, client.timeout, http]
    kept = _twins.get(client)  # a new copy's first request is slow
    if kept is None or kept[0] != settings:
        kept = _twins[client] = settings, _copy(client, http_client=http, **options)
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
    """Return a copy of an async httpx client, with connections that only the running loop uses.

    A pooled connection works only on the loop that opened it. On another, a request is sent and paid for, and
    its reply is lost. The user's own code may use the client on any loop, so its pool is left alone.
    """
    if not (hasattr(client, "aclose") and hasattr(client, "_mounts")):  # it is sync, or not httpx's
        return client
    loop = asyncio.get_running_loop()
    with _lock:
        if (copy := _copies.get(client, {}).get(loop)) is None:
            _drop_closed_copies()
            copy = _copies.setdefault(client, {})[loop] = _with_own_pools(client)
    vars(copy).update(vars(client), _transport=copy._transport, _mounts=copy._mounts, aclose=_stay_open)
    return copy


def _drop_closed_copies() -> None:
    """A framework may make and close a client for each run. Its connections can't wait for the collector."""
    for client, copies in [*_copies.items()]:
        for loop in [loop for loop in copies if client.is_closed or loop.is_closed()]:
            Context().run(delattr, copies.pop(loop), "_lifetime")  # so the task that closes it is no run's
        if not copies:
            del _copies[client]


def _with_own_pools(client: Any) -> Any:
    copy = _with_each_transport(client, _with_empty_pool)
    pools = [each._pool for each in _transports(copy) if hasattr(each, "_pool")]
    copy._lifetime = _closing_with_the_loop(pools)
    with suppress(StopIteration):
        anext(copy._lifetime).send(None)
    return copy


async def _closing_with_the_loop(pools: list[Any]) -> AsyncGenerator[None, None]:
    """The loop closes this generator as it shuts down, or when the generator is collected."""
    try:
        yield
    finally:
        for pool in pools:
            await pool.aclose()


async def _stay_open() -> None:
    """An SDK's HTTP client closes itself when it is collected, which may be before its stream is read."""


def lost_with_its_loop(error: BaseException) -> Failure | None:
    """The fault of a connection that the user's own code opened on another event loop."""
    return Failure(Kind.CONNECTION_LOST, OTHER_LOOP) if is_of_another_loop(error) else None


def _with_empty_pool(transport: Any) -> Any:
    if not hasattr(transport, "_pool"):  # a transport of the user's own
        return transport
    return with_fields(transport, _pool=with_fields(transport._pool, _connections=[], _requests=[]))
