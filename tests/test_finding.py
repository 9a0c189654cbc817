"""One set of filters finds runs, counts them, and resumes or dismisses all that match."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import pytest
from stores.servers import new_database, sql
from support.processes import PATIENCE

from dalsegno import (
    Agent,
    Budget,
    Chat,
    Decision,
    Ensemble,
    Failure,
    Review,
    Runs,
    Task,
    TaskExecutionError,
    ValidationError,
    tool,
)
from dalsegno.formatting import dollars
from dalsegno.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("clock")

HOUR, DAY = 3600, 86400
BAD_KEY, BUSY = Failure("auth", "Bad key."), Failure("overloaded", "Busy.")
FIXTURES = Path(__file__).parent / "durability" / "fixtures"
INDEX_TABLES = ("facts", "failures", "failure_totals", "tags", "totals")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.live)])
def runs(request, tmp_path, monkeypatch):
    """The default store."""
    if request.param == "sqlite":
        monkeypatch.setenv("DALSEGNO_STORE", str(tmp_path / "runs.db"))
        yield Runs()
    else:
        with new_database() as url:
            monkeypatch.setenv("DALSEGNO_STORE", url)
            yield Runs()


def writer(*steps, name="notes", tools=(), spare=(), budget=None, then=(), **task):
    agent = Agent(
        "Writer",
        model=ScriptedModel(*steps, name="main"),
        fallback_models=[ScriptedModel(*spare, name="spare")] if spare else [],
        tools=list(tools),
    )
    return Ensemble([Task("Write.", name="write", agent=agent, **task), *then], name=name, budget=budget)


def play(ensemble, run_id, inputs=None, **options):
    with suppress(TaskExecutionError):
        ensemble.run(inputs or {}, run_id=run_id, **options)


def ids(found):
    return [run.run_id for run in found]


def failures(stats):
    return {(f.kind, f.origin, f.source): (f.unrecovered, f.recovered) for f in stats.failures}


def rows(runs, statement):
    if runs.store.location.startswith("postgres"):
        return sql(os.environ["DALSEGNO_STORE"], statement.replace("FROM ", "FROM dalsegno."))
    with closing(sqlite3.connect(runs.store.location)) as db, db:
        return db.execute(statement).fetchall()


def command(*words):
    return subprocess.run([sys.executable, "-m", "dalsegno", *words], capture_output=True, text=True)


def test_a_search_finds_any_part_in_any_case_and_script(runs):
    inputs = {
        "who": "Jürgen Straße",
        "city": "ΟΔΥΣΣΕΥΣ İzmir Москва 서울",
        "order": {"items": [4711, "50%_off!"]},
    }
    play(writer("Done."), "Ticket-77", inputs | {"body": "haystack " * 100}, labels={"team": "Red\x00\ud800"})
    play(writer("Done."), "other", {"who": "50 a off"})
    parts = "KET-7|ju\u0308rGEN  strasse|οδυσσευς|izmir|МОСК|서울|4711|0%_off!|%|TEAM=red|ＲＥＤ\x00"
    for part in parts.split("|"):
        assert (ids(runs.list(search=part)), runs.stats(search=part).runs) == (["Ticket-77"], 1), part
    for part in "haystack", "who", "77 team", "5_", "'; --":
        assert runs.list(search=part) == [], part


def test_a_search_neither_matches_nor_stores_a_secret(runs, monkeypatch):
    @tool(idempotent=True)
    def log_in(password: str) -> str:
        return "In."

    monkeypatch.setenv("BANK_TOKEN", "from-the-env")
    inputs = {"password": "by-its-name", "note": "see by-its-name from-the-env in-the-deps learnt-later here"}
    ensemble = writer(call("log_in", password="learnt-later"), "Draft.", tools=[log_in], review=Review())
    play(ensemble, "r", inputs, labels={"api_key": "in-a-label"}, deps={"token": "in-the-deps"})
    monkeypatch.delenv("BANK_TOKEN")
    runs.decide(runs.pending()[0].id, Decision.approve())  # by a process that knows fewer secrets

    stored = str([rows(runs, f"SELECT * FROM {table}") for table in INDEX_TABLES])
    for secret in "by-its-name", "from-the-env", "in-the-deps", "learnt-later", "in-a-label", "redacted":
        assert (runs.list(search=secret[:7]), secret in stored) == ([], False), secret
    assert ids(runs.list(search="here")) == ["r"]
    runs.reindex()
    assert runs.list(search="learnt") == runs.list(search="by-its") == []


@pytest.mark.parametrize("guardrail", [lambda ctx: "No.", lambda ctx: 1 / 0])
def test_inputs_that_a_guardrail_did_not_pass_are_not_searched(runs, guardrail):
    play(writer(input_guardrails=[guardrail]), "r", {"word": "swordfish"})
    assert runs.list(search="swordfish") == []


def test_each_filter_has_its_runs_counts_and_cost(runs, clock):
    play(writer(BAD_KEY), "old", labels={"batch": "may"})
    clock.advance(3 * HOUR)
    play(writer(BAD_KEY, spare=["Done."]), "covered", labels={"batch": "may", "team": "red"})
    play(writer(BUSY, "Done.", name="mail"), "retried", labels={"batch": "june"})
    an_hour_ago = datetime.fromtimestamp(clock.now() - HOUR, UTC)
    for filters, expected in [
        ({"batch": "may"}, ["covered", "old"]),
        ({"batch": "may", "labels": {"batch": "june"}}, []),
        ({"pipeline": "mail"}, ["retried"]),
        ({"since": "2h"}, ["retried", "covered"]),
        ({"since": HOUR, "kind": "auth"}, ["covered"]),
        ({"kind": "auth", "recovered": False}, ["old"]),
        ({"source": "main", "search": "RE"}, ["retried", "covered"]),
        ({"source": "spare"}, []),
        ({"started_before": an_hour_ago}, ["old"]),
        ({"degraded": True}, ["covered"]),
    ]:
        listed, stats = runs.list(**filters), runs.stats(**filters)
        assert (ids(listed), stats.runs) == (expected, len(expected)), filters
        assert stats.usage.cost == pytest.approx(sum(run.usage.cost for run in listed))
    assert runs.list(degraded=True)[0].degraded_by == "write: a fallback stood in (auth)"


@pytest.mark.parametrize(
    "filters", [{"kind": "luck"}, {"since": "soon"}, {"since": -1}, {"search": " "}, {"search": "x" * 501}]
)
def test_a_bad_filter_is_refused(filters):
    for ask in Runs().list, Runs().stats, Runs().resumable:
        with pytest.raises(ValidationError, match=next(iter(filters))):
            ask(**filters)


def test_a_misspelt_filter_does_not_select_everything():
    with pytest.raises(TypeError, match="no filter 'knid'"):
        writer().resume_all(knid="auth")


def test_an_old_runs_failure_counts_when_it_happens(runs, clock):
    play(writer(BAD_KEY), "old")
    first = clock.now()
    clock.advance(3 * DAY)
    play(writer(BAD_KEY), "old")
    for recent in runs.stats(HOUR), runs.stats(DAY), runs.stats(since="1h"):
        [failure] = recent.failures
        assert (failure.unrecovered, failure.first_at) == (1, failure.last_at)
    [ever] = runs.stats().failures
    assert (ever.first_at.timestamp(), ever.last_at.timestamp()) == pytest.approx((first, clock.now()), abs=1)
    assert ids(runs.list(since="1h")) == ["old"]


def test_a_running_runs_failure_counts_until_it_gets_past_it(runs):
    seen = []

    def look(*_):
        stats = runs.stats()
        seen.append((stats.retrying, failures(stats), ids(runs.list(retrying=True, source="main"))))
        return "Done."

    play(writer(BUSY, look, then=[Task("Look.", name="look", handler=lambda: look())]), "r")
    busy = "overloaded", "model", "main"
    assert seen == [({"main": 1}, {busy: (1, 0)}, ["r"]), ({}, {busy: (0, 1)}, [])]


def test_a_run_that_never_pauses_is_counted_all_the_same(runs, monkeypatch):
    """It commits again between each reader's look at its journal and that reader's write."""
    at_work, go_on = threading.Semaphore(0), threading.Semaphore(0)

    @tool(idempotent=True)
    def step(n: int) -> str:
        at_work.release()
        assert go_on.acquire(timeout=PATIENCE)
        return "Stepped."

    ensemble = writer(BUSY, call("step", n=1), call("step", n=2), "Done.", tools=[step])
    (running := threading.Thread(target=play, args=(ensemble, "r"))).start()
    assert at_work.acquire(timeout=PATIENCE)
    append = runs.store.append

    def overtaken(change):
        if change.refreshes:
            go_on.release()
            assert at_work.acquire(timeout=PATIENCE)
        return append(change)

    monkeypatch.setattr(runs.store, "append", overtaken)
    try:
        assert failures(runs.stats()) == {("overloaded", "model", "main"): (0, 1)}
    finally:
        go_on.release(2)
        running.join()


def test_each_failure_has_its_own_source_and_outcome(runs):
    @tool
    def pay() -> str:
        raise TimeoutError("No answer.")

    @tool(idempotent=True)
    def look() -> str:
        return "Seen."

    play(writer(Failure("rate_limit", "Slow."), call("pay"), tools=[pay]), "tool")
    play(writer(call("look"), tools=[look], budget=Budget(max_model_calls=1)), "budget")
    assert failures(runs.stats()) == {
        ("rate_limit", "model", "main"): (0, 1),
        ("outcome_unknown", "tool", "pay"): (1, 0),
        ("budget", "task", "write"): (1, 0),
    }
    assert (runs.list(kind="quota"), ids(runs.list(kind="budget"))) == ([], ["budget"])


@pytest.mark.parametrize(
    ("cost", "text"),
    [
        (0, "$0.00"),
        (0.000016, "$0.000016"),
        (3e-9, "$0.0000000030"),
        (0.002, "$0.0020"),
        (1234.5, "$1,234.50"),
    ],
)
def test_a_cost_is_never_rounded_to_nothing(cost, text):
    assert dollars(cost) == text


@pytest.mark.parametrize("number", [1, 2])
def test_an_older_index_is_brought_up_to_date_by_its_first_reader(runs, number):
    folder, is_postgres = FIXTURES / f"format-{number}", runs.store.location.startswith("postgres")
    if is_postgres:
        sql(os.environ["DALSEGNO_STORE"], (folder / "postgres.sql").read_text())
    else:
        shutil.copyfile(folder / "sqlite.db", runs.store.location)
    events = rows(runs, "SELECT * FROM events ORDER BY 1, 2")

    assert ids(runs.list(search="TWICE-UN")) == ["shipped-twice-unfinished"]
    outputs = [runs.get(run.run_id) for run in runs.list()]
    assert runs.stats().runs == runs.stats(started_after="5000w").runs == len(outputs)
    assert sum(map(sum, failures(runs.stats()).values())) == sum(len(run.failures) for run in outputs) > 0
    assert rows(runs, "SELECT * FROM events ORDER BY 1, 2") == events
    assert rows(runs, "SELECT format FROM store" if is_postgres else "PRAGMA user_version") == [(number,)]


def test_what_an_older_release_changes_after_that_is_taken_in():
    """It knows nothing of the new tables, so it leaves them as they are when it rewrites or deletes a run."""
    for run_id in "rewritten", "deleted":
        play(writer(BAD_KEY), run_id)
    runs = Runs()
    for statement in (
        "PRAGMA user_version = 1",
        "UPDATE runs SET summary = '{}'",
        "UPDATE facts SET words = ''",
        "DELETE FROM runs WHERE run_id = 'deleted'",
    ):
        rows(runs, statement)
    assert ids(runs.list(search="e")) == ["rewritten"]
    assert failures(runs.stats()) == {("auth", "model", "main"): (1, 0)}


# Many at once


@pytest.fixture
def stuck(runs, clock):
    """Three runs that failed on one key, and one of each sort that a bulk resume has to leave."""
    pay = tool(lambda: (_ for _ in ()).throw(TimeoutError("No answer.")), name="pay")
    for n in range(3):
        play(writer(BAD_KEY), f"key-{n}")
    play(writer(BAD_KEY, name="mail"), "other-pipeline")
    play(writer("Done."), "complete")
    play(writer(call("pay"), tools=[pay]), "unknown")
    play(writer(BUSY, budget=Budget(max_model_calls=1)), "over-budget")
    for run_id, timeout in ("parked", None), ("expired", 60), ("stopped", None):
        play(writer("Draft.", review=Review(timeout=timeout)), run_id)
    runs.cancel("stopped")
    play(undone := writer(BAD_KEY), "rolled-back")
    undone.rollback("rolled-back")
    clock.advance(60)
    return runs


def test_resume_all_takes_only_what_has_ended_and_needs_no_decision(stuck):
    fixed, before = writer(*["Done."] * 3), {run.run_id: stuck.events(run.run_id) for run in stuck.list()}
    selection = fixed.resumable()
    assert (sum(selection.left_out.values()), len(selection.left_out), selection.has_bad_key) == (5, 5, True)

    outputs = fixed.resume_all()
    assert [(run.run_id, run.is_complete) for run in outputs] == [(f"key-{n}", True) for n in range(3)]
    assert [run_id for run_id in sorted(before) if stuck.events(run_id) != before[run_id]] == ids(outputs)
    assert [*stuck.resumable(exit_reason="user_exit_early").runs] == ["stopped"]
    assert [*stuck.resumable(kind="budget").runs] == ["over-budget"]


def test_a_closed_turn_is_not_resumed(runs):
    chat = Chat(Agent("Helper", model=ScriptedModel(BAD_KEY, BAD_KEY)))
    for text in "Hello?", "Anybody?":
        with suppress(TaskExecutionError):
            chat.send("thread", text)
    selection = runs.resumable()
    assert [*selection.runs] == ids(runs.list(limit=1))
    assert selection.left_out == {"closed by a later message of their chat": 1}


@pytest.mark.parametrize(
    "act",
    [Runs.request_resume_all, Runs.dismiss_all, lambda _, chosen: ids(writer("Done.").resume_all(chosen))],
)
def test_a_run_that_has_changed_or_arrived_since_the_count_is_left_alone(stuck, act):
    selection = stuck.resumable(pipeline="notes", kind="auth")
    stuck.cancel("key-0")
    stuck.delete("key-1")
    play(writer(BAD_KEY), "key-3")
    assert (act(stuck, selection), act(stuck, selection)) == (["key-2"], [])


def test_dismiss_all_leaves_an_unknown_outcome(stuck):
    assert stuck.dismiss_all(stuck.escalated(pipeline="notes"), by="ops") == [
        "key-0",
        "key-1",
        "key-2",
        "expired",
    ]
    assert stuck.stats().by_need == {"attention": 1, "settling": 1, "review": 1}


def test_a_run_that_refuses_to_resume_does_not_hold_up_the_others(runs):
    play(
        writer(
            "Done.", then=[Task("Fail.", name="gone", handler=tool(lambda: 1 / 0, name="f", idempotent=True))]
        ),
        "changed",
    )
    play(writer(BAD_KEY), "plain")
    changed = Ensemble(
        [Task("Write anew.", name="write", agent=writer("Done.").tasks[0].agent)], name="notes"
    )
    refused, resumed = changed.resume_all()
    assert (refused.is_complete, resumed.is_complete) == (False, True)
    assert refused.cause != runs.get("changed").cause


FIXED = """
from dalsegno import Agent, Ensemble, Task
from dalsegno.testing import ScriptedModel

