"""The CPU that dalsegno adds to each turn of another framework's agent."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks.contenders import ADAPTED, ALONE_AND_ADAPTED
from benchmarks.harness import Harness, TrialError, interleaved
from benchmarks.sections.turns import TURNS, profile_path, trial
from benchmarks.tables import Target, print_heading, print_table, title


def report(harness: Harness) -> Iterator[Target]:
    rounds, runs = harness.size(4, quick=1), harness.size(5, quick=2)
    print_heading(
        "CPU per turn, with and without an adapter",
        f"Runs of {TURNS} turns. The median of {rounds * runs} runs, from {rounds} processes each.",
    )
    cpus = defaultdict(list)
    for name in interleaved(harness.among(*ALONE_AND_ADAPTED), rounds):
        done = harness.trial(trial, name, runs=runs, profile=profile_path(harness, name))
        if done.requests("run-") != runs * TURNS:
            raise TrialError(f"{name} made {done.requests('run-')} requests for {runs * TURNS} turns.")
        cpus[name] += [1000 * cost["cpu"] / TURNS for cost in done.result]
    pairs = {
        title(alone): (median(cpus[alone]), median(cpus[adapted]))
        for adapted, alone in ADAPTED.items()
        if cpus.keys() >= {alone, adapted}
    }
    print_table(
        ["", "Alone, ms", "With dalsegno, ms", "Added, ms"],
        (
            [name, f"{alone:.2f}", f"{ours:.2f}", f"{ours - alone:.2f}"]
            for name, (alone, ours) in pairs.items()
        ),
    )
    for name, (alone, ours) in pairs.items():
        added = ours / alone - 1
        yield Target(f"{name}: dalsegno adds at most a third to its CPU", f"{added:.0%}", added <= 1 / 3)
