"""A replay does not enter a child that has ended, so it loses that child's changes to its callers' deps."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import Any

from dalsegno.journal.envelopes import opened
from dalsegno.workflows.external.context_changes.losses import Loss, Losses
from dalsegno.workflows.external.context_changes.marks import CHANGES, Edit, marks_of
from dalsegno.workflows.external.context_changes.snapshot import Snapshot
from dalsegno.workflows.external.host import Host

_ENDED = "a replay does not enter a child that has ended", "Have the child return what its agent has changed"


def reach_of(owners: Collection[int], host: Host) -> dict[str, int]:
    """Return a change's `depth`: that of the first calling function whose deps hold one of these objects."""
    for depth, deps in enumerate(host.function.all_deps[:-1] if owners else ()):
        if not Snapshot(deps, host.function.package).take().copies.keys().isdisjoint(owners):
            return {"depth": depth}
    return {}


def note_made(change: Edit, host: Host) -> None:
    if "depth" in change:
        marks_of(host.function.all_deps[change["depth"]]).changes[change["id"]] = None


def check_child(name: str, host: Host) -> None:
    """Report each change that the deps have not had, as they have if the run goes on with the same ones."""
    function, run = host.function, host.function.replay.run
    results = (call.result for each in run.descendants(name) for call in run.tasks[each].calls if call.result)
    for change in (change for result in results for change in _changes_in(result.value)):
        depth = change.get("depth", len(function.all_deps))
        if depth <= function.depth and change["id"] not in marks_of(function.all_deps[depth]).changes:
            host.shared(Losses, partial(Losses, host)).add(Loss(*_ENDED), "", change["call"])


def _changes_in(result: Any) -> Iterator[Edit]:
    """They are in the result's envelope, or are all that a failed call's extra step returns."""
    own, envelope = opened(result)
    for holder in (envelope, envelope.get("deps")) if isinstance(envelope, dict) else (own,):
        if isinstance(holder, dict) and isinstance(changes := holder.get(CHANGES), list):
            yield from (each for each in changes if isinstance(each, dict))
