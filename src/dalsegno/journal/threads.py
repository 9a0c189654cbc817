"""Find the runs of a chat's thread. Turn 3 of the thread "t" in the chat "c" is the run "c:t:3".

So the compare-and-set that starts a run also decides which of two messages gets a turn.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile

from dalsegno.errors import RunNotFoundError
from dalsegno.journal import events
from dalsegno.journal.entries import Entry, read_entries
from dalsegno.journal.store import IndexEntry, Store


def turn_id(thread_id: str, number: int) -> str:
    return f"{thread_id}:{number}"


def thread_of(run_id: str) -> str:
    return run_id.rpartition(":")[0]


def turn_number(run_id: str) -> int:
    return int(run_id.rpartition(":")[2])


def turns_of(store: Store, thread_id: str) -> list[IndexEntry]:
    """Return the thread's runs, oldest first. This blocks."""
    found = (entry for entry in store.scan(prefix=f"{thread_id}:") if thread_of(entry.run_id) == thread_id)
    numbered = (entry for entry in found if entry.run_id.rpartition(":")[2].isdecimal())
    return sorted(numbered, key=lambda entry: turn_number(entry.run_id))


def earlier_entries(store: Store, entries: Sequence[Entry]) -> list[Sequence[Entry]]:
    """Return the events of each turn before the run that has these. Only a chat's turn has any."""
    if not any(isinstance(e.event, events.RunStarted) and e.event.is_turn for e in entries[:1]):
        return []
    run_id = entries[0].run_id
    found: list[Sequence[Entry]] = []
    for turn in takewhile(lambda turn: turn.run_id != run_id, turns_of(store, thread_of(run_id))):
        with suppress(RunNotFoundError):  # deleted just now
            found.append(read_entries(store, turn.run_id))
    return found
