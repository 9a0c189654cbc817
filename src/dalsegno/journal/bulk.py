"""Select the runs to resume or dismiss at once, and act on each only if it is still as it was counted."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from dalsegno.errors import RunBusyError, RunNotFoundError
from dalsegno.journal import index
from dalsegno.journal.catalog import Catalog
from dalsegno.journal.events import JournalEvent
from dalsegno.journal.log import Journal
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Query, Store
from dalsegno.outputs import ExitReason, Need, Selection
from dalsegno.runtime.threads import run_sync


def resumable(store: Store, query: Query) -> Selection:
    """A run that a person or a budget stopped is taken only if the query asks for just such runs."""
    is_asked_for = {
        index.STOPPED: {*index.tags(exit_reason=ExitReason.USER_EXIT_EARLY)} <= {*query.tags},
        index.OVER_BUDGET: query.failure.get("kind") == "budget",
    }
    runs, left_out, has_bad_key = {}, Counter[str](), False
    for entry in Catalog(store).entries(replace(query, tags=[index.HALTED, *query.tags]), oldest_first=True):
        obstacle, was_refused = index.prospects_of(entry)
        if obstacle is None or is_asked_for.get(obstacle):
            runs[entry.run_id] = entry.last
            has_bad_key |= was_refused
        else:
            left_out[obstacle] += 1
    return Selection(runs=runs, left_out=dict(left_out), has_bad_key=has_bad_key)


def escalated(store: Store, query: Query) -> Selection:
    tags = [*index.tags(need=Need.ATTENTION), *query.tags]
    entries = Catalog(store).entries(replace(query, tags=tags), oldest_first=True)
    return Selection(runs={entry.run_id: entry.last for entry in entries})


def write_to_each(
    store: Store, runs: Mapping[str, int], decide: Callable[[RunState], Sequence[JournalEvent]]
) -> list[str]:
    """Append what `decide` returns to each run whose last event is still the given one. Return their ids."""

    def write(run_id: str, last: int) -> bool:
        events: Sequence[JournalEvent] = ()

        def if_unchanged(run: RunState) -> Sequence[JournalEvent]:
            nonlocal events
            events = decide(run) if run.seq == last else ()
            return events

        with suppress(RunNotFoundError, RunBusyError):
            run_sync(Journal.load(store, run_id).write_unowned(if_unchanged))
            return bool(events)
        return False

    return [run_id for run_id, last in runs.items() if write(run_id, last)]
