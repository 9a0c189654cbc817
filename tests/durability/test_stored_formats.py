"""Every store that a release has written must still open and resume. See fixtures/write_store.py."""

import shutil
from pathlib import Path

import pytest
from trip_pipeline import RECEIPTS, UNBROKEN, approve, results, trip

from dalsegno import Decision, OutcomeUnknownError, RunMismatchError
from dalsegno.journal.facts import FORMAT

FIXTURES = Path(__file__).with_name("fixtures")

STATES = {  # status, exit reason, finished tasks
    "completed": ("finished", "completed", ["flight", "hotel", "pay", "summary"]),
    "failed": ("finished", "error", ["flight", "hotel", "pay"]),
    "parked": ("waiting", None, ["flight", "hotel"]),
    "stopped": ("finished", "user_exit_early", []),
    "interrupted": ("interrupted", None, ["flight"]),
    "unsettled": ("interrupted", None, ["flight", "hotel"]),
    "submitted": ("waiting", None, []),
    "rolled-back": ("finished", "user_exit_early", ["flight", "hotel", "pay", "summary"]),
}
FLIGHT = ["Booker-1", "search", "Booker-2", "book_flight", "Booker-3"]
HOTEL = ["Manager-1", "Clerk-1", "book_hotel", "Clerk-2", "Manager-2"]
LEFT_TO_DO = {
    "completed": [],
    "failed": ["Writer-1"],
    "parked": ["pay", "Writer-1"],
    "stopped": [*HOTEL, "pay", "Writer-1"],
    "interrupted": ["Clerk-2", "Manager-2", "pay", "Writer-1"],
    "submitted": [*FLIGHT, *HOTEL, "pay", "Writer-1"],
}


@pytest.fixture(params=range(1, FORMAT + 1), ids="format-{}".format)
def ensemble(request, world, clock):
    """On a copy, and on the clock that wrote it, so that the parked run's deadline lies ahead."""
    shutil.copyfile(FIXTURES / f"format-{request.param}.db", world.store_path)
    return trip(world, reviewer=approve, max_concurrency=1)


def test_every_run_is_listed_and_read(ensemble):
    runs = ensemble.runs
    listed = {run.run_id: (run.status, run.exit_reason) for run in runs.list(labels={"kept": "yes"})}

    assert listed == {run_id: state[:2] for run_id, state in STATES.items()}
    for run_id, (*_, finished) in STATES.items():
        assert results(runs.get(run_id)) == {name: UNBROKEN[name] for name in finished}
        assert runs.events(run_id)[0].type == "run_started"
    assert [failure.kind for failure in runs.get("completed").failures] == ["rate_limit"]
    assert "credit is spent" in runs.get("failed").cause
    assert runs.stats().runs == len(STATES)


@pytest.mark.parametrize("run_id", LEFT_TO_DO)
def test_a_resume_does_only_what_was_left(run_id, ensemble, world):
    assert results(ensemble.resume(run_id)) == UNBROKEN
    assert world.calls == LEFT_TO_DO[run_id]


def test_the_parked_review_can_be_answered(ensemble, world):
    (request,) = ensemble.runs.pending()
    ensemble.runs.decide(request.id, Decision.reject("Too dear."))

    assert "Too dear." in ensemble.resume("parked").missing["pay"]
    assert world.effects == []


def test_the_unsettled_call_is_not_made_again(ensemble, world):
    with pytest.raises(OutcomeUnknownError):
        ensemble.resume("unsettled")
    ensemble.runs.settle("unsettled", done=True, result=RECEIPTS["pay"])

    assert results(ensemble.resume("unsettled")) == UNBROKEN
    assert world.calls == ["Writer-1"]


def test_the_rolled_back_run_stays_so(ensemble, world):
    with pytest.raises(RunMismatchError, match="rolled back"):
        ensemble.resume("rolled-back")
    assert ensemble.rollback("rolled-back").is_complete
    assert world.calls == []


def test_an_old_run_can_be_rolled_back(ensemble, world):
    assert ensemble.rollback("failed").is_complete
    assert world.effects == ["undo_pay", "undo_book_hotel", "undo_book_flight"]
