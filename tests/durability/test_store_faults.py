"""A store that is full, read-only, locked, damaged, foreign or newer."""

import asyncio
import json
import os
import resource
import shutil
import sqlite3
import stat
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from support.trip import (
    INPUTS,
    RECEIPTS,
    UNBROKEN,
    WatchedStore,
    World,
    approve,
    recorded_calls,
    results,
    see_through,
    trip,
)

from dalsegno import Agent, Ensemble, Runs, Status, StoreError, Task, tool
from dalsegno.journal.events import FORMAT
from dalsegno.journal.sqlite import SQLiteStore
from dalsegno.testing import ScriptedModel, call

NOBODY = 65534


def sql(path, statement, *values):
    with closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement, values).fetchall()


def complete_a_run(folder):
    """In a child, so that this process has no connection to the file that a test goes on to change."""
    see_through(trip(World(folder)), World(folder))


@pytest.fixture
def used_store(world, fork, tmp_path):
    fork(complete_a_run, tmp_path).result()
    sql(world.store_path, "PRAGMA wal_checkpoint(TRUNCATE)")
    return world.store_path


def run_on_a_full_disk(folder, room):
    """No file may grow past `room` bytes, so the system refuses SQLite's writes."""
    world = World(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
    with pytest.raises(StoreError) as caught:
        trip(world, reviewer=approve).run(INPUTS, run_id="trip")
    return caught.value


@pytest.mark.parametrize("room", [2_000, 40_000, *range(100_000, 400_000, 50_000)])
def test_a_full_disk_stops_the_run_and_loses_nothing_recorded(room, world, fork, tmp_path):
    error = fork(run_on_a_full_disk, tmp_path, room).result()

    assert type(error) is StoreError
    assert str(world.store_path) in str(error)
    assert "full" in str(error).replace(str(world.store_path), "")
    runs = Runs(world.store_path)
    events = runs.events("trip") if runs.list() else []
    assert set(world.effects) <= {event.data["tool"] for event in events if event.type == "call_started"}
    if events:
        assert (error.run_id, runs.get("trip").status) == ("trip", Status.INTERRUPTED)
        assert results(error) == results(runs.get("trip"))
    made = len(world.calls)

    assert results(see_through(trip(world), world)[0]) == UNBROKEN
    assert not set(recorded_calls(events)) & set(world.calls[made:])
    assert sorted(world.effects) == sorted(RECEIPTS)


def run_in_a_read_only_folder(has_store):
    with tempfile.TemporaryDirectory() as outer:  # a stranger can't enter pytest's folders
        world, folder = World(outer), Path(outer, "kept")
        folder.mkdir()
        if has_store:
            trip(world, folder / "other.db").submit(INPUTS, run_id="trip")
            sql(folder / "other.db", "VACUUM INTO ?", str(folder / "runs.db"))
        ensemble = trip(world, folder / "runs.db")
        ensemble.check()
        before, user = {path: path.read_bytes() for path in folder.glob("runs.db*")}, os.geteuid()
        Path(outer).chmod(0o755)
        folder.chmod(0o555)
        os.seteuid(user or NOBODY)  # permissions don't bind root
        try:
            with pytest.raises(StoreError) as caught:
                ensemble.run(INPUTS, run_id="trip")
        finally:
            os.seteuid(user)
        assert {path: path.read_bytes() for path in folder.glob("runs.db*")} == before
        return str(caught.value), world.calls


@pytest.mark.parametrize("has_store", [False, True])
def test_a_read_only_folder_is_named_before_any_call(has_store, fork):
    message, calls = fork(run_in_a_read_only_folder, has_store).result()

    assert "kept/runs.db" in message
    assert "writable" in message
    assert calls == []


def read_a_read_only_store(fixture):
    with tempfile.TemporaryDirectory() as folder:
        path, user = Path(shutil.copy(fixture, folder)), os.geteuid()
        Runs(shutil.copy(fixture, Path(folder, "warm.db"))).get("completed")  # a stranger can't import
        path.chmod(0o444)
        Path(folder).chmod(0o555)
        os.seteuid(user or NOBODY)
        try:
            runs = Runs(path)
            with pytest.raises(StoreError, match="writable"):
                runs.delete("completed")
            return {run.run_id: run.status for run in runs.list()}, results(runs.get("completed"))
        finally:
            os.seteuid(user)


def test_a_read_only_store_of_an_old_format_can_be_read(fork):
    fixture = Path(__file__).with_name("fixtures") / "format-1.db"
    statuses, outputs = fork(read_a_read_only_store, fixture).result()

    assert (len(statuses), statuses["interrupted"], outputs) == (8, Status.INTERRUPTED, UNBROKEN)


def test_a_store_is_not_stamped_by_a_write_that_fails(world):
    ensemble = trip(world)
    ensemble.submit(INPUTS, run_id="trip")
    sql(world.store_path, f"PRAGMA user_version = {FORMAT - 1}")
    sql(world.store_path, "CREATE TRIGGER jam AFTER INSERT ON events BEGIN SELECT raise(ABORT, 'jam'); END")

    with pytest.raises(StoreError, match="jam"):
        ensemble.resume("trip")
    assert sql(world.store_path, "PRAGMA user_version") == [(FORMAT - 1,)]


def test_a_commit_asks_for_the_drives_own_cache_to_be_flushed(world):
    store = SQLiteStore(world.store_path)
    with store._transaction(write=True) as db:
        names = ("synchronous", "fullfsync", "checkpoint_fullfsync")
        assert [db.execute(f"PRAGMA {name}").fetchone()[0] for name in names] == [2, 1, 1]


def test_a_locked_store_stops_the_run_before_its_next_effect(world):
    with closing(sqlite3.connect(world.store_path, isolation_level=None, check_same_thread=False)) as other:

        def lock_and_approve(request):
            if request.task_name == "pay":
                other.execute("BEGIN IMMEDIATE")
            return approve(request)

        ensemble = trip(world, SQLiteStore(world.store_path, busy_timeout=0.1), reviewer=lock_and_approve)
        with pytest.raises(StoreError, match=r"locked by another program.*resume") as caught:
            ensemble.run(INPUTS, run_id="trip")
        assert set(results(caught.value)) == {"flight", "hotel"}
        assert "pay" not in world.calls
        assert ensemble.runs.get("trip").status is Status.INTERRUPTED

    assert results(see_through(ensemble, world)[0]) == UNBROKEN
    assert set(Counter(world.calls).values()) == {1}


def overwrite_with_text(path):
    path.write_text("name,seat\nAda,12A\n" * 50)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:6000])


