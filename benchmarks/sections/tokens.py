"""CPU for each token of a streamed reply."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks import workload
from benchmarks.contenders import PLAIN_PEERS
from benchmarks.harness import Harness, interleaved
from benchmarks.replies import GAPS
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import TrialContext, timed

PACES = {"paced": "one to a packet", "bulk": "in bulk"}


async def trial(context: TrialContext, tokens: int) -> dict[str, dict[str, float]]:
    async def read(run: str, count: int) -> dict[str, float]:
        async def collect() -> None:
            pieces.extend([piece async for piece in pipeline.stream(run, count)])

        pieces: list[str] = []
        cost = await timed(collect())
        if "".join(pieces) != "".join(workload.tokens(count)):
            raise AssertionError(f"The reader of {run!r} did not get the whole text.")
        return {"cpu": 1e6 * cost["cpu"] / count, "pieces": sum(map(bool, pieces))}

    async with context.pipeline() as pipeline:
        await read("warm-up", 100)
        return {pace: await read(pace, tokens) for pace in PACES}


def report(harness: Harness) -> Iterator[Target]:
    rounds, tokens = harness.size(4, quick=1), harness.size(2000, quick=300)
    print_heading(
        "CPU per streamed token",
        f"A whole run with one reply of {tokens:,} tokens, an event each, and a check of the text. The "
        f"events come one to a packet, {1000 * GAPS['paced']:g} ms apart, or all in one write. The median of "
        f"{rounds} processes each, which take turns. A target is judged on the case that is worse for "
        "dalsegno.",
    )
    names = harness.among("dalsegno", "bare", *PLAIN_PEERS)
    results = defaultdict(list)
    for name in interleaved(names, rounds):
        for pace, result in harness.trial(trial, name, tokens=tokens).result.items():
            results[name, pace].append(result)
    cpu = {case: median(result["cpu"] for result in each) for case, each in results.items()}
    pieces = {case: median(result["pieces"] for result in each) for case, each in results.items()}
    print_table(
        ["", *(f"CPU {words}, µs" for words in PACES.values()), *(f"Pieces {w}" for w in PACES.values())],
        (
            [
                "The bare SDK" if name == "bare" else title(name),
                *(f"{figures[name, pace]:,.0f}" for figures in (cpu, pieces) for pace in PACES),
            ]
            for name in names
        ),
    )
    if {"dalsegno", *PLAIN_PEERS} <= set(names):
        ratio, best, pace = min(
            (cpu[name, pace] / cpu["dalsegno", pace], name, pace) for name in PLAIN_PEERS for pace in PACES
        )
        measured = f"{ratio:.2f} times ({title(best)}, {PACES[pace]})"
        yield Target("CPU per token: 3 times less than the best framework", measured, ratio >= 3)
    if {"dalsegno", "bare"} <= set(names):
        ratio, pace = max((cpu["dalsegno", pace] / cpu["bare", pace], pace) for pace in PACES)
        measured = f"{ratio:.2f} times as much ({PACES[pace]})"
        yield Target("CPU per token: toward the bare SDK's", measured, ratio <= 1, is_required=False)
