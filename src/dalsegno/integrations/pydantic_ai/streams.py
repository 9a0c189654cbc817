"""Give the agent a reply's text as it arrives, and the rest once the reply is on record."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import replace
from itertools import takewhile

from pydantic_ai import messages as ai
from pydantic_ai.models import CompletedStreamedResponse, ModelRequestParameters, StreamedResponse

from dalsegno.integrations.pydantic_ai.messages import text_of
from dalsegno.models.base import OnText
from dalsegno.workflows.external import DeliveredText


class TextRelay:
    """Passes on one text over all the attempts at a request. Make it on the agent's event loop.

    Attributes:
        pieces: The text to deliver, and then `None`.
        lead: The parts, such as thinking, that came before the first text.
    """

    def __init__(self) -> None:
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self.lead: list[ai.ModelResponsePart] = []
        self._loop = asyncio.get_running_loop()
        self.delivered = DeliveredText()

    async def follow(self, stream: StreamedResponse, on_text: OnText | None) -> None:
        """Read one attempt. No text is delivered that follows a call."""
        take, is_after_call = self.delivered.follow(), False
        async for event in stream:
            is_after_call |= isinstance(event, ai.PartStartEvent) and isinstance(event.part, ai.ToolCallPart)
            piece, is_first = _text_in(event), not self.delivered.text
            if piece and on_text:
                on_text(piece)
            if piece and not is_after_call and (new := take(piece)):
                if is_first:
                    self.lead = _before_text(stream.get().parts)
                self._loop.call_soon_threadsafe(self.pieces.put_nowait, new)

    def rest_of(self, response: ai.ModelResponse, agent: str) -> Iterator[str | ai.ModelResponsePart]:
        """Yield what has not been delivered. Raises if the response does not begin with what has."""
        self.delivered.rest_of(text_of(response), agent)
        left = len(self.delivered.text)
        for part in response.parts[len(_before_text(response.parts)) if left else 0 :]:
            if isinstance(part, ai.TextPart) and left > 0:
                yield part.content[left:]
                left -= len(part.content)
            else:
                yield part


def _text_in(event: ai.ModelResponseStreamEvent) -> str:
    match event:
        case ai.PartStartEvent(part=ai.TextPart(content=text)):
            return text
        case ai.PartDeltaEvent(delta=ai.TextPartDelta(content_delta=text)):
            return text
    return ""


def _before_text(parts: Sequence[ai.ModelResponsePart]) -> list[ai.ModelResponsePart]:
    return [*takewhile(lambda part: not isinstance(part, ai.TextPart), parts)]


class RelayedResponse(CompletedStreamedResponse):
    """The stream of a step that is under way, or on record. `response` grows until it is the step's."""

    def __init__(
        self,
        step: asyncio.Task[ai.ModelResponse],
        relay: TextRelay,
        parameters: ModelRequestParameters,
        model_name: str,
        agent: str,
    ) -> None:
        begun = ai.ModelResponse([], model_name=model_name, state="incomplete")
        super().__init__(begun, model_request_parameters=parameters)
        self._step, self._relay, self._agent = step, relay, agent
        self._is_closed = False
        step.add_done_callback(lambda _: relay.pieces.put_nowait(None))

    async def _get_event_iterator(self) -> AsyncIterator[ai.ModelResponseStreamEvent]:
        lead = None
        while (piece := await self._relay.pieces.get()) is not None and not self._is_closed:
            if lead is None:
                for part in (lead := self._relay.lead):
                    yield self._added(part)
            yield self._added(piece)
        if self._is_closed:
            return
        response = self._step.result()
        for each in self._relay.rest_of(response, self._agent):
            if each:
                yield self._added(each)
        self.response, self.state = response, response.state

    def _added(self, new: str | ai.ModelResponsePart) -> ai.ModelResponseStreamEvent:
        parts = self._parts_manager
        if isinstance(new, str):
            [event] = parts.handle_text_delta(vendor_part_id="relayed", content=new)
        else:
            event = parts.handle_part(vendor_part_id=None, part=new)
        self.response = replace(self.response, parts=parts.get_parts())
        return event

    async def close_stream(self) -> None:
        self._is_closed = True
        self._relay.pieces.put_nowait(None)
        self.response = replace(self.response, state="interrupted")
