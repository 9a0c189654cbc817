"""The size of the store after a long run, and the cost of resuming that run at its last tool call."""

import asyncio
import os
import signal
import sqlite3
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks import workload
from benchmarks.contenders import DURABLE_PEERS
from benchmarks.harness import Harness, TrialError
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import TrialContext, timed, warm_up

SHORT = 100
LINEAR = 1.25  # how much more a turn may cost in the long run than in the short one


@dataclass(frozen=True)
class Cost:
    size: int
    resume_cpu: float
    resume_requests: int


async def die_at_the_end(context: TrialContext, turns: int) -> None:
    async def read(book: str, page: int) -> str:
        """Read one page of a book."""
        if page == turns - 1:
            await _settled(context.folder)
            os.kill(os.getpid(), signal.SIGKILL)
        return await workload.read(book, page)

    async with context.pipeline(tool=read, max_turns=turns) as pipeline:
        await pipeline.run("long", turns)


async def _settled(folder: Path) -> None:
    """Wait for writes in the background, which fall behind a model that answers at once."""
    before = None
    while (now := [path.stat().st_mtime_ns for path in folder.glob("*-wal")]) != before:
        before = now
        await asyncio.sleep(1)


async def resume(context: TrialContext, turns: int) -> dict[str, float]:
    async def finish() -> None:
        if not pipeline.is_right([await pipeline.resume("long.1")], "long", turns):
            raise AssertionError("The resumed run gave the wrong answer.")

    async with context.pipeline("warm-up.db") as pipeline:
        await warm_up(pipeline)
    async with context.pipeline(max_turns=turns) as pipeline:
        return await timed(finish())


def report(harness: Harness) -> Iterator[Target]:
    long = harness.size(1000, quick=200)
    print_heading(
        "Store size and resume",
        "One run, killed in its last tool call and resumed in a new process. The size is the finished "
        "file's, with its write-ahead log folded in.",
    )
    cases = [(name, SHORT) for name in harness.among("dalsegno", *DURABLE_PEERS)]
    cases += [(name, long) for name in harness.among("dalsegno")]
    costs = {case: _measure(harness, *case) for case in cases}
    print_table(
        ["", "Turns", "Store, MB", "Times the messages", "Resume, ms of CPU", "Requests in the resume"],
        (
            [
                title(name),
                f"{turns:,}",
                f"{cost.size / 1e6:.2f}",
                f"{cost.size / workload.message_bytes(turns):.2f}",
                f"{1000 * cost.resume_cpu:.0f}",
                cost.resume_requests,
            ]
            for (name, turns), cost in costs.items()
        ),
    )
    if harness.among("dalsegno"):
        yield from _targets(costs["dalsegno", SHORT], costs["dalsegno", long], long)


def _measure(harness: Harness, name: str, turns: int) -> Cost:
    killed = harness.trial(die_at_the_end, name, status=-signal.SIGKILL, turns=turns)
    if killed.requests("long") != turns - 1:
        raise TrialError(f"{name} died after {killed.requests('long')} requests, not {turns - 1}.")
    resumed = harness.trial(resume, name, folder=killed.folder, turns=turns)
    requests = resumed.requests("long") - killed.requests("long")
    return Cost(size_of(killed.folder / "runs.db"), resumed.result["cpu"], requests)


def size_of(store: Path) -> int:
    """Return the store's size with its write-ahead log checkpointed, and not vacuumed."""
    with closing(sqlite3.connect(store)) as db:
        db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return store.stat().st_size


def _targets(short: Cost, long: Cost, turns: int) -> Iterator[Target]:
    ratio = short.size / workload.message_bytes(SHORT)
    yield Target(f"Store after {SHORT} turns: at most twice the messages", f"{ratio:.2f} times", ratio <= 2)
    limit = LINEAR * turns / SHORT
    for what, growth in [("Store", long.size / short.size), ("Resume", long.resume_cpu / short.resume_cpu)]:
        goal = f"{what}: linear from {SHORT} to {turns:,} turns (at most {limit:g} times)"
        yield Target(goal, f"{growth:.1f} times", growth <= limit)
