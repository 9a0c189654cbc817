"""A commit is made in a thread and reported to the run's event loop, whatever becomes of that loop."""

import asyncio
import gc
import os
import sys
from pathlib import Path
from types import SimpleNamespace

from dalsegno import Ensemble, Task
from dalsegno.journal.events import RunStarted, TimeRead
from dalsegno.journal.log import Journal
from dalsegno.runtime.futures import Promise


def test_runs_on_loops_of_their_own_leave_no_descriptors_open():
    ensemble = Ensemble([Task("Do", handler=lambda: "done")])

    def open_after(runs):
        for _ in range(runs):
            asyncio.run(ensemble.arun())
        return len([*Path("/dev/fd").iterdir()])

    gc.disable()  # a loop's descriptor must not have to wait for the collector
    try:
        assert open_after(5) + 5 > open_after(50)
    finally:
        gc.enable()


def test_a_system_without_eventfd_gets_its_commits_reported_too(monkeypatch):
    monkeypatch.delattr(os, "eventfd", raising=False)
    assert Ensemble([Task("Do", handler=lambda: "done")]).run().raw == "done"


def test_a_loop_that_closes_with_writes_in_line_reports_nothing(monkeypatch):
    ignored = []
    monkeypatch.setattr(sys, "unraisablehook", lambda report: ignored.append(report.exc_value))

    async def main():
        journal = Journal(SimpleNamespace(append=lambda _: Promise(), read_file=None), "r")  # never commits
        journal.state.started = RunStarted(pipeline="p", inputs={}, labels={}, tasks=(), owner="o", nonce="n")
        for _ in range(2):
            writers.append(asyncio.create_task(journal.write(lambda _: [TimeRead(key="k", time=0)])))
        await asyncio.sleep(0)

    writers = []
    asyncio.run(main())
    assert all(each.cancelled() for each in writers)
    writers.clear()
    gc.collect()

    assert ignored == []
