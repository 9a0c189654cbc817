"""The events that `Runner.run_streamed` gets for one reply."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from itertools import count
from typing import Any

from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types import responses

from dalsegno.integrations.openai_agents.agent_run import current_run
from dalsegno.integrations.openai_agents.replies import response_of
from dalsegno.models import Message
from dalsegno.models.base import OnText
from dalsegno.workflows.external import DeliveredText


class EventRelay:
    """Passes text on as it arrives. All else is built from the recorded reply, as in a replay."""

    def __init__(self) -> None:
        self.delivered = DeliveredText()
        self._loop = asyncio.get_running_loop()
        self._queue: asyncio.Queue[Any] = asyncio.Queue()
        self._numbers = count()
        self._response = responses.Response.construct(id=FAKE_RESPONSES_ID, object="response", output=[])
        self._is_open = False

    def begin_attempt(self, on_text: OnText | None) -> Callable[[Any], None]:
        """Return what takes the attempt's events, on the workflow's event loop."""
        take = self.delivered.follow()

        def on_event(event: Any) -> None:
            if event.type == "response.created":
                self._response = event.response
            if event.type != "response.output_text.delta":
                return
            if on_text:
                on_text(event.delta)
            if piece := take(event.delta):
                for each in self._text(event.item_id, event.output_index, piece):
                    self._loop.call_soon_threadsafe(self._queue.put_nowait, each)

        return on_event

    async def events(self, ask: Callable[[], Coroutine[Any, Any, Message]]) -> AsyncIterator[Any]:
        step = asyncio.create_task(ask())
        step.add_done_callback(lambda _: self._queue.put_nowait(None))
        try:
            while event := await self._queue.get():
                yield event
        finally:
            step.cancel()
        reply = step.result()
        self.delivered.rest_of(reply.text, current_run().agent.name)
        for event in self._rest(response_of(reply)):
            yield event

    def _rest(self, response: responses.Response) -> Iterator[Any]:
        self._response = response.model_copy(update={"output": [], "status": "in_progress", "usage": None})
        has_text, to_skip = bool(self.delivered.text), len(self.delivered.text)
        yield from self._opening()
        for index, item in enumerate(response.output):
            place = {"item_id": getattr(item, "id", None), "output_index": index}
            if item.type != "message" or not has_text:
                yield from self._added(item, index)
            if item.type == "message":
                has_text = False
                for n, part in enumerate(item.content):
                    if part.type == "output_text":
                        if piece := part.text[to_skip:]:
                            yield self._delta(piece, content_index=n, **place)
                        to_skip = max(0, to_skip - len(part.text))
                        done: dict[str, Any] = {
                            "text": part.text,
                            "logprobs": [],
                            "content_index": n,
                            **place,
                        }
                        yield self._event(responses.ResponseTextDoneEvent, "output_text.done", **done)
                    done = {"part": part, "content_index": n, **place}
                    yield self._event(responses.ResponseContentPartDoneEvent, "content_part.done", **done)
            elif item.type == "function_call":
                delta = responses.ResponseFunctionCallArgumentsDeltaEvent
                yield self._event(delta, "function_call_arguments.delta", delta=item.arguments, **place)
                done = {"arguments": item.arguments, "name": item.name, **place}
                yield self._event(
                    responses.ResponseFunctionCallArgumentsDoneEvent, "function_call_arguments.done", **done
                )
            yield self._event(
                responses.ResponseOutputItemDoneEvent, "output_item.done", item=item, output_index=index
            )
        yield self._event(responses.ResponseCompletedEvent, "completed", response=response)

    def _opening(self) -> Iterator[Any]:
        if not self._is_open:
            self._is_open = True
            yield self._event(responses.ResponseCreatedEvent, "created", response=self._response)

    def _text(self, item_id: str, index: int, piece: str) -> Iterator[Any]:
        yield from self._opening()
        if piece == self.delivered.text:  # the first
            message = responses.ResponseOutputMessage.construct(id=item_id, type="message", role="assistant")
            yield from self._added(message, index)
        yield self._delta(piece, item_id=item_id, output_index=index, content_index=0)

    def _added(self, item: Any, index: int) -> Iterator[Any]:
        unwritten = {"message": {"content": [], "status": "in_progress"}, "function_call": {"arguments": ""}}
        item = item.model_copy(update=unwritten.get(item.type))
        yield self._event(
            responses.ResponseOutputItemAddedEvent, "output_item.added", item=item, output_index=index
        )
        if item.type == "message":
            part = responses.ResponseOutputText(type="output_text", text="", annotations=[])
            place = {"item_id": item.id, "output_index": index, "content_index": 0}
            yield self._event(
                responses.ResponseContentPartAddedEvent, "content_part.added", part=part, **place
            )

    def _delta(self, piece: str, **place: Any) -> Any:
        return self._event(
            responses.ResponseTextDeltaEvent, "output_text.delta", delta=piece, logprobs=[], **place
        )

    def _event(self, cls: Any, kind: str, **fields: Any) -> Any:
        return cls.construct(type=f"response.{kind}", sequence_number=next(self._numbers), **fields)
