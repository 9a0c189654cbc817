"""What only a database server can do to a store. tests/stores has the suite that SQLite shares."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import psycopg
import pytest
from stores.servers import Postgres, new_database, sql
from stores.wire import Wire
from support.processes import PATIENCE, Child, wait_until

from dalsegno import Ensemble, RunBusyError, Runs, StoreError, Task
from dalsegno.journal.postgres import PostgresStore

pytestmark = pytest.mark.live

OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'dalsegno'"


@pytest.fixture
def url():
    with new_database() as url:
        yield url


def pipeline(store, *handlers):
    return Ensemble([Task("Do", name=f"t{n}", handler=each) for n, each in enumerate(handlers)], store=store)


class Effect:
    """A side effect that lasts until the test lets it end."""

    def __init__(self):
        self.calls, self.may_end = [], threading.Event()

    def charge(self) -> str:
        self.calls.append(1)
        self.may_end.wait(PATIENCE)
        return "charged"


def test_looking_makes_no_tables(url):
    assert Runs(url).list() == []
    assert sql(url, "SELECT count(*) FROM pg_tables WHERE schemaname = 'dalsegno'") == [(0,)]


def test_fifty_live_runs_share_five_connections(url):
    effect = Effect()
    ensemble = pipeline(url, effect.charge)
    with ThreadPoolExecutor() as pool:
        outputs = pool.submit(list, ensemble.map([{"n": n} for n in range(50)], concurrency=50))
        wait_until(lambda: len(effect.calls) == 50)
        [(connections,)] = sql(url, f"SELECT count(*) {OURS}")
        seen_running = len(Runs(PostgresStore(url)).list(status="running"))
        effect.may_end.set()

    assert connections <= 5
    assert seen_running == 50
    assert all(output.is_complete for output in outputs.result())


@pytest.mark.parametrize("lost", ["commit", "reply"])
def test_a_write_that_was_not_acknowledged_is_recorded_once(url, lost):
    sql(url, f"ALTER DATABASE {urlsplit(url).path[1:]} SET extra_float_digits = 0")  # which rounds times
    calls = []
    handlers = [lambda: calls.append("a"), lambda: calls.append("b")]
    undisturbed = pipeline(url, lambda: None, lambda: None).run()
    with Wire(url) as wire:
        ensemble = pipeline(wire.url, *handlers)
        ensemble.runs.list()
        wire.losing = lost
        output = ensemble.run()

    runs = Runs(url)
    assert wire.commits > 10
    assert (output.is_complete, calls) == (True, ["a", "b"])
    assert [e.type for e in runs.events(output.run_id)] == [e.type for e in runs.events(undisturbed.run_id)]
    assert runs.stats().runs == 2


def test_a_restart_costs_a_live_run_neither_its_owner_nor_its_result():
    effect = Effect()
    with Postgres() as server, ThreadPoolExecutor() as pool:
        output = pool.submit(pipeline(server.url, effect.charge).run, run_id="r")
        wait_until(lambda: effect.calls)
        server.stop()
        server.start()
        with pytest.raises(RunBusyError):
            pipeline(PostgresStore(server.url), effect.charge).resume("r", retry_unknown=True)
        wait_until(lambda: sql(server.url, "SELECT 1 FROM pg_locks WHERE locktype = 'advisory'"))

        server.stop()
        effect.may_end.set()
        time.sleep(3)
        server.start()

        assert (output.result(PATIENCE).raw, effect.calls) == ("charged", [1])


def test_an_outage_past_the_stores_patience_leaves_the_run_resumable():
    calls = []
    with Postgres() as server:
        store = PostgresStore(server.url, patience=1)
        ensemble = Ensemble(
            [
                Task("Do", name="first", handler=lambda: calls.append("first")),
                Task("Do", name="second", handler=lambda: calls.append("second")),
            ],
            store=store,
            listeners=[lambda event: event.type == "task_finished" and len(calls) == 1 and server.stop()],
        )
        with pytest.raises(StoreError, match="Connection refused") as caught:
            ensemble.run(run_id="r")
        assert [output.task_name for output in caught.value.completed_outputs] == ["first"]

        server.start()
        again = Ensemble(ensemble.tasks, store=server.url)
        wait_until(lambda: again.runs.get("r").status == "interrupted")
        assert (again.resume("r").is_complete, calls) == (True, ["first", "second"])


def test_a_server_that_falls_silent_is_not_waited_for(url, monkeypatch):
    pipeline(url, lambda: None).run()
    with Wire(url) as wire:
        runs = Runs(PostgresStore(wire.url, patience=1))
        runs.list()
        wire.is_silent = True
        monkeypatch.setattr("dalsegno.journal.postgres_client.PostgresSession.reply_timeout", 2)
        with pytest.raises(StoreError, match="no reply"):
            runs.list()


def test_a_reindex_does_not_leave_its_long_timeout_behind(url, monkeypatch):
    pipeline(url, lambda: None).run()
    monkeypatch.setattr("dalsegno.journal.postgres_client.PostgresSession.reply_timeout", 1)
    with ThreadPoolExecutor() as pool, Wire(url) as wire:
        store = PostgresStore(wire.url, patience=0)
        store.reset_index()
        wire.is_silent = True
        with pytest.raises(StoreError, match="no reply"):
            pool.submit(store.is_alive, "1 on elsewhere:1.1").result(10)


def test_an_owner_whose_sessions_are_cut_takes_its_runs_back(url):
    store = PostgresStore(url)
    owner = store.hold()
    sql(url, f"SELECT pg_terminate_backend(pid, 10000) {OURS}")

    wait_until(lambda: PostgresStore(url).is_alive(owner))
    store.release(owner)


def hold_and_fork(url, note):
    store = PostgresStore(url)
    owner = store.hold()
    if os.fork() == 0:
        note.write_text(owner)
        wait_until(lambda: not note.exists())
        os._exit(0)
    time.sleep(PATIENCE)


def test_a_forked_child_does_not_keep_its_dead_parents_runs(url, tmp_path):
    note, store = tmp_path / "owner", PostgresStore(url)
    child = Child(hold_and_fork, url, note)
    wait_until(lambda: note.exists() and note.read_text())
    assert store.is_alive(note.read_text())
    child.send(9)
    began = time.monotonic()
    wait_until(lambda: not store.is_alive(note.read_text()))
    note.unlink()
    assert time.monotonic() - began < PATIENCE / 2


def use_on_both_sides_of_a_fork(url):
    ensemble = pipeline(PostgresStore(url), lambda: "done")
    ensemble.run()
    pid = os.fork()
    is_sound = all(ensemble.run().is_complete for _ in range(10))
    if pid == 0:
        os._exit(0 if is_sound else 1)
    return is_sound, os.waitpid(pid, 0)[1]


def test_one_store_object_works_on_both_sides_of_a_fork(url):
    assert Child(use_on_both_sides_of_a_fork, url).result() == (True, 0)
    assert Runs(url).stats().by_exit_reason == {"completed": 21}


def test_a_newer_store_is_refused_untouched(url):
    pipeline(url, lambda: None).run()
    sql(url, "UPDATE dalsegno.store SET format = 99")

    with pytest.raises(StoreError, match="newer dalsegno"):
        pipeline(PostgresStore(url), lambda: None).run()
    assert sql(url, "SELECT count(*) FROM dalsegno.runs") == [(1,)]


def test_another_programs_tables_are_left_alone(url):
    sql(url, "CREATE TABLE public.runs (x int); CREATE SCHEMA dalsegno; CREATE TABLE dalsegno.notes (x int)")
    with pytest.raises(StoreError, match="another program"):
        pipeline(url, lambda: None).run()

    sql(url, "DROP TABLE dalsegno.notes")
    assert pipeline(url, lambda: None).run().is_complete


def test_a_database_that_cannot_hold_all_text_is_refused():
    options = "ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"
    with new_database(options) as url, pytest.raises(StoreError, match="UTF8"):
        pipeline(url, lambda: None).run()


def test_no_command_prints_the_password(url, tmp_path):
    password = urlsplit(url).password or pytest.skip("The URL has no password.")
    (tmp_path / "gated.py").write_text(
        "from dalsegno import *\n"
        "ensemble = Ensemble([Task('Do', name='t', handler=lambda: 'x', review=Review())])"
    )

    def printed(*words, store=url):
        command = [sys.executable, "-m", "dalsegno", *words, "--store", store]
        ended = subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL
        )
        return ended.stdout + ended.stderr

    hints = [
        printed("run", "gated.py", "--run-id", "r"),
        printed("submit", "gated.py"),
        printed("cancel", "r"),
    ]
    refusal = printed("runs", store=url.replace(password, f"{password}x"))

    assert all("--store postgresql://" in hint for hint in hints)
    assert "PGPASSWORD" in refusal
    assert password not in "".join([*hints, refusal, printed("show", "r"), printed("show", "missing")])


def test_a_client_that_freezes_in_a_write_does_not_block_the_others(url):
    ensemble = pipeline(url, lambda: "done")
    ensemble.submit(run_id="r")
    with Wire(url) as wire, ThreadPoolExecutor() as pool:
        frozen = Runs(PostgresStore(wire.url, patience=0))
        with psycopg.connect(url) as blocker:
            blocker.execute("SELECT FROM dalsegno.runs FOR UPDATE")
            pool.submit(frozen.cancel, "r")
            wait_until(lambda: sql(url, f"SELECT 1 {OURS} AND wait_event_type = 'Lock'"))
            wire.is_silent = True

        assert ensemble.resume("r").raw == "done"
        wire.__exit__()
