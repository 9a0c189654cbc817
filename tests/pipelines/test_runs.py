"""The operator's door."""

from datetime import timedelta
from pathlib import Path

from support.pipelines import agent, fails, raising, solo

from dalsegno import Failure, Review, RunBusyError, RunMismatchError, RunNotFoundError, Runs, ValidationError


def one_of_each():
    solo(agent("ok")).run(run_id="done", labels={"team": "a", "env": "test"})
    fails(Exception, solo(agent(Failure("quota", "Spent."))).run, run_id="failed", labels={"team": "a"})
    solo(agent("ok"), review=Review()).run(run_id="parked")
    fails(KeyboardInterrupt, solo(raising(KeyboardInterrupt(), idempotent=True)[0]).run, run_id="dead")


def ids(runs):
    return [run.run_id for run in runs]


def test_runs_are_listed_newest_first_and_filtered():
    one_of_each()
    runs = Runs()
    assert ids(runs.list()) == ["dead", "parked", "failed", "done"]
    assert ids(runs.list(limit=1)) == ids(runs.list(status="interrupted")) == ["dead"]
    assert ids(runs.list(status="waiting")) == ["parked"]
    assert ids(runs.list(status="finished")) == ids(runs.list(labels={"team": "a"})) == ["failed", "done"]
    assert ids(runs.list(exit_reason="completed")) == ["done"]
    assert "one of: running" in str(fails(ValidationError, runs.list, status="stuck"))


def test_a_live_run_is_running_and_can_be_neither_resumed_settled_nor_deleted():
    def look():
        runs = Runs()
        fails(RunBusyError, ensemble.resume, "r")
        fails(RunBusyError, runs.settle, "r", retry=True)
        fails(RunBusyError, runs.delete, "r")
        assert runs.prune(0, resumable=True) == []
        return [runs.get("r").status, runs.get("r").unsettled_calls]

    ensemble = solo(look)
    assert ensemble.run(run_id="r").parsed == ["running", []]


def test_a_prefix_finds_a_run_if_it_is_unique():
    one_of_each()
    assert Runs().find("p") == "parked"
    fails(ValidationError, Runs().find, "d")
    fails(RunNotFoundError, Runs().find, "%")


def test_looking_at_a_store_that_does_not_exist_leaves_no_trace():
    assert Runs().list() == Runs().pending() == []
    fails(RunNotFoundError, Runs().get, "r")
    assert not Path(Runs().store.location).parent.exists()


def test_prune_keeps_what_is_young_or_could_still_go_on(clock):
    one_of_each()
    clock.advance(timedelta(days=31))
    solo(agent("ok")).run(run_id="young")
    month = timedelta(days=30)
    assert Runs().prune(month, dry_run=True) == Runs().prune(month) == ["done"]
    assert sorted(Runs().prune(month, resumable=True)) == ["dead", "failed", "parked"]
    Runs().delete("young")
    assert Runs().list() == []


def test_a_run_that_has_ended_is_not_cancelled_and_a_completed_one_not_asked_to_resume():
    one_of_each()
    assert [Runs().cancel(run_id).exit_reason for run_id in ("done", "failed")] == ["completed", "error"]
    fails(RunMismatchError, Runs().request_resume, "done")
    Runs().request_resume("failed")
    assert Runs().get("failed").status == "waiting"
