"""Delete old runs. A chat's thread goes whole or not at all."""

from collections.abc import Iterator

from dalsegno.journal import index, threads
from dalsegno.journal.catalog import Catalog
from dalsegno.journal.store import IndexEntry, Store


def prune(store: Store, cutoff: float, *, resumable: bool, dry_run: bool) -> Iterator[str]:
    """Yield the id of each run as it is deleted. A thread loses its oldest turn first, so it has no hole."""
    catalog = Catalog(store)
    catalog.catch_up()
    for group in _candidates(store, resumable):
        if any(entry.updated_at > cutoff or catalog.is_owned(entry) for entry in group):
            continue
        for entry in group:
            if not (dry_run or store.delete(entry.run_id, entry.last)):
                break
            yield entry.run_id


def _candidates(store: Store, resumable: bool) -> Iterator[list[IndexEntry]]:
    """Yield each run alone, and each thread with all its turns. Its last turn decides if it can go on."""
    newest = next((entry.number for entry in store.scan()), 0)  # a later run may be a turn not listed here
    turn_ids = {entry.run_id for entry in store.scan(index.TURN)}
    seen_threads = set()
    for entry in store.scan() if resumable else store.scan(index.SPENT):
        if entry.run_id not in turn_ids:
            yield from [[entry]] if entry.number <= newest else []
        elif (thread := threads.thread_of(entry.run_id)) not in seen_threads:
            seen_threads.add(thread)
            turns = [
                turn
                for turn in threads.turns_of(store, thread)
                if turn.run_id in turn_ids or turn.number > newest
            ]
            yield from [turns] if turns[-1:] == [entry] else []
