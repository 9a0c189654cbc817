"""CPU for each step of a durable workflow, when the step has a side effect."""

from collections import defaultdict
from collections.abc import Iterator
from pkgutil import resolve_name
from statistics import median
from typing import NamedTuple

from benchmarks.harness import Harness, interleaved
from benchmarks.tables import Target, print_heading, print_table
from benchmarks.trial import TrialContext, timed

STEPS = 100


class Row(NamedTuple):
    title: str
    contender: str
    builder: str


ROWS = {
    "workflow": Row("dalsegno, a workflow's tool", "dalsegno", "dalsegno:tools"),
    "ensemble": Row("dalsegno, an ensemble's handler task", "dalsegno", "dalsegno:handlers"),
    "commits": Row("Two bare commits", "floor", "floor:commits"),
    "langgraph": Row("LangGraph's functional API, SQLite, sync", "langgraph-sync", "langgraph:tasks"),
    "dbos": Row("DBOS on SQLite", "pydantic-dbos", "dbos:workflow"),
}
# The row to compare with, the most that a step may cost as a share of that row's, and whether it must.
GOALS = {
    "no more than LangGraph's": ("langgraph", 1, True),
    "a third of DBOS's": ("dbos", 1 / 3, True),
    "toward twice the bare commits": ("commits", 2, False),
}


async def trial(context: TrialContext, builder: str, runs: int) -> list[dict[str, float]]:
    paid: list[int] = []

    async def pay(number: int) -> str:
        """Pay one invoice."""
        paid.append(number)
        return f"receipt {number}"

    costs = []
    build = resolve_name(f"benchmarks.contenders.steps.{builder}")
    async with build(context.folder / "runs.db", pay, STEPS) as start:
        for run in range(1 + runs):
            costs.append(await timed(start(f"run-{run}")))
            if paid != list(range(STEPS)):
                raise AssertionError(f"The steps did not each run once, in order: {paid}")
            paid.clear()
    return costs[1:]  # the first run warms up


def report(harness: Harness) -> Iterator[Target]:
    rounds, runs = harness.size(4, quick=1), harness.size(5, quick=1)
    print_heading(
        "CPU per step with a side effect",
        f"Runs of {STEPS} async steps, one after another, each checked to have run once. The median of "
        f"{rounds * runs} runs, from {rounds} processes each, which take turns.",
    )
    keys = [key for key, row in ROWS.items() if harness.among(row.contender)]
    cpus, walls = defaultdict(list), defaultdict(list)
    for key in interleaved(keys, rounds):
        costs = harness.trial(trial, ROWS[key].contender, builder=ROWS[key].builder, runs=runs).result
        cpus[key] += [1000 * cost["cpu"] / STEPS for cost in costs]
        walls[key] += [1000 * cost["wall"] / STEPS for cost in costs]
    print_table(
        ["", "CPU, ms", "Least to most", "Clock, ms"],
        (
            [
                ROWS[key].title,
                f"{median(cpus[key]):.2f}",
                f"{min(cpus[key]):.2f} to {max(cpus[key]):.2f}",
                f"{median(walls[key]):.2f}",
            ]
            for key in keys
        ),
    )
    for goal, (other, limit, is_required) in GOALS.items():
        if cpus.keys() >= {"workflow", other}:
            share = median(cpus["workflow"]) / median(cpus[other])
            yield Target(f"CPU per step: {goal}", f"{share:.2f} times as much", share <= limit, is_required)
