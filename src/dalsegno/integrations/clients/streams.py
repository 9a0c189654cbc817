"""The body of a streamed response, which the SDK reads while the step is under way."""

from __future__ import annotations

import asyncio
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from functools import cache
from typing import Any

from dalsegno.integrations.clients.exchange import Exchange
from dalsegno.models import Message
from dalsegno.runtime.threads import spawn


class BlockingStream:
    """Takes the step in a thread, while the caller reads. A failure before any text is raised at once."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._chunks = exchange, queue.SimpleQueue[bytes | None]()
        exchange.turn.step.check_may_block()
        exchange.relay_to(self._chunks.put)
        self._step: Future[Message] | None = spawn(exchange.turn.step.wait)
        self._step.add_done_callback(lambda _: self._chunks.put(None))
        self._first = self._next()

    def _next(self) -> bytes | None:
        self._reader = threading.get_ident()
        chunk = self._chunks.get()
        if chunk is None and self._step:
            self.close()
            return self._next()
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        chunk = self._first
        while chunk is not None:
            yield chunk
            chunk = self._next()

    def close(self) -> None:
        """A caller that stops reading still waits for the reply, since a replay needs it."""
        if threading.get_ident() != self._reader:  # the garbage collector, on a thread that the step may need
            return
        step, self._step = self._step, None
        if step:
            self._exchange.finish_stream(step.result())
            self._chunks.put(None)


class AsyncStream:
    """Takes the step in a task, while the caller reads."""

    def __init__(self, exchange: Exchange) -> None:
        self._exchange, self._chunks = exchange, asyncio.Queue[bytes | None]()
        self._loop = asyncio.get_running_loop()
        exchange.relay_to(self._put)
        self._step: asyncio.Task[Message] | None = self._loop.create_task(self._streamed_step())
        self._step.add_done_callback(lambda _: self._put(None))

    async def begin(self) -> AsyncStream:
        """Wait for the first text, so that a failure before it is raised at once."""
        self._first = await self._next()
        return self

    async def _streamed_step(self) -> Message:
        return await self._exchange.turn.step

    def _put(self, chunk: bytes | None) -> None:
        self._loop.call_soon_threadsafe(self._chunks.put_nowait, chunk)

    async def _next(self) -> bytes | None:
        try:
            with self._exchange.turn.waiting():
                chunk = await self._chunks.get()
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if chunk is None and self._step:
            await self.aclose()
            return await self._next()
        return chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunk = self._first
        while chunk is not None:
            yield chunk
            chunk = await self._next()

    async def aclose(self) -> None:
        """A caller that stops reading still waits for the reply, since a replay needs it."""
        step, self._step = self._step, None
        if step is None:
            return
        caller = asyncio.current_task()
        if caller and caller.cancelling():
            step.cancel()
        self._exchange.finish_stream(await step)
        self._put(None)


@cache
def byte_stream(library: Any, is_async: bool) -> Callable[[Any], Any]:
    """Return the class with which the HTTP library takes one of these streams as a response's body."""
    base = library.AsyncByteStream if is_async else library.SyncByteStream
    return type("Stream", (AsyncStream if is_async else BlockingStream, base), {})
