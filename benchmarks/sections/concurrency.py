"""Many runs at once in one process, on a model that takes its time."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from benchmarks.contenders import PLAIN_PEERS
from benchmarks.harness import Harness, Trial
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import TrialContext, ending, timed, warm_up

TURNS = 2
LATENCY = 0.2
MEMORY_MB = 200


async def trial(context: TrialContext, runs: int) -> dict[str, float]:
    endings: Counter[str] = Counter()

    async def one(run: str) -> None:
        outcome, _ = await ending(pipeline, run, TURNS)
        endings[outcome] += 1

    async with context.pipeline(has_effect=True) as pipeline:
        await warm_up(pipeline)
        cost = await timed(asyncio.gather(*(one(f"run-{n}") for n in range(runs))))
    return {**cost, "right": endings["right"]}


def report(harness: Harness) -> Iterator[Target]:
    runs = harness.size(1000, quick=50)
    print_heading(
        f"{runs:,} runs at once",
        f"Runs of {TURNS} turns, all started together, on a model that takes {1000 * LATENCY:.0f} ms. "
        "The tool has a side effect. Only right answers count.",
    )
    names = harness.among("dalsegno", *PLAIN_PEERS, "langgraph")
    trials = {name: harness.trial(trial, name, model={"latency": LATENCY}, runs=runs) for name in names}
    print_table(
        [
            "",
            "Runs a second",
            "Right",
            "Requests",
            "Clock, s",
            "CPU, s",
            "Server's CPU, s",
            "Peak memory, MB",
        ],
        (
            [
                title(name),
                f"{_rate(done):.1f}",
                f"{done.result['right']:,}",
                f"{done.requests('run-'):,}",
                f"{done.result['wall']:.1f}",
                f"{done.result['cpu']:.1f}",
                f"{done.seen['cpu']:.1f}",
                f"{done.process.peak_mb:.0f}",
            ]
            for name, done in trials.items()
        ),
    )
    if ours := trials.pop("dalsegno", None):
        right, peak = ours.result["right"], ours.process.peak_mb
        yield Target(f"{runs:,} runs at once: all right", f"{right:,}", right == runs)
        yield Target(f"{runs:,} runs at once: within {MEMORY_MB} MB", f"{peak:.0f} MB", peak <= MEMORY_MB)
        if trials:
            best = max(trials, key=lambda name: _rate(trials[name]))
            measured = f"{_rate(ours):.1f} against {_rate(trials[best]):.1f} ({title(best)})"
            for goal, times in [("twice", 2), ("toward 3 times", 3)]:
                yield Target(
                    f"{runs:,} runs at once: {goal} the best peer's runs a second",
                    measured,
                    _rate(ours) >= times * _rate(trials[best]),
                    is_required=times == 2,
                )


def _rate(done: Trial) -> float:
    return done.result["right"] / done.result["wall"]
