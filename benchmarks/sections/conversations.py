"""Lookups that overlap, a batch of files, and a chat's thread as it grows. Only dalsegno runs these."""

import random
import shutil
import time
from collections.abc import Iterator
from statistics import median

from benchmarks import workload
from benchmarks.harness import Harness
from benchmarks.scenes import LOOKUPS
from benchmarks.sections.store import LINEAR, size_of
from benchmarks.tables import Target, print_heading, print_table
from benchmarks.trial import TrialContext, timed

LOOKUP_SECONDS = 0.5
OVERLAPPED_SECONDS = 0.7
FILE_BYTES = 1_000_000
MEMORY_MB = 300
SHORT = 20
SAMPLE = 10  # the CPU of a message is the median of this many, the last of the thread


def _agent(context: TrialContext, **options):
    # Imported here, since the harness's memory counts toward the peak of each process that it starts.
    from dalsegno import Agent
    from dalsegno.models import OpenAIModel

    model = OpenAIModel(workload.MODEL, base_url=context.url, api_key="benchmark")
    return Agent(workload.ROLE, model=model, **options)


async def look_up_at_once(context: TrialContext, runs: int) -> list[float]:
    from dalsegno import Ensemble, Task, tool

    @tool(idempotent=True)
    def look_up(key: int) -> str:
        """Look a key up."""
        time.sleep(LOOKUP_SECONDS)
        return f"value-{key}"

    async def run() -> None:
        if (await ensemble.arun()).raw.split() != [f"value-{key}" for key in range(LOOKUPS)]:
            raise AssertionError("The model did not get each result, in order.")

    task = Task("Look them up.", agent=_agent(context, tools=[look_up]))
    ensemble = Ensemble([task], store=context.folder / "runs.db")
    await run()  # a warm-up
    return [(await timed(run()))["wall"] for _ in range(runs)]


async def read_files(context: TrialContext, count: int) -> dict[str, float]:
    from dalsegno import Ensemble, File, Task

    paths = [context.folder / f"{number}.png" for number in range(count)]
    for path in paths:
        path.write_bytes(b"\x89PNG\r\n\x1a\n" + random.Random(path.name).randbytes(FILE_BYTES - 8))
    items = [{"scan": File(path)} for path in paths]
    task = Task("Give the hash of the scan.", agent=_agent(context), files=["scan"])
    ensemble, answers = Ensemble([task], store=context.folder / "runs.db"), []

    async def run() -> None:
        answers.extend([output.raw async for output in ensemble.amap(items)])

    cost = await timed(run())
    right = sum(answer == item["scan"].sha256 for answer, item in zip(answers, items, strict=True))
    return {**cost, "right": right}


async def talk(context: TrialContext, messages: int) -> float:
    from dalsegno import Chat

    async def send(number: int) -> None:
        output = await chat.asend("thread", workload.page_text("thread", number))
        if output.raw != workload.note_text("thread", 2 * number + 1):
            raise AssertionError("The model did not get the whole thread.")

    chat = Chat(_agent(context), store=context.folder / "runs.db")
    costs = [await timed(send(number)) for number in range(messages)]
    return median(cost["cpu"] for cost in costs[-SAMPLE:])


def report(harness: Harness) -> Iterator[Target]:
    if harness.among("dalsegno"):
        yield from _report_lookups(harness)
        yield from _report_files(harness)
        yield from _report_thread(harness)


def _report_lookups(harness: Harness) -> Iterator[Target]:
    runs = harness.size(9, quick=3)
    what = f"{LOOKUPS} lookups of {LOOKUP_SECONDS} s in one reply"
    print_heading(what, f"The whole run, with its two model calls and its journal, {runs} times.")
    seconds = harness.trial(look_up_at_once, "dalsegno", model={"scene": "lookups"}, runs=runs).result
    print_table(
        ["Fastest, s", "Median, s", "Slowest, s"], [[f"{f(seconds):.2f}" for f in (min, median, max)]]
    )
    typical = median(seconds)
    yield Target(f"{what}: under {OVERLAPPED_SECONDS} s", f"{typical:.2f} s", typical < OVERLAPPED_SECONDS)


def _report_files(harness: Harness) -> Iterator[Target]:
    count = harness.size(1000, quick=50)
    what = f"A batch of {count:,} files of {FILE_BYTES / 1e6:g} MB"
    print_heading(what, "A list of `File(path)`, all different. The model answers with the hash of each.")
    done = harness.trial(read_files, "dalsegno", model={"scene": "scan"}, count=count)
    right, peak, size = done.result["right"], done.process.peak_mb, size_of(done.folder / "runs.db")
    shutil.rmtree(done.folder)
    seconds = [f"{done.result[clock]:.1f}" for clock in ("wall", "cpu")]
    print_table(
        ["Right", "Clock, s", "CPU, s", "Store, MB", "Peak memory, MB"],
        [[f"{right:,}", *seconds, f"{size / 1e6:,.0f}", f"{peak:.0f}"]],
    )
    yield Target(f"{what}: all right", f"{right:,}", right == count)
    yield Target(f"{what}: under {MEMORY_MB} MB", f"{peak:.0f} MB", peak < MEMORY_MB)


def _report_thread(harness: Harness) -> Iterator[Target]:
    long = harness.size(200, quick=60)
    print_heading(
        "A chat's thread",
        "Each message and each reply is 1 KB, and each request holds them all. "
        f"CPU is the median of the last {SAMPLE} messages.",
    )
    trials = {
        n: harness.trial(talk, "dalsegno", model={"scene": "thread"}, messages=n) for n in (SHORT, long)
    }
    sizes = {n: size_of(done.folder / "runs.db") for n, done in trials.items()}
    print_table(
        ["Messages", "Store, KB", "Store per message, KB", "CPU per message, ms"],
        (
            [n, f"{sizes[n] / 1e3:,.0f}", f"{sizes[n] / n / 1e3:.1f}", f"{1000 * done.result:.1f}"]
            for n, done in trials.items()
        ),
    )
    limit, growth = LINEAR * long / SHORT, sizes[long] / sizes[SHORT]
    goal = f"A thread's store: linear from {SHORT} to {long} messages (at most {limit:g} times)"
    yield Target(goal, f"{growth:.1f} times", growth <= limit)
