"""Keep LangChain's and LangGraph's own retries from multiplying ours, or repeating a side effect."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from traceback import walk_stack, walk_tb
from types import FrameType
from typing import NamedTuple
from uuid import UUID
from weakref import ref

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
)

from dalsegno.errors import OutcomeUnknownError, TaskExecutionError, ValidationError
from dalsegno.integrations.langchain.checkpoints import Thread, configurable, loop_in
from dalsegno.integrations.langchain.enclosing_runs import EnclosingRuns
from dalsegno.integrations.langchain.transcript import Transcript

_INSTEAD = {
    ModelRetryMiddleware: "RecoveryMiddleware(Recovery(attempts=...)) retries a model",
    ModelFallbackMiddleware: "RecoveryMiddleware(fallback_models=[...]) falls back",
    ToolRetryMiddleware: "RecoveryMiddleware(idempotent=[...]) retries the tools that are harmless to repeat",
}
_LIMITS = (ModelCallLimitMiddleware, ToolCallLimitMiddleware)
_WITH_RETRY, _RETRY_POLICY = "langchain_core.runnables.retry", "langgraph.pregel._retry"
_ATTEMPT = "retry:attempt:"  # how the tag of each attempt after the first begins
_MAX_KEPT = 100  # errors


def check_other_middleware() -> None:
    """Refuse such middleware in a `create_agent` that is being called. Only its frame has the list."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code is create_agent.__code__)
    others = [each for frame in frames for each in frame.f_locals["middleware"]]
    problems = [
        f"{type(each).__name__} can't be used with RecoveryMiddleware: it would retry what is hopeless or "
        f"has had an effect, and let a failure pass for an answer. Leave it out, since {instead}."
        for each in others
        for kind, instead in _INSTEAD.items()
        if isinstance(each, kind)
    ]
    problems += [
        f"{type(each).__name__} would end the agent with a notice of its limit, which would pass for the "
        'answer. Give it exit_behavior="error".'
        for each in others
        if isinstance(each, _LIMITS) and each.exit_behavior == "end"
    ]
    if problems:
        raise ValidationError(*problems)


class StoppedTurns:
    """The turns in which an agent has failed after a side effect.

    A node's `RetryPolicy` and a runnable's `with_retry` start such an agent afresh, with no memory of what
    it has done. So it gets its error again.
    """

    def __init__(self) -> None:
        self._stops: list[tuple[_Turn, TaskExecutionError]] = []
        self._errors: list[ref[TaskExecutionError]] = []  # with those that followed no side effect
        self._lock = threading.Lock()  # the calls of a batch may fail at once

    @contextmanager
    def guarding(self, transcript: Transcript) -> Iterator[None]:
        if any(stopped.request == transcript.request_text for stopped, _ in self._stops):
            turn, batches = _Turn.current(transcript), [*self._retrying_batches()]
            for stopped, earlier in self._stops:
                if _is_retry(turn, stopped, earlier, batches):
                    raise earlier
        try:
            yield
        except TaskExecutionError as error:
            with self._lock:
                self._errors = [*self._errors, ref(error)][-_MAX_KEPT:]
                if error.effects or transcript.effects or isinstance(error, OutcomeUnknownError):
                    self._stops = [*self._stops, (_Turn.current(transcript), error)][-_MAX_KEPT:]
            raise

    def _retrying_batches(self) -> Iterator[FrameType]:
        """Yield the frames of the batches that are trying again. Each has raised only its first error."""
        for error in filter(None, (each() for each in self._errors)):
            for frame, line in walk_tb(error.__traceback__):
                is_batch = frame.f_globals.get("__name__") == _WITH_RETRY and "batch" in frame.f_code.co_name
                if is_batch and frame.f_lineno < line:
                    yield frame


def _is_retry(turn: _Turn, stopped: _Turn, error: Exception, batches: list[FrameType]) -> bool:
    if (turn.request, turn.thread) != (stopped.request, stopped.thread):
        return False
    if any(each in stopped.callers for each in turn.retrying):
        return True
    # With a checkpointer, a task also keeps its id when the caller goes on, which is no retry.
    is_same_task = bool(turn.outer_tasks) and turn.outer_tasks == stopped.outer_tasks
    if is_same_task and (turn.thread is None or _retrying_frame(error, _RETRY_POLICY)):
        return True
    # A chain that gives the agent callbacks of its own hides its run, so only the error shows its retry.
    retried = _retried_runs(error, batches) if bool(turn.callers) == bool(stopped.callers) else []
    return bool(retried) and not any(each in retried for each in stopped.callers)


def _retried_runs(error: Exception, batches: list[FrameType]) -> list[UUID]:
    """Return the runs of the `with_retry` that has caught the error, if that is now trying again."""
    if frame := _retrying_frame(error, _WITH_RETRY):
        return [frame.f_locals["run_manager"].run_id]
    batch = next((each for each in batches if error in each.f_locals["result"]), None)
    return [each.run_id for each in batch.f_locals["run_manager"]] if batch else []


class _Turn(NamedTuple):
    """What an agent's node can tell of the call that it serves.

    Attributes:
        outer_tasks: The nodes that the agent is inside, as `node:task_id`. Each attempt has the same ones.
        callers: The ids of the LangChain runs that the agent is inside. `with_retry` has one for each input.
        retrying: Those that are a `with_retry` after its first attempt.
    """

    request: str
    thread: str | None
    outer_tasks: list[str]
    callers: list[UUID]
    retrying: list[UUID]

    @classmethod
    def current(cls, transcript: Transcript) -> _Turn:
        outer = [part for part in configurable().get("checkpoint_ns", "").split("|") if ":" in part][:-1]
        thread, loop = Thread.current(), loop_in(configurable())
        runs = EnclosingRuns(loop).runs if loop else []
        callers = [each.parent_run_id for each in runs if each.parent_run_id]
        retrying = [each.parent_run_id for each in runs if any(tag.startswith(_ATTEMPT) for tag in each.tags)]
        return cls(transcript.request_text, thread.id if thread else None, outer, callers, retrying)


def _retrying_frame(error: Exception, module: str) -> FrameType | None:
    """Return the module's frame if it has caught the error, and is now making the failed call again.

    A traceback begins at the frame that caught it.
    """
    for frame, line in islice(walk_tb(error.__traceback__), 1):
        if frame.f_lineno == line and frame.f_globals.get("__name__") == module:
            return frame
    return None
