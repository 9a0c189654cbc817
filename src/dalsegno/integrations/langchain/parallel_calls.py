"""Coordinate the side effects of one reply, which LangGraph runs at once on the same state."""

from __future__ import annotations

import threading
import weakref
from collections.abc import AsyncIterator, Collection
from concurrent.futures import Future
from contextlib import asynccontextmanager
from typing import ClassVar

from langchain_core.messages import AIMessage

from dalsegno.errors import OutcomeUnknownError, ToolExecutionError
from dalsegno.outputs import Effect
from dalsegno.runtime.threads import result_of


class ParallelCalls:
    """The calls of one reply in this process. It lasts as long as the reply's message does."""

    _by_reply: ClassVar[dict[int, ParallelCalls]] = {}

    def __init__(self) -> None:
        self.effects: list[Effect] = []
        self._lock = threading.Lock()
        self._claims: dict[str, str | None] = {}
        self._started: list[Future[None]] = []
        self._errors: list[ToolExecutionError] = []

    @classmethod
    def of(cls, reply: AIMessage) -> ParallelCalls:
        new = cls()
        calls = cls._by_reply.setdefault(id(reply), new)
        if calls is new:
            weakref.finalize(reply, cls._by_reply.pop, id(reply))
        return calls

    @classmethod
    def check_outcomes(cls, reply: AIMessage) -> None:
        """Raise an unknown outcome that another middleware has caught, so that the model does not go on."""
        calls = cls._by_reply.get(id(reply))
        if calls and any(isinstance(error, OutcomeUnknownError) for error in calls._errors):
            raise calls._combined_error()

    def claim(self, keys: Collection[str], call_id: str | None) -> str | None:
        """Return the id of the first call that came with one of these keys."""
        with self._lock:
            first = next((self._claims[key] for key in keys if key in self._claims), call_id)
            self._claims.update(dict.fromkeys(keys, first))
            return first

    @asynccontextmanager
    async def running(self, *, has_effect: bool) -> AsyncIterator[None]:
        """Wrap one call. After an error no call starts, and the side effects under way finish first."""
        ended: Future[None] = Future()
        with self._lock:
            is_stopped = bool(self._errors)
            if has_effect:
                self._started.append(ended)
        if is_stopped:
            ended.set_result(None)
        else:
            try:
                yield
                return
            except ToolExecutionError as error:
                with self._lock:
                    self._errors.append(error)
            finally:
                ended.set_result(None)
        for each in list(self._started):
            await result_of(each)
        raise self._combined_error()

    def _combined_error(self) -> ToolExecutionError:
        """LangGraph passes on one error only, so this one lists every unknown outcome."""
        with self._lock:
            unknown = [error for error in self._errors if isinstance(error, OutcomeUnknownError)]
            for other in unknown[1:]:
                unknown[0].problem += f"\n{other.problem}"
                self._errors.remove(other)
            return (unknown or self._errors)[0]
