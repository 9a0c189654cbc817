"""The geometry of the chart of runs over time. Lengths are percentages of the plot."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from itertools import count

from dalsegno.outputs import Period

# From the bottom up: what went wrong shares a baseline, so that it can be compared.
OUTCOMES = ("error", "timeout", "user_exit_early", "degraded", "completed", "unfinished")

_TICKS = 6


@dataclass(frozen=True)
class Block:
    outcome: str
    runs: int
    top: float
    height: float


@dataclass(frozen=True)
class Bar:
    label: str
    tick: str | None
    left: float
    blocks: list[Block]


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    slot: float  # the width of a bar and its gap
    ceiling: int
    totals: dict[str, int]


def chart_of(periods: Sequence[Period]) -> Chart:
    ceiling = _ceiling(max(sum(period.runs.values()) for period in periods))
    is_hourly = periods[1].start - periods[0].start < timedelta(days=1)
    slot, every = 100 / len(periods), len(periods) // _TICKS
    bars = []
    for n, period in enumerate(periods):
        local = period.start.astimezone()
        label = f"{local:%a %H:%M}" if is_hourly else f"{period.start:%b} {period.start.day}"
        tick = f"{local:%H:%M}" if is_hourly and len(periods) <= 24 else label
        bars.append(
            Bar(label, tick if n % every == every // 2 else None, n * slot, [*_blocks(period, ceiling)])
        )
    totals = sum((Counter(period.runs) for period in periods), Counter[str]())
    return Chart(bars, slot, ceiling, {outcome: totals[outcome] for outcome in OUTCOMES})


def _blocks(period: Period, ceiling: int) -> Iterator[Block]:
    top = 100.0
    for outcome in OUTCOMES:
        if runs := period.runs.get(outcome):
            height = max(100 * runs / ceiling, 1)  # one error among thousands of runs still shows
            top -= height
            yield Block(outcome, runs, top, height)


def _ceiling(tallest: int) -> int:
    """The first round number that is high enough, and that has a whole half."""
    rounds: Iterator[int] = (step * 10**power for power in count() for step in (2, 4, 6, 8, 10, 12, 16))
    return next(number for number in rounds if number >= tallest)
