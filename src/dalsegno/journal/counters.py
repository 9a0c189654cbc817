"""Count what each run adds to the store's totals, and build statistics from those totals.

A counter's name is a JSON list whose first item says what is counted. Amounts are whole numbers, so that
removing a run restores the totals exactly.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any

from dalsegno.journal.codec import dumps, moment
from dalsegno.journal.search import database_text
from dalsegno.journal.state import FailureSite, RunState, TaskState
from dalsegno.journal.store import FailureRow, FailureSum, Group
from dalsegno.outputs import EnsembleOutput, FailureCount, Need, Period, Stats, Status, Usage

_UNITS = {"model_calls": 1, "input_tokens": 1, "output_tokens": 1, "cost": 10**9}
_NAMES = [(dumps(["spent", figure]), dumps(["unknown", figure])) for figure in _UNITS]
_MAX_AMOUNT = 10**15  # units; beyond it, a few runs could overflow a 64-bit sum
_LONGEST_SOURCE = 100


def state_of(output: EnsembleOutput, need: Need | None, retried: str | None) -> str:
    """Return the name of the counter to which the run adds one."""
    flags = output.degraded, output.needs_human_review
    return dumps(["run", output.status, output.exit_reason, need, *flags, retried])


def amounts_of(usage: Usage) -> list[int | None]:
    figures = ((getattr(usage, figure), units) for figure, units in _UNITS.items())
    return [
        round(amount * units) if amount is not None and 0 <= amount * units < _MAX_AMOUNT else None
        for amount, units in figures
    ]


def of_run(state: str, amounts: Sequence[int | None]) -> dict[str, int]:
    return dict(_of_group(Group(0, state, 1, [(amount or 0, amount is not None) for amount in amounts])))


def totals_of(groups: Iterable[Group]) -> list[tuple[int, str, int]]:
    return [(group.start, name, amount) for group in groups for name, amount in _of_group(group)]


def _of_group(group: Group) -> Iterator[tuple[str, int]]:
    yield group.state, group.runs
    for (spent, unknown), (amount, known) in zip(_NAMES, group.amounts, strict=True):
        if amount:
            yield spent, amount
        if known < group.runs:
            yield unknown, group.runs - known


def source_name(source: str) -> str:
    return database_text(source[:_LONGEST_SOURCE])


def failures_of(run: RunState) -> list[FailureRow]:
    return [
        FailureRow(str(site.kind), site.origin, source_name(site.source), _is_recovered(run, site), site.at)
        for site in run.failure_sites
    ]


def retried_source(run: RunState, output: EnsembleOutput) -> str | None:
    """Return the model or tool whose failed attempt a running run has yet to get past."""
    if output.status is not Status.RUNNING:
        return None
    latest = {(site.task, site.scope, site.call): site for site in run.failure_sites}
    for site in sorted(latest.values(), key=lambda site: -site.seq):
        task = run.tasks.get(site.task) or TaskState()
        is_under_way = site.seq > run.claimed_seq and not (task.is_over or task.went_on_without)
        if site.is_retried and is_under_way and not _is_recovered(run, site):
            return source_name(site.source)
    return None


def _is_recovered(run: RunState, site: FailureSite) -> bool:
    """Whether the thing that failed has succeeded since, or its task has got an output in another way."""
    task = run.tasks.get(site.task) or TaskState()
    if not site.task:  # the workflow's own code
        return run.is_complete and not task.marked_degraded
    if site.call and site.call.id in task.unmet:
        return False
    if site.call and (site.call.result or site.call.answer is not None):
        return True
    successes = (run.succeeded.get((site.task, scope), 0) for scope in (site.scope, None))
    return task.is_made_good or max(successes) > site.seq


def stats_of(
    totals: Sequence[tuple[int, str, int]], failures: Iterable[FailureSum], starts: Sequence[int]
) -> Stats:
    """Build the statistics from a store's `totals`, with a period for each of `starts`."""
    names = {name: json.loads(name) for name in {name for _, name, _ in totals}}
    sums: defaultdict[str, Counter[tuple[Any, ...]]] = defaultdict(Counter)
    endings: defaultdict[int, Counter[str]] = defaultdict(Counter)
    degraded_in = Counter[int]()
    for start, name, amount in totals:
        what, *traits = names[name]
        sums[what][*traits,] += amount
        if what == "run":
            endings[start][traits[1] or "unfinished"] += amount
            degraded_in[start] += amount * traits[3]

    status, exit_reason, need, degraded, flagged, retrying = (_by_trait(sums["run"], n) for n in range(6))
    known: dict[str, Any] = {figure: sums["spent"][figure,] for figure in _UNITS}
    known["cost"] /= _UNITS["cost"]
    unknown: dict[str, Any] = {figure: None for (figure,) in sums["unknown"]}
    return Stats(
        runs=sums["run"].total(),
        by_status=status,
        by_exit_reason=exit_reason,
        by_need=need,
        degraded=sum(degraded.values()),
        needs_human_review=sum(flagged.values()),
        retrying=retrying,
        usage=Usage(**known | unknown),
        known_usage=Usage(**known),
        failures=_failure_counts(failures),
        periods=[Period(start=moment(at), runs=dict(endings[at]), degraded=degraded_in[at]) for at in starts],
    )


def _by_trait(runs: Mapping[tuple[Any, ...], int], position: int) -> dict[Any, int]:
    counts: Counter[Any] = Counter()
    for traits, amount in runs.items():
        for trait in filter(None, traits[position : position + 1]):  # an older release recorded fewer
            counts[trait] += amount
    return dict(counts.most_common())


def _failure_counts(sums: Iterable[FailureSum]) -> list[FailureCount]:
    counts = []
    for (kind, origin, source), group in groupby(sorted(sums), key=lambda each: each[:3]):
        both = list(group)
        counts.append(
            FailureCount(
                kind=kind,
                origin=origin,
                source=source,
                recovered=sum(each.amount for each in both if each.recovered),
                unrecovered=sum(each.amount for each in both if not each.recovered),
                first_at=moment(min(each.first_at for each in both)),
                last_at=moment(max(each.last_at for each in both)),
            )
        )
    return sorted(counts, key=lambda count: (-count.unrecovered, -count.recovered))
