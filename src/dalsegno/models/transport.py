"""Send one request as an official SDK would, from whichever event loop is running.

The SDK supplies the headers and the exceptions. Its request builder is left out, since it costs more than the
rest of a turn. A socket belongs to the loop that opened it, and each `run()` has a fresh loop. So the clients
are kept by loop, not by model, and hold no key: each request brings its own.
"""

from __future__ import annotations

import asyncio
import json
import re
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Hashable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from dalsegno.extras import require
from dalsegno.failures import Failure, Kind
from dalsegno.failures.responses import classify_response
from dalsegno.models.connection import Provider, ProviderConfig
from dalsegno.models.surrogates import clean_text

if TYPE_CHECKING:
    import httpx2

    from dalsegno.models.senders import DirectSender

MAX_BODY = 32 * 2**20  # bytes, once decompressed
MAX_STREAM = 4 * MAX_BODY  # an event wraps each token in some 300 bytes
MAX_ERROR_BODY = 2**20

_STRICT = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":"))
_DECODER = json.JSONDecoder(strict=False)


def load_sdk(provider: Provider) -> ModuleType:
    """Do the slow work that comes before a first request."""
    sdk = require(provider.id, extra=provider.id)
    load_senders()
    return sdk


def load_senders() -> None:
    import_module("dalsegno.models.senders")
    _ssl_context()


@asynccontextmanager
async def post(
    connection: ProviderConfig, path: str, body: bytes, headers: Mapping[str, str], timeout: float
) -> AsyncIterator[httpx2.Response]:
    """Send `body` once, and yield the response unread. A 4xx or 5xx status raises the SDK's error."""
    import httpx2

    client = await _client_for(connection)
    request = client.request(connection, path, body, headers)
    has_yielded = False
    try:
        async with client.sender.send(request, timeout) as response:
            with limited(response):
                if response.is_redirect:
                    raise _redirected(response)
                if not response.is_success:
                    response.request = request.for_httpx()
                    raise client.sdk_client._make_status_error_from_response(await _read_error(response))
                has_yielded = True
                yield response
    except httpx2.RequestError as error:
        if has_yielded:
            raise
        # A proxy's 5xx says that it could not reach the server, which is a failure to connect.
        if isinstance(error, httpx2.ProxyError) and (status := re.match(r"4\d\d\b", str(error))):
            message = "The proxy would not open a tunnel to the server. Check HTTPS_PROXY or ALL_PROXY."
            raise classify_response(int(status[0]), None, message) from error
        if isinstance(error, httpx2.TimeoutException):
            raise client.sdk.APITimeoutError(request=request.for_httpx()) from error
        raise client.sdk.APIConnectionError(request=request.for_httpx()) from error


async def _read_error(response: httpx2.Response) -> httpx2.Response:
    """Read an error's body. If that is broken, the status and the headers still say what went wrong."""
    import httpx2

    try:
        await response.aread()
    except httpx2.RequestError:
        response.headers.pop("content-encoding", None)
        return httpx2.Response(response.status_code, headers=response.headers, request=response.request)
    return response


def _redirected(response: httpx2.Response) -> Failure:
    """Show the new address without its login and its query, which may hold a key of any shape."""
    location = re.sub(r"(?<=//)[^/?#]*@|[?#].*", "", response.headers.get("location", ""))
    target = f" to {location!r}" if location else ""
    return Failure(
        Kind.BAD_REQUEST,
        f"Redirects are not followed, so base_url must be the final address. The server redirects{target}.",
        status_code=response.status_code,
    )


def is_stream(response: httpx2.Response) -> bool:
    return response.headers.get("content-type", "").partition(";")[0].strip().lower() == "text/event-stream"


def too_large() -> Failure:
    return Failure(Kind.MALFORMED_OUTPUT, f"The reply is over {MAX_BODY // 2**20} MiB.")


@contextmanager
def limited(response: httpx2.Response) -> Iterator[httpx2.Response]:
    """Limit a response's size within the block. httpx2 would read a body to its end, however long."""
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
    try:
        yield response
    finally:
        del response.aiter_bytes  # or only the garbage collector could free the reply and its request


def request_body(fields: Mapping[str, Any], turns: Iterable[bytes], key: str = "messages") -> bytes:
    """Encode `fields`, with the already encoded turns under `key`."""
    try:
        head = clean_text(_STRICT.encode(fields)).encode()
    except (TypeError, ValueError) as error:
        raise Failure(Kind.BAD_REQUEST, f"A setting or a schema is not JSON data: {error}") from None
    return b'%b,"%b":[%b]}' % (head.removesuffix(b"}"), key.encode(), b",".join(turns))


