"""Claim a run, so that it has one owner at a time."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress

from dalsegno.errors import RunBusyError, StoreError
from dalsegno.journal.events import JournalEvent, RunInterrupted
from dalsegno.journal.log import Decide, Journal
from dalsegno.journal.state import RunState
from dalsegno.runtime.threads import in_thread

Claim = Callable[[RunState, str], Sequence[JournalEvent]]


class Owner:
    """The right to advance a run. Each claim has a token of its own, which serves as the epoch."""

    def __init__(self, journal: Journal, token: str) -> None:
        self.journal = journal
        self.token = journal.token = token
        self._store_error: StoreError | None = None
        self._abandoned: list[tuple[str, Future[None]]] = []  # a call's id, and the end of its attempt

    @property
    def is_current(self) -> bool:
        return self.journal.state.owner == self.token

    def check(self) -> None:
        """Raise if no further call may start, because its result could not be recorded."""
        if self._store_error:
            raise self._store_error
        self.check_epoch()

    async def write(self, decide: Decide) -> None:
        def as_owner(run: RunState) -> Sequence[JournalEvent]:
            self.check_epoch()
            return decide(run)

        try:
            await self.journal.write(as_owner)
        except StoreError as error:
            if type(error) is StoreError:  # its subclasses do not mean that the store has failed
                self._store_error = error
            raise

    async def stage(self, events: Sequence[JournalEvent]) -> None:
        await self.journal.stage(events, self.check)

    def keep_alive_until(self, call_id: str, ended: Future[None]) -> None:
        """Keep the token until an abandoned attempt has ended, so that nobody takes this owner for dead."""
        self._abandoned.append((call_id, ended))

    def is_still_running(self, call_id: str) -> bool:
        return any(each == call_id and not ended.done() for each, ended in self._abandoned)

    def release(self) -> None:
        """Release the token now, or when the last abandoned attempt ends."""
        if running := next((ended for _, ended in self._abandoned if not ended.done()), None):
            running.add_done_callback(lambda _: self.release())
        else:
            self.journal.store.release(self.token)

    def check_epoch(self) -> None:
        if self.journal.state.owner != self.token:
            raise RunBusyError(
                f"Run {self.journal.state.run_id!r} was taken over while this process was stalled. "
                "Leave it to its new owner."
            )


@asynccontextmanager
async def owning(journal: Journal, claim: Claim, *, take_over: bool = False) -> AsyncIterator[Owner]:
    """Claim the run with the events that `claim` returns, and release it however the block ends."""
    owner = Owner(journal, await in_thread(journal.store.hold))
    try:
        await (journal.write if take_over else journal.write_unowned)(lambda run: claim(run, owner.token))
        yield owner
    except StoreError:
        raise  # with no owner alive, readers see the run as interrupted
    except BaseException:
        with suppress(StoreError, asyncio.CancelledError):
            await journal.write(lambda _: [RunInterrupted()] if owner.is_current else [])
        raise
    finally:
        await in_thread(owner.release)
