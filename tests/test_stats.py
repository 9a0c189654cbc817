"""Counts and lists come from an index, which must always agree with the journals."""

import json
import sqlite3
import subprocess
import sys
from collections import Counter
from contextlib import closing, suppress
from datetime import timedelta
from pathlib import Path

import pytest
from support.pipelines import agent, raising, solo

from dalsegno import (
    Agent,
    Decision,
    Ensemble,
    Failure,
    Review,
    Runs,
    StoreError,
    Task,
    TaskExecutionError,
    ValidationError,
    tool,
)
from dalsegno.models import Reply
from dalsegno.outputs import Usage
from dalsegno.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("clock")

HOUR, DAY = 3600, 86400
QUOTA = Failure("quota", "Spent.")


def writer(*steps, fallback=(), tools=(), name="notes", **options):
    agent = Agent(
        role="Writer",
        model=ScriptedModel(*steps, name="first"),
        fallback_models=[ScriptedModel(*fallback, name="second")] if fallback else [],
        tools=list(tools),
    )
    return Ensemble(name=name, tasks=[Task("Write.", name="write", agent=agent, **options)])


def play(ensemble, run_id, **options):
    with suppress(TaskExecutionError):
        ensemble.run({}, run_id=run_id, **options)


def send() -> str:
    raise TimeoutError("No answer.")


@pytest.fixture
def runs(clock):
    """One run in each state that a person can bring about."""
    play(writer("Done."), "plain", labels={"team": "red"})
    play(writer(QUOTA, fallback=["Done."]), "degraded", labels={"team": "blue"})
    play(writer(QUOTA), "failed", labels={"team": "red"})
    play(writer("Draft.", review=Review()), "patient")
    play(writer("Draft.", review=Review(timeout=2 * HOUR)), "later")
    play(writer("Draft.", review=Review(timeout=HOUR)), "sooner")
    play(Ensemble(name="mail", tasks=[Task("Send.", name="send", handler=send)]), "unknown")
    play(writer("Draft.", review=Review()), "answered")
    door = Runs()
    door.decide(door.get("answered").pending_reviews[0].id, Decision.approve())
    return door


def ids(found):
    return [run.run_id for run in found]


def assert_agrees_with_journals(runs):
    stats, listed = runs.stats(), runs.list()
    outputs = [runs.get(run.run_id) for run in listed]
    assert stats.runs == len(outputs)
    assert stats.by_status == Counter(run.status for run in outputs)
    assert stats.by_exit_reason == Counter(run.exit_reason for run in outputs if run.exit_reason)
    assert stats.degraded == sum(run.degraded for run in outputs)
    assert stats.needs_human_review == sum(run.needs_human_review for run in outputs)
    assert stats.usage.to_dict() == pytest.approx(sum((run.usage for run in outputs), Usage()).to_dict())
    assert sum(f.recovered + f.unrecovered for f in stats.failures) == sum(len(r.failures) for r in outputs)
    for summary, output in zip(listed, outputs, strict=True):
        assert {**summary.to_dict(), **output.to_dict()} == {**output.to_dict(), **summary.to_dict()}
        assert summary in runs.list(status=output.status, exit_reason=output.exit_reason)


def test_an_absent_store_counts_nothing_and_is_not_made():
    runs = Runs()
    runs.reindex()
    assert (runs.stats().runs, runs.stats().usage, runs.pending()) == (0, Usage(), [])
    assert not Path(runs.store.location).exists()


def test_runs_are_counted_by_how_they_stand(runs):
    stats = runs.stats()
    assert stats.by_status == {"finished": 4, "waiting": 4}
    assert stats.by_exit_reason == {"completed": 2, "error": 2}
    assert stats.by_need == {"review": 3, "settling": 1, "attention": 1, "worker": 1}
    assert (stats.degraded, stats.needs_human_review) == (1, 2)
    assert_agrees_with_journals(runs)


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        ({"status": "waiting"}, ["answered", "sooner", "later", "patient"]),
        ({"exit_reason": "error"}, ["unknown", "failed"]),
        ({"exit_reason": "error", "labels": {"team": "red"}}, ["failed"]),
        ({"labels": {"team": "red", "other": "x"}}, []),
        ({"pipeline": "mail"}, ["unknown"]),
        ({"degraded": True}, ["degraded"]),
        ({"need": "worker"}, ["answered"]),
        ({"status": "waiting", "before": "sooner", "limit": 1}, ["later"]),
        ({"before": "no-such-run"}, []),
    ],
)
def test_filters(runs, filters, expected):
    assert ids(runs.list(**filters)) == expected