def encode_turn(turn: object) -> bytes:
    """Encode a turn, which may hold a large file. The server's data goes back unchanged, even a NaN."""
    from pydantic_core import PydanticSerializationError, to_json

    try:
        return to_json(turn)
    except PydanticSerializationError:  # deep nesting, or a lone surrogate, which providers refuse
        return clean_text(json.dumps(turn, ensure_ascii=False, separators=(",", ":"))).encode()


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


class Post(NamedTuple):
    """A request. httpx2's own is slow to make, and only its errors and proxies need one."""

    url: httpx2.URL
    headers: Mapping[str, str]
    content: bytes

    def for_httpx(self) -> httpx2.Request:
        import httpx2

        return httpx2.Request("POST", self.url, headers=self.headers, content=self.content)


class _Client:
    """One address, with the headers that the SDK would send there."""

    def __init__(self, connection: ProviderConfig) -> None:
        from urllib.request import getproxies

        import httpx2

        from dalsegno.models.senders import DirectSender, ProxySender

        self.sdk = load_sdk(connection.provider)
        unused = httpx2.AsyncClient(transport=httpx2.AsyncBaseTransport())  # the SDK's own is slow to make
        self.sdk_client = getattr(self.sdk, connection.provider.client_class)(
            api_key="per-request",  # without one, the SDK goes looking for credentials
            base_url=connection.parts._replace(query="").geturl(),
            http_client=unused,
        )
        withheld = {"authorization", *map(str.lower, connection.withheld_headers)}
        self._headers = {"accept-encoding": unused.headers["accept-encoding"]} | {
            name.lower(): value
            for name, value in self.sdk_client.default_headers.items()
            if isinstance(value, str) and name.lower() not in withheld
        }
        self._url_of = cache(lambda path: httpx2.URL(connection.url_of(path)))
        # No proxy can reach this machine's loopback.
        has_proxy = not connection.is_loopback and getproxies().keys() & {"http", "https", "all"}
        self.sender = (ProxySender if has_proxy else DirectSender)(_ssl_context())

    def request(self, connection: ProviderConfig, path: str, body: bytes, extra: Mapping[str, str]) -> Post:
        headers = self._headers | {"content-type": "application/json"}
        if connection.key:
            headers["authorization"] = f"Bearer {connection.key}"
        if connection.wants_key_header:
            headers["api-key"] = connection.key
        if extra:
            import httpx2

            headers |= {name.lower(): value for name, value in extra.items()}
            sent = {name: value for name, value in headers.items() if not isinstance(value, self.sdk.Omit)}
            headers = dict(httpx2.Headers(sent))  # which refuses what is no header
        return Post(self._url_of(path), headers, body)


class _LoopClients:
    """The clients of one loop, by provider, address and withheld headers."""

    def __init__(self) -> None:
        self.clients: dict[Hashable, _Client] = {}
        self.direct: DirectSender | None = None  # for requests that a user's SDK client has built
        self.lifetime = self._live()

    async def _live(self) -> AsyncGenerator[None]:
        # A loop has no shutdown hook, but `asyncio.run` finalises the generators that were started on it.
        loop = asyncio.get_running_loop()
        try:
            yield
        finally:
            _by_loop.pop(loop, None)
            for client in [*self.clients.values()]:
                await client.sender.close()
            if self.direct:
                await self.direct.close()


_by_loop: dict[asyncio.AbstractEventLoop, _LoopClients] = {}


async def _of_this_loop() -> _LoopClients:
    loop = asyncio.get_running_loop()
    if loop not in _by_loop:
        for other in _by_loop.copy():
            if other.is_closed():  # by hand, with its generators left as they were
                _by_loop.pop(other, None)
        _by_loop[loop] = _LoopClients()
        await anext(_by_loop[loop].lifetime)
    return _by_loop[loop]


async def direct_sender() -> DirectSender:
    """Return the running loop's sender for requests that are built elsewhere, and need no proxy."""
    if (here := await _of_this_loop()).direct is None:
        from dalsegno.models.senders import DirectSender

        here.direct = DirectSender(_ssl_context())
    return here.direct


async def _client_for(connection: ProviderConfig) -> _Client:
    clients = (await _of_this_loop()).clients
    key = connection.provider.id, connection.url, connection.withheld_headers
    if key not in clients:
        clients[key] = _Client(connection)
    return clients[key]


@cache
def _ssl_context() -> ssl.SSLContext:
    """Loading the certificates is nearly all that a new client costs, so it is done once."""
    import httpx2

    return httpx2.create_ssl_context()
