"""Carry a request to its server: straight there with aiohttp, or through the environment's proxies.

aiohttp takes a third of httpx2's CPU, but knows no SOCKS, and reads the proxy variables in another way than
the SDKs do. Both senders give httpx2's responses and errors. Neither retries, keeps a cookie (one key's
session is not another's), or follows a redirect (which would take the prompt somewhere else).
"""

import asyncio
import base64
import io
import math
import re
import socket
import ssl
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager, contextmanager, suppress
from functools import lru_cache, partial
from http.cookiejar import CookieJar, DefaultCookiePolicy
from typing import Any

import aiohttp
import httpx2
import yarl
from aiohttp.http import HttpProcessingError

from dalsegno.models.framing import MAX_HEAD, ReplyProtocol
from dalsegno.models.transport import Post

CONNECT_TIMEOUT = 10
MAX_REQUESTS = 1_000  # at once, from one loop to one address, as in the SDKs

_PER_CLIENT = 10
_IDLE = 5  # seconds for which an unused connection is kept
_ONE_WRITE = 2**20  # bytes. aiohttp wants a longer body as a file
_DENSE, _GATHER = 0.005, 0.02  # seconds: a shorter gap between a stream's packets, and the pause after it
_SMALL = 16 * 1024  # bytes
_SLICES = 10  # of the time to connect

# Seconds of silence before a probe (macOS has its own name for it), seconds between probes, and their number.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}

_ERRORS = (  # the most specific first
    (aiohttp.ConnectionTimeoutError, httpx2.ConnectTimeout),
    (aiohttp.ClientConnectorError, httpx2.ConnectError),
    (TimeoutError, httpx2.ReadTimeout),
    (aiohttp.InvalidURL, httpx2.UnsupportedProtocol),
    (aiohttp.ClientResponseError | HttpProcessingError, httpx2.RemoteProtocolError),
    (aiohttp.ClientError | OSError, httpx2.ReadError),
    (ValueError, httpx2.LocalProtocolError),  # a header with a line break
)


class DirectSender:
    def __init__(self, tls: ssl.SSLContext) -> None:
        self._session = aiohttp.ClientSession(
            connector=_Connector(
                ssl=tls, limit=MAX_REQUESTS, keepalive_timeout=_IDLE, socket_factory=_new_socket
            ),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,  # the response does it, a bounded piece at a time
            max_field_size=MAX_HEAD,
            max_headers=1_000,
        )

    @asynccontextmanager
    async def send(
        self, request: Post, timeout: float, connect: float | None = None
    ) -> AsyncIterator[httpx2.Response]:
        connect = connect or min(CONNECT_TIMEOUT, timeout)
        (address, login, empty), content = _target(request.url), request.content
        with _translated():
            # aiohttp does not time its writes.
            async with asyncio.timeout(max(connect, CONNECT_TIMEOUT) + timeout):
                reply = await self._session.post(
                    address,
                    data=content if len(content) <= _ONE_WRITE else io.BytesIO(content),
                    headers={**request.headers, "authorization": login} if login else request.headers,
                    allow_redirects=False,
                    timeout=aiohttp.ClientTimeout(sock_read=timeout, sock_connect=connect),
                )
        try:
            yield httpx2.Response(reply.status, headers=reply.raw_headers, stream=_Body(reply), request=empty)
        finally:
            reply.release()  # this closes a connection whose reply has not been read to its end

    async def close(self) -> None:
        await self._session.close()


@lru_cache(maxsize=64)
def _target(url: httpx2.URL) -> tuple[yarl.URL, str | None, httpx2.Request]:
    """Return the address for aiohttp, the header for its login, and an empty request for its responses."""
    address = yarl.URL(f"{url.scheme}://{url.netloc.decode()}{url.raw_path.decode()}", encoded=True)
    credentials = base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
    return address, f"Basic {credentials}" if url.userinfo else None, httpx2.Request("POST", url)


