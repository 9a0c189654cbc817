"""A commit is made in a thread and reported to the run's event loop, whatever becomes of that loop."""

import asyncio
import gc
import os
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest

from dalsegno import Ensemble, Task
from dalsegno.journal import log


@pytest.fixture
def _collector_off():
    gc.collect()  # what earlier tests have left
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("_collector_off")  # a loop's descriptor must not have to wait for it
def test_runs_on_loops_of_their_own_leave_no_descriptors_open():
    ensemble = Ensemble([Task("Do", handler=lambda: "done")])

    def open_after(runs):
        for _ in range(runs):
            asyncio.run(ensemble.arun())
        return len([*Path("/dev/fd").iterdir()])

    assert open_after(5) + 5 > open_after(50)


def test_a_system_without_eventfd_gets_its_commits_reported_too(monkeypatch):
    monkeypatch.delattr(os, "eventfd", raising=False)
    assert Ensemble([Task("Do", handler=lambda: "done")]).run().raw == "done"


@pytest.mark.usefixtures("_collector_off")
@pytest.mark.parametrize("order", ["outside in", "inside out"])
def test_a_loop_that_closes_with_writes_in_line_reports_nothing(monkeypatch, tmp_path, order):
    """`order` is how the garbage collector closes a write and the coroutines that it awaits."""
    ignored, store, detached = [], tmp_path / "runs.db", log.detached
    monkeypatch.setattr(sys, "unraisablehook", lambda report: ignored.append(report.exc_value))

    def in_an_older_generation(write):
        gc.collect(0)
        return detached(write)

    async def main(other_program):
        is_locked = asyncio.Event()

        async def lock_the_store():
            other_program.execute("BEGIN IMMEDIATE")  # so this task's result waits for its commit
            is_locked.set()

        run = asyncio.create_task(Ensemble([Task("Do", handler=lock_the_store)], store=store).arun())
        await is_locked.wait()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(tasks, timeout=0.01)
            for task in tasks:  # the run's interruption gets in line too, and a later cancel leaves it there
                task.cancel()
        return run.cancelled()

    with (
        closing(sqlite3.connect(store, isolation_level=None)) as other_program,
        monkeypatch.context() as patch,
    ):
        patch.setattr(log, "detached", in_an_older_generation if order == "inside out" else detached)
        assert asyncio.run(main(other_program))
    later = Ensemble([Task("Do", handler=lambda: "done")], store=store)
    assert later.run().raw == "done"  # so the store has let go of the earlier writes
    gc.collect()

    assert ignored == []
