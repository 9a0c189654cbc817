"""The events that `Runner.run_streamed` gets for one reply."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from itertools import count
from typing import Any, Literal

from agents import RunResultStreaming
from agents.models.fake_id import FAKE_RESPONSES_ID
from openai.types import responses

from dalsegno.integrations.openai_agents.agent_run import AgentRun
from dalsegno.integrations.openai_agents.replies import response_of
from dalsegno.models import Message
from dalsegno.models.base import OnText
from dalsegno.workflows.external import DeliveredText, Host
from dalsegno.workflows.step_entry import running_loop


class Reader:
    """The code that reads a streamed run. It may stop at any text, and a replay must stop at the same."""

    def __init__(self, result: RunResultStreaming, host: Host) -> None:
        self._result, self._host = result, host
        self.relay: EventRelay | None = None

    def cancel(self, mode: Literal["immediate", "after_turn"] = "immediate") -> None:
        """A reply that the reader has begun is finished, unless the reader's own task was cancelled."""
        task = running_loop() and asyncio.current_task()
        if self.relay and self.relay.pieces and not (self._host.inside or (task and task.cancelling())):
            self.relay.must_finish = True
            self._host.finish_anyway(self.relay.step)
        type(self._result).cancel(self._result, mode)

    async def catch_up(self) -> None:
        await self._result._wait_for_turn_event_consumption()


class EventRelay:
    """Passes text on as it arrives. All else is built from the recorded reply, as in a replay.

    Attributes:
        pieces: The length of each piece of text that was passed on, so that a replay can cut the text alike.
    """

    def __init__(self, run: AgentRun) -> None:
        self.delivered, self._run = DeliveredText(), run
        self.pieces: list[int] = []
        self.must_finish = False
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
                self.pieces.append(len(piece))
                for each in self._text(event.item_id, event.output_index, piece):
                    self._loop.call_soon_threadsafe(self._queue.put_nowait, each)

        return on_event

    async def events(self, ask: Callable[[], Coroutine[Any, Any, Message]]) -> AsyncIterator[Any]:
        step = self.step = asyncio.create_task(ask())
        step.add_done_callback(lambda _: self._queue.put_nowait(None))
        if reader := self._run.reader:
            reader.relay = self
        try:
            while event := await self._queue.get():
                yield event
        finally:
            if self.must_finish:
                await asyncio.shield(step)
            step.cancel()
        reply = step.result()
        self.delivered.rest_of(reply.text, self._run.agent.name)
        response, lengths = response_of(reply), (reply.provider_data or {}).get("pieces", [])
        for event in self._rest(response, iter(lengths[len(self.pieces) :])):
            yield event
        if reader and reply.text:
            await reader.catch_up()  # or a replay would start the calls before the reader could cancel
        yield self._event(responses.ResponseCompletedEvent, "completed", response=response)

    def _rest(self, response: responses.Response, lengths: Iterator[int]) -> Iterator[Any]:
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
                        start = to_skip
                        while piece := part.text[start : start + next(lengths, len(part.text))]:
                            yield self._delta(piece, content_index=n, **place)
                            start += len(piece)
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
