"""Tools that read the SQLite store's files, which costs their process every POSIX lock on them."""

import gc
import multiprocessing
import os
import shutil
import signal
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
from support.processes import PATIENCE, die, wait_for, wait_until
from support.trip import INPUTS, RECEIPTS, UNBROKEN, World, approve, results, see_through, trip

from dalsegno import Ensemble, RunBusyError, Runs, Status, StoreError, Task
from dalsegno.journal import sqlite_guard
from dalsegno.journal.codec import EventRow
from dalsegno.journal.sqlite import SQLiteStore
from dalsegno.journal.store import Append

LEAKED = []


def open_and_close(folder):
    for path in Path(folder).glob("runs.db*"):
        with suppress(FileNotFoundError):
            path.open("rb").close()


def zip_up(folder):
    shutil.make_archive(f"{folder}-archive", "zip", folder)


def copy_tree(folder):
    shutil.copytree(folder, f"{folder}-copy")


def query(folder):
    LEAKED.append(sqlite3.connect(f"file:{folder}/runs.db?mode=ro", uri=True))
    LEAKED[-1].execute("SELECT count(*) FROM events").fetchall()
    open_and_close(folder)


def query_and_fork(folder):
    query(folder)
    child = multiprocessing.get_context("fork").Process(target=int)
    child.start()
    child.join()


def list_runs(folder):
    return [(run.run_id, run.status) for run in Runs(Path(folder, "runs.db")).list()]


def come_and_go(folder):
    """As `dalsegno runs` does, and then as any other program that uses SQLite does."""
    listed = list_runs(folder)
    with closing(sqlite3.connect(Path(folder, "runs.db"))) as db:
        db.execute("SELECT count(*) FROM events").fetchall()
    return listed


def read_then_pay_then_die(folder, read):
    def read_and_wait():
        globals()[read](folder)
        world.note("read")
        wait_for(world, "looked")

    world = World(folder, {"enter search": read_and_wait, "enter Writer-1": die})
    trip(world, reviewer=approve, max_concurrency=1).run(INPUTS, run_id="trip")


@pytest.mark.parametrize("read", ["open_and_close", "zip_up", "copy_tree", "query", "query_and_fork"])
def test_the_run_keeps_its_owner_and_all_that_it_records(read, world, fork, tmp_path):
    owner = fork(read_then_pay_then_die, tmp_path, read)
    wait_for(world, "read")
    assert fork(come_and_go, tmp_path).result() == [("trip", Status.RUNNING)]
    with pytest.raises(RunBusyError):
        trip(world, SQLiteStore(world.store_path)).resume("trip")
    world.note("looked")
    assert owner.exit_code() == -signal.SIGKILL

    output, settled = see_through(trip(world), world)

    assert (results(output), settled) == (UNBROKEN, [])
    assert sorted(world.effects) == sorted(RECEIPTS)


def run_two_ensembles(folder):
    def run(run_id, handler):
        Ensemble([Task("Go", handler=handler)], store=world.store_path).run(run_id=run_id)

    world = World(folder)
    run("first", lambda: query(folder))
    gc.collect()
    world.note("read")
    wait_for(world, "looked")
    run("second", lambda: None)
    die()


def test_a_connection_that_a_tool_left_open_does_not_harm_later_runs(world, fork, tmp_path):
    child = fork(run_two_ensembles, tmp_path)
    wait_for(world, "read")
    fork(come_and_go, tmp_path).result()
    world.note("looked")

    assert child.exit_code() == -signal.SIGKILL
    assert list_runs(tmp_path) == [("second", Status.FINISHED), ("first", Status.FINISHED)]


def add(store, run_id, after, data="{}"):
    return store.append(Append(run_id, after, [EventRow(after + 1, 0, 1, "note", data)], None)).result()


def stop_in_a_transaction(folder, write, then):
    world, store = World(folder), SQLiteStore(Path(folder, "runs.db"))
    with store._transaction(write=write) as db:
        db.execute("SELECT count(*) FROM runs").fetchall()
        open_and_close(folder)
        world.note("inside")
        wait_for(world, then)
        return db.execute("SELECT run_id, data FROM events").fetchall()


def test_a_writer_keeps_out_other_writers_and_no_reader(world, fork, tmp_path):
    store = SQLiteStore(world.store_path, busy_timeout=0.1)
    add(store, "a", 0)
    writer = fork(stop_in_a_transaction, tmp_path, True, "tried")
    wait_for(world, "inside")

    with pytest.raises(StoreError, match="locked"):
        add(store, "a", 1)
    assert SQLiteStore(world.store_path, busy_timeout=0.1).read("a")[1] == 1
    world.note("tried")
    writer.result()
    assert add(store, "a", 1)


