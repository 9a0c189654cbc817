"""Give the agent a reply's text as it arrives, and the rest once the reply is on record."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile

from pydantic_ai import messages as ai
from pydantic_ai.models import CompletedStreamedResponse, ModelRequestParameters, StreamedResponse

from dalsegno.integrations.pydantic_ai.replies import as_response, text_of
from dalsegno.models import Message, Reply
from dalsegno.models.base import OnText
from dalsegno.workflows.external import DeliveredText

_TIME_TO_LEAVE = 3  # seconds for a reader's debounce to pass the text on, in a replay


class TextRelay:
    """Passes on one text over all the attempts at a request. Make it on the agent's event loop.

    Attributes:
        pieces: The text to deliver, and then `None`.
        lead: The parts, such as thinking, that came before the first text.
        sizes: The length of each piece so far.
        taken: How many pieces the reader has taken.
    """

    def __init__(self) -> None:
        self.pieces: asyncio.Queue[str | None] = asyncio.Queue()
        self.lead: list[ai.ModelResponsePart] = []
        self._loop = asyncio.get_running_loop()
        self.delivered = DeliveredText()
        self.sizes: list[int] = []
        self.taken, self.has_reader = 0, True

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
                self.sizes.append(len(new))
                self._loop.call_soon_threadsafe(self.pieces.put_nowait, new)

    def noted(self, reply: Reply) -> Reply:
        """Add how the text was cut and where its reader left, so that a replay can give it the same."""
        self.delivered.note_failure(reply.flaw())
        cuts = {"pieces": [*self.sizes]} | ({} if self.has_reader else {"left_after": self.taken})
        return replace(reply, provider_data={**(reply.provider_data or {}), **cuts})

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
        step: asyncio.Task[Message],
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
        relay = self._relay
        async for piece in self._pieces():
            if self._is_closed:
                return
            for part in () if relay.taken else relay.lead:
                yield self._added(part)
            relay.taken += 1
            yield self._added(piece)
        if self._is_closed:
            return
        response = as_response(self._step.result())
        for each in self._relay.rest_of(response, self._agent):
            if each:
                yield self._added(each)
        self.response, self.state = response, response.state

    async def _pieces(self) -> AsyncIterator[str]:
        """Yield the text as it arrives or, if the reply was on record, as it arrived."""
        relay = self._relay
        while (piece := await relay.pieces.get()) is not None:
            yield piece
        if relay.sizes or self._is_closed:
            return
        reply = self._step.result()
        cuts, relay.lead = reply.provider_data or {}, _before_text(as_response(reply).parts)
        for start, end in pairwise([0, *accumulate(cuts.get("pieces", ()))]):
            if piece := reply.text[start:end]:
                relay.delivered.text += piece
                yield piece
            if relay.taken == cuts.get("left_after"):  # it is to leave again, unless its code has changed
                with suppress(TimeoutError):
                    await asyncio.wait_for(relay.pieces.get(), _TIME_TO_LEAVE)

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
