"""Pass a reply to the reader of `Runner.run_streamed`, while its step is under way or from its record."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from typing import Any, Literal

from agents import RunResultStreaming

from dalsegno.integrations.openai_agents.agent_run import AgentRun
from dalsegno.integrations.openai_agents.events import EventWriter
from dalsegno.integrations.openai_agents.replies import response_of
from dalsegno.models import Message
from dalsegno.models.base import OnText
from dalsegno.workflows.external import DeliveredText, Session
from dalsegno.workflows.step_entry import running_loop


class Reader:
    """The code that reads a streamed run. It may stop at any text, and a replay must stop at the same."""

    def __init__(self, result: RunResultStreaming, session: Session) -> None:
        self._result, self._session, self._host = result, session, session.host
        self.relay: EventRelay | None = None
        self._has_cancelled = False

    def go_on(self) -> None:
        """The run is unfinished until the reader has had all of it."""
        self._session.note_driven()

    def end(self) -> None:
        if not self._has_cancelled:
            self._session.note_end()

    def cancel(self, mode: Literal["immediate", "after_turn"] = "immediate") -> None:
        """A reply that the reader has begun is finished, unless the reader's own task was cancelled."""
        task = running_loop() and asyncio.current_task()
        if self.relay and self.relay.pieces and not (self._host.inside or (task and task.cancelling())):
            self.relay.must_finish = True
            self._host.finish_anyway(self.relay.step)
        if not self._result.is_complete:
            self._has_cancelled = True
            self._session.note_error()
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
        self._writer = EventWriter()

    def begin_attempt(self, on_text: OnText | None) -> Callable[[Any], None]:
        """Return what takes the attempt's events, on the workflow's event loop."""
        take = self.delivered.follow()

        def on_event(event: Any) -> None:
            if event.type == "response.created":
                self._writer.begun = event.response
            if event.type != "response.output_text.delta":
                return
            if on_text:
                on_text(event.delta)
            if piece := take(event.delta):
                self.pieces.append(len(piece))
                for each in self._writer.text(event.item_id, event.output_index, piece):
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
        for event in self._writer.rest(response, iter(lengths[len(self.pieces) :])):
            yield event
        if reader and reply.text:
            await reader.catch_up()  # or a replay would start the calls before the reader could cancel
        yield self._writer.event("completed", response=response)
