"""One suite for every store."""

import signal
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice

import pytest
from stores.servers import new_database, sql
from support.processes import PATIENCE, Child, wait_until

from dalsegno import Decision, Ensemble, Review, ReviewClosedError, RunBusyError, Runs, StoreError, Task
from dalsegno.journal.codec import EventRow
from dalsegno.journal.events import FORMAT
from dalsegno.journal.store import Append, IndexRecord, PeriodLength

NOON = 1_800_000_000.123456


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.live)])
def location(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "runs.db")
    else:
        with new_database() as url:
            yield url


@pytest.fixture
def store(location):
    return Runs(location).store


def row(seq, data="{}"):
    return EventRow(seq, NOON + seq, 1, "note", data)


def add(store, run_id, after=0, *, data="{}", tags=(), counters=None, lapses_at=None):
    record = IndexRecord("{}", tags, counters or {}, lapses_at=lapses_at)
    return store.append(Append(run_id, after, [row(after + 1, data)], record))


def ids(entries):
    return [entry.run_id for entry in entries]


def reviewed(location):
    tasks = [
        Task("Draft {text}", name="draft", handler=lambda: "é\x00\ud800🎼"),
        Task("Send", name="send", handler=lambda: "sent", review=Review()),
    ]
    return Ensemble(tasks, store=location)


def test_a_new_store_is_empty(store):
    assert store.read("nothing") == ([], 0)
    assert [*store.scan(), *store.lapsing(), *store.totals(PeriodLength.EVER)] == []


def test_many_runs_learn_their_last_event_at_once(store):
    assert store.last("a").result() == 0
    assert all(add(store, run_id, after).result() for run_id, after in [("a", 0), ("b", 0), ("b", 1)])
    looks = [store.last(run_id) for run_id in ["a", "b", "none"] * 1_000]
    assert [look.result() for look in looks] == [1, 2, 0] * 1_000


def test_rows_come_back_exactly(store):
    data = "\"%s ? \\u0000 ' é🎼" + "x" * 3_000_000 + '"'
    assert add(store, "a", data=data).result()
    assert add(store, "a", 1).result()

    assert store.read("a") == ([row(1, data), row(2)], 2)
    assert store.read("a", after=1) == ([row(2)], 2)
    assert store.read("a", after=2**62) == ([], 2)


def test_an_append_that_is_out_of_date_is_refused_even_if_it_is_the_same(store):
    assert add(store, "a").result()

    assert [add(store, "a").result(), add(store, "a", 5).result(), add(store, "b", 1).result()] == [False] * 3
    assert (store.read("a"), store.read("b")) == (([row(1)], 1), ([], 0))


def count_up(location, name):
    store, mine = Runs(location).store, 0
    while mine < 20:
        mine += add(store, "shared", store.read("shared", 2**62)[1], data=name, counters={name: 1}).result()


def test_processes_that_start_on_a_new_store_together_lose_no_append(location):
    for child in [Child(count_up, location, name) for name in "abcdef"]:
        child.result()

    store = Runs(location).store
    rows, last = store.read("shared")
    assert last == 120
    assert sorted(each.data for each in rows) == sorted("abcdef" * 20)
    assert [amount for _, _, amount in store.totals(PeriodLength.EVER)] == [1]


def test_a_scan_finds_by_tags_in_either_order_across_pages(store):
    for n in range(130):
        add(store, f"run-{n}", tags=["all", *["even"] * (n % 2 == 0), *["third"] * (n % 3 == 0)]).result()

    assert ids(store.scan()) == [f"run-{n}" for n in reversed(range(130))]
    assert ids(store.scan("third", "even", oldest_first=True)) == [f"run-{n}" for n in range(0, 130, 6)]
    assert ids(islice(store.scan("all", past="run-100"), 2)) == ["run-99", "run-98"]


def test_a_prefix_is_literal_and_case_sensitive(store):
    for run_id in ("a%", "a_", "ab", "Ab", "a🎼"):
        add(store, run_id).result()

    assert ids(store.scan(prefix="a%")) == ["a%"]
    assert ids(store.scan(prefix="a")) == ["a🎼", "ab", "a_", "a%"]


def test_a_heading_replaces_the_one_before(store):
    add(store, "a", tags=["old"], counters={"old": 1, "n": 2}, lapses_at=NOON + 9).result()
    add(store, "b", counters={"n": 2**40}, lapses_at=NOON + 5).result()
    assert ids(store.lapsing()) == ["b", "a"]

    add(store, "a", 1, tags=["new"], counters={"n": 3}).result()

    assert (ids(store.scan("old")), ids(store.scan("new")), ids(store.lapsing())) == ([], ["a"], ["b"])
    assert store.totals(PeriodLength.HOUR, NOON) == [(PeriodLength.HOUR.floor(NOON), "n", 2**40 + 3)]


def test_a_delete_leaves_nothing_and_spares_a_run_that_has_moved(store):
    add(store, "a", tags=["t"], counters={"n": 1}).result()

    assert not store.delete({"a": 2})
    assert store.delete({"a": 1})
    assert (store.read("a"), ids(store.scan("t")), store.totals(PeriodLength.EVER)) == (([], 0), [], [])
    assert add(store, "a").result()


def stamp(location, new=None):
    """The store's format, as another program would read it or set it."""
    if location.startswith("postgres"):
        if new is not None:
            sql(location, f"UPDATE dalsegno.store SET format = {new}")
        return sql(location, "SELECT format FROM dalsegno.store")[0][0]
    with closing(sqlite3.connect(location)) as db:
        if new is not None:
            db.execute(f"PRAGMA user_version = {new}")
        return db.execute("PRAGMA user_version").fetchone()[0]


