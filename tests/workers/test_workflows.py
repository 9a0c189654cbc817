"""Workflows on workers."""

import logging
import uuid

from support.workflows import payments
from workers import chores_workflow
from workers.crew import EACH_ONCE, Crew, in_background, until

from dalsegno import Decision, Flow, workflow
from dalsegno.workers import Worker


def test_a_killed_workflow_is_taken_over_and_a_parked_one_is_finished(tmp_path):
    with Crew(tmp_path, str(tmp_path / "runs.db"), module=chores_workflow) as crew:
        crew.submit("r", hold="look", extra="ask")
        crew.start()
        crew.inside("r", "look").kill()
        crew.let_go()
        crew.start()
        crew.runs.decide(crew.parked("r").id, Decision.approve())

        assert crew.ending("r").raw == "ship"
        assert sorted(crew.calls("r")) == sorted([*EACH_ONCE, "look"])


def test_a_worker_leaves_the_runs_of_another_version():
    old, new = (workflow(lambda n=n: n, name="job", version=n) for n in (1, 2))
    old.submit(run_id="old")
    new.submit(run_id="new")

    with in_background(Worker(new)):
        until(lambda: new.runs.get("new").is_complete)

    assert (new.runs.get("new").parsed, len(new.runs.events("old"))) == (2, 1)


def test_a_run_that_drifts_on_a_worker_ends_and_asks_for_a_person(caplog):
    pay, paid = payments()

    @workflow
    async def careless(flow: Flow):
        await pay(str(uuid.uuid4()))
        await flow.review("Fine?")

    careless.runs.decide(careless.run(run_id="r").pending_reviews[0].id, Decision.approve())
    with caplog.at_level(logging.INFO), in_background(Worker(careless)):
        until(lambda: "no longer reaches" in caplog.text)

    output = careless.runs.get("r")
    assert (output.exit_reason, output.needs_human_review, len(paid)) == ("error", True, 1)
    assert "will be tried again" not in caplog.text