@pytest.mark.parametrize("filters", [{"need": "luck"}, {"before": ""}, {"limit": 0}])
def test_bad_filters_are_refused(filters):
    with pytest.raises(ValidationError):
        Runs().list(**filters)


def test_pages_neither_skip_nor_repeat_while_runs_arrive():
    ensemble = Ensemble(tasks=[Task("Count.", name="count", handler=lambda: 1)], store=":memory:")
    for n in range(120):
        play(ensemble, f"run-{n}")
    seen = ids(ensemble.runs.list(status="finished", limit=55))
    while page := ensemble.runs.list(status="finished", before=seen[-1], limit=55):
        seen += ids(page)
        play(ensemble, f"new-{len(seen)}")
    assert seen == [f"run-{n}" for n in reversed(range(120))]


def test_reviews_come_soonest_deadline_first(runs):
    assert ids(runs.pending()) == ["sooner", "later", "patient"]
    assert ids(runs.pending(limit=1)) == ["sooner"]


@pytest.mark.parametrize("first_look", [Runs.stats, Runs.pending, Runs.list])
def test_an_expiry_shows_at_once_and_adds_no_event(runs, clock, first_look):
    events = runs.events("sooner")
    clock.advance(HOUR)
    first_look(runs)
    assert ids(runs.list(exit_reason="timeout")) == ["sooner"]
    assert ids(runs.pending()) == ["later", "patient"]
    assert runs.events("sooner") == events
    assert_agrees_with_journals(runs)


def test_a_dead_owner_shows_at_once():
    task = "d.Task('Go.', name='go', handler=lambda: os._exit(9))"
    dying = f"import os, dalsegno as d; d.Ensemble(tasks=[{task}]).run({{}})"
    assert subprocess.run([sys.executable, "-c", dying]).returncode == 9
    assert [run.status for run in Runs().list()] == ["interrupted"]
    assert Runs().stats().by_need == {"settling": 1}
    Runs().settle(Runs().list()[0].run_id, retry=True)
    assert Runs().stats().by_need == {"resume": 1}
    assert_agrees_with_journals(Runs())


def test_settling_a_call_in_order_to_roll_back_queues_nothing():
    charge = tool(idempotent=True, undo=lambda result: None)(send)
    play(Ensemble(tasks=[Task("Charge.", name="charge", handler=charge)]), "order")
    Runs().settle("order", done=True)
    assert Runs().stats().by_need == {"attention": 1}


@pytest.mark.parametrize(("run_id", "exit_reason"), [("failed", "error"), ("sooner", "timeout")])
def test_a_cancel_dismisses_an_escalation_and_keeps_the_ending(runs, clock, run_id, exit_reason):
    clock.advance(HOUR)
    before, after = runs.get(run_id), runs.cancel(run_id, by="ops")
    assert (before.needs_human_review, after.needs_human_review) == (True, False)
    assert (after.exit_reason, after.cause, after.usage) == (exit_reason, before.cause, before.usage)
    assert {*ids(runs.list(need="attention"))} == {"failed", "sooner"} - {run_id}
    assert runs.events(run_id)[-1].data == {"by": "ops"}
    assert run_id not in runs.prune(0)
    assert_agrees_with_journals(runs)


def test_a_dismissed_run_resumes_and_can_be_escalated_again(runs):
    runs.cancel("failed")
    play(writer(QUOTA), "failed")
    assert ids(runs.list(need="attention")) == ["failed"]
    runs.cancel("failed")
    assert writer("Done.").resume("failed").is_complete


def test_a_cancel_adds_nothing_to_an_unknown_outcome_or_to_a_run_that_needs_nobody(runs):
    runs.cancel("failed")
    for run_id in "unknown", "plain", "failed":
        before = runs.events(run_id)
        assert runs.cancel(run_id).needs_human_review == (run_id == "unknown")
        assert runs.events(run_id) == before


def test_a_live_run_is_counted_as_running():
    output = Ensemble(tasks=[Task("Look.", name="look", handler=lambda: Runs().stats().by_status)]).run({})
    assert output.parsed == {"running": 1}


