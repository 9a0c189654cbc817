"""One connection to a server, on an event loop of its own, since each run may bring a new loop."""

from __future__ import annotations

import asyncio
import atexit
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import TypeVar

from mcp import Client

from dalsegno.failures import Failure, Kind
from dalsegno.integrations.mcp import faults
from dalsegno.integrations.mcp.transports import Http, Stdio
from dalsegno.runtime.threads import result_of, spawn

T = TypeVar("T")

_SHUTDOWN = 10  # seconds; the SDK asks a process to leave, then terminates it, then kills it


class ServerConnection:
    """Connects at once, in the background. One that has ended can't be reopened."""

    def __init__(self, transport: Stdio | Http, connect_timeout: float) -> None:
        self.is_over = False
        self._transport, self._connect_timeout = transport, connect_timeout
        self._loop = asyncio.new_event_loop()
        self._ending = asyncio.Event()
        self._client: Future[Client | Failure] = Future()
        self._thread = spawn(self._run)
        atexit.register(self.close)

    async def ask(self, request: Callable[[Client], Awaitable[T]]) -> T:
        """Make a request from any loop. Raises a `Failure` if it was not sent, else what the SDK raises."""
        client = await result_of(self._client)
        if isinstance(client, Failure):
            raise client.replace()
        if self.is_over:
            raise Failure(Kind.CONNECTION, "The connection to the MCP server has closed.")

        async def ask() -> T:
            return await request(client)

        future = asyncio.run_coroutine_threadsafe(ask(), self._loop)
        try:
            return await result_of(future)
        except asyncio.CancelledError:
            future.cancel()
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(self._start_probe, client)
            raise

    def end(self) -> None:
        self.is_over = True
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(self._ending.set)

    def close(self) -> None:
        """End, and wait for the server's process to be gone."""
        self.end()
        wait([self._thread], timeout=_SHUTDOWN)

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())
        atexit.unregister(self.close)

    async def _serve(self) -> None:
        try:
            async with asyncio.timeout(self._connect_timeout) as deadline, self._transport.client() as client:
                deadline.reschedule(None)
                self._client.set_result(client)
                await self._ending.wait()
        except Exception as error:
            self.is_over = True
            if not self._client.done():
                self._client.set_result(faults.from_connect_error(error, self._transport.last_output))

    def _start_probe(self, client: Client) -> None:
        self._probing = self._loop.create_task(self._probe(client))

    async def _probe(self, client: Client) -> None:
        """After an abandoned call, end the connection if the server no longer answers."""
        try:
            async with asyncio.timeout(self._connect_timeout):
                with suppress(Exception):  # an error is an answer too, and other calls may be under way
                    await client.list_tools(cache_mode="bypass")
        except TimeoutError:
            self.end()