def scramble_the_tables(path):
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xa5" * (len(data) - 4096))


def replace_with_foreign(path):
    path.unlink()
    sql(path, "CREATE TABLE runs (distance REAL)")


def mark_as_newer(path):
    sql(path, "PRAGMA user_version = 999")


@pytest.mark.parametrize(
    ("spoil", "advice"),
    [
        (overwrite_with_text, "damaged.*backup"),
        (cut_short, "damaged.*backup"),
        (scramble_the_tables, "damaged.*backup"),
        (replace_with_foreign, "another program's.*another store"),
        (mark_as_newer, "newer.*Upgrade"),
    ],
)
def test_a_file_that_cannot_be_used_is_explained_and_left_untouched(spoil, advice, world, used_store):
    spoil(used_store)
    content, calls, ensemble = used_store.read_bytes(), world.calls, trip(world)

    for attempt in (
        lambda: ensemble.run(INPUTS),
        lambda: ensemble.submit(INPUTS),
        lambda: ensemble.resume("trip"),
        lambda: ensemble.rollback("trip"),
        lambda: ensemble.runs.list(),
        lambda: ensemble.runs.delete("trip"),
        lambda: ensemble.runs.prune(0),
    ):
        with pytest.raises(StoreError, match=advice) as caught:
            attempt()
        assert str(used_store) in str(caught.value)
    assert used_store.read_bytes() == content
    assert world.calls == calls