def test_counts_follow_a_resume_a_delete_and_a_prune(runs, clock):
    writer("Done.").resume("failed")
    assert runs.stats().by_exit_reason == {"completed": 3, "error": 1}
    assert_agrees_with_journals(runs)
    runs.delete("unknown")
    runs.cancel("patient")
    assert_agrees_with_journals(runs)
    clock.advance(DAY)
    assert sorted(runs.prune(HOUR)) == ["degraded", "failed", "plain"]
    assert_agrees_with_journals(runs)
    runs.prune(HOUR, resumable=True)
    assert runs.stats(7 * DAY) == Runs(":memory:").stats(7 * DAY)


def test_periods_count_runs_as_the_totals_do(runs, clock):
    clock.advance(2 * HOUR)
    play(writer("Done."), "newest")
    assert [period.runs for period in runs.stats(timedelta(hours=4)).periods] == [
        {},
        {"completed": 2, "error": 2, "timeout": 2, "unfinished": 2},
        {},
        {"completed": 1},
    ]
    assert [period.degraded for period in runs.stats(4 * HOUR).periods] == [0, 1, 0, 0]
    assert runs.stats(HOUR).runs == 1
    month = runs.stats(timedelta(days=30))
    assert (len(month.periods), month.runs) == (30, 9)


def test_an_unknown_cost_stays_unknown_until_its_run_is_gone(runs):
    known = runs.stats().usage
    play(writer(Reply("Done.", usage=Usage(1, 5, 5, None))), "unpriced")
    assert (runs.stats().usage.cost, runs.stats().known_usage.cost) == (None, known.cost)
    runs.delete("unpriced")
    assert runs.stats().usage == known


@pytest.mark.parametrize(
    "harm", ["DELETE FROM runs", "UPDATE totals SET amount = 7", "UPDATE runs SET summary = '?', last = 1"]
)
def test_the_index_is_rebuilt_from_the_events_alone(runs, clock, harm):
    def everything():
        waiting = sorted(ids(runs.list(status="waiting")))
        return runs.stats(), runs.stats(DAY), {r.run_id: r for r in runs.list()}, waiting, runs.pending()

    clock.advance(HOUR)
    before = everything()
    with closing(sqlite3.connect(runs.store.location)) as db, db:
        db.execute(harm)
    runs.reindex()
    assert everything() == before


def test_a_damaged_index_entry_is_listed_and_says_how_to_mend_it(runs):
    before = runs.list()
    with closing(sqlite3.connect(runs.store.location)) as db, db:
        db.execute("UPDATE runs SET summary = '{', tags = '['")
    assert runs.list() == before
    with pytest.raises(StoreError, match="dalsegno reindex"):
        runs.delete("plain")


def test_a_damaged_run_hides_no_other(runs):
    with closing(sqlite3.connect(runs.store.location)) as db, db:
        db.execute("UPDATE events SET data = '{' WHERE run_id = 'plain' AND seq = 2")
    runs.reindex()
    assert "damaged" in runs.list()[-1].cause
    assert runs.stats().runs == 7
    runs.delete("plain")
    assert_agrees_with_journals(runs)


def test_failures_are_counted_by_source_and_by_whether_their_task_got_past_them(runs):
    busy = Failure("overloaded", "Busy.")
    first, second = writer(busy, "Done.").tasks[0], Task("Send.", name="send", handler=send)
    play(Ensemble(tasks=[first, second]), "late")
    assert [(f.kind, f.origin, f.source, f.unrecovered, f.recovered) for f in runs.stats().failures] == [
        ("outcome_unknown", "tool", "send", 2, 0),
        ("quota", "model", "first", 1, 1),
        ("overloaded", "model", "first", 0, 1),
    ]


@pytest.mark.parametrize(("tries", "counts"), [(1, (1, 0)), (2, (0, 1))])
def test_a_tools_failure_is_unrecovered_until_it_is_made_good(tries, counts):
    pay, _ = raising(Failure("auth", "No token."), idempotent=True)
    solo(agent(*[call("flaky")] * tries, "I did what I could.", tools=[pay])).run()
    assert [(f.kind, f.unrecovered, f.recovered) for f in Runs().stats().failures] == [("auth", *counts)]


def test_the_command_prints_the_counts(runs):
    def command(*words):
        return subprocess.run([sys.executable, "-m", "dalsegno", *words], capture_output=True, text=True)

    assert command("reindex").stdout == "Indexed 8 runs.\n"
    assert json.loads(command("stats", "--json").stdout)["by_exit_reason"]["error"] == 2
    assert "quota 1 1 model first" in " ".join(command("stats").stdout.split())
    assert command("stats", "--last", "soon").returncode == 2