@pytest.mark.parametrize("checkpoint_first", [False, True])
def test_a_reader_keeps_its_snapshot_and_holds_up_no_writer(checkpoint_first, world, fork, tmp_path):
    def checkpoint():
        with closing(sqlite3.connect(world.store_path, timeout=0)) as db:
            db.execute("PRAGMA wal_checkpoint(RESTART)")

    store = SQLiteStore(world.store_path)
    add(store, "a", 0, "kept")
    if checkpoint_first:
        checkpoint()
    reader = fork(stop_in_a_transaction, tmp_path, False, "written")
    wait_for(world, "inside")

    assert store.delete({"a": 1})
    checkpoint()
    for after in range(20):
        assert add(store, "b", after, "x" * 9_000)
    world.note("written")

    assert reader.result() == [("a", "kept")]


def read_during_a_checkpoint(folder):
    """A checkpoint that lost its own lock goes on although a reader has come since."""
    sqlite_guard._CHECKPOINT = 0
    return stop_in_a_transaction(folder, False, "written")


def test_the_log_is_not_written_over_while_a_reader_is_in_it(world, fork, tmp_path):
    store = SQLiteStore(world.store_path)
    add(store, "a", 0, "kept")
    reader = fork(read_during_a_checkpoint, tmp_path)
    wait_for(world, "inside")

    with closing(sqlite3.connect(world.store_path)) as db:
        db.execute("PRAGMA wal_checkpoint(PASSIVE)")
    for after in range(20):
        assert add(store, "b", after, "x" * 9_000)
    world.note("written")

    assert reader.result() == [("a", "kept")]


def fork_and_die(folder):
    def linger():
        world.note("lingering")
        wait_for(world, "done")

    def fork_in_a_tool():
        multiprocessing.get_context("fork").Process(target=linger).start()
        wait_for(world, "lingering")
        with ensemble.runs.store._transaction(write=True):
            die()

    world = World(folder, {"enter search": fork_in_a_tool})
    ensemble = trip(world, reviewer=approve, max_concurrency=1)
    ensemble.run(INPUTS, run_id="trip")


def test_a_tools_forked_child_keeps_no_lock_of_its_dead_parent(world, fork, tmp_path):
    fork(fork_and_die, tmp_path)
    wait_for(world, "lingering")
    try:
        wait_until(lambda: list_runs(tmp_path) == [("trip", Status.INTERRUPTED)])
        ensemble = trip(world, SQLiteStore(world.store_path, busy_timeout=1), reviewer=approve)
        assert results(ensemble.resume("trip")) == UNBROKEN
    finally:
        world.note("done")


def test_the_last_process_to_leave_leaves_one_whole_file(world, python, tmp_path):
    script = (
        "import dalsegno as d, os\n"
        "d.Ensemble([d.Task('Go', handler=lambda: 1)], store='runs.db').run(run_id='r')\n"
        "os.wait() if os.fork() else os._exit(0)"
    )
    assert python("-c", script).wait(PATIENCE) == 0

    assert {path.name for path in tmp_path.glob("runs.db*")} == {"runs.db", "runs.db-owners"}
    assert list_runs(tmp_path) == [("r", Status.FINISHED)]


@contextmanager
def reading_all_the_time(folder):
    def read():
        while not done.is_set():
            open_and_close(folder)
            time.sleep(0.0002)

    done = threading.Event()
    thread = threading.Thread(target=read)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def count_up(folder, name, times):
    """Rows are large, so that checkpoints are many. Now and then it closes the store and opens it anew."""
    world, path, mine = World(folder), Path(folder, "runs.db"), 0
    world.note("ready")
    wait_until(lambda: len(world.lines("ready")) == 4)
    with reading_all_the_time(folder):
        store = SQLiteStore(path)
        while mine < times:
            rows, last = store.read("shared", max(0, store.last("shared").result() - 3))
            assert [row.seq for row in rows] == list(range(last - len(rows) + 1, last + 1))
            assert all(len(set(row.data)) == 1 for row in rows)
            mine += add(store, "shared", last, name * 60_000)
            if name in "ab" and mine % 5 == 0:
                store = SQLiteStore(path)
    os._exit(0)  # with no last checkpoint


def test_processes_that_write_and_reopen_while_their_tools_read_lose_nothing(world, fork, tmp_path):
    times = 75
    children = [fork(count_up, tmp_path, name, times) for name in "abcd"]
    assert [child.exit_code() for child in children] == [0] * 4

    with closing(sqlite3.connect(world.store_path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        written = Counter(name for (name,) in db.execute("SELECT substr(data, 1, 1) FROM events"))
    assert written == dict.fromkeys("abcd", times)
