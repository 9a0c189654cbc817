"""Find the runs of a chat's thread. Turn 3 of the thread "t" in the chat "c" is the run "c:t:3".

So the compare-and-set that starts a run also decides which of two messages gets a turn.
"""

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