class _Body(httpx2.AsyncByteStream):
    def __init__(self, reply: aiohttp.ClientResponse) -> None:
        self._reply = reply

    async def __aiter__(self) -> AsyncIterator[bytes]:
        reply, now, previous = self._reply, asyncio.get_running_loop().time, -math.inf
        is_stream = reply.content_type == "text/event-stream"
        with _translated():
            while chunk := await self._read():
                is_dense = is_stream and now() - previous < _DENSE and len(chunk) < _SMALL
                yield chunk
                if is_dense:
                    await self._let_gather()
                previous = now()

    async def _read(self) -> bytes:
        """Once the connection has broken, aiohttp would withhold what had arrived before."""
        content = self._reply.content
        if content.exception() and (arrived := b"".join(content._buffer)):
            content._buffer.clear()
            return arrived
        return await content.readany()

    async def _let_gather(self) -> None:
        """Leave a fast model's next tokens in the socket for a moment. A wake-up costs more than a token."""
        if transport := self._reply.connection and self._reply.connection.transport:
            transport.pause_reading()
            try:
                await asyncio.sleep(_GATHER)
            finally:
                transport.resume_reading()


class _Connector(aiohttp.TCPConnector):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._factory = partial(ReplyProtocol, loop=self._loop)  # type: ignore[assignment]

    async def _create_connection(self, req: Any, traces: Any, timeout: aiohttp.ClientTimeout) -> Any:
        """Time the connection in slices, so that a busy loop sees that it is made before it gives up."""
        loop, seconds = asyncio.get_running_loop(), timeout.sock_connect or CONNECT_TIMEOUT

        tick: asyncio.TimerHandle

        def count_down(left: int) -> None:
            nonlocal tick
            if left:
                tick = loop.call_later(seconds / _SLICES, count_down, left - 1)
            else:
                timer.reschedule(0)

        async with asyncio.timeout(None) as timer:
            tick = loop.call_later(seconds / _SLICES, count_down, _SLICES - 1)
            try:
                return await super()._create_connection(req, traces, aiohttp.ClientTimeout())
            finally:
                tick.cancel()


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        for theirs, ours in _ERRORS:
            if isinstance(error, theirs):
                raise ours(_without_address(error)) from None
        raise


def _without_address(error: Exception) -> str:
    """Some errors quote the whole address, whose query may hold a key."""
    if isinstance(error, aiohttp.ClientResponseError | HttpProcessingError):
        return error.message
    return re.sub(r"https?://\S+", "the server", str(error))


class ProxySender:
    """A client looks through all its connections at each request, so each client has few."""

    def __init__(self, tls: ssl.SSLContext) -> None:
        self._tls = tls
        self._clients: list[httpx2.AsyncClient] = []
        self._free: asyncio.LifoQueue[httpx2.AsyncClient] = asyncio.LifoQueue()  # once for each free place

    @asynccontextmanager
    async def send(self, post: Post, timeout: float) -> AsyncIterator[httpx2.Response]:
        if self._free.empty() and len(self._clients) * _PER_CLIENT < MAX_REQUESTS:
            no_cookies = CookieJar(DefaultCookiePolicy(allowed_domains=[]))
            self._clients.append(httpx2.AsyncClient(verify=self._tls, cookies=no_cookies))
            for _ in range(_PER_CLIENT):
                self._free.put_nowait(self._clients[-1])
        request, limits = post.for_httpx(), httpx2.Timeout(timeout, connect=min(timeout, CONNECT_TIMEOUT))
        request.extensions = {"timeout": limits.as_dict(), "trace": _watch_connections}
        client = await self._free.get()
        try:
            async with aclosing(await client.send(request, stream=True)) as response:
                yield response
        finally:
            self._free.put_nowait(client)

    async def close(self) -> None:
        for client in self._clients:
            await client.aclose()


def _new_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    sock = socket.socket(*address[:3])
    _keep_alive(sock)
    return sock


async def _watch_connections(step: str, info: dict[str, Any]) -> None:
    if step.endswith("connect_tcp.complete"):
        _keep_alive(info["return_value"].get_extra_info("socket"))


def _keep_alive(sock: socket.socket) -> None:
    """Probe a silent connection, or a NAT drops it while the model is still at work."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEP_ALIVE.items():
        if hasattr(socket, name):
            with suppress(OSError):  # a sandbox's network stack may lack it
                sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
