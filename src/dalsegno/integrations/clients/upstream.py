"""Send a request through the user's own HTTP client, sync or async, from the run's event loop."""

from __future__ import annotations

import asyncio
import sys
import threading
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, closing, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from dalsegno.models.sdk_clients import for_this_loop
from dalsegno.runtime.threads import spawn

if TYPE_CHECKING:
    import httpx2


class Upstream:
    """An HTTP client of `httpx2`, or of the older `httpx`, which OpenAI's SDK takes too."""

    def __init__(self, client: Any) -> None:
        self.client = client
        names = (kind.__module__.partition(".")[0] for kind in type(client).__mro__)
        self.library: Any = sys.modules[next(name for name in names if name in ("httpx2", "httpx"))]
        self.is_async = isinstance(client, self.library.AsyncClient)

    def send(self, request: Any, **options: Any) -> Any:
        return for_this_loop(self.client).send(request, **options)

    def post(
        self, original: Any, content: bytes | None, options: dict[str, Any]
    ) -> AbstractAsyncContextManager[httpx2.Response]:
        """Send the request once, with other content if that is given, and yield the response unread."""
        request = original
        if content is not None:
            headers = [each for each in original.headers.raw if each[0].lower() != b"content-length"]
            request = self.library.Request(
                "POST", original.url, headers=headers, content=content, extensions=original.extensions
            )
        send = partial(self.send, request, **options | {"stream": True})
        return _post(send) if self.is_async else _post_in_thread(send)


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

    async def content() -> AsyncIterator[bytes]:
        async for chunk in chunks:
            yield chunk
        if response.headers.get("content-type", "").startswith("text/event-stream"):
            yield b"\n\n"  # some servers do not end their last event

    headers = [each for each in response.headers.raw if each[0].lower() != b"content-encoding"]
    request = httpx2.Request("POST", "/")
    return httpx2.Response(response.status_code, headers=headers, content=content(), request=request)
