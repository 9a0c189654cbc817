"""Carry the requests of a framework's httpx2 client with aiohttp, as our own models' are carried.

Only the transport is replaced, so the client's hooks, login, cookies, redirects and proxies all apply.
"""

from contextlib import AsyncExitStack
from types import FunctionType
from typing import Any

import httpx2

from dalsegno.models import transport

_NO_LIMIT = 86_400  # seconds. The ladder times each attempt
_BEYOND_AIOHTTP = ("_proxy", "_uds", "_local_address", "_http2", "_retries")


class DirectTransport(httpx2.AsyncBaseTransport):
    """Stands in for httpx2's own transport, with its certificates, socket options and limit on connections.

    A request goes to the original if that has other settings, or has been patched for tracing or a test.
    """

    def __init__(self, original: httpx2.AsyncHTTPTransport) -> None:
        self._original = original

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        pool: Any = self._original._pool
        if not (_is_plain_post(request) and _is_plain_pool(pool) and _is_unpatched(self._original)):
            return await self._original.handle_async_request(request)
        limits = request.extensions.get("timeout", {})
        read, connect = limits.get("read") or _NO_LIMIT, limits.get("connect") or _NO_LIMIT
        post = transport.Post(request.url, dict(request.headers.items()), request.content, pool._ssl_context)
        async with AsyncExitStack() as exchange:
            await exchange.enter_async_context(await transport.connection_slots(pool, pool._max_connections))
            sender = await transport.direct_sender(tuple(pool._socket_options or ()))
            response = await exchange.enter_async_context(sender.send(post, read, connect))
            response.stream = _Body(response.stream, exchange.pop_all())
        return response


class _Body(httpx2.AsyncByteStream):
    """Keeps the connection until the response is closed."""

    def __init__(self, chunks: Any, exchange: AsyncExitStack) -> None:
        self._chunks, self._exchange = chunks, exchange

    def __aiter__(self) -> Any:
        return aiter(self._chunks)

    async def aclose(self) -> None:
        await self._exchange.aclose()


def _is_plain_post(request: httpx2.Request) -> bool:
    is_whole = type(request.stream) is httpx2.ByteStream
    return request.method == "POST" and is_whole and request.extensions.keys() <= {"timeout"}


def _is_plain_pool(pool: Any) -> bool:
    kinds = type(pool).__name__, type(pool._network_backend).__name__
    has_options = any(map(vars(pool).get, _BEYOND_AIOHTTP))
    return kinds == ("AsyncConnectionPool", "AutoBackend") and not has_options and _is_unpatched(pool)


def _is_unpatched(layer: Any) -> bool:
    method = vars(layer).get("handle_async_request") or type(layer).handle_async_request
    return type(method) is FunctionType and method.__globals__["__name__"].startswith(
        ("httpx2.", "httpcore2.")
    )
