"""What a workflow of many steps costs to run, to store and to resume."""

from collections.abc import Iterator
from statistics import median

from benchmarks.harness import Harness, interleaved
from benchmarks.sections.store import size_of
from benchmarks.tables import Target, print_heading, print_table
from benchmarks.trial import TrialContext, timed

SHAPES = {"loop": "One after another", "gather": "All at once"}
LINEAR = 12  # how much more ten times the steps may cost


def _workflow(context: TrialContext, store: str):
    """Build a workflow. Half its steps ask an in-memory model, half are side effects, then a review."""
    import asyncio

    from dalsegno import Agent, Flow, tool, workflow
    from dalsegno.testing import ScriptedModel

    agent = Agent("Clerk", model=ScriptedModel(respond=lambda request: "Noted."))

    @tool
    async def pay(number: int) -> int:
        return number

    @workflow(store=context.folder / store)
    async def many(flow: Flow, steps: int, shape: str) -> int:
        calls = (pay(n) if n % 2 else flow.ask(agent, f"Note {n}") for n in range(steps))
        results = await asyncio.gather(*calls) if shape == "gather" else [await each for each in calls]
        await flow.review("Is that all?")
        return sum(each == (n if n % 2 else "Noted.") for n, each in enumerate(results))

    return many, agent.model


async def _warm_up(context: TrialContext, shape: str) -> None:
    await _workflow(context, "warm-up.db")[0].arun({"steps": 20, "shape": shape})


async def run(context: TrialContext, steps: int, shape: str) -> dict[str, float]:
    await _warm_up(context, shape)
    many, _ = _workflow(context, "runs.db")
    return await timed(many.arun({"steps": steps, "shape": shape}, run_id="r"))


async def resume(context: TrialContext, steps: int, shape: str) -> dict[str, float]:
    from dalsegno import Decision

    async def finish() -> None:
        if (await many.aresume("r")).parsed != steps or model.requests:
            raise AssertionError("The resumed run gave the wrong answer, or asked the model again.")

    await _warm_up(context, shape)
    many, model = _workflow(context, "runs.db")
    many.runs.decide(many.runs.pending()[0].id, Decision.approve())
    return await timed(finish())


def report(harness: Harness) -> Iterator[Target]:
    if not harness.among("dalsegno"):
        return
    sizes, rounds = (
        (harness.size(1000, quick=100), harness.size(10_000, quick=1000)),
        harness.size(3, quick=1),
    )
    print_heading(
        "A workflow of many steps",
        f"One run parks after its last step, and a new process resumes it. The median of {rounds}.",
    )
    costs = {}
    for shape in SHAPES:
        trials: dict[int, list[tuple[float, ...]]] = {steps: [] for steps in sizes}
        for steps in map(int, interleaved([*map(str, sizes)], rounds)):
            trials[steps].append(_measure(harness, steps, shape))
        costs |= {(shape, steps): [*map(median, zip(*each, strict=True))] for steps, each in trials.items()}
    print_table(
        ["", "Steps", "Run, s of CPU", "Store, MB", "Resume, s of CPU"],
        (
            [SHAPES[shape], f"{steps:,}", *(f"{n:.2f}" for n in cost)]
            for (shape, steps), cost in costs.items()
        ),
    )
    for column, what in enumerate(("Run", "Store", "Resume")):
        growth = [costs[shape, sizes[1]][column] / costs[shape, sizes[0]][column] for shape in SHAPES]
        goal = f"{what}: {sizes[1]:,} steps cost at most {LINEAR} times as much as {sizes[0]:,}"
        yield Target(goal, "{:.1f} times in a loop, {:.1f} at once".format(*growth), max(growth) <= LINEAR)


def _measure(harness: Harness, steps: int, shape: str) -> tuple[float, ...]:
    parked = harness.trial(run, "dalsegno", steps=steps, shape=shape)
    resumed = harness.trial(resume, "dalsegno", folder=parked.folder, steps=steps, shape=shape)
    return parked.result["cpu"], size_of(parked.folder / "runs.db") / 1e6, resumed.result["cpu"]
