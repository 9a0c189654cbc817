"""Keep LangChain's and LangGraph's own retries from multiplying ours, or repeating a side effect."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack
from typing import NamedTuple

from langchain.agents import create_agent
from langchain.agents.middleware import (
    ModelCallLimitMiddleware,
    ModelFallbackMiddleware,
    ModelRetryMiddleware,
    ToolCallLimitMiddleware,
    ToolRetryMiddleware,
)

from dalsegno.errors import OutcomeUnknownError, TaskExecutionError, ValidationError
from dalsegno.integrations.langchain.checkpoints import Thread, configurable
from dalsegno.integrations.langchain.transcript import Transcript

_INSTEAD = {
    ModelRetryMiddleware: "RecoveryMiddleware(Recovery(attempts=...)) retries a model",
    ModelFallbackMiddleware: "RecoveryMiddleware(fallback_models=[...]) falls back",
    ToolRetryMiddleware: "RecoveryMiddleware(idempotent=[...]) retries the tools that are harmless to repeat",
}
_LIMITS = (ModelCallLimitMiddleware, ToolCallLimitMiddleware)
_WITH_RETRY, _RETRY_POLICY = "langchain_core.runnables.retry", "langgraph.pregel._retry"
_MAX_STOPPED = 100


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

    @contextmanager
    def guarding(self, transcript: Transcript) -> Iterator[None]:
        if self._stops:
            turn = _Turn.current(transcript)
            for stopped, earlier in self._stops:
                if turn.is_retry_of(stopped, earlier):
                    raise earlier
        try:
            yield
        except TaskExecutionError as error:
            if error.effects or transcript.effects or isinstance(error, OutcomeUnknownError):
                self._stops = [*self._stops, (_Turn.current(transcript), error)][-_MAX_STOPPED:]
            raise


class _Turn(NamedTuple):
    request: str
    thread: str | None
    outer_tasks: list[str]

    @classmethod
    def current(cls, transcript: Transcript) -> _Turn:
        """A namespace is a path of `node:task_id`, and an outer task keeps its id over its attempts."""
        outer = [part for part in configurable().get("checkpoint_ns", "").split("|") if ":" in part][:-1]
        thread = Thread.current()
        return cls(transcript.request_text, thread.id if thread else None, outer)

    def is_retry_of(self, stopped: _Turn, error: Exception) -> bool:
        """With a checkpointer, a task also keeps its id when the caller goes on, which is no retry."""
        if (self.request, self.thread) != (stopped.request, stopped.thread):
            return False
        retrier = _retrier_of(error)
        is_same_task = bool(self.outer_tasks) and self.outer_tasks == stopped.outer_tasks
        return retrier == _WITH_RETRY or (is_same_task and (self.thread is None or retrier == _RETRY_POLICY))


def _retrier_of(error: Exception) -> str | None:
    """Return the module that has caught the error, if it is now making the failed call again.

    Neither kind of retry tells the agent about itself, but a traceback begins at the frame that caught it.
    """
    caught = error.__traceback__
    if caught and caught.tb_frame.f_lineno == caught.tb_lineno:
        return caught.tb_frame.f_globals.get("__name__")
    return None
