"""Read and append one run's events, and keep its state in sync with the store.

Every write is a compare-and-set on the number of the last event. A writer that loses the race reads
what it missed and decides again, so owners, reviewers and late results never act on a stale state.

An owner may also stage a task's start, which a crash can lose without harm, to share the next commit.
"""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count

from dalsegno.errors import RunBusyError, RunNotFoundError, StoreError
from dalsegno.files import File
from dalsegno.files.references import FileTable
from dalsegno.journal.codec import EventRow, damaged, decode_event, encode_event
from dalsegno.journal.events import FileStored, JournalEvent, TaskStarted
from dalsegno.journal.fold import apply
from dalsegno.journal.index import record_after
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Append, Store
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.futures import DetachedLock, detached, promptly
from dalsegno.runtime.threads import in_thread

Decide = Callable[[RunState], Sequence[JournalEvent]]
_Entry = tuple[EventRow, JournalEvent]
Observer = Callable[[Sequence[_Entry]], Awaitable[None]]

STAGED_FOR = 0.25  # seconds, at most


class Journal:
    """One process's handle on a run's events.

    Attributes:
        observer: Is called with the events written here, and with those that others write while this process
            owns the run. Another owner reports its own events.
        on_applied: Each is called with every event, read or written, when the state has just taken it in.
        files: The run's files. Those that a new event refers to are stored in its commit.
        token: The value of the run's `owner` while this process owns it.
    """

    def __init__(self, store: Store, run_id: str) -> None:
        self.store = store
        self.state = RunState(run_id)
        self.observer: Observer | None = None
        self.on_applied: list[Callable[[JournalEvent], None]] = []
        self.files = FileTable(self.state.files, store.read_file)
        self.token: str | None = None
        self._lock = DetachedLock()
        self._staged: list[_Entry] = []  # in the state, and not yet in the store
        self._flush: asyncio.TimerHandle | None = None
        self._clock = current_clock()

    @classmethod
    def load(cls, store: Store, run_id: str) -> Journal:
        """Read a run that must exist. This blocks."""
        journal = cls(store, run_id)
        journal._fold(*store.read(run_id))
        journal.must_exist()
        return journal

    def must_exist(self) -> None:
        if not self.state.seq:
            raise not_found(self.store, self.state.run_id)

    def is_owned(self) -> bool:
        """Whether a live process is working on the run. This blocks, and may read newer events."""
        while (owner := self.state.owner) and not self.store.is_alive(owner):
            self._fold(*self.store.read(self.state.run_id, self.state.seq))  # it may have ended normally
            if self.state.owner == owner:
                return False
        return owner is not None

    async def refresh(self) -> None:
        """Read the events that others have written. Usually there are none, and runs share that query."""
        if await self.store.last(self.state.run_id) != self.stored:
            await detached(self._catch_up())

    async def write(self, decide: Decide) -> None:
        """Append the events that `decide` returns for the latest state. It may be called again, or raise.

        Cancelling the caller does not cancel the write, so a result that was paid for is recorded.
        """
        await detached(self._write(decide))

    async def stage(self, events: Sequence[JournalEvent], check: Callable[[], None]) -> None:
        """Apply events that only start a task, and store them with the next write or after `STAGED_FOR`."""
        async with self._lock:
            check()
            now = self._clock.now()
            for event in events:
                self._apply(event, now)
                self._staged.append((encode_event(event, self.state.seq, now), event))
        if not self._flush:
            self._flush = asyncio.get_running_loop().call_later(STAGED_FOR, self._flush_staged)

    async def write_unowned(self, decide: Decide) -> None:
        """Write, provided that no live process has the run. Raises `RunBusyError` if one does."""
        if self.state.owner is not None and await in_thread(self.is_owned):
            raise busy(self.state)
        dead_owner = self.state.owner

        def checked(run: RunState) -> Sequence[JournalEvent]:
            if run.owner not in (None, dead_owner):
                raise busy(run)
            return decide(run)

        await self.write(checked)

    @property
    def stored(self) -> int:
        """The number of the last event that is known to be in the store."""
        return self.state.seq - len(self._staged)

    def _flush_staged(self) -> None:
        async def flush() -> None:
            with suppress(StoreError):  # the next write reports it
                await self._write(lambda _: (), flush=True)

        self._flush = None
        if self._staged:
            detached(flush())

    async def _catch_up(self) -> None:
        async with self._lock:
            await self._read_new()

    async def _write(self, decide: Decide, *, flush: bool = False) -> None:
        async with self._lock:
            while not await self._try(decide, flush=flush):
                await self._read_new()

    async def _read_new(self) -> None:
        found = await in_thread(self.store.read, self.state.run_id, self.stored)
        self.state.seq = self.stored  # what others wrote comes before the staged events
        try:
            entries = self._fold(*found)
        finally:
            kept = self._staged if self.state.owner == self.token else []
            self._staged = [_renumbered(*each, seq) for seq, each in enumerate(kept, self.state.seq + 1)]
            self.state.seq += len(self._staged)
        if self.observer and self.token and self.token == self.state.owner:
            await self.observer(entries)

    async def _try(self, decide: Decide, *, flush: bool = False) -> bool:
        run, now = self.state, self._clock.now()
        events = decide(run)
        if not (events or (flush and self._staged)):
            return True
        staged, record = self._staged, record_after(run, events, now)
        entries, files = self._encode(events, now)
        contents = await in_thread(lambda: {file.sha256: file.data for file in files}) if files else {}
        append = Append(run.run_id, self.stored, [row for row, _ in staged + entries], record, contents)
        if not await promptly(self.store.append(append)):
            return False
        self._staged = []
        for _, event in entries:
            self._apply(event, now)
        if self._flush and not run.owner:  # a loop that lives on would keep the run until the timer is due
            self._flush.cancel()
            self._flush = None
        if files:
            self.files.release_stored()
        if self.observer:
            await self.observer(staged + entries)
        return True

    def _encode(self, events: Sequence[JournalEvent], now: float) -> tuple[list[_Entry], list[File]]:
        """Number the events. Each that refers to a new file is followed by a `FileStored`."""
        entries: list[_Entry] = []
        files: dict[str, File] = {}
        numbers = count(self.state.seq + 1)
        for event in events:
            entries.append((row := encode_event(event, next(numbers), now), event))
            for file in self.files.new_in(row.data):
                if file.sha256 not in files and file.sha256 not in self.state.files:
                    files[file.sha256], stored = file, FileStored(sha256=file.sha256, size=file.size)
                    entries.append((encode_event(stored, next(numbers), now), stored))
        return entries, [*files.values()]

    def _apply(self, event: JournalEvent, at: float) -> None:
        apply(self.state, event, at)
        for follow in self.on_applied:
            follow(event)

    def _fold(self, rows: list[EventRow], last: int) -> list[_Entry]:
        """Use up the rows. Their events are returned only for an observer, since a long run has many."""
        run = self.state
        if run.seq and not last:
            raise not_found(self.store, run.run_id)
        entries = []
        rows.reverse()
        while rows:
            event = decode_event(run.run_id, row := rows.pop())
            if self.observer:
                entries.append((row, event))
            try:
                self._apply(event, row.at)
            except LookupError:
                raise damaged(run.run_id, row.seq) from None
            if row.seq != run.seq or not run.started:
                raise damaged(run.run_id, run.seq)
        if run.seq != last:
            raise damaged(run.run_id, min(run.seq, last) + 1)
        return entries


def _renumbered(row: EventRow, event: JournalEvent, seq: int) -> _Entry:
    """Another process has written first. A task keeps the call id that its first number gave it."""
    if seq != row.seq and isinstance(event, TaskStarted):
        event = replace(event, call=event.call or f"{row.seq}.0")
    return encode_event(event, seq, row.at), event


def busy(run: RunState) -> RunBusyError:
    process = str(run.owner).rpartition(":")[0]
    return RunBusyError(
        f"Run {run.run_id!r} is running in process {process}. Wait for it to end, or cancel it."
    )


def not_found(store: Store, run_id: str) -> RunNotFoundError:
    return RunNotFoundError(
        f"There is no run {run_id!r} in {store.location}. `dalsegno runs` lists those that are there."
    )
