"""One model request of a wrapped client: its step, and the response that the SDK gets."""

from __future__ import annotations

import asyncio
import json
import queue
from collections.abc import AsyncIterator, Callable, Iterator
from functools import cache
from typing import TYPE_CHECKING, Any

from dalsegno.errors import AgentExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.integrations.clients.api import Api, plain_text, without
from dalsegno.integrations.clients.offers import DeclaredTools
from dalsegno.integrations.clients.relay import Relay
from dalsegno.integrations.clients.sender import Sender
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.models.formats.values import JsonObject, as_object, as_string
from dalsegno.runtime.threads import spawn
from dalsegno.workflows.external import ModelCall, current_host
from dalsegno.workflows.external.own_loops import Turn, begin_turn

if TYPE_CHECKING:
    from concurrent.futures import Future

_STEP_NAME = "model"
_SHAPES_NO_REPLY = ("stream", "stream_options", "metadata", "user", "safety_identifier", "prompt_cache_key")


class Exchange:
    """Raises a `ValidationError` for a request with which the promises can't be kept."""

    def __init__(self, api: Api, body: JsonObject, sender: Sender, declared: DeclaredTools) -> None:
        host, offers = current_host("A wrapped client"), list(dict.fromkeys(api.offers(body)))
        if objections := [*api.objections(body), *declared.objections(offers)]:
            (host.inside or host.function.entry).refuse(" ".join(objections))
        request = Request(
            plain_text(body.get("system") or body.get("instructions")),
            tuple(api.messages(body)),
            tuple(ToolSchema(offer.name, "", {}) for offer in offers if offer.kind == "function"),
            output_schema=_output_schema(body),
            settings={
                "context_management": body.get("context_management") or body.get("truncation") == "auto"
            },
        )
        tools = {name: tool for name, tool in declared.tools.items() if name not in declared.idempotent}
        key = [api.wire.path, without(body, *_SHAPES_NO_REPLY)]
        call = ModelCall(agent=_STEP_NAME, request=request, models=[sender], key=key, step_tools=tools)
        self._api, self._body, self._sender = api, body, sender
        self.is_streamed = bool(body.get("stream"))
        self.turn: Turn = begin_turn(host, call, tools, as_string(body.get("previous_response_id")))

    def content(self, reply: Message) -> bytes:
        return json.dumps(self._received(reply)).encode()

    def relay_to(self, put: Callable[[bytes], None]) -> None:
        self._sender.relay = Relay(self._api, self._body, put)

    def finish_stream(self, reply: Message) -> None:
        assert self._sender.relay
        if self._sender.relay.finish(self._received(reply), as_object(reply.provider_data).get("pieces", [])):
            return
        self.turn.withdraw()
        cause = self._sender.broke_with or Failure(Kind.MALFORMED_OUTPUT, "The streamed text was no answer.")
        message = (
            f"{cause.message} The reply that replaced it does not begin with the text that was read. "
            "It is recorded, so resume the run to get it."
        )
        error = AgentExecutionError(cause.replace(message=message, source=self._sender.name))
        error.task_name = error.agent_role = _STEP_NAME
        raise error

    def _received(self, reply: Message) -> JsonObject:
        body = self._sender.recorded_body(reply)
        self.turn.receive(reply, as_string(body.get("id")))
        return body


def _output_schema(body: JsonObject) -> JsonObject | None:
    holder = as_object(body.get("text") or body.get("output_config")).get("format")
    holder = holder or as_object(body.get("response_format")).get("json_schema")
    return as_object(as_object(holder).get("schema")) or None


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
