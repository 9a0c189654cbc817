"""The body of a streamed response, which the SDK reads while the step is under way."""

from __future__ import annotations

import asyncio
import queue
import sys
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, wait
from functools import cache
from typing import Any

from dalsegno.integrations.clients.exchange import Exchange
from dalsegno.runtime.threads import spawn


class BlockingStream:
    """Takes the step in a thread, while the caller reads. A failure before any text is raised at once."""

    def __init__(self, exchange: Exchange) -> None:
        self._turn, self._chunks = exchange.turn, queue.SimpleQueue[bytes | None]()
        self._note_read = exchange.note_read
        self._turn.step.check_may_block()
        exchange.relay_to(self._chunks.put)
        self._step: Future[None] = spawn(lambda: exchange.finish_stream(self._turn.step.wait()))
        self._step.add_done_callback(lambda _: self._chunks.put(None))
        self._turn.stream_began(self._step)
        self._first = self._next()

    def _next(self) -> bytes | None:
        self._reader = threading.get_ident()
        if (chunk := self._chunks.get()) is None:
            self.close()
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        chunk = self._first
        while chunk is not None:
            self._note_read(chunk)
            yield chunk
            chunk = self._next()

    def close(self) -> None:
        """A caller that stops reading still waits for the reply, since a replay needs it."""
        if threading.get_ident() != self._reader:  # the garbage collector, on a thread that the step may need
            return
        if isinstance(sys.exception(), GeneratorExit):  # the stream was dropped, so an error would be lost
            wait([self._step])
        elif self._turn.stream_ended():
            self._step.result()


class AsyncStream:
    """Takes the step in a task, while the caller reads."""

    def __init__(self, exchange: Exchange) -> None:
        self._turn, self._chunks = exchange.turn, asyncio.Queue[bytes | None]()
        self._loop, self._note_read = asyncio.get_running_loop(), exchange.note_read
        exchange.relay_to(self._put)
        self._step = self._loop.create_task(self._streamed_step(exchange))
        self._step.add_done_callback(lambda _: self._put(None))
        self._turn.stream_began(self._step)
        self._turn.session.host.finish_anyway(self._step)

    async def begin(self) -> AsyncStream:
        """Wait for the first text, so that a failure before it is raised at once."""
        self._first = await self._next()
        return self

    async def _streamed_step(self, exchange: Exchange) -> None:
        exchange.finish_stream(await exchange.turn.step)

    def _put(self, chunk: bytes | None) -> None:
        self._loop.call_soon_threadsafe(self._chunks.put_nowait, chunk)

    async def _next(self) -> bytes | None:
        self._reader = asyncio.current_task()
        try:
            with self._turn.waiting():
                chunk = await self._chunks.get()
        except asyncio.CancelledError:
            await self.aclose()
            raise
        if chunk is None:
            await self.aclose()
        return chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunk = self._first
        while chunk is not None:
            self._note_read(chunk)
            yield chunk
            chunk = await self._next()

    async def aclose(self) -> None:
        """A caller that stops reading still waits for the reply, since a replay needs it."""
        caller = asyncio.current_task()
        if caller and caller.cancelling():
            self._step.cancel()
        if caller is not self._reader:  # the loop, which closes a stream that was left by `break`
            await asyncio.wait([self._step])
        elif self._turn.stream_ended():
            await self._step


@cache
def byte_stream(library: Any, is_async: bool) -> Callable[[Any], Any]:
    """Return the class with which the HTTP library takes one of these streams as a response's body."""
    base = library.AsyncByteStream if is_async else library.SyncByteStream
    return type("Stream", (AsyncStream if is_async else BlockingStream, base), {})