def test_an_older_store_is_stamped_with_its_first_new_event_and_not_before(store, location):
    add(store, "a").result()
    assert stamp(location) == FORMAT
    stamp(location, FORMAT - 1)

    assert store.read("a") == ([row(1)], 1)
    assert store.append(Append("a", 1, (), IndexRecord("{}", ["t"], {}))).result()
    assert not add(store, "a", 7).result()
    assert stamp(location) == FORMAT - 1

    assert add(store, "a", 1).result()
    assert (stamp(location), store.read("a")) == (FORMAT, ([row(1), row(2)], 2))


def test_a_process_that_is_connected_writes_nothing_once_the_store_is_newer(store, location):
    add(store, "a", tags=["t"]).result()
    stamp(location, FORMAT + 1)

    for write in (lambda: add(store, "a", 1).result(), lambda: store.delete({"a": 1}), store.reset_index):
        with pytest.raises(StoreError, match="newer dalsegno"):
            write()
    assert (stamp(location), store.read("a"), ids(store.scan("t"))) == (FORMAT + 1, ([row(1)], 1), ["a"])


def hold(location, note):
    store = Runs(location).store
    released, kept = store.hold(), store.hold()
    store.release(released)
    note.write_text(f"{released}\n{kept}\n")
    time.sleep(PATIENCE)


def test_an_owner_lives_until_it_is_released_or_its_process_dies(store, location, tmp_path):
    note = tmp_path / "owners"
    child = Child(hold, location, note)
    try:
        wait_until(lambda: note.exists() and note.read_text())
        released, kept = note.read_text().splitlines()
        wait_until(lambda: not store.is_alive(released))
        child.send(signal.SIGSTOP)
        assert store.is_alive(kept)
    finally:
        child.end()
    wait_until(lambda: not store.is_alive(kept))


def test_a_process_sees_its_own_release_at_once(store):
    owner = store.hold()
    assert store.is_alive(owner)
    store.release(owner)
    assert not store.is_alive(owner)


def test_a_run_parks_is_answered_and_completes(location):
    ensemble = reviewed(location)
    parked = ensemble.run({"text": "x"}, labels={"team": "a\x00b"})
    runs = Runs(location)
    assert [run.run_id for run in runs.list(status="waiting", labels={"team": "a\x00b"})] == [parked.run_id]

    runs.decide(runs.pending()[0].id, Decision.approve())
    output = ensemble.resume(runs.find(parked.run_id[:5]))

    assert (output.raw, output["draft"].raw) == ("sent", parked["draft"].raw)
    assert runs.stats().by_exit_reason == {"completed": 1}
    assert runs.prune(0) == [parked.run_id]


def test_of_many_decisions_one_counts(location):
    request = reviewed(location).run({"text": "x"}).pending_reviews[0]
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(Runs(location).decide, request.id, Decision.approve()) for _ in range(8)]

    assert sum(each.exception() is None for each in tries) == 1
    assert sum(isinstance(each.exception(), ReviewClosedError) for each in tries) == 7


def stuck(location, seconds):
    return Ensemble([Task("Wait", name="wait", handler=lambda: time.sleep(seconds))], store=location)


def run_stuck(location):
    stuck(location, PATIENCE).run(run_id="r")


def test_a_resume_is_refused_while_the_owner_lives_and_not_after(location):
    runs, child = Runs(location), Child(run_stuck, location)
    try:
        wait_until(lambda: runs.list() and runs.events("r")[-1].type == "call_started")
        with pytest.raises(RunBusyError, match=str(child.pid)):
            stuck(location, 0).resume("r", retry_unknown=True)
    finally:
        child.end()

    wait_until(lambda: runs.get("r").status == "interrupted")
    assert stuck(location, 0).resume("r", retry_unknown=True).is_complete


def test_the_index_is_rebuilt_from_the_events(location):
    ensemble = reviewed(location)
    for _ in range(3):
        ensemble.run({"text": "x"})
    runs = Runs(location)
    runs.cancel(runs.list()[0].run_id)
    before = runs.list(), runs.stats(), runs.pending()

    runs.reindex()

    assert (runs.list(), runs.stats(), runs.pending()) == before


def test_a_file_lives_for_as_long_as_a_run_uses_it_while_others_come_and_go(store):
    content = bytes(range(256)) * 100

    def use_and_delete(worker):
        for n in range(10):
            assert store.append(Append(f"{worker}-{n}", 0, [row(1)], None, {"a" * 64: content})).result()
            assert store.read_file("a" * 64) == content
            assert store.delete({f"{worker}-{n}": 1})

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use_and_delete, range(4)))
    with pytest.raises(StoreError, match="no longer in"):
        store.read_file("a" * 64)


def test_a_refused_append_stores_no_file(store):
    assert not store.append(Append("a", 5, [row(6)], None, {"a" * 64: b"x"})).result()
    with pytest.raises(StoreError, match="no longer in"):
        store.read_file("a" * 64)


def test_runs_are_deleted_together_or_not_at_all(store):
    assert all(add(store, run_id).result() for run_id in "abc")
    assert not store.delete({"a": 1, "b": 2})
    assert not store.delete({"a": 1, "b": 1}, unless_exists="c")
    assert ids(store.scan()) == ["c", "b", "a"]
    assert store.delete({"a": 1, "b": 1}, unless_exists="d")
    assert ids(store.scan()) == ["c"]
