"""Code that changes between resumes, or does not repeat itself."""

import asyncio
import uuid

import pytest
from support.pipelines import agent, fails, names, raising
from support.workflows import asked, crash_once, crashed, echo, payments

from dalsegno import Failure, Flow, RunMismatchError, ToolExecutionError, tool, workflow
from dalsegno.testing import call
from dalsegno.workflows import sequencer


def version(body):
    return workflow(body, name="job")


def crash():
    crash_once()()


def test_a_new_step_runs_and_one_that_is_gone_is_dropped():
    worker, (pay, paid) = echo(), payments()

    async def old(flow):
        await flow.ask(worker, "gone")
        await pay("rent")
        crash()

    async def new(flow):
        return [await flow.ask(worker, "new"), await pay("rent"), await pay("gas")]

    crashed(version(old))
    output = version(new).resume("r")

    assert (output.parsed, output.degraded) == (["new #2", "receipt for rent", "receipt for gas"], False)
    assert (paid, names(output.completed_outputs)) == (["rent", "gas"], ["pay", "Echo#2", "pay#2"])


def test_a_random_argument_stops_a_resume_and_never_pays_twice():
    (pay, paid), once = payments(), crash_once()

    @workflow
    async def careless():
        await pay(str(uuid.uuid4()))
        once()

    crashed(careless)
    message = str(fails(RunMismatchError, careless.resume, "r"))

    assert len(paid) == 1
    assert "make ids in a step, read the time with flow.now(), and loop over a set with sorted()" in message
    recorded, new = (line for line in message.splitlines() if line.startswith("  "))
    assert (recorded.split()[0], paid[0] in recorded, new.split()[0], paid[0] in new) == (
        *("recorded:", True),
        *("new:", False),
    )
    stored = careless.runs.get("r")
    assert (stored.exit_reason, stored.needs_human_review, stored.unsettled_calls) == ("error", True, [])


def test_a_run_does_not_complete_past_an_effect_that_it_no_longer_reaches():
    pay, paid = payments()

    async def old():
        await pay("rent")
        crash()

    crashed(version(old))
    new = version(lambda: "done")
    message = str(fails(RunMismatchError, new.resume, "r"))
    (effect,) = new.runs.get("r").effects

    assert f"waive=[{effect.call_id!r}]" in message
    assert "has no side effect 'typo'" in str(fails(RunMismatchError, new.resume, "r", waive=["typo"]))
    output = new.resume("r", waive=[effect.call_id])
    assert (output.raw, output.degraded, output.effects, paid) == ("done", True, [effect], ["rent"])


def test_an_effect_that_comes_before_a_recorded_one_is_held_back():
    pay, paid = payments()

    async def old():
        await pay("rent")
        crash()

    async def new():
        await pay("fee")
        await pay("rent")

    crashed(version(old))
    fails(RunMismatchError, version(new).resume, "r")

    assert paid == ["rent"]


def test_a_failed_effect_is_not_retried_past_one_that_is_no_longer_reached():
    (pay, _), (flaky, calls) = payments(), raising(Failure("bad_request", "No."))

    async def old(flow):
        await pay("rent")
        await flow.call(flaky)

    fails(ToolExecutionError, version(old).run, run_id="r")

    assert "new:      flaky(" in str(
        fails(RunMismatchError, version(lambda flow: flow.call(flaky)).resume, "r")
    )
    assert len(calls) == 1


def test_a_new_effect_waits_for_a_slower_branch_to_reach_the_recorded_one():
    (pay, paid), order = payments(), []

    async def late():
        await asyncio.sleep(0.1)
        order.append("reached")
        await pay("rent")

    async def old():
        await asyncio.gather(late())
        crash()

    async def early():
        await pay("fee")
        order.append("paid the fee")

    async def new():
        await asyncio.gather(late(), early())

    crashed(version(old))
    order.clear()

    assert version(new).resume("r").is_complete
    assert (order, paid) == (["reached", "paid the fee"], ["rent", "fee"])


def test_a_replay_that_waits_for_something_else_runs_out_of_patience(monkeypatch):
    assert sequencer.PATIENCE < 10
    monkeypatch.setattr(sequencer, "PATIENCE", 0.2)
    pay, paid = payments()

    async def old():
        await pay("rent")
        crash()

    async def new():
        await asyncio.gather(pay("fee"), asyncio.Event().wait())

    crashed(version(old))
    fails(RunMismatchError, version(new).resume, "r")

    assert paid == ["rent"]


def test_an_agent_whose_prompt_drifted_does_not_repeat_its_effect():
    pay, paid = payments()
    clerk = agent(call("pay", what="rent"), "Paid.", call("pay", what="rent"), "Paid.", tools=[pay])
    once = crash_once()

    @workflow
    async def bills(flow: Flow):
        await flow.ask(clerk, f"Pay the rent, reference {uuid.uuid4()}")
        once()

    crashed(bills)
    fails(RunMismatchError, bills.resume, "r")

    assert paid == ["rent"]


def test_a_prompt_that_drifted_is_asked_again_and_marked():
    worker, once, prompts = echo(), crash_once(), iter(["at noon", "at one"])

    @workflow
    async def drifting(flow: Flow):
        text = await flow.ask(worker, next(prompts))
        once()
        return text

    crashed(drifting)

    assert (drifting.resume("r").raw, asked(worker)) == ("at one #2", ["at noon", "at one"])
    started = [event.data for event in drifting.runs.events("r") if event.type == "step_started"]
    assert [each.get("replaces") for each in started] == [None, "Echo"]


def test_a_step_is_not_marked_for_a_drift_that_was_taken_back():
    worker, prompts = echo(), iter(["at noon", "at one", "at noon"])

    @workflow
    async def drifting(flow: Flow):
        await flow.ask(worker, next(prompts))
        if next(stops):
            crash()
        await flow.ask(worker, "and then")

    stops = iter([True, True, False])
    crashed(drifting)
    crashed(drifting)
    drifting.resume("r")

    started = [event.data for event in drifting.runs.events("r") if event.type == "step_started"]
    assert [each.get("replaces") for each in started] == [None, "Echo", None]


def test_a_result_that_no_longer_fits_its_type_is_a_mismatch():
    def make(returns):
        def look():
            return "soon"

        look.__annotations__["return"] = returns

        async def body(flow):
            await flow.call(tool(look, idempotent=True))
            crash()

        return version(body)

    crashed(make(str))

    assert "does not fit its type" in str(fails(RunMismatchError, make(int).resume, "r"))


def test_another_version_redoes_a_complete_run_only_if_asked():
    worker = echo()

    def make(number):
        return workflow(lambda flow: flow.ask(worker, "same"), name="job", version=number)

    assert [each.raw for each in make(1).map([{}])] == ["same #1"]
    with pytest.raises(RunMismatchError, match="the version, from 1 to 2"):
        list(make(2).map([{}]))
    assert [(each.raw, each.stale) for each in make(2).map([{}], on_change="keep")] == [("same #1", True)]
    assert [(each.raw, each.stale) for each in make(2).map([{}], on_change="redo")] == [("same #2", False)]
