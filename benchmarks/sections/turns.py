"""CPU for each turn of an agent's loop."""

import cProfile
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks.contenders import DURABLE_PEERS, PLAIN_PEERS
from benchmarks.harness import Harness, TrialError, interleaved
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import TrialContext, timed, warm_up

TURNS = 50


async def trial(context: TrialContext, runs: int, profile: str | None) -> list[dict[str, float]]:
    async with context.pipeline(max_turns=TURNS, has_effect=True) as pipeline:
        await warm_up(pipeline)
        costs = [await timed(pipeline.run_checked(f"run-{n}", TURNS)) for n in range(runs)]
        if profile:
            with cProfile.Profile() as profiler:
                await pipeline.run_checked("profiled", TURNS)
            profiler.dump_stats(profile)
        return costs


def report(harness: Harness) -> Iterator[Target]:
    rounds, runs = harness.size(4, quick=1), harness.size(5, quick=1)
    print_heading(
        "CPU per turn",
        f"Runs of {TURNS} turns, with a tool that has a side effect unless the row says otherwise. "
        f"The median of {rounds * runs} runs, from {rounds} processes each, which take turns.",
    )
    names = harness.among("dalsegno", "dalsegno-idempotent", "floor", "bare", *PLAIN_PEERS, *DURABLE_PEERS)
    cpus, walls, sent = defaultdict(list), defaultdict(list), {}
    for name in interleaved(names, rounds):
        done = harness.trial(trial, name, runs=runs, profile=profile_path(harness, name))
        if done.requests("run-") != runs * TURNS:
            raise TrialError(f"{name} made {done.requests('run-')} requests for {runs * TURNS} turns.")
        cpus[name] += [1000 * cost["cpu"] / TURNS for cost in done.result]
        walls[name] += [1000 * cost["wall"] / TURNS for cost in done.result]
        sent[name] = done.seen["bytes"]["run-0.1"] / TURNS / 1000
    cpu = {name: median(cpus[name]) for name in names}
    print_table(
        ["", "CPU, ms", "Least to most", "Clock, ms", "Mean request, kB"],
        (
            [
                title(name),
                f"{cpu[name]:.2f}",
                f"{min(cpus[name]):.2f} to {max(cpus[name]):.2f}",
                f"{median(walls[name]):.2f}",
                f"{sent[name]:.1f}",
            ]
            for name in names
        ),
    )
    if "dalsegno" in cpu:
        yield from _targets(cpu)


def profile_path(harness: Harness, name: str) -> str | None:
    if harness.profiles is None:
        return None
    harness.profiles.mkdir(parents=True, exist_ok=True)
    return str(harness.profiles.resolve() / f"{name}.pstats")


def _targets(cpu: dict[str, float]) -> Iterator[Target]:
    ours = cpu["dalsegno"]
    if "langgraph" in cpu:
        ratio = cpu["langgraph"] / ours
        yield Target(
            "CPU per turn: 4 times less than LangGraph with SQLite", f"{ratio:.2f} times", ratio >= 4
        )
    if cpu.keys() >= set(PLAIN_PEERS):
        best = min(PLAIN_PEERS, key=cpu.get)
        ratio = cpu[best] / ours
        goal = "CPU per turn: 1.5 times less than the best peer with no durability"
        yield Target(goal, f"{ratio:.2f} times ({title(best)})", ratio >= 1.5)
    if "floor" in cpu:
        ratio = ours / cpu["floor"]
        goal = "CPU per turn: toward 1.25 times the floor"
        yield Target(goal, f"{ratio:.2f} times", ratio <= 1.25, is_required=False)
