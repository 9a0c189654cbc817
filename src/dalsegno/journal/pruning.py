"""Delete old runs. A chat's thread goes whole or not at all."""

from collections.abc import Iterator

from dalsegno.journal import index, threads
from dalsegno.journal.catalog import Catalog
from dalsegno.journal.store import IndexEntry, Store


def prune(store: Store, cutoff: float, *, resumable: bool, dry_run: bool) -> Iterator[str]:
    """Yield the id of each run as it is deleted."""
    catalog = Catalog(store)
    catalog.catch_up()
    for group, next_turn in _candidates(store, resumable):
        if all(entry.updated_at <= cutoff and not catalog.is_owned(entry) for entry in group):
            lasts = {entry.run_id: entry.last for entry in group}
            if dry_run or store.delete(lasts, unless_exists=next_turn):
                yield from lasts


def _candidates(store: Store, resumable: bool) -> Iterator[tuple[list[IndexEntry], str | None]]:
    """Yield each run alone, and each thread with the id that its next turn would have.

    A thread's last turn decides whether it can go on.
    """
    newest = next((entry.number for entry in store.scan()), 0)  # a later run may be a turn not listed here
    turn_ids = {entry.run_id for entry in store.scan(index.TURN)}
    seen_threads = set()
    for entry in store.scan() if resumable else store.scan(index.SPENT):
        thread = threads.thread_of(entry.run_id)
        if entry.number > newest:
            continue
        if entry.run_id not in turn_ids:
            yield [entry], None
        elif thread not in seen_threads:
            seen_threads.add(thread)
            turns = [turn for turn in threads.turns_of(store, thread) if turn.run_id in turn_ids]
            if turns[-1:] == [entry]:
                yield turns, threads.turn_id(thread, threads.turn_number(entry.run_id) + 1)
