"""Whether the front page, `dalsegno runs` and the other views stay as fast when the store grows tenfold.

Run: python benchmarks/dashboard.py [SMALL LARGE]. It exits 1 if a view takes over twice as long.

Each store is filled with copies of real journals, all started within the last day. Times are CPU time.
"""

import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from starlette.testclient import TestClient

from dalsegno import Agent, Ensemble, Failure, Review, Runs, Task, TaskExecutionError, tool
from dalsegno.dashboard import create_app
from dalsegno.journal.codec import decode_event, encode_event
from dalsegno.journal.events import JournalEvent, ReviewRequested
from dalsegno.journal.index import record_after
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Append
from dalsegno.testing import FakeClock, ScriptedModel, call

HOUR, DAY = 3600, 86400
LIMIT = 2
TOKEN = "only-for-this-benchmark"

# How many of every hundred runs are of each sort.
MIX = {
    "clean": 55,
    "retried": 12,
    "degraded": 5,
    "failed": 7,
    "unknown": 1,
    "parked": 6,
    "expired": 3,
    "queued": 10,
    "crashed": 1,
}


@tool(idempotent=True)
def find_order(order: str) -> str:
    return "An espresso machine, delivered late."


def send_reply() -> str:
    raise TimeoutError("The mail server did not answer within 30 s.")


def record(
    *steps: object, review: Review | None = None, handler: Callable[[], str] = lambda: "Sent."
) -> list[JournalEvent]:
    """Return the journal of one real run, in which the first model replies with `steps`."""
    agent = Agent(
        "Support writer",
        model=ScriptedModel(call("find_order", order="A-1002"), *steps, name="main-model"),
        fallback_models=[
            ScriptedModel(respond=lambda _: steps[-1] if len(steps) > 1 else "Sorry.", name="spare-model")
        ],
        tools=[find_order],
    )
    tasks = [
        Task("Draft a reply.", name="draft", agent=agent, review=review),
        Task("Send it.", name="send", handler=handler),
    ]
    ensemble = Ensemble(name="support", tasks=tasks, store=":memory:")
    with FakeClock(start=0), suppress(TaskExecutionError):
        ensemble.run({}, run_id="original")
    return [decode_event("original", row) for row in ensemble.runs.store.read("original")[0]]


def originals() -> dict[str, list[JournalEvent]]:
    clean, quota = record("We are sorry."), Failure("quota", "The monthly quota is spent.")
    return {
        "clean": clean,
        "retried": record(Failure("rate_limit", "Slow down."), "We are sorry."),
        "degraded": record(quota),
        "failed": record(Failure("overloaded", "Try later."), Failure("auth", "The API key was revoked.")),
        "unknown": record("We are sorry.", handler=send_reply),
        "parked": record("We are sorry.", review=Review("Send this reply?", timeout=2 * DAY)),
        "expired": record("We are sorry.", review=Review("Send this reply?", timeout=HOUR / 4)),
        "queued": [replace(clean[0], owner=None)],
        "crashed": clean[:3],
    }


def fill(runs: Runs, size: int, journals: dict[str, list[JournalEvent]]) -> None:
    now, rng, written = time.time(), random.Random(0), []
    for n, sort in enumerate(rng.choices([*MIX], [*MIX.values()], k=size)):
        run_id, at = f"ticket-{n}", now - (DAY - HOUR) * (1 - n / size)
        events = [
            replace(event, id=f"{run_id}:0", deadline=at + event.deadline)
            if isinstance(event, ReviewRequested)
            else event
            for event in journals[sort]
        ]
        rows = [encode_event(event, seq, at) for seq, event in enumerate(events, 1)]
        written.append(runs.store.append(Append(run_id, 0, rows, record_after(RunState(run_id), events, at))))
    assert all(append.result() for append in written)


def cpu_seconds(work: Callable[[], object]) -> float:
    def so_far() -> float:
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.process_time() + children.ru_utime + children.ru_stime

    start = so_far()
    work()
    return so_far() - start


def views(runs: Runs) -> dict[str, Callable[[], object]]:
    app = create_app(runs, token=TOKEN)
    client = TestClient(app, base_url="http://127.0.0.1", headers={"authorization": f"Bearer {TOKEN}"})
    middle = f"ticket-{runs.stats().runs // 2}"

    def page(path: str) -> None:
        client.get(path).raise_for_status()

    def command(*words: str) -> None:
        line = [sys.executable, "-m", "dalsegno", *words, "--store", runs.store.location]
        subprocess.run(line, check=True, capture_output=True)

    return {
        "front page": partial(page, "/"),
        "errors, from halfway down": partial(page, f"/runs?state=error&before={middle}"),
        "/metrics": partial(page, "/metrics"),
        "dalsegno runs": partial(command, "runs"),
        "dalsegno runs --status waiting": partial(command, "runs", "--status", "waiting"),
        "dalsegno stats": partial(command, "stats"),
    }


def main(small: int = 10_000, large: int = 100_000) -> int:
    journals, stores, worst = originals(), [], 0.0
    with tempfile.TemporaryDirectory() as folder:
        for size in small, large:
            runs = Runs(Path(folder, f"{size}.db"))
            fill(runs, size, journals)
            print(f"{size:,} runs: reindexing the expired and crashed, once: {cpu_seconds(runs.stats):.2f} s")
            stores.append(views(runs))
        print(f"{'':32}{small:>12,}{large:>12,}{'ratio':>8}")
        for name in stores[0]:
            turns = [[cpu_seconds(store[name]) for store in stores] for _ in range(9)]
            few, many = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
            print(f"{name:32}{few:9.1f} ms{many:9.1f} ms{many / few:8.2f}")
            worst = max(worst, many / few)
    return int(worst > LIMIT)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
