"""Tell a session whether its caller has the graph's end. No middleware sees that, or the graph's errors."""

from __future__ import annotations

import sys
from dataclasses import dataclass, field
from functools import partial
from traceback import walk_stack
from typing import Any
from weakref import proxy

from langchain_core.callbacks import AsyncRunManager, BaseCallbackHandler
from langgraph.errors import GraphBubbleUp

from dalsegno.integrations.langchain.checkpoints import loop_of_the_graph
from dalsegno.integrations.langchain.enclosing_runs import branches_around, runs_around
from dalsegno.workflows.branches import Branch, current_branch
from dalsegno.workflows.external import Session

_EVENT_STREAM = "langchain_core.tracers.event_stream"


def watch_end(session: Session) -> None:
    """Begin to watch the graph that is running, unless that has been done."""
    loop = loop_of_the_graph()
    if not loop or session.host.inside or _Listener(session) in loop.manager.handlers:
        return
    reader = _EventReader.current(session)
    _Listener(session, reader).listen(loop.manager)
    for run in runs_around(loop.manager):
        _Listener(session, reader, is_around=True).listen(run)
    if reader:
        reader.follow(session)
    elif isinstance(loop.manager, AsyncRunManager) or not _is_invoked():
        session.note_driven()
        loop.tick = partial(_tick, proxy(loop), type(loop), session)


def _is_invoked() -> bool:
    """Whether the sync graph runs under `invoke`, which can't be left without an error."""
    for frame, _ in walk_stack(sys._getframe()):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("langgraph.pregel.main", "stream"):
            return bool(frame.f_back and frame.f_back.f_code.co_qualname == "Pregel.invoke")
    return False


def _tick(loop: Any, kind: Any, session: Session) -> Any:
    """A graph goes on to its next nodes only when its stream is being read."""
    session.note_driven()
    return kind.tick(loop)


@dataclass
class _Listener(BaseCallbackHandler):
    """Listens to the agent's graph or, for errors only, to a run around it, which may be tried again."""

    session: Session
    reader: _EventReader | None = field(default=None, compare=False)
    is_around: bool = False
    run_inline = True

    def listen(self, run: Any) -> None:
        run.handlers = [*run.handlers, self]

    def on_chain_end(self, outputs: Any, **_: Any) -> None:
        if not (self.is_around or self.reader):
            self.session.note_end()

    def on_chain_error(self, error: BaseException, **_: Any) -> None:
        if isinstance(error, GraphBubbleUp):  # it has handed over to its parent, or paused
            self.on_chain_end(None)
            return
        if self.reader:
            self.reader.sessions.discard(self.session)
        self.session.note_error()


class _EventReader:
    """The reader of `astream_events`. The graph runs ahead of it, so the graph's own end shows nothing."""

    def __init__(self, handler: Any, branch: Branch | None) -> None:
        self.sessions: set[Session] = set()
        self._branch, self._queue = branch, handler.receive_stream._queue
        self._take, self._queue.get_nowait = self._queue.get_nowait, self._read  # which `get` ends with

    @classmethod
    def current(cls, session: Session) -> _EventReader | None:
        for branch in branches_around():
            frame = getattr(branch.task and branch.task.get_coro(), "cr_frame", None)
            is_its_task = frame and frame.f_globals["__name__"] == _EVENT_STREAM
            if frame and is_its_task and (handler := frame.f_locals.get("event_streamer")):
                return session.host.shared((cls, branch), partial(cls, handler, branch.parent))
        return None

    def follow(self, session: Session) -> None:
        """The runs that it is already following count as driven, so that this one is not their retry."""
        self.sessions.add(session)
        self._note_driven()

    def _read(self) -> object:
        event, self._branch = self._take(), current_branch.get()
        if isinstance(event, dict) and (event["parent_ids"] or event["event"] != "on_chain_end"):
            self._note_driven()
        else:  # the last event, or the end of the stream
            while self.sessions:
                self.sessions.pop().note_end()
        return event

    def _note_driven(self) -> None:
        for session in [*self.sessions]:  # a sync agent's thread may add one
            session.note_driven(self._branch)
