"""`Worker` in this process."""

import asyncio
import logging
import sqlite3
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace

import pytest
from support.processes import PATIENCE
from workers.crew import in_background, until

from dalsegno import Agent, Decision, Ensemble, Failure, Review, Task, ValidationError, tool
from dalsegno.journal.sqlite import SQLiteStore
from dalsegno.testing import ScriptedModel
from dalsegno.workers import Worker


def working(ensemble, **options):
    return in_background(Worker(ensemble, **options))


def one_task(handler=lambda: "done", review=None, **options):
    return Ensemble([Task("Do it", name="do", handler=handler, review=review)], **options)


def ending(ensemble, run_id):
    until(lambda: ensemble.runs.events(run_id)[-1].type == "run_finished")
    return ensemble.runs.get(run_id)


def warnings(caplog):
    return [
        r.getMessage() for r in caplog.records if (r.name, r.levelno) == ("dalsegno.worker", logging.WARNING)
    ]


class CountingStore(SQLiteStore):
    def __init__(self, path):
        super().__init__(path)
        self.reads = []

    def read(self, run_id, after=0):
        self.reads.append(run_id)
        return super().read(run_id, after)


def test_it_takes_its_own_pipelines_runs_oldest_first():
    started = []
    ours = one_task(name="ours", listeners=[lambda e: e.type == "run_resumed" and started.append(e.run_id)])
    other = one_task(name="other").submit()
    names = [ours.submit() for _ in range(5)]

    with working(ours, concurrency=1):
        assert ending(ours, names[-1]).raw == "done"

    assert started == names
    assert len(ours.runs.events(other)) == 1


def test_it_has_as_many_runs_at_once_as_it_may():
    inside, may_end = [], threading.Event()
    ensemble = one_task(lambda: (inside.append(1), may_end.wait(PATIENCE)))
    names = [ensemble.submit() for _ in range(7)]

    with working(ensemble, concurrency=3):
        until(lambda: len(inside) >= 3)
        time.sleep(1)
        at_once = len(inside)
        may_end.set()
        assert all(ending(ensemble, name).is_complete for name in names)

    assert at_once == 3


def test_parked_runs_cost_it_no_slot_and_no_read(tmp_path):
    store = CountingStore(tmp_path / "runs.db")
    ensemble = one_task(review=Review(timeout=1_000), store=store)
    answered, *others = [ensemble.run() for _ in range(5)]
    store.reads.clear()

    with working(ensemble, concurrency=1) as worker:
        time.sleep(1.2)
        ensemble.runs.decide(answered.pending_reviews[0].id, Decision.approve())
        worker.wake()
        assert ending(ensemble, answered.run_id).is_complete

    assert not {other.run_id for other in others} & set(store.reads)


def test_it_records_an_expired_review_and_tells_the_listeners():
    events = []
    ensemble = one_task(review=Review(timeout=1), listeners=[events.append])
    with working(ensemble):
        assert ending(ensemble, ensemble.submit()).exit_reason == "timeout"
    assert events[-1].data["needs_human_review"]


def test_a_failed_run_is_left_until_someone_asks_for_a_resume():
    calls = []

    def flaky():
        calls.append(1)
        if len(calls) == 1:
            raise Failure("bad_request", "Not yet.")

    ensemble = one_task(flaky)
    with working(ensemble):
        assert ending(ensemble, ensemble.submit(run_id="r")).exit_reason == "error"
        time.sleep(1.2)
        assert calls == [1]
        ensemble.runs.request_resume("r")
        assert ending(ensemble, "r").is_complete


