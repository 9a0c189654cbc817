"""Many three-task runs at once, with a recoverable fault in 30% of the model's replies."""

import asyncio
from collections import Counter
from collections.abc import Iterator

from benchmarks.contenders import ADAPTED, ALONE_AND_ADAPTED, RECOVERING_PEERS
from benchmarks.harness import Harness
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import OUTCOMES, TrialContext, ending

TASKS, TURNS = 3, 2
FAULT_RATE = 0.3


async def trial(context: TrialContext, runs: int) -> Counter[str]:
    async with context.pipeline(tasks=TASKS) as pipeline:
        endings = await asyncio.gather(*(ending(pipeline, f"run-{n}", TURNS) for n in range(runs)))
    return Counter(outcome for outcome, _ in endings)


def report(harness: Harness) -> Iterator[Target]:
    runs = harness.size(200, quick=20)
    print_heading(
        f"{FAULT_RATE:.0%} of requests fail",
        f"{runs} runs of {TASKS} tasks at once. With no faults: {runs * TASKS * TURNS:,} requests.",
    )
    names = harness.among("dalsegno", *ALONE_AND_ADAPTED, *RECOVERING_PEERS)
    trials = harness.side_by_side(trial, names, model={"fault_rate": FAULT_RATE}, runs=runs)
    print_table(
        ["", *map(str.capitalize, OUTCOMES), "Requests"],
        (
            [
                title(name),
                *(f"{done.result.get(outcome, 0) / runs:.1%}" for outcome in OUTCOMES),
                f"{done.requests('run-'):,}",
            ]
            for name, done in trials.items()
        ),
    )
    for name in harness.among("dalsegno", *ADAPTED):
        ours = trials[name]
        right, wrong = ours.result.get("right", 0) / runs, ours.result.get("silently wrong", 0)
        goal = f"{FAULT_RATE:.0%} faults, {title(name)}: at least 99% right, and none silently wrong"
        yield Target(goal, f"{right:.1%} right, {wrong} wrong", right >= 0.99 and not wrong)
