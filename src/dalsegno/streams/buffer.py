"""Hold a run's stream events until the reader takes them. The run never waits for its reader."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from itertools import groupby

from dalsegno.streams.events import StreamEvent

BACKLOG = 1_000  # events. Past this, pieces of text are joined and discarded ones are dropped


class StreamBuffer:
    """A queue from the run's event loop to a reader in any thread.

    However slow the reader is, it holds only the text that still stands and a few events for each call.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._events: deque[StreamEvent] = deque()
        self._limit = BACKLOG
        self._ready: Future[None] | None = None
        self._is_closed = False

    def put(self, event: StreamEvent) -> None:
        with self._lock:
            if self._is_closed:
                return
            self._events.append(event)
            if len(self._events) > self._limit:
                self._events = deque(_compacted(self._events))
                self._limit = max(BACKLOG, 2 * len(self._events))
            ready, self._ready = self._ready, None
        if ready:
            ready.set_result(None)

    def close(self) -> None:
        """Take no more events: the run has ended, or the reader has left."""
        with self._lock:
            self._is_closed = True
            ready, self._ready = self._ready, None
        if ready:
            ready.set_result(None)

    def take(self) -> StreamEvent | Future[None] | None:
        """Return the next event, or a future that is done when there may be one, or `None` at the end."""
        with self._lock:
            if self._events:
                return self._events.popleft()
            self._ready = None if self._is_closed else Future()
            return self._ready


def _compacted(events: Iterable[StreamEvent]) -> Iterator[StreamEvent]:
    """Reduce each stretch of text and discards to at most one discard and one text for each task."""
    for is_text, group in groupby(events, lambda event: event.type in ("text", "discard")):
        stretch = [*group]
        yield from _net_effect(stretch) if is_text else stretch


def _net_effect(stretch: list[StreamEvent]) -> Iterator[StreamEvent]:
    pieces: defaultdict[str, list[str]] = defaultdict(list)
    discarded = set()
    for event in stretch:
        if event.type == "discard":
            discarded.add(event.task_name)
            pieces[event.task_name].clear()
        pieces[event.task_name].append(event.text)
    for task, texts in pieces.items():
        if task in discarded:
            yield replace(stretch[-1], type="discard", task_name=task, text="")
        if text := "".join(texts):
            yield replace(stretch[-1], type="text", task_name=task, text=text)
