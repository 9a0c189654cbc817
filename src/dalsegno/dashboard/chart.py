"""The geometry of the chart of runs over time. Lengths are percentages of the plot."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import count

from dalsegno.outputs import Period

# From the bottom up: what went wrong shares a baseline, so that it can be compared.
OUTCOMES = ("error", "timeout", "user_exit_early", "completed", "unfinished")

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
    start: datetime
    end: datetime
    tick: str | None
    is_minor: bool  # a narrow screen leaves its tick out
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
    span = periods[1].start - periods[0].start
    is_daily, slot, every = span >= timedelta(days=1), 100 / len(periods), len(periods) // _TICKS
    bars = []
    for n, period in enumerate(periods):
        local = period.start.astimezone()
        label = f"{period.start:%b} {period.start.day}" if is_daily else f"{local:%a %H:%M}"
        tick = f"{local:%H:%M}" if len(periods) <= 24 and not is_daily else label
        bars.append(
            Bar(
                label=label,
                start=period.start,
                end=period.start + span,
                tick=tick if n % every == every // 2 else None,
                is_minor=n // every % 2 == 1,
                left=n * slot,
                blocks=[*_blocks(period, ceiling)],
            )
        )
    totals = {outcome: sum(period.runs.get(outcome, 0) for period in periods) for outcome in OUTCOMES}
    return Chart(bars, slot, ceiling, totals | {"degraded": sum(period.degraded for period in periods)})


def _blocks(period: Period, ceiling: int) -> Iterator[Block]:
    top = 100.0
    for outcome in OUTCOMES:
        if runs := period.runs.get(outcome):
            height = max(100 * runs / ceiling, 1)  # one error among thousands of runs still shows
            top -= height
            yield Block(outcome, runs, top, height)
    if period.degraded:  # beside the others, since those runs are among them
        height = max(100 * period.degraded / ceiling, 1)
        yield Block("degraded", period.degraded, 100 - height, height)


def _ceiling(tallest: int) -> int:
    """The first round number that is high enough, and that has a whole half."""
    rounds: Iterator[int] = (step * 10**power for power in count() for step in (2, 4, 6, 8, 10, 12, 16))
    return next(number for number in rounds if number >= tallest)
