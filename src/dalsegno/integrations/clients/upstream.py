"""Send a request as the user's own HTTP client would, sync or async, from the run's event loop."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from dalsegno.models import transport
from dalsegno.models.sdk_clients import for_this_loop, without_retrying_transports
from dalsegno.runtime.threads import spawn

if TYPE_CHECKING:
    import httpx2

_MADE_BY_AN_SDK = ("SyncHttpxClientWrapper", "AsyncHttpxClientWrapper")


class Upstream:
    """An HTTP client of `httpx2`, or of the older `httpx`, which OpenAI's SDK takes too."""

    def __init__(self, client: Any) -> None:
        self.client = client
        names = (kind.__module__.partition(".")[0] for kind in type(client).__mro__)
        self.library: Any = sys.modules[next(name for name in names if name in ("httpx2", "httpx"))]
        self.is_async = isinstance(client, self.library.AsyncClient)
        self.is_sdks_own = self.library.__name__ == "httpx2" and type(client).__name__ in _MADE_BY_AN_SDK
        if self.is_sdks_own:
            transport.load_senders()

    def build_request(self, *args: Any, **options: Any) -> Any:
        """Leave the jar's cookies out. A request may be sent again, and gets the latest ones each time."""
        request = self.client.build_request(*args, **options)
        if "cookie" not in self.client._merge_headers(options.get("headers")):
            request.headers.pop("cookie", None)
        return request

    def with_cookies(self, request: Any) -> Any:
        self.client.cookies.set_cookie_header(request)
        return request

    def send(self, request: Any, **options: Any) -> Any:
        return for_this_loop(self.client).send(self.with_cookies(request), **options)

    def send_once(self, request: Any, **options: Any) -> Any:
        client = for_this_loop(without_retrying_transports(self.client))
        return client.send(self.with_cookies(request), **options)


class Route:
    """Where a request goes, with which headers and timeouts.

    Attributes:
        is_direct: It goes as our own models' requests do. The SDK has made the HTTP client, and no hook,
            login or proxy would apply there.
    """

    def __init__(self, upstream: Upstream, request: Any, options: dict[str, Any], patience: float) -> None:
        self._upstream, self._options, self._patience = upstream, options | {"stream": True}, patience
        self._url, self._extensions, client = request.url, request.extensions, upstream.client
        self.headers = request.headers.copy()
        self.headers.pop("content-length", None)
        self.is_direct = (
            upstream.is_sdks_own
            and not (client.auth or options.get("auth") or any(client.event_hooks.values()))
            and client._transport_for_url(request.url) is client._transport
        )

    @asynccontextmanager
    async def post(self, content: bytes) -> AsyncIterator[httpx2.Response]:
        """Send the content once, and yield the response unread."""
        upstream, redirect = self._upstream, None
        if self.is_direct and not upstream.client.is_closed:
            connect = self._extensions.get("timeout", {}).get("connect")
            post, sender = self._direct_post(content), await transport.direct_sender()
            async with sender.send(post, self._patience, connect) as response:
                upstream.client.cookies.extract_cookies(response)
                if not (response.has_redirect_location and upstream.client.follow_redirects):
                    with transport.limited(response):
                        yield response
                    return
                redirect = upstream.client._build_redirect_request(self._request(content), response)
        send = partial(upstream.send_once, redirect or self._request(content), **self._options)
        async with _post(send) if upstream.is_async else _post_in_thread(send) as response:
            with transport.limited(response):
                yield response

    def _direct_post(self, content: bytes) -> transport.Post:
        headers = self._plain_headers
        if self._upstream.client.cookies:
            headers = dict(self._upstream.with_cookies(self._request(content)).headers)
        return transport.Post(self._url, headers, content)

    @cached_property
    def _plain_headers(self) -> dict[str, str]:
        return dict(self.headers.items())

    def _request(self, content: bytes) -> Any:
        return self._upstream.library.Request(
            "POST", self._url, headers=self.headers, content=content, extensions=self._extensions
        )


@asynccontextmanager
async def _post(send: Callable[[], Any]) -> AsyncIterator[httpx2.Response]:
    response = await send()
    try:
        yield _decoded(response, response.aiter_bytes())
    finally:
        await response.aclose()


@asynccontextmanager
async def _post_in_thread(send: Callable[[], Any]) -> AsyncIterator[httpx2.Response]:
    loop, arrivals, is_unwanted = asyncio.get_running_loop(), asyncio.Queue[Any](), threading.Event()

    def put(item: object) -> None:
        with suppress(RuntimeError):  # the run is over, and its loop is closed
            loop.call_soon_threadsafe(arrivals.put_nowait, item)

    def read() -> None:
        with closing(send()) as response:
            put(response)
            for chunk in response.iter_bytes():
                if is_unwanted.is_set():
                    return
                put(chunk)

    async def items() -> AsyncIterator[Any]:
        while (item := await arrivals.get()) is not reading:
            yield item
        reading.result()

    reading = spawn(read)
    reading.add_done_callback(put)
    try:
        rest = items()
        yield _decoded(await anext(rest), rest)
    finally:
        is_unwanted.set()


def _decoded(response: Any, chunks: AsyncIterator[bytes]) -> httpx2.Response:
    import httpx2

    headers = [each for each in response.headers.raw if each[0].lower() != b"content-encoding"]
    request = httpx2.Request("POST", "/")
    return httpx2.Response(response.status_code, headers=headers, content=chunks, request=request)
