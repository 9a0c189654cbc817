"""Every store that a release has written must still open and resume. See fixtures/write_store.py."""

import json
import shutil
import sqlite3
from collections import Counter
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import pytest
from durability.fixtures.shop import BATCHES, CUSTOMERS, desk, reading, shop
from stores.servers import new_database, sql
from support.files import image
from support.processes import wait_until
from support.trip import RECEIPTS, REVIEW_TIMEOUT, UNBROKEN, approve, results, trip

from dalsegno import Decision, Ensemble, OutcomeUnknownError, Review, RunMismatchError, Runs, StoreError, Task
from dalsegno.journal.events import FORMAT, TYPES

FIXTURES = Path(__file__).with_name("fixtures")
FORMATS = sorted(int(folder.name.removeprefix("format-")) for folder in FIXTURES.glob("format-*/"))
FORMAT_1_TYPES = """
    run_started run_resumed rollback_started run_parked run_interrupted cancel_requested resume_requested
    run_finished task_started task_skipped task_reset task_drafted task_finished task_declined task_failed
    model_replied model_told attempt_failed call_started call_finished call_reused call_settled call_answered
    review_requested review_decided review_expired
"""

FLIGHT = ["Booker-1", "search", "Booker-2", "book_flight", "Booker-3"]
HOTEL = ["Manager-1", "Clerk-1", "book_hotel", "Clerk-2", "Manager-2"]
TRIPS_LEFT_TO_DO = {
    "completed": [],
    "failed": ["Writer-1"],
    "parked": ["pay", "Writer-1"],
    "stopped": [*HOTEL, "pay", "Writer-1"],
    "interrupted": ["Clerk-2", "Manager-2", "pay", "Writer-1"],
    "submitted": [*FLIGHT, *HOTEL, "pay", "Writer-1"],
}
LEFT_TO_DO = {
    "tool-parked": ["refund", "refund-2"],
    "expired": ["refund", "refund-2"],
    "shipped-twice-unfinished": ["shipping-3"],
    "keyed": ["reserve"],
    "settled": [],
    **{run_id: ["quote-1"] for run_id in ("unnamed", "requested", "dismissed", "ctrl-c")},
}


class Frozen:
    """A copy of a frozen store, and what the release that wrote it read there."""

    def __init__(self, number, kind, location, world):
        self.format, self.location, self.runs, self._world = number, location, Runs(location), world
        recorded = json.loads((FIXTURES / f"format-{number}/{kind}.json").read_text())
        self.readings, self.idempotency_key = recorded["runs"], recorded["idempotency_key"]

    def pipeline(self, name, **options):
        if name == "trip":
            return trip(self._world, self.location, max_concurrency=1, **options)
        return shop(self._world, self.location, **options)[name]

    def resume(self, run_id, **options):
        return self.pipeline(self.readings[run_id]["pipeline"], **options).resume(run_id)

    def rows(self):
        return {run_id: self.runs.store.read(run_id)[0] for run_id in self.readings}


@pytest.fixture(params=FORMATS, ids="format-{}".format)
def number(request):
    return request.param


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.live)])
def frozen(request, number, world, clock):
    """On the clock that wrote it, so that the parked runs' deadlines lie ahead."""
    folder = FIXTURES / f"format-{number}"
    with ExitStack() as stack:
        if request.param == "sqlite":
            location = shutil.copyfile(folder / "sqlite.db", world.store_path)
        else:
            location = stack.enter_context(new_database())
            sql(location, (folder / "postgres.sql").read_text())
            wait_until(lambda: Runs(location).get("interrupted").status != "running")  # a new server's grace
        yield Frozen(number, request.param, location, world)


def test_every_format_has_its_frozen_stores():
    assert list(range(1, FORMAT + 1)) == FORMATS, "Run fixtures/write_store.py for the new format."


def test_it_holds_every_event_type_of_its_format(frozen):
    stored = {(row.format, row.type) for rows in frozen.rows().values() for row in rows}
    expected = {FORMAT: TYPES, 1: FORMAT_1_TYPES.split()}[frozen.format]

    assert stored == {(frozen.format, name) for name in expected}


def test_every_run_reads_as_it_did_before_and_after_a_reindex(frozen):
    listed = ("pipeline", "status", "exit_reason", "degraded", "needs_human_review", "rolled_back", "labels")
    summaries = {run_id: [run[name] for name in listed] for run_id, run in frozen.readings.items()}
    runs, stats = frozen.runs, frozen.runs.stats()

    for _ in range(2):
        assert {run_id: reading(runs.get(run_id)) for run_id in frozen.readings} == frozen.readings
        assert {run.run_id: [getattr(run, name) for name in listed] for run in runs.list()} == summaries
        assert all(runs.events(run_id)[0].type == "run_started" for run_id in frozen.readings)
        assert (runs.stats(), stats.runs) == (stats, len(frozen.readings))
        runs.reindex()


def test_a_completed_run_returns_its_result_and_calls_nothing(frozen, world):
    completed = {run_id: run for run_id, run in frozen.readings.items() if run["exit_reason"] == "completed"}

    assert {"invalid-call", "other-arguments", "shipped-twice"} < completed.keys()
    assert {run_id: reading(frozen.resume(run_id)) for run_id in completed} == completed
    assert world.calls == []


@pytest.mark.parametrize("run_id", TRIPS_LEFT_TO_DO)
def test_a_trip_does_only_what_was_left(run_id, frozen, world):
    assert results(frozen.resume(run_id, reviewer=approve)) == UNBROKEN
    assert world.calls == TRIPS_LEFT_TO_DO[run_id]