@pytest.mark.parametrize(
    "edit",
    [
        "type = 'planted.Payload'",
        """data = '{"py/object": "planted.Payload", "__class__": "planted.Payload"}'""",
        "data = 'cplanted' || char(10) || 'Payload' || char(10) || '(tR.'",
    ],
)
def test_an_event_edited_to_name_a_class_imports_nothing(edit, world, used_store, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Payload: ...")
    monkeypatch.syspath_prepend(tmp_path)
    sql(used_store, f"UPDATE events SET {edit} WHERE seq = 5")

    for attempt in (trip(world).resume, Runs(used_store).get, Runs(used_store).events):
        with pytest.raises(StoreError, match=r"damaged at event 5|has the unknown (type|field)"):
            attempt("trip")
    assert "planted" not in sys.modules
    Runs(used_store).delete("trip")
    assert Runs(used_store).list() == []


def test_a_result_that_names_a_class_stays_data(used_store, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Payload: ...")
    monkeypatch.syspath_prepend(tmp_path)
    named = {"lc": 1, "type": "constructor", "id": ["planted", "Payload"], "__class__": "planted.Payload"}
    edit = "UPDATE events SET data = json_set(data, '$.result', json(?)) WHERE type = 'call_finished'"
    sql(used_store, edit, json.dumps(named))

    assert Runs(used_store).get("trip")["pay"].parsed == named
    assert "planted" not in sys.modules


DAMAGE = {
    "an event is gone": "DELETE FROM events WHERE run_id = 'bad' AND seq = 4",
    "the last event is gone": "DELETE FROM events WHERE rowid = (SELECT max(rowid) FROM events)",
    "an event is cut off": "UPDATE events SET data = substr(data, 1, 9) WHERE run_id = 'bad' AND seq = 4",
    "an event is not UTF-8": "UPDATE events SET data = CAST(x'ff' AS TEXT) WHERE run_id = 'bad' AND seq = 4",
    "an event is newer": "UPDATE events SET format = 999 WHERE run_id = 'bad' AND seq = 4",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_one_damaged_run_is_refused_and_hides_no_other(damage, world):
    ensemble = trip(world)
    (request,) = ensemble.run(INPUTS, run_id="good").pending_reviews
    ensemble.run(INPUTS, run_id="bad")
    sql(world.store_path, DAMAGE[damage])
    calls = world.calls

    with pytest.raises(StoreError, match=r"backup|Upgrade"):
        ensemble.resume("bad")
    assert world.calls == calls
    assert [run.run_id for run in ensemble.runs.list()] == ["bad", "good"]
    assert request in ensemble.runs.pending()


def test_a_damaged_index_entry_is_no_bare_exception(world, used_store):
    sql(used_store, "UPDATE runs SET summary = substr(summary, 1, 9)")

    try:
        assert [run.run_id for run in Runs(used_store).list()] == ["trip"]
    except StoreError as error:
        assert "damaged" in str(error)  # noqa: PT017


@pytest.mark.parametrize("side", ["before", "after"])
@pytest.mark.parametrize(
    "write", ["run run_resumed 9", "pay call_started 5", "pay call_finished 5", "run run_finished 5"]
)
def test_a_store_that_fails_once_leaves_every_run_listed_and_resumable(side, write, world):
    """The side "after" is a commit that went through, though it was reported as failed."""

    def fail():
        raise StoreError("The disk hiccupped. Resume the run.")

    async def resume_all():
        ensemble = trip(world, WatchedStore(world), reviewer=approve)
        return await asyncio.gather(*map(ensemble.aresume, run_ids), return_exceptions=True)

    ensemble, run_ids = trip(world, reviewer=approve), [f"trip-{number}" for number in range(12)]
    for run_id in run_ids:
        ensemble.submit(INPUTS, run_id=run_id)
    world.faults[f"{side} {write}"] = fail

    endings = dict(zip(run_ids, asyncio.run(resume_all()), strict=True))

    hit = [run_id for run_id, ending in endings.items() if isinstance(ending, BaseException)]
    assert [(type(endings[run_id]), endings[run_id].run_id) for run_id in hit] == [(StoreError, hit[0])]
    statuses = {run.run_id: run.status for run in ensemble.runs.list()}
    assert set(statuses) == set(run_ids)
    assert Status.RUNNING not in statuses.values()
    if ensemble.runs.get(hit[0]).unsettled_calls:
        has_paid = world.effects.count("pay") == len(run_ids)
        ensemble.runs.settle(
            hit[0], **{"done": True, "result": RECEIPTS["pay"]} if has_paid else {"retry": True}
        )
    assert [results(ensemble.resume(run_id)) for run_id in run_ids] == [UNBROKEN] * len(run_ids)
    assert set(Counter(world.calls).values()) == {len(run_ids)}


def test_the_default_store_is_for_its_owner_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DALSEGNO_STORE")
    ensemble = Ensemble(tasks=[Task("Add", name="add", handler=lambda c: 1)])
    umask = os.umask(0)
    try:
        assert ensemble.runs.list() == []
        assert not Path(".dalsegno").exists()
        ensemble.run()
    finally:
        os.umask(umask)

    files = list(Path(".dalsegno").glob("runs.db*"))
    assert {"runs.db", "runs.db-wal"} <= {file.name for file in files}
    assert {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o600}
    assert stat.S_IMODE(Path(".dalsegno").stat().st_mode) == 0o700


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_the_default_store_is_ignored_by_git(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("DALSEGNO_STORE")
    subprocess.run(["git", "init", "-q"], check=True)
    Ensemble(tasks=[Task("Add", name="add", handler=lambda c: 1)]).run()
    assert Path(".dalsegno/runs.db").exists()
    assert subprocess.check_output(["git", "status", "--porcelain", "--untracked-files=all"]) == b""


def test_a_thousand_turns_take_linear_room_and_each_message_is_stored_once(tmp_path):
    @tool(idempotent=True)
    def read(page: str) -> str:
        return f"<text of {page.strip('<>')}>" + "." * 200

    def stored_after(turns):
        steps = [call("read", page=f"<page {number}>") for number in range(turns - 1)]
        model = ScriptedModel(*steps, "<the answer>")
        reader = Agent(role="Reader", goal="Read", tools=[read], model=model, max_iterations=turns)
        store, copy = tmp_path / f"{turns}.db", tmp_path / f"{turns}-compact.db"
        Ensemble(tasks=[Task("<the prompt>", name="read", agent=reader)], store=store).run()
        sql(store, "VACUUM INTO ?", str(copy))
        return copy.read_bytes(), "".join(data for (data,) in sql(store, "SELECT data FROM events"))

    (small, _), (large, text) = stored_after(100), stored_after(1000)

    assert len(large) < 10.5 * len(small)
    assert len(large) < 1000 * 1500
    messages = [f"<{what} {number}>" for number in range(999) for what in ("page", "text of page")]
    assert {text.count(message) for message in [*messages, "<the answer>"]} == {1}
    assert text.count("<the prompt>") == 2  # as the definition's template, and as it was filled in


def test_a_folder_is_refused_as_one_by_writers_and_readers(tmp_path):
    ensemble = Ensemble([Task("Do", handler=lambda: "done")], store=tmp_path)
    for use in ensemble.run, ensemble.runs.list:
        with pytest.raises(StoreError, match=r"is a folder\. Name a file in it"):
            use()
