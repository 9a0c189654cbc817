"""Read a streamed reply from its connection, and account for one that breaks."""

from __future__ import annotations

import asyncio
import json
from dataclasses import replace
from typing import TYPE_CHECKING

from dalsegno.failures import Failure, Kind, classify, classify_response
from dalsegno.models.base import OnText, Reply, with_failure
from dalsegno.models.formats.base import Accumulator, NotAReplyError, WireFormat, usage_of
from dalsegno.models.pricing import Tariff
from dalsegno.models.transport import MAX_BODY, too_large

if TYPE_CHECKING:
    import httpx2

CHARACTERS_PER_TOKEN = 4

_LINGER = 1  # seconds to wait, after the last event, for the end that lets the connection be used again
_STALLED = "The stream stalled, or did not finish within the timeout."
_KEEP_ALIVES = ("", "ping", "keepalive", "keep-alive", "heartbeat")
_DECODE = json.JSONDecoder(strict=False).decode


class StreamReader:
    """Feeds a response's events to an accumulator.

    Args:
        deadline: The loop's time at which the whole stream is given up.
        patience: Seconds for which the model may write nothing. A keep-alive does not count as writing.
    """

    def __init__(self, accumulator: Accumulator, on_text: OnText, deadline: float, patience: float) -> None:
        self._accumulator, self._on_text = accumulator, on_text
        self._deadline, self._patience = deadline, patience
        self._is_over = False

    async def read(self, response: httpx2.Response) -> Failure | None:
        """Read to the end, and return the failure if the stream did not bring a whole reply."""
        import httpx2

        try:
            await self._follow(response)
        except NotAReplyError as error:
            return classify_response(response.status_code, response.headers, error.body)
        except Failure as failure:
            return failure
        except httpx2.SSEError:
            return too_large()
        except Exception as error:
            fault = Failure(Kind.TIMEOUT, _STALLED) if isinstance(error, TimeoutError) else classify(error)
            if not fault.retryable:  # the network did not raise this
                raise
            if not self._has_all():
                return fault
        if not self._accumulator.is_finished:
            return unfinished()
        return None

    def _has_all(self) -> bool:
        """Chat Completions sends the usage after the finish, and some servers send nothing after that."""
        return self._is_over or (self._accumulator.is_finished and "usage" in self._accumulator.body())

    async def _follow(self, response: httpx2.Response) -> None:
        import httpx2

        accumulator, now = self._accumulator, asyncio.get_running_loop().time
        limit = min(self._deadline, now() + self._patience)
        async with asyncio.timeout_at(limit) as timer:
            async for event in httpx2.EventSource(response, max_event_size=MAX_BODY):
                if self._is_over:
                    continue
                size = accumulator.size
                self._take(event)
                if accumulator.size > MAX_BODY:
                    raise too_large()
                if self._is_over:
                    timer.reschedule(min(limit, now() + _LINGER))
                elif limit < self._deadline and (accumulator.size > size or accumulator.is_thinking):
                    limit = min(self._deadline, now() + self._patience)
                    timer.reschedule(limit)

    def _take(self, event: httpx2.ServerSentEvent) -> None:
        try:
            data = _DECODE(event.data)
        except (ValueError, RecursionError):
            data = event.data.strip()
        if event.event == "error":
            has_error = isinstance(data, dict) and data.get("error")
            raise NotAReplyError(data if has_error else {"error": data or "The stream reported an error."})
        if isinstance(data, dict):
            data.setdefault("type", event.event)
            if text := self._accumulator.feed(data):
                self._on_text(text)
        elif data not in (*_KEEP_ALIVES, None, "[DONE]") and event.event not in _KEEP_ALIVES:
            raise Failure(Kind.CONNECTION_LOST, "The stream broke in the middle of an event.")
        self._is_over = self._accumulator.is_over or data == "[DONE]"


def unfinished() -> Failure:
    return Failure(Kind.CONNECTION_LOST, "The stream ended before the reply was finished.")


def broken_off(
    failure: Failure, wire: WireFormat, accumulator: Accumulator, prompt_size: int, tariff: Tariff | None
) -> Reply:
    """Return a broken stream with an estimate of its usage, which a budget must count.

    Raises the failure if nothing shows that the model had begun.
    """
    reported = wire.count(accumulator.body())
    if not (accumulator.size or reported.input):
        raise failure
    tokens = replace(
        reported,
        input=reported.input or prompt_size // CHARACTERS_PER_TOKEN,
        output=max(reported.output or 0, -(-accumulator.size // CHARACTERS_PER_TOKEN)),
    )
    return with_failure(Reply(usage=usage_of(tokens, tariff)), failure)
