"""Keep LangChain's and LangGraph's own retries from multiplying ours, or repeating a side effect."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_stack

from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware, ModelRetryMiddleware, ToolRetryMiddleware

from dalsegno.errors import OutcomeUnknownError, TaskExecutionError, ValidationError
from dalsegno.integrations.langchain.checkpoints import Thread, configurable
from dalsegno.integrations.langchain.transcript import Transcript

_INSTEAD = {
    ModelRetryMiddleware: "RecoveryMiddleware(Recovery(attempts=...)) retries a model",
    ModelFallbackMiddleware: "RecoveryMiddleware(fallback_models=[...]) falls back",
    ToolRetryMiddleware: "RecoveryMiddleware(idempotent=[...]) retries the tools that are harmless to repeat",
}
_MAX_STOPPED = 100


def check_other_middleware() -> None:
    """Refuse such middleware in a `create_agent` that is being called. Only its frame has the list."""
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if frame.f_code is create_agent.__code__)
    problems = [
        f"{type(each).__name__} can't be used with RecoveryMiddleware: it would retry what is hopeless or "
        f"has had an effect, and let a failure pass for an answer. Leave it out, since {instead}."
        for frame in frames
        for each in frame.f_locals["middleware"]
        for kind, instead in _INSTEAD.items()
        if isinstance(each, kind)
    ]
    if problems:
        raise ValidationError(*problems)


class StoppedNodes:
    """The nodes of outer graphs in which an agent has failed after a side effect.

    LangGraph's default `RetryPolicy` starts such an agent afresh, with no memory of what it has done. So it
    gets its error again. With a checkpointer, the journal remembers the side effects instead.
    """

    def __init__(self) -> None:
        self._errors: dict[tuple[str, ...], TaskExecutionError] = {}

    @contextmanager
    def guarding(self, transcript: Transcript) -> Iterator[None]:
        if self._errors and (earlier := self._errors.get(_node_and_request(transcript))):
            raise earlier
        try:
            yield
        except TaskExecutionError as error:
            has_acted = error.effects or transcript.effects or isinstance(error, OutcomeUnknownError)
            if has_acted and (key := _node_and_request(transcript)):
                self._errors = dict([*self._errors.items(), (key, error)][-_MAX_STOPPED:])
            raise


def _node_and_request(transcript: Transcript) -> tuple[str, ...]:
    """A namespace is a path of `node:task_id`, and an outer task keeps its id over its attempts."""
    outer = [part for part in configurable().get("checkpoint_ns", "").split("|") if ":" in part][:-1]
    return (*outer, transcript.request_text) if outer and not Thread.current() else ()
