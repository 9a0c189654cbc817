"""The side effects that an idempotent tool has through other tools, which a retry of it would repeat.

It may call such a tool itself, or start a run under a new id.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from dalsegno.failures import Failure, Kind, classify, is_refusal
from dalsegno.runtime.futures import detached

_Write = Future[None] | asyncio.Future[None]
_PATIENCE = 2.0  # seconds for which a thread waits for an intent, since the loop may be waiting for it

# A run whose id was given clears this, since a retry resumes that run.
enclosing_attempt: ContextVar[NestedEffects | None] = ContextVar("dalsegno_enclosing", default=None)


class NestedEffects:
    """The nested side effects of one attempt. They may come from another thread, or its event loop.

    Args:
        intend: Records that the attempt's call can't be repeated.
    """

    def __init__(self, intend: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self.names: list[str] = []
        self._intend: Callable[[], Coroutine[Any, Any, None]] | None = intend
        self._outer, self._loop = enclosing_attempt.get(), asyncio.get_running_loop()
        self._has_failed = self._has_direct_call = False
        self._write: _Write | None = None  # a sync call can't always wait for it

    async def announce(self, name: str) -> None:
        """Return once each idempotent tool around this side effect has its intent on record."""
        for intent in self._note(name):
            await asyncio.wrap_future(intent)

    def call(self, tool: Any, make: Callable[[], Any]) -> Any:
        """Announce and make a direct call of a side-effect tool."""

        async def make_async() -> Any:
            await self.announce(tool.name)
            with self._unless_refused(tool):
                return await make()

        self._has_direct_call = True
        if tool.is_async:
            return make_async()
        for intent in self._note(tool.name):
            if isinstance(intent, Future):
                with suppress(TimeoutError):
                    intent.result(_PATIENCE)
        with self._unless_refused(tool):
            return make()

    def withdraw(self, name: str) -> None:
        """The side effect's tool has refused."""
        self.names.remove(name)
        if self._outer:
            self._outer.withdraw(name)

    def unknown_outcome(self, failure: Failure) -> Failure:
        names = ", ".join(dict.fromkeys(self.names))
        if self._has_direct_call:
            caller, cure = "it", f"Call {names} apart from it, or declare that idempotent if it is"
        else:
            caller, cure = "a run inside it", "Give that run a fixed run_id, so that a retry resumes it"
        problem = f"It failed after {caller} had called {names}, which a retry would repeat"
        message = f"{problem}. {cure}. [{failure.kind}] {failure.message}"
        return failure.replace(kind=Kind.OUTCOME_UNKNOWN, message=message)

    def _note(self, name: str) -> list[_Write]:
        """Begin to write the intents."""
        if self._has_failed and not self.names:
            raise asyncio.CancelledError  # the attempt was abandoned, and the next one makes this call
        self.names.append(name)
        intents = self._outer._note(name) if self._outer else []
        if not (intend := self._intend):
            return intents
        is_on_loop = asyncio._get_running_loop() is self._loop
        self._write = (
            detached(intend()) if is_on_loop else asyncio.run_coroutine_threadsafe(intend(), self._loop)
        )
        return [*intents, self._write]

    @contextmanager
    def _unless_refused(self, tool: Any) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_refusal(error, classify(error), tool.refusal_types):
                self.withdraw(tool.name)
            raise

    async def __aenter__(self) -> None:
        self._token = enclosing_attempt.set(self)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        enclosing_attempt.reset(self._token)
        self._intend, self._has_failed = None, error is not None
        if self._write and isinstance(error, Exception | None):
            await asyncio.wait([asyncio.wrap_future(self._write)])