def test_each_other_run_does_only_what_was_left_and_no_stored_event_changes(frozen, world):
    before = frozen.rows()
    for run_id, left in LEFT_TO_DO.items():
        made = len(world.calls)
        assert frozen.resume(run_id, reviewer=approve).is_complete, run_id
        assert world.calls[made:] == left

    assert {run_id: rows[: len(before[run_id])] for run_id, rows in frozen.rows().items()} == before
    assert world.names("key") == [frozen.idempotency_key]


@pytest.mark.parametrize("number", FORMATS[1:])
@pytest.mark.parametrize("run_id", ["errands-parked", "errands-raised"])
def test_a_workflow_finds_each_of_its_steps_again(run_id, frozen, world):
    assert frozen.resume(run_id, reviewer=approve).parsed == ["posted", "posted", "Yes."]
    assert world.calls == []


def test_a_thread_goes_on_with_its_files_and_an_older_store_can_take_files(frozen, world, clock):
    clock.advance(10 * REVIEW_TIMEOUT)
    frozen.runs.delete("redone")
    output = desk(world, frozen.location).send("t", "three", files=[image("photo")])

    assert output.raw == ("three photo" if frozen.format == 1 else "one two three scan photo")
    assert output.run_id in frozen.runs.prune(0)
    with pytest.raises(StoreError, match="no longer in"):
        frozen.runs.store.read_file(image("photo").sha256)


@pytest.mark.parametrize("number", FORMATS[1:])
def test_another_frameworks_agent_finds_its_steps_again(frozen, world):
    output = frozen.resume("visitor")
    assert (output.raw, output.degraded, world.calls) == ("Shipped.", False, ["visitor-4"])


def test_an_approval_holds_whether_it_was_given_then_or_now(frozen, world):
    (request,) = frozen.runs.get("tool-parked").pending_reviews
    assert request in frozen.runs.pending()
    frozen.runs.decide(request.id, Decision.approve())

    assert [frozen.resume(run_id).raw for run_id in ("tool-approved", "tool-parked")] == ["Refunded."] * 2
    assert world.effects == ["refund"] * 2


def test_a_parked_task_can_be_rejected(frozen, world):
    (request,) = frozen.runs.get("parked").pending_reviews
    frozen.runs.decide(request.id, Decision.reject("Too dear."))

    assert "Too dear." in frozen.resume("parked").missing["pay"]
    assert world.effects == []


def test_a_run_goes_on_past_a_rejection_only_if_its_format_did(frozen, world):
    output = frozen.resume("rejected-unfinished")

    assert (output.is_complete, world.calls) == ((True, ["notice-1"]) if frozen.format == 1 else (False, []))


def test_a_value_error_stays_a_refusal_if_it_was_recorded_as_one(frozen, world):
    with suppress(OutcomeUnknownError):
        frozen.resume("value-error")

    assert world.effects == (["charge"] if frozen.format == 1 else [])


def test_an_unsettled_call_is_not_made_again(frozen, world):
    for run_id in ("unsettled", "unknown"):
        with pytest.raises(OutcomeUnknownError):
            frozen.resume(run_id)
    frozen.runs.settle("unsettled", done=True, result=RECEIPTS["pay"])

    assert results(frozen.resume("unsettled")) == UNBROKEN
    assert world.calls == ["Writer-1"]


def test_the_rolled_back_run_stays_so_and_another_can_be_rolled_back(frozen, world):
    with pytest.raises(RunMismatchError, match="rolled back"):
        frozen.resume("rolled-back")
    assert frozen.pipeline("trip").rollback("rolled-back").is_complete
    assert world.calls == []

    assert frozen.pipeline("trip").rollback("failed").is_complete
    assert world.effects == ["undo_pay", "undo_book_hotel", "undo_book_flight"]


@pytest.mark.parametrize("name", BATCHES)
def test_a_half_done_batch_goes_on(name, frozen, world):
    outputs = list(frozen.pipeline(name).map(CUSTOMERS, **BATCHES[name]))

    assert [output.raw for output in outputs] == [f"sent to {item['customer']}" for item in CUSTOMERS]
    left = [f"{step}-{customer}" for step in ("write", "send") for customer in ("bob", "dee", "eve", "fay")]
    assert Counter(world.calls) == Counter(left)
    assert len(frozen.runs.list(pipeline=name, labels=BATCHES[name]["labels"])) == len(CUSTOMERS)


@pytest.mark.parametrize(("cause", "by"), [("Cancelled by J. Doe.", "J. Doe"), ("Stopped by ops.", None)])
def test_a_cancel_of_format_1_is_known_by_its_cause(cause, by, world):
    ensemble = Ensemble([Task("Draft", handler=lambda: "text", review=Review())], store=world.store_path)
    (item,) = ensemble.map([{"order": "A"}])
    ensemble.runs.cancel(item.run_id)
    ending = json.dumps({"exit_reason": "user_exit_early", "cause": cause})
    with closing(sqlite3.connect(world.store_path)) as store, store:
        store.execute("UPDATE events SET format = 1, data = ? WHERE type = 'run_finished'", [ending])

    assert ensemble.runs.events(item.run_id)[-1].data["cancelled_by"] == by
    assert [each.status for each in ensemble.map([{"order": "A"}])] == ["finished" if by else "waiting"]


def test_the_first_frozen_store_opens_and_resumes_too(world, clock):
    """It has only the trips."""
    shutil.copyfile(FIXTURES / "format-1.db", world.store_path)
    ensemble = trip(world, reviewer=approve, max_concurrency=1)

    assert len(ensemble.runs.list(labels={"kept": "yes"})) == 8
    assert all(results(ensemble.resume(run_id)) == UNBROKEN for run_id in TRIPS_LEFT_TO_DO)
    assert world.calls == [call for left in TRIPS_LEFT_TO_DO.values() for call in left]
