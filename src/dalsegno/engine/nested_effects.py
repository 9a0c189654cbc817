"""The side effects of a run that an idempotent tool starts under a new id, which a retry would repeat."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine
from contextvars import ContextVar
from typing import Any

from dalsegno.failures import Failure, Kind

# A run whose id was given clears this, since a retry resumes that run.
enclosing_attempt: ContextVar[NestedEffects | None] = ContextVar("dalsegno_enclosing", default=None)


class NestedEffects:
    """The nested side effects of one attempt. A nested run may be on another thread's event loop.

    Args:
        intend: Records that the attempt's call can't be repeated.
    """

    def __init__(self, intend: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self.names: list[str] = []
        self._intend: Callable[[], Coroutine[Any, Any, None]] | None = intend
        self._outer, self._loop = enclosing_attempt.get(), asyncio.get_running_loop()
        self._has_failed = False

    async def announce(self, name: str) -> None:
        """Return once each idempotent tool around this side effect has its intent on record."""
        if self._has_failed and not self.names:
            raise asyncio.CancelledError  # the attempt was abandoned, and the next one makes this call
        self.names.append(name)
        if self._outer:
            await self._outer.announce(name)
        if intend := self._intend:
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(intend(), self._loop))

    def withdraw(self, name: str) -> None:
        """The side effect's tool has refused."""
        self.names.remove(name)
        if self._outer:
            self._outer.withdraw(name)

    def unknown_outcome(self, failure: Failure) -> Failure:
        message = (
            f"It failed after a run inside it had called {', '.join(dict.fromkeys(self.names))}, which a "
            f"retry would repeat. Give that run a fixed run_id, so that a retry resumes it. "
            f"[{failure.kind}] {failure.message}"
        )
        return failure.replace(kind=Kind.OUTCOME_UNKNOWN, message=message)

    def __enter__(self) -> None:
        self._token = enclosing_attempt.set(self)

    def __exit__(self, kind: object, *error: object) -> None:
        enclosing_attempt.reset(self._token)
        self._intend, self._has_failed = None, kind is not None
