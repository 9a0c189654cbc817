"""Whether the event loop waits on the disk. The floor does, which shows that both detectors work.

One detector lists the SQLite and file calls made on the loop's thread. The other makes every commit slow
and watches a heartbeat, so it also catches a wait for a lock that the writer holds.
"""

import asyncio
import sqlite3
import sys
import time
from collections import Counter
from collections.abc import Iterator
from functools import partial
from unittest.mock import patch

from benchmarks.harness import Harness
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import TrialContext, warm_up

COMMIT_SECONDS = 0.4
FILE_CALLS = {"open", "stat", "lstat", "fsync", "fdatasync", "lockf", "flock", "mkdir", "unlink", "scandir"}


class SlowDisk:
    def __init__(self) -> None:
        self.is_on = False
        self.commits = 0

    def connect(self, real, *args, **options) -> sqlite3.Connection:
        db = real(*args, **options)
        db.set_trace_callback(self._statement)
        return db

    def _statement(self, sql: str) -> None:
        if self.is_on and sql.upper().startswith("COMMIT"):
            self.commits += 1
            time.sleep(COMMIT_SECONDS)


async def trial(context: TrialContext, runs: int) -> dict[str, object]:
    disk = SlowDisk()
    with patch("sqlite3.connect", partial(disk.connect, sqlite3.connect)):
        async with context.pipeline() as pipeline:
            await warm_up(pipeline)
            calls = await _disk_calls(pipeline.run_checked("watched", turns=3))
            disk.is_on = True
            stall = await _longest_stall([pipeline.run_checked(f"run-{n}", turns=2) for n in range(runs)])
            disk.is_on = False
    return {"calls": calls, "stall": stall, "commits": disk.commits}


async def _disk_calls(run) -> Counter[str]:
    calls: Counter[str] = Counter()

    def watch(frame, event: str, function) -> None:
        if event != "c_call":
            return
        if isinstance(function.__self__, sqlite3.Connection | sqlite3.Cursor):
            calls["SQLite"] += 1
        elif function.__name__ in FILE_CALLS and function.__module__ in ("posix", "io", "_io", "fcntl"):
            calls[function.__name__] += 1

    sys.setprofile(watch)  # for this thread alone
    try:
        await run
    finally:
        sys.setprofile(None)
    return calls


async def _longest_stall(runs) -> float:
    async def staggered(number: int, run) -> None:
        await asyncio.sleep(number * COMMIT_SECONDS / 3)  # so that runs start and end during others' commits
        await run

    work = asyncio.gather(*(staggered(number, run) for number, run in enumerate(runs)))
    longest = 0.0
    while not work.done():
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        longest = max(longest, time.perf_counter() - before)
    await work
    return longest


def report(harness: Harness) -> Iterator[Target]:
    print_heading(
        "The event loop and the disk",
        f"The calls are those of one three-turn run. For the stall, each commit takes "
        f"{1000 * COMMIT_SECONDS:.0f} ms more. The floor is the control: it commits on the loop.",
    )
    ours, control = (
        harness.trial(trial, "dalsegno", runs=5).result,
        harness.trial(trial, "floor", runs=1).result,
    )
    print_table(
        ["", "Disk calls on the loop's thread", "Slow commits", "Longest stall, ms"],
        (
            [title(name), _listed(seen["calls"]), seen["commits"], f"{1000 * seen['stall']:.0f}"]
            for name, seen in [("dalsegno", ours), ("floor", control)]
        ),
    )
    is_clear = bool(control["calls"]) and not ours["calls"]
    yield Target("The event loop makes no SQLite or file call", _listed(ours["calls"]), is_clear)
    yield Target(
        "The event loop never stalls for half of a slow commit",
        f"{1000 * ours['stall']:.0f} ms",
        ours["commits"] > 0 and ours["stall"] < COMMIT_SECONDS / 2 < control["stall"],
    )


def _listed(calls: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in calls.items()) or "none"
