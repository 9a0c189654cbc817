"""Write the stream that the caller reads: text as it arrives, and the rest from the recorded reply."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from copy import deepcopy
from itertools import count, takewhile

from dalsegno.integrations.clients.api import Api, Hold, Joiner, Text
from dalsegno.models.base import OnText
from dalsegno.models.formats.values import JsonObject, as_object
from dalsegno.models.thinking import ThinkingFilter


class Relay:
    """Serves one streamed request, through all its attempts. Only one of them is shown as it arrives.

    Attributes:
        pieces: The length of each piece of text that was shown, so that a replay can cut the text alike.
        last_event: The chunk that completes the reply, once that is about to be sent.
    """

    def __init__(self, api: Api, request: JsonObject, put: Callable[[bytes], None]) -> None:
        self._api, self._request, self._put = api, request, put
        self._sent: list[object] = []  # for each part: its shape, or the list of the pieces of its text
        self._numbers = count()
        self.pieces: list[int] = []
        self.last_event: bytes | None = None
        self._last_part: object = None

    def follow(self, joiner: Joiner) -> OnText:
        """Return what to call with each piece of this attempt's text."""
        if self._sent:
            return lambda piece: None
        thinking, shown = ThinkingFilter(), list[str]()
        block: Text | None = None
        place: object = object()

        def on_text(piece: str) -> None:
            nonlocal block, place
            if not (text := thinking.add(piece)):
                return
            shown.append(text)
            if place != joiner.place:
                place, block = joiner.place, self._catch_up(deepcopy(joiner.so_far()), "".join(shown))
            elif block:
                self._show(block, text)

        return on_text

    def finish(self, reply: JsonObject, pieces: list[int]) -> bool:
        """Send the rest of the recorded reply, unless it does not begin with what the caller has read."""
        parts = [part for part in self._api.stream_of(reply, self._request) if not isinstance(part, Hold)]
        self._last_part = parts[-1]
        if not self._advance(parts, iter(pieces[len(self.pieces) :])):
            return False
        self._put(self._api.last_line)
        return True

    def _catch_up(self, reply: JsonObject, text: str) -> Text | None:
        """Send all up to the latest text, and return its block. No text is shown that follows a call."""
        self._api.set_text(reply, text)
        stream = self._api.stream_of(reply, self._request)
        parts = [p for p in takewhile(lambda p: not isinstance(p, Hold), stream) if not isinstance(p, Hold)]
        blocks = [(n, part) for n, part in enumerate(parts) if isinstance(part, Text) and part.text]
        if "".join(block.text for _, block in blocks) != text:
            return None
        end, block = blocks[-1]
        return block if self._advance(parts[: end + 1], iter(())) else None

    def _advance(self, parts: list[JsonObject | Text], lengths: Iterator[int]) -> bool:
        done = len(self._sent)
        if done:
            *before, latest = ["".join(each) if isinstance(each, list) else each for each in self._sent]
            block = parts[done - 1] if done <= len(parts) else None
            if not (isinstance(block, Text) and block.text.startswith(str(latest))):
                return False
            if before != [*map(_shape, parts[: done - 1])]:
                return False
            self._show_all(block, len(str(latest)), lengths)
        for part in parts[done:]:
            if isinstance(part, Text):
                self._sent.append([])
                self._show_all(part, 0, lengths)
            else:
                self._sent.append(_shape(part))
                self._send(part)
        return True

    def _show_all(self, block: Text, start: int, lengths: Iterator[int]) -> None:
        while start < len(block.text):
            end = start + next(lengths, len(block.text))
            self._show(block, block.text[start:end])
            start = end

    def _show(self, block: Text, piece: str) -> None:
        latest = self._sent[-1]
        assert isinstance(latest, list)
        latest.append(piece)
        self.pieces.append(len(piece))
        self._send(block.event(piece))

    def _send(self, event: JsonObject) -> None:
        is_last = event is self._last_part
        if self._api.numbers_events:
            event = event | {"sequence_number": next(self._numbers)}
        name = f"event: {event['type']}\n" if "type" in event else ""
        chunk = f"{name}data: {json.dumps(event)}\n\n".encode()
        if is_last:
            self.last_event = chunk
        self._put(chunk)


def _shape(part: JsonObject | Text) -> object:
    """What another attempt must repeat to go on from here: all that the caller may send back to the model."""
    if isinstance(part, Text):
        return part.text
    item = as_object(part.get("item"))
    item_id = None if item.get("type") == "message" else item.get("id")
    return part.get("type"), part.get("delta"), part.get("content_block"), item_id