def test_a_run_that_no_longer_fits_the_pipeline_is_reported_once_and_blocks_nothing(tmp_path, caplog):
    store = CountingStore(tmp_path / "runs.db")
    tasks = [Task(name, name=name, handler=lambda: "x") for name in "ab"]
    old = Ensemble([tasks[0], replace(tasks[1], review=Review())], name="job", store=store)
    old.runs.decide(old.run(run_id="old").pending_reviews[0].id, Decision.approve())
    new = Ensemble([replace(tasks[0], description="Changed"), tasks[1]], name="job", store=store)
    before = len(new.runs.events("old"))
    store.reads.clear()

    with working(new, concurrency=1):
        assert ending(new, new.submit()).is_complete
        time.sleep(2)

    assert store.reads.count("old") <= 2
    assert len(new.runs.events("old")) == before
    assert ["has another prompt" in line for line in warnings(caplog)] == [True]


def test_deps_that_fail_are_tried_again_ever_more_slowly(caplog):
    tries = []

    def connect():
        tries.append(time.monotonic())
        if len(tries) < 3:
            raise ConnectionRefusedError
        return object()

    ensemble = one_task(deps=connect)
    with working(ensemble):
        assert ending(ensemble, ensemble.submit()).is_complete

    assert tries[1] - tries[0] >= 1
    assert tries[2] - tries[1] >= 2
    assert len(warnings(caplog)) == 1


def test_it_outlives_a_store_that_is_locked(tmp_path, caplog):
    ensemble = one_task(store=SQLiteStore(tmp_path / "runs.db", busy_timeout=0.1))
    ensemble.submit(run_id="r")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as other:
        other.execute("BEGIN IMMEDIATE")
        with working(ensemble):
            until(lambda: warnings(caplog))
            other.rollback()
            assert ending(ensemble, "r").is_complete
    assert "locked" in warnings(caplog)[0]


def test_it_outlives_a_store_that_cannot_be_read(tmp_path, caplog):
    path = tmp_path / "runs.db"
    path.write_text("Not a database. " * 100)
    ensemble = one_task(store=path)
    with working(ensemble):
        until(lambda: warnings(caplog))
        time.sleep(1.2)
        path.unlink()
        assert ending(ensemble, ensemble.submit()).is_complete
    assert len(warnings(caplog)) == 1


def test_a_tool_that_exits_ends_its_run_and_not_the_worker():
    ensemble = one_task(tool(idempotent=True)(lambda: sys.exit(3)))
    with working(ensemble):
        endings = [ending(ensemble, ensemble.submit()) for _ in range(2)]
    assert [each.exit_reason for each in endings] == ["error", "error"]
    assert all("It called sys.exit(3)." in each.cause for each in endings)


def test_cancelling_arun_leaves_its_runs_interrupted():
    async def main():
        inside = asyncio.Event()

        @tool(idempotent=True)
        async def wait():
            inside.set()
            await asyncio.sleep(PATIENCE)

        ensemble = one_task(wait)
        run_id = await ensemble.asubmit()
        serving = asyncio.create_task(Worker(ensemble).arun())
        await inside.wait()
        serving.cancel()
        await asyncio.wait([serving])
        return ensemble.runs, run_id

    runs, run_id = asyncio.run(main())
    until(lambda: runs.get(run_id).status == "interrupted")
    assert runs.get(run_id).unsettled_calls == []


def test_a_stop_before_the_start_holds():
    ensemble = one_task()
    run_id, worker = ensemble.submit(), Worker(ensemble)
    worker.stop()
    worker.run()
    assert len(ensemble.runs.events(run_id)) == 1


def test_it_does_not_start_if_no_run_could_work():
    class Keyless(ScriptedModel):
        def prepare(self):
            raise ValidationError("There is no key.")

    agent = Agent(role="Writer", goal="Write", model=Keyless())
    worker = Worker(Ensemble([Task("Write", name="write", agent=agent)]))
    with pytest.raises(ValidationError, match="no key"):
        worker.run()


def test_every_bad_option_is_named():
    with pytest.raises(ValidationError) as caught:
        Worker("pipeline.py", concurrency=0, drain=-1)
    assert len(caught.value.problems) == 3
