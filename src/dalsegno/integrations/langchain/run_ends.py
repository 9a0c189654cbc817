"""Tell a session whether its caller has the graph's end. No middleware sees that, or the graph's errors."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import proxy

from langchain_core.callbacks import BaseCallbackHandler
from langgraph.errors import GraphBubbleUp

from dalsegno.integrations.langchain.checkpoints import configurable, loop_in
from dalsegno.integrations.langchain.enclosing_runs import EnclosingRuns, loop_of_node, tasks_around
from dalsegno.workflows.branches import Branch, running_branch
from dalsegno.workflows.external import Session

_EVENTS_TASK = ("langchain_core.tracers.event_stream", "consume_astream")


def watch_end(session: Session) -> None:
    """Begin to watch the graph that is running, unless that has been done."""
    loop = loop_in(configurable())
    if not loop or session.host.inside or _Listener(session) in loop.manager.handlers:
        return
    around = EnclosingRuns(loop)
    reader, last = _reader_of_events(session), None
    if not reader:
        streamed = around.streamed_graph()
        reader, last = streamed and _reader_of_graph(session, streamed), (streamed or loop).manager
    for run in around.runs:
        listener = _Listener(session, reader, is_last=run is last)
        run.handlers = [*run.handlers, listener]
    if reader:
        reader.follow(session)


@dataclass
class _Listener(BaseCallbackHandler):
    """Listens to the agent's graph, or to a run around it. An error of any of them may lead to a retry.

    Attributes:
        is_last: When this run ends, the caller has the agent's end.
    """

    session: Session
    reader: _Reader | None = field(default=None, compare=False)
    is_last: bool = field(default=False, compare=False)
    run_inline = True

    def on_chain_end(self, outputs: Any, **_: Any) -> None:
        if self.is_last:
            self._stop_following()
            self.session.note_end()

    def on_chain_error(self, error: BaseException, **_: Any) -> None:
        if self.reader and self.reader.has_last_event and isinstance(error, asyncio.CancelledError):
            return  # the stream is being closed
        if isinstance(error, GraphBubbleUp):  # it has handed over to its parent, or paused
            self.on_chain_end(None)
        else:
            self._stop_following()
            self.session.note_error()

    def _stop_following(self) -> None:
        if self.reader:
            self.reader.sessions.discard(self.session)


class _Reader:
    """The code that reads a stream, and so drives the agents in it. Nothing shows when it has left."""

    def __init__(self, branch: Branch | None) -> None:
        self.sessions: set[Session] = set()
        self._branch, self.has_last_event = branch, False

    def follow(self, session: Session) -> None:
        """The stream's other runs count as driven, so that this one is not their retry."""
        self.sessions.add(session)
        self._note_driven()

    def tick(self, loop: Any, kind: Any) -> Any:
        """A graph goes on to its next nodes only while it is being read."""
        self._branch = running_branch()
        self._note_driven()
        return kind.tick(loop)

    def take_event(self, queue: Any, kind: Any) -> Any:
        event, self._branch = kind.get_nowait(queue), running_branch()
        if isinstance(event, dict) and (event["parent_ids"] or event["event"] != "on_chain_end"):
            self._note_driven()
        else:  # the last event, or the end of the stream
            self.has_last_event = True
            while self.sessions:
                self.sessions.pop().note_end()
        return event

    def _note_driven(self) -> None:
        for session in [*self.sessions]:  # a sync agent's thread may add one
            session.note_driven(self._branch)


def _reader_of_graph(session: Session, loop: Any) -> _Reader:
    frames = ((branch, getattr(task.get_coro(), "cr_frame", None)) for branch, task in tasks_around())
    starters = (branch.parent for branch, frame in frames if frame and loop_of_node(frame) is loop)
    reader = session.host.shared((_Reader, loop.manager.run_id), lambda: _Reader(next(starters, None)))
    loop.tick = partial(reader.tick, proxy(loop), type(loop))
    return reader


def _reader_of_events(session: Session) -> _Reader | None:
    """`astream_events` runs the graph in a task that goes ahead of the reader, so its end shows nothing."""
    for branch, task in tasks_around():
        frame = getattr(task.get_coro(), "cr_frame", None)
        if frame and (frame.f_globals["__name__"], frame.f_code.co_name) == _EVENTS_TASK:
            reader = session.host.shared((_Reader, branch), partial(_Reader, branch.parent))
            queue = frame.f_locals["event_streamer"].receive_stream._queue
            queue.get_nowait = partial(reader.take_event, proxy(queue), type(queue))  # `get` ends with it
            return reader
    return None
