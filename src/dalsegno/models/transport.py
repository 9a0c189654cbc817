"""Send one request through an official SDK, from whichever event loop is running.

A socket belongs to the loop that opened it, and each `run()` has a fresh loop. So the SDK clients are kept
by loop, not by model, and hold no key: each request brings its own.
"""

from __future__ import annotations

import asyncio
import json
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterable, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cache
from types import ModuleType
from typing import TYPE_CHECKING, Any

from dalsegno.extras import require
from dalsegno.failures import Failure, Kind
from dalsegno.models.connection import Provider, ProviderConfig
from dalsegno.models.surrogates import clean_text

if TYPE_CHECKING:
    import httpx2

CONNECT_TIMEOUT = 10
MAX_REQUESTS = 1_000  # at once, from one loop to one address, as in the SDKs
PER_CLIENT = 10
MAX_BODY = 32 * 2**20  # bytes, once decompressed
MAX_STREAM = 4 * MAX_BODY  # an event wraps each token in some 300 bytes
MAX_ERROR_BODY = 2**20

# Seconds of silence before a probe (macOS has its own name for it), seconds between probes, and their number.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPALIVE": 60, "TCP_KEEPINTVL": 60, "TCP_KEEPCNT": 5}

_LENIENT = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))
_STRICT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_DECODER = json.JSONDecoder(strict=False)


def load_sdk(provider: Provider) -> ModuleType:
    """Do the slow work that comes before a first request."""
    sdk = require(provider.id, extra=provider.id)
    _ssl_context()
    return sdk


@asynccontextmanager
async def post(
    connection: ProviderConfig, path: str, body: bytes, headers: Mapping[str, str], timeout: float
) -> AsyncIterator[httpx2.Response]:
    """Send `body` once, and yield the response unread. The SDK raises on any status but 2xx."""
    import httpx2

    pool = await _pool_for(connection)
    options = {
        "headers": {
            "Content-Type": "application/json",
            "Authorization": f"Bearer {connection.key}" if connection.key else pool.omit,
            **({"api-key": connection.key} if connection.wants_key_header else {}),
            **headers,
        },
        "timeout": httpx2.Timeout(
            connect=min(timeout, CONNECT_TIMEOUT), read=timeout, write=timeout, pool=None
        ),
    }
    client = await pool.take()
    try:
        url = connection.url_of(path)  # whole, or the SDK joins it each time
        response = await client.post(url, cast_to=httpx2.Response, content=body, options=options, stream=True)
        try:
            yield response
        finally:
            await response.aclose()
    finally:
        pool.free.put_nowait(client)


def is_stream(response: httpx2.Response) -> bool:
    return response.headers.get("content-type", "").partition(";")[0].strip().lower() == "text/event-stream"


def too_large() -> Failure:
    return Failure(Kind.MALFORMED_OUTPUT, f"The reply is over {MAX_BODY // 2**20} MiB.")


async def _limit_body(response: httpx2.Response) -> None:
    """Limit a response's size. The SDKs would read a body to its end, however long."""
    read, has_events = response.aiter_bytes, response.is_success and is_stream(response)

    async def read_some(chunk_size: int | None = None) -> AsyncGenerator[bytes]:
        room = MAX_STREAM if has_events else MAX_BODY if response.is_success else MAX_ERROR_BODY
        async for chunk in read(chunk_size):
            yield chunk
            if (room := room - len(chunk)) < 0:
                await response.aclose()
                if response.is_success:
                    raise too_large()
                return
        if has_events:
            yield b"\n\n"  # some servers do not end their last event

    response.aiter_bytes = read_some  # type: ignore[method-assign]
    if has_events:
        response.encoding = "utf-8-sig"


async def _watch_connections(request: httpx2.Request) -> None:
    """A trace sets the socket options, since our own transport would lose the environment's proxies."""
    request.extensions["trace"] = _keep_alive


