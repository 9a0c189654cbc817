"""Whether the front page, `dalsegno runs` and the other views stay as fast when the store grows tenfold.

Run: python benchmarks/dashboard.py [SMALL LARGE]. It exits 1 if a view takes over twice as long, or if a
search or a filtered total of the large store takes 0.5 s.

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
from dalsegno.journal.events import JournalEvent, ReviewRequested, RunStarted
from dalsegno.journal.index import record_after
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Append
from dalsegno.testing import FakeClock, ScriptedModel, call

HOUR, DAY = 3600, 86400
LIMIT = 2
QUERY_LIMIT = 0.5  # seconds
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


def personalized(event: JournalEvent, n: int, at: float) -> JournalEvent:
    if isinstance(event, ReviewRequested):
        return replace(event, id=f"ticket-{n}:0", deadline=at + event.deadline)
    if isinstance(event, RunStarted):
        inputs = {
            "email": f"Customer.{n}@example.com",
            "subject": f"Order A-{n} came late. Where is my refund?",
        }
        return replace(
            event, inputs=inputs, labels={"batch": f"import-{n % 2}", "region": f"Zürich-{n % 50}"}
        )
    return event


def fill(runs: Runs, size: int, journals: dict[str, list[JournalEvent]]) -> None:
    now, rng, written = time.time(), random.Random(0), []
    for n, sort in enumerate(rng.choices([*MIX], [*MIX.values()], k=size)):
        run_id, at = f"ticket-{n}", now - (DAY - HOUR) * (1 - n / size)
        events = [personalized(event, n, at) for event in journals[sort]]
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


def page_getter(runs: Runs) -> Callable[[str], object]:
    app = create_app(runs, token=TOKEN)
    client = TestClient(app, base_url="http://127.0.0.1", headers={"authorization": f"Bearer {TOKEN}"})
    return lambda path: client.get(path).raise_for_status()


def views(runs: Runs) -> dict[str, Callable[[], object]]:
    """What must not grow with the store."""
    page, middle = page_getter(runs), f"ticket-{runs.stats().runs // 2}"

    def command(*words: str) -> None:
        line = [sys.executable, "-m", "dalsegno", *words, "--store", runs.store.location]
        subprocess.run(line, check=True, capture_output=True)

    return {
        "front page": partial(page, "/"),
        "errors, from halfway down": partial(runs.list, exit_reason="error", before=middle, limit=50),
        "/metrics": partial(page, "/metrics"),
        "dalsegno runs": partial(command, "runs"),
        "dalsegno runs --status waiting": partial(command, "runs", "--status", "waiting"),
        "dalsegno stats": partial(command, "stats"),
    }


def queries(runs: Runs) -> dict[str, Callable[[], object]]:
    """What may read a row of each run."""
    page, oldest = page_getter(runs), "CUSTOMER.0@"
    assert [run.run_id for run in runs.list(search=oldest)] == ["ticket-0"]
    assert runs.stats(search="zürich").runs == runs.stats().runs
    return {
        "search, for the oldest run": partial(runs.list, search=oldest, limit=50),
        "the same, as a page with totals": partial(page, f"/runs?search={oldest}"),
        "total of a search that all match": partial(runs.stats, search="zürich"),
        "total of a pipeline": partial(runs.stats, pipeline="support"),
        "total of a batch": partial(runs.stats, batch="import-1"),
        "total of a kind of failure": partial(runs.stats, kind="auth", since="12h"),
        "errors, as a page with totals": partial(page, "/runs?state=error"),
        "front page, for one hour": partial(page, "/?last=1h"),
    }


def compare(
    small: dict[str, Callable[[], object]], large: dict[str, Callable[[], object]]
) -> list[tuple[float, float]]:
    """Print and return the median seconds of each piece of work, in the two stores."""
    medians = []
    for name in small:
        turns = [[cpu_seconds(store[name]) for store in (small, large)] for _ in range(9)]
        few, many = (statistics.median(times) for times in zip(*turns, strict=True))
        print(f"{name:34}{1000 * few:9.1f} ms{1000 * many:9.1f} ms{many / few:8.2f}")
        medians.append((few, many))
    return medians


def main(small: int = 10_000, large: int = 100_000) -> int:
    journals, stores = originals(), []
    with tempfile.TemporaryDirectory() as folder:
        for size in small, large:
            stores.append(runs := Runs(Path(folder, f"{size}.db")))
            fill(runs, size, journals)
            print(f"{size:,} runs: reindexing the expired and crashed, once: {cpu_seconds(runs.stats):.2f} s")
        print(f"{'':34}{small:>12,}{large:>12,}{'ratio':>8}")
        growth = max(many / few for few, many in compare(*map(views, stores)))
        slowest = max(many for _, many in compare(*map(queries, stores)))
    return int(growth > LIMIT or slowest >= QUERY_LIMIT)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
