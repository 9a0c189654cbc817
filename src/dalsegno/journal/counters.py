"""Count what each run adds to the store's totals, and build statistics from those totals.

A counter's name is a JSON list whose first item says what is counted. Amounts are whole numbers, so that
removing a run restores the totals exactly.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from dalsegno.journal.codec import dumps, moment
from dalsegno.journal.state import RunState, TaskState
from dalsegno.outputs import EnsembleOutput, ExitReason, FailureCount, Need, Period, Stats, Usage

_UNITS = {"model_calls": 1, "input_tokens": 1, "output_tokens": 1, "cost": 10**9}
_MAX_AMOUNT = 10**15  # units; beyond it, a few runs could overflow a 64-bit sum
_LONGEST_SOURCE = 100


def of_run(run: RunState, output: EnsembleOutput, need: Need | None) -> dict[str, int]:
    counts: Counter[tuple[Any, ...]] = Counter(_failures(run, output))
    counts["run", output.status, output.exit_reason, need, output.degraded, output.needs_human_review] = 1
    for figure, units in _UNITS.items():
        amount = getattr(output.usage, figure)
        if amount is not None and 0 <= amount * units < _MAX_AMOUNT:
            counts["spent", figure] = round(amount * units)
        else:
            counts["unknown", figure] = 1
    return {dumps(name): amount for name, amount in counts.items() if amount}


def _failures(run: RunState, output: EnsembleOutput) -> Iterator[tuple[Any, ...]]:
    unsettled = {call.task_name for call in output.unsettled_calls}
    for site in run.failure_sites:
        task = run.tasks.get(site.task) or TaskState()  # a workflow's own exception has no task
        has_failed = not task.draft and bool(task.last_failure or output.exit_reason)
        is_unmet = site.call and site.call.id in task.unmet
        recovered = not (has_failed or is_unmet or site.task in unsettled)
        yield "failure", site.kind, site.origin, site.source[:_LONGEST_SOURCE], recovered


def stats_of(totals: Sequence[tuple[int, str, int]], starts: Sequence[int]) -> Stats:
    """Build the statistics from a store's `totals`, with a period for each of `starts`."""
    names = {name: json.loads(name) for name in {name for _, name, _ in totals}}
    sums: defaultdict[str, Counter[tuple[Any, ...]]] = defaultdict(Counter)
    periods: defaultdict[int, Counter[str]] = defaultdict(Counter)
    for start, name, amount in totals:
        what, *traits = names[name]
        sums[what][*traits,] += amount
        if what == "run":
            periods[start][_outcome(exit_reason=traits[1], degraded=traits[3])] += amount

    status, exit_reason, need, degraded, escalated = (_by_trait(sums["run"], n) for n in range(5))
    known: dict[str, Any] = {figure: sums["spent"][figure,] for figure in _UNITS}
    known["cost"] /= _UNITS["cost"]
    unknown: dict[str, Any] = {figure: None for (figure,) in sums["unknown"]}
    return Stats(
        runs=sums["run"].total(),
        by_status=status,
        by_exit_reason=exit_reason,
        by_need=need,
        degraded=sum(degraded.values()),
        needs_human_review=sum(escalated.values()),
        usage=Usage(**known | unknown),
        known_usage=Usage(**known),
        failures=_failure_counts(sums["failure"]),
        periods=[Period(start=moment(start), runs=dict(periods[start])) for start in starts],
    )


def _outcome(*, exit_reason: str | None, degraded: bool) -> str:
    return "degraded" if degraded and exit_reason == ExitReason.COMPLETED else exit_reason or "unfinished"


def _by_trait(runs: Mapping[tuple[Any, ...], int], position: int) -> dict[Any, int]:
    counts: Counter[Any] = Counter()
    for traits, amount in runs.items():
        if traits[position]:
            counts[traits[position]] += amount
    return dict(counts.most_common())


def _failure_counts(sums: Counter[tuple[Any, ...]]) -> list[FailureCount]:
    counts = [
        FailureCount(
            kind=kind,
            origin=origin,
            source=source,
            recovered=sums[kind, origin, source, True],
            unrecovered=sums[kind, origin, source, False],
        )
        for kind, origin, source in sorted({traits[:3] for traits in sums})
    ]
    return sorted(counts, key=lambda count: (-count.unrecovered, -count.recovered))