async def _keep_alive(step: str, info: dict[str, Any]) -> None:
    """Probe a silent connection, or a NAT drops it while the model is still at work."""
    if step.endswith("connect_tcp.complete"):
        sock = info["return_value"].get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                with suppress(OSError):  # a sandbox's network stack may lack it
                    sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def request_body(fields: Mapping[str, Any], turns: Iterable[bytes], key: str = "messages") -> bytes:
    """Encode `fields`, with the already encoded turns under `key`."""
    try:
        head = _encoded(_STRICT.encode(fields))
    except (TypeError, ValueError) as error:
        raise Failure(Kind.BAD_REQUEST, f"A setting or a schema is not JSON data: {error}") from None
    return b'%b,"%b":[%b]}' % (head.removesuffix(b"}"), key.encode(), b",".join(turns))


def encode_turn(turn: object) -> bytes:
    """Encode a turn. Data from the server goes back unchanged, even a NaN."""
    return _encoded(_LENIENT.encode(turn))


def _encoded(text: str) -> bytes:
    return clean_text(text).encode()  # providers refuse a lone one even when it is escaped


def decode_body(content: bytes) -> object:
    """Return a reply's JSON data, or its text if it is not JSON. The result is valid as UTF-8."""
    text = content.decode("utf-8-sig", errors="replace")
    try:
        data = _DECODER.decode(text)
        if "\\ud" in text or "\\uD" in text:
            return json.loads(clean_text(json.dumps(data, ensure_ascii=False)))
    except (ValueError, RecursionError):
        return text
    return data


class _Pool:
    """Clients of one address. A client looks through all its connections at each request, so each has few."""

    def __init__(self, connection: ProviderConfig) -> None:
        self.clients: list[Any] = []
        self.free: asyncio.LifoQueue[Any] = asyncio.LifoQueue()  # a client once for each request it can take
        self.omit = load_sdk(connection.provider).omit
        self._connection = connection

    async def take(self) -> Any:
        if self.free.empty() and len(self.clients) * PER_CLIENT < MAX_REQUESTS:
            self.clients.append(_new_client(self._connection))
            for _ in range(PER_CLIENT):
                self.free.put_nowait(self.clients[-1])
        return await self.free.get()


class _LoopClients:
    """The clients of one loop, by provider, address and withheld headers."""

    def __init__(self) -> None:
        self.pools: dict[Hashable, _Pool] = {}
        self.lifetime = self._live()

    async def _live(self) -> AsyncGenerator[None]:
        # A loop has no shutdown hook, but `asyncio.run` finalises the generators that were started on it.
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            _by_loop.pop(loop, None)
            for client in [client for pool in self.pools.values() for client in pool.clients]:
                await client.close()


_by_loop: dict[asyncio.AbstractEventLoop, _LoopClients] = {}


async def _pool_for(connection: ProviderConfig) -> _Pool:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        for other in _by_loop.copy():
            if other.is_closed():  # by hand, with its generators left as they were
                _by_loop.pop(other, None)
        _by_loop[loop] = _LoopClients()
        await anext(_by_loop[loop].lifetime)
    pools = _by_loop[loop].pools
    key = connection.provider.id, connection.url, connection.withheld_headers
    if key not in pools:
        pools[key] = _Pool(connection)
    return pools[key]


def _new_client(connection: ProviderConfig) -> Any:
    from http.cookiejar import CookieJar, DefaultCookiePolicy

    sdk = load_sdk(connection.provider)
    http_client = sdk.DefaultAsyncHttpxClient(
        verify=_ssl_context(),
        cookies=CookieJar(DefaultCookiePolicy(allowed_domains=[])),  # one key's session is not another's
        event_hooks={"request": [_watch_connections], "response": [_limit_body]},
        follow_redirects=False,  # a redirect would take the prompt, and maybe the key, somewhere else
        trust_env=not connection.is_loopback,  # no proxy can reach this machine's loopback
    )
    return getattr(sdk, connection.provider.client_class)(
        api_key="per-request",  # without one, the SDK goes looking for credentials
        base_url=connection.parts._replace(query="").geturl(),
        # Here and not with each request, where the anthropic SDK won't omit a workspace or a user profile.
        default_headers=dict.fromkeys(connection.withheld_headers, sdk.omit),
        max_retries=0,
        http_client=http_client,
    )


@cache
def _ssl_context() -> ssl.SSLContext:
    """Loading the certificates is nearly all that a new client costs, so it is done once."""
    import httpx2

    return httpx2.create_ssl_context()
