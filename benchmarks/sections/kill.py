"""SIGKILL inside a tool, just after its side effect, and then the framework's own way to go on."""

import asyncio
import os
import signal
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workload
from benchmarks.contenders import ADAPTED, ALONE_AND_ADAPTED, DURABLE_PEERS
from benchmarks.harness import Harness
from benchmarks.tables import Target, print_heading, print_table, title
from benchmarks.trial import TrialContext

TURNS = 4
FATAL_PAGE = 2
TOOL_SECONDS = 0.2  # time for a write in the background to finish, as a real call would give it


def paid_reading(ledger: Path, *, dies: bool):
    async def read(book: str, page: int) -> str:
        """Read one page of a book."""
        await asyncio.sleep(TOOL_SECONDS)
        with ledger.open("a") as file:
            print(page, file=file)
        if dies and page == FATAL_PAGE:
            os.kill(os.getpid(), signal.SIGKILL)
        return await workload.read(book, page)

    return read


async def die(context: TrialContext) -> None:
    tool = paid_reading(context.folder / "ledger", dies=True)
    async with context.pipeline(tool=tool, has_effect=True) as pipeline:
        await pipeline.run("paid", TURNS)


async def resume(context: TrialContext) -> str:
    tool = paid_reading(context.folder / "ledger", dies=False)
    async with context.pipeline(tool=tool, has_effect=True) as pipeline:
        if context.name in ADAPTED.values():  # it has kept nothing
            await pipeline.run_checked("paid", TURNS)
            return "starts again"
        try:
            answer = await pipeline.resume("paid.1")
        except Exception as error:
            return f"stops with `{type(error).__name__}`"
    return "finishes" if pipeline.is_right([answer], "paid", TURNS) else "finishes with a wrong answer"


def report(harness: Harness) -> Iterator[Target]:
    print_heading(
        "A kill inside a tool",
        "The tool charges for each page. Its process dies just after the second charge, and another resumes.",
    )
    names = harness.among("dalsegno", *ALONE_AND_ADAPTED, "langgraph-sync", *DURABLE_PEERS)
    rows = {name: _measure(harness, name) for name in names}
    print_table(
        ["", "Charges for the finished call", "Charges for the killed call", "The resume"],
        ([title(name), *row] for name, row in rows.items()),
    )
    for name in harness.among("dalsegno", *ADAPTED):
        finished, killed, outcome = rows[name]
        is_met = finished == killed == 1 and "OutcomeUnknownError" in outcome
        goal = f"A kill inside a tool, {title(name)}: its effect happens once"
        yield Target(goal, f"{killed}, and it {outcome}", is_met)


def _measure(harness: Harness, name: str) -> tuple[int, int, str]:
    folder = harness.trial(die, name, status=-signal.SIGKILL).folder
    outcome = harness.trial(resume, name, folder=folder).result
    charges = [int(page) for page in (folder / "ledger").read_text().split()]
    return charges.count(FATAL_PAGE - 1), charges.count(FATAL_PAGE), outcome