agent = Agent("Writer", model=ScriptedModel(respond=lambda _: "Done.", name="main"))
ensemble = Ensemble([Task("Write.", name="write", agent=agent)], name="notes")
"""


def test_the_commands_find_count_resume_and_dismiss(tmp_path):
    (target := tmp_path / "fixed.py").write_text(FIXED)
    for n in range(3):
        play(writer(BAD_KEY), f"key-{n}", {"n": f"Nº{n}"}, labels={"batch": "may" if n else "june"})
    play(writer(BAD_KEY, spare=["Done."]), "covered", labels={"batch": "may"})

    listed = command("runs", "--batch", "may", "--kind", "auth").stdout
    assert "batch=may  Degraded at write: a fallback stood in (auth)" in listed
    assert "3 runs · 4 model calls" in listed
    assert "1 of 3 runs completed, 2 ended otherwise, 0 unfinished" in listed
    resumed = command("resume", str(target), "--all", "--label", "batch=may", "--json")
    assert (resumed.returncode, [run["run_id"] for run in json.loads(resumed.stdout)]) == (
        0,
        ["key-1", "key-2"],
    )
    assert resumed.stderr.startswith("Resuming 2 runs.\nA key was refused")
    assert command("dismiss", "--all", "--search", "nº0").stdout == "key-0\n"
    assert Runs().stats().by_need == {}
    assert command("resume", str(target), "--all", "--retry-unknown").returncode == 2
    assert command("resume", str(target), "key-0", "--kind", "auth").returncode == 2


def test_a_call_that_is_settled_as_done_counts_as_recovered_at_once(runs):
    def charge(ctx):
        raise TimeoutError

    play(Ensemble([Task("Charge", handler=charge)]), "r")
    runs.settle("r", done=True)
    assert [(each.recovered, each.unrecovered) for each in runs.stats().failures] == [(1, 0)]
