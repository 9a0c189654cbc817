"""CPU to import each library, and to get a first answer, since a lazy import only moves the cost."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks.contenders import PLAIN_PEERS
from benchmarks.harness import Harness, TrialError, interleaved
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import TrialContext

IMPORTS = {
    "dalsegno": "from dalsegno import Agent, Ensemble, Task",
    "langchain": "from langchain.agents import create_agent",
    "pydantic": "from pydantic_ai import Agent",
    "agents": "from agents import Agent, Runner",
}
LISTING = "dalsegno runs"
STORED_RUNS = 20


async def trial(context: TrialContext, runs: int) -> None:
    async with context.pipeline() as pipeline:
        for n in range(runs):
            await pipeline.run_checked(f"run-{n}", turns=2)


def report(harness: Harness) -> Iterator[Target]:
    rounds = harness.size(5, quick=1)
    print_heading(
        "Starting up",
        f"CPU of a whole process, the interpreter included. The median of {rounds}. "
        f"`{LISTING}` lists {STORED_RUNS} runs.",
    )
    names = harness.among("dalsegno", *PLAIN_PEERS)
    store = harness.trial(trial, "dalsegno", runs=STORED_RUNS).folder / "runs.db"
    listing = ("-m", "dalsegno", "runs", "--store", str(store))
    if "run-0" not in harness.python(*listing).output:  # which also compiles the command's modules
        raise TrialError(f"`{LISTING}` did not list the runs.")
    imports, answers = defaultdict(list), defaultdict(list)
    for name in interleaved([*names, LISTING], rounds):
        if name == LISTING:
            imports[name].append(harness.python(*listing).cpu)
        else:
            imports[name].append(harness.python("-c", IMPORTS[name]).cpu)
            answers[name].append(harness.trial(trial, name, runs=1).process.cpu)
    cpu = {name: 1000 * median(costs) for name, costs in imports.items()}
    rows = [
        [title(name), f"`{IMPORTS[name]}`", f"{cpu[name]:.0f}", f"{1000 * median(answers[name]):.0f}"]
        for name in names
    ]
    rows.append(["dalsegno", f"`{LISTING}`", f"{cpu[LISTING]:.0f}", ""])
    print_table(["", "What", "CPU, ms", "CPU to the end of a two-turn run, ms"], rows)
    if "pydantic" in cpu:
        for name, what in [("dalsegno", "Import"), (LISTING, f"`{LISTING}`")]:
            if name in cpu:
                share = cpu[name] / cpu["pydantic"]
                yield Target(f"{what}: a third of pydantic-ai's import", f"{share:.2f} of it", share <= 1 / 3)
