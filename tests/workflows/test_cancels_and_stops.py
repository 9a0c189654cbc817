"""Steps that the function cancels, and stops that it can't swallow."""

import asyncio
import time
from contextlib import suppress

import pytest
from support.pipelines import agent, fails, raising
from support.workflows import answer, asked, crash_once, crashed, echo, payments

from dalsegno import (
    AgentExecutionError,
    Budget,
    BudgetExceededError,
    Flow,
    OutcomeUnknownError,
    SyncFlow,
    tool,
    workflow,
)
from dalsegno.testing import call
from dalsegno.workflows import sequencer


def types(flow, run_id="r"):
    return [event.type for event in flow.runs.events(run_id)]


async def with_wait_for(step):
    return await asyncio.wait_for(step, 0.05)


async def with_timeout(step):
    async with asyncio.timeout(0.05):
        return await step


@pytest.mark.parametrize("limited", [with_wait_for, with_timeout])
def test_a_cancelled_side_effect_finishes_and_returns_its_result(limited):
    pay, paid = payments(0.2)

    @workflow
    async def impatient():
        try:
            receipt = await limited(pay("rent"))
        except TimeoutError:
            receipt = await pay("rent")
        return [receipt, await pay("gas")]

    assert (impatient.run().parsed, paid) == (["receipt for rent", "receipt for gas"], ["rent", "gas"])


def test_a_timeout_around_side_effects_that_finished_is_repeated_in_a_replay():
    pay, paid = payments(0.1)

    @workflow
    async def impatient(flow: Flow):
        try:
            await with_timeout(asyncio.gather(pay("rent"), pay("gas")))
        except TimeoutError:
            return await flow.review("Fine?", await pay("late fee"))
        return "in time"

    impatient.run(run_id="r")

    assert (answer(impatient).raw, sorted(paid)) == ("receipt for late fee", ["gas", "late fee", "rent"])


def test_the_cancel_falls_on_the_step_after_a_side_effect():
    (pay, paid), worker = payments(0.1), echo(delays={"slow": 30})

    @workflow
    async def impatient(flow: Flow):
        async def both():
            await pay("rent")
            await pay("gas")

        try:
            await with_timeout(both())
        except TimeoutError:
            return await flow.review("Go on?", "too late")

    impatient.run(run_id="r")

    assert (answer(impatient).raw, paid, asked(worker)) == ("too late", ["rent"], [])


@pytest.mark.parametrize("limited", [with_wait_for, with_timeout])
def test_an_abandoned_step_stays_pending_in_a_replay_if_a_step_followed(limited):
    delays = {"slow": 30}
    worker = echo(delays=delays)

    @workflow
    async def impatient(flow: Flow):
        try:
            text = await limited(flow.ask(worker, "slow"))
        except TimeoutError:
            text = await flow.ask(worker, "quick")
        return await flow.review("Fine?", text)

    impatient.run(run_id="r")
    delays.clear()

    assert (answer(impatient).raw, asked(worker)) == ("quick #2", ["slow", "quick"])
    assert types(impatient).count("step_abandoned") == 1


def test_an_abandoned_step_that_nothing_followed_is_tried_afresh():
    delays, crash = {"slow": 30}, crash_once()
    worker = echo(delays=delays)

    @workflow
    async def impatient(flow: Flow):
        try:
            return await asyncio.wait_for(flow.ask(worker, "slow"), 0.05 if delays else 30)
        except TimeoutError:
            crash()

    crashed(impatient)
    delays.clear()

    assert impatient.resume("r").raw == "slow #2"


def test_an_abandoned_step_that_is_not_cancelled_again_runs_after_its_timeout():
    delays = {"slow": 30}
    worker = echo(delays=delays)

    @workflow
    async def impatient(flow: Flow):
        with suppress(TimeoutError):
            return await asyncio.wait_for(flow.ask(worker, "slow", timeout=0.5), 0.05 if delays else None)
        await flow.review("Go on?")
        return None

    impatient.run(run_id="r")
    delays.clear()

    assert impatient.resume("r").raw == "slow #2"


@pytest.mark.timeout(30)
def test_a_worker_that_is_cancelled_inside_a_side_effect_ends_at_its_next_wait():
    pay, paid = payments(0.1)

    @workflow
    async def job():
        queue = asyncio.Queue()

        async def work():
            while True:
                await pay(await queue.get())

        worker = asyncio.create_task(work())
        queue.put_nowait("rent")
        await asyncio.sleep(0.01)
        worker.cancel()
        await asyncio.wait([worker])
        return worker.cancelled()

    assert (job.run().parsed, paid) == (True, ["rent"])


@pytest.mark.parametrize("is_shielded", [True, False])
def test_a_cleanup_that_the_cancel_falls_on_degrades_the_run(is_shielded):
    pay, paid = payments(0.1)

    @workflow
    async def job():
        async def guarded():
            try:
                await pay("job")
            finally:
                await (asyncio.shield(pay("cleanup")) if is_shielded else pay("cleanup"))

        with suppress(TimeoutError):
            await with_timeout(guarded())

    assert (job.run().degraded, "cleanup" in paid) == (not is_shielded, is_shielded)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("has_lock", [False, True])
def test_a_replay_does_not_wait_for_a_cancel_that_cannot_come(has_lock, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 0.3 if has_lock else 3600)
    delays, failing = {"slow": 30, "bad": 0.02, "other": 0.1}, ["bad"]
    worker = echo(delays=delays, failing=failing)

    @workflow
    async def job(flow: Flow):
        slot = asyncio.Semaphore(1 if has_lock else 2)

        async def group():
            async with slot, asyncio.TaskGroup() as tasks:
                tasks.create_task(flow.ask(worker, "bad"))
                tasks.create_task(flow.ask(worker, "slow"))

        async def other():
            async with slot:
                await flow.ask(worker, "other")
                await flow.ask(worker, "later")

        if error := (await asyncio.gather(group(), other(), return_exceptions=True))[0]:
            raise error

    fails(AgentExecutionError, job.run, run_id="r")
    delays.clear()
    failing.clear()

    assert (job.resume("r").is_complete, asked(worker)[4:]) == (True, ["bad", "slow"])


@pytest.mark.parametrize("stall", [0, 0.1], ids=["idle loop", "loop held up past the deadline"])
def test_a_replay_that_runs_ahead_of_a_deadline_waits_for_it(stall):
    pay, paid = payments(0.1)

    @workflow
    async def job(flow: Flow):
        asyncio.get_running_loop().call_later(0.22, time.sleep, stall if paid else 0)
        with suppress(TimeoutError):
            async with asyncio.timeout(0.25):
                while True:
                    await pay("reminder")
                    await asyncio.sleep(0.2)
        return await flow.review("Fine?", await pay("escalation"))

    job.run(run_id="r")

    assert (answer(job).is_complete, paid) == (True, ["reminder", "escalation"])
    assert not job.runs.get("r").degraded


def test_a_race_has_the_same_winner_in_a_replay():
    delays = {"hare": 30}
    worker = echo(delays=delays)

    @workflow
    async def race(flow: Flow):
        tasks = [asyncio.create_task(flow.ask(worker, name)) for name in ("hare", "tortoise")]
        (winner,), (loser,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        return await flow.review("Fine?", winner.result())

    race.run(run_id="r")
    delays.clear()
    output = answer(race)

    assert (output.raw, output.degraded, asked(worker)) == ("tortoise #2", False, ["hare", "tortoise"])


def test_a_task_group_lets_a_side_effect_finish_when_a_sibling_fails():
    failing, (pay, paid) = ["bad"], payments(0.15)
    worker = echo(delays={"bad": 0.05}, failing=failing)

    @workflow
    async def group(flow: Flow):
        async with asyncio.TaskGroup() as tasks:
            both = [tasks.create_task(pay("rent")), tasks.create_task(flow.ask(worker, "bad"))]
        return [each.result() for each in both]

    error = fails(AgentExecutionError, group.run, run_id="r")
    assert (len(error.effects), error.output.unsettled_calls) == (1, [])
    failing.clear()

    assert (group.resume("r").parsed, paid) == (["receipt for rent", "bad #2"], ["rent"])


def test_a_side_effect_that_nobody_awaits_is_finished_before_the_run_completes():
    (pay, paid), tasks = payments(0.05), []

    @workflow
    async def forgetful():
        tasks.append(asyncio.create_task(pay("rent")))

    output = forgetful.run()

    assert (output.is_complete, len(output.effects), paid) == (True, 1, ["rent"])


async def under_except(step):
    for _ in range(3):
        with suppress(BaseException):
            return await step()
    return None


async def under_gather(step):
    await asyncio.gather(step(), return_exceptions=True)


async def under_shield(step):
    with suppress(BaseException):
        await asyncio.shield(step())


STOPS = ["unknown", "park", "cancel", "budget"]


def stopper(stop, job):
    """The step that stops the run. `job` gives the workflow."""
    worker, (lost, _) = echo(), raising(TimeoutError())

    @tool(idempotent=True)
    def cancel():
        job().runs.cancel("r")

    return {
        "unknown": [lambda flow: flow.call(lost)],
        "park": [lambda flow: flow.review("Fine?")],
        "cancel": [lambda flow: flow.call(cancel), lambda flow: flow.ask(worker, "more")],
        "budget": [lambda flow: flow.ask(worker, "one"), lambda flow: flow.ask(worker, "two")],
    }[stop]


def check_ending(stop, job):
    if stop in ("unknown", "budget"):
        fails(OutcomeUnknownError if stop == "unknown" else BudgetExceededError, job.run, run_id="r")
    else:
        output = job.run(run_id="r")
        assert (output.status, output.exit_reason) == (
            ("waiting", None) if stop == "park" else ("finished", "user_exit_early")
        )
    assert job.runs.get("r").raw is None


@pytest.mark.parametrize("swallow", [under_except, under_gather, under_shield])
@pytest.mark.parametrize("stop", STOPS)
def test_nothing_swallows_a_stop(stop, swallow):
    (pay, paid), steps = payments(), stopper(stop, lambda: job)

    @workflow(budget=Budget(max_model_calls=1))
    async def job(flow: Flow):
        try:
            for step in steps:
                await swallow(lambda step=step: step(flow))
        finally:
            await swallow(lambda: pay("afterwards"))
        return "done"

    check_ending(stop, job)
    assert paid == []


@pytest.mark.parametrize("stop", STOPS)
def test_nothing_swallows_a_stop_in_a_plain_def(stop):
    (pay, paid), steps = payments(), stopper(stop, lambda: job)

    @workflow(budget=Budget(max_model_calls=1))
    def job(flow: SyncFlow):
        for step in [*steps, lambda flow: flow.call(pay, "afterwards")]:
            with suppress(BaseException):
                step(flow)
        return "done"

    check_ending(stop, job)
    assert paid == []


def test_a_park_waits_for_the_side_effect_under_way_and_starts_no_other():
    pay, paid = payments(0.15)

    @workflow
    async def job(flow: Flow):
        async def bills():
            await pay("rent")
            await pay("gas")

        async def ask():
            await asyncio.sleep(0.05)
            await flow.review("Fine?")

        await asyncio.gather(bills(), ask())

    output = job.run(run_id="r")

    assert (output.status, output.unsettled_calls, paid) == ("waiting", [], ["rent"])
    assert (answer(job).is_complete, paid) == (True, ["rent", "gas"])


def test_an_unknown_outcome_is_settled_and_the_run_goes_on():
    lost, calls = raising(TimeoutError())

    @workflow
    async def job(flow: Flow):
        return await flow.call(lost, "x")

    (unsettled,) = fails(OutcomeUnknownError, job.run, run_id="r").output.unsettled_calls
    fails(OutcomeUnknownError, job.resume, "r")
    job.runs.settle("r", done=True, result="by hand")

    assert (unsettled.arguments, job.resume("r").raw, calls) == ({"query": "x"}, "by hand", ["x"])


@pytest.mark.parametrize("is_async", [True, False])
def test_the_deadline_ends_a_function_that_takes_no_step(is_async):
    async def sleepy():
        await asyncio.sleep(30)

    job = workflow(sleepy if is_async else lambda: time.sleep(2), name="job", budget=Budget(deadline=0.1))

    assert job.run().exit_reason == "timeout"


def test_cancelling_arun_lets_the_side_effect_finish_and_leaves_the_run_resumable():
    paid = []

    async def main():
        inside = asyncio.Event()

        @tool
        async def pay(what: str):
            inside.set()
            await asyncio.sleep(0.1)
            paid.append(what)

        @workflow
        async def job():
            for what in ("rent", "gas"):
                await pay(what)

        running = asyncio.create_task(job.arun(run_id="r"))
        await inside.wait()
        running.cancel()
        await asyncio.wait([running])
        left = job.runs.get("r")
        assert (running.cancelled(), left.status, left.unsettled_calls) == (True, "interrupted", [])
        assert paid == ["rent"]
        assert (await job.aresume("r")).is_complete
        assert (asyncio.get_running_loop().get_task_factory(), len(asyncio.all_tasks())) == (None, 1)

    asyncio.run(main())
    assert paid == ["rent", "gas"]


@pytest.mark.parametrize(
    ("kind", "degraded"), [("agent", False), ("paying agent", True), ("paying child", True), ("review", True)]
)
def test_a_step_that_is_cancelled_with_work_half_done_degrades_the_run(kind, degraded):
    (pay, _), stuck = payments(), asyncio.Event()

    async def hang(_):
        stuck.set()
        await asyncio.Event().wait()

    @workflow
    async def child(flow: Flow):
        await pay("rent")
        await flow.ask(agent(hang), "Confirm")

    steps = {
        "agent": lambda flow: flow.ask(agent(hang), "Think"),
        "paying agent": lambda flow: flow.ask(agent(call("pay", what="rent"), hang, tools=[pay]), "Pay"),
        "paying child": lambda flow: flow.run(child),
        "review": lambda flow: flow.review("Go on?"),
    }

    @workflow(reviewer=hang)
    async def impatient(flow: Flow):
        step = asyncio.create_task(steps[kind](flow))
        await stuck.wait()
        step.cancel()
        await asyncio.wait([step])

    output = impatient.run()

    assert (output.is_complete, output.degraded) == (True, degraded)


def test_an_agent_that_is_cancelled_before_it_starts_degrades_nothing():
    @workflow
    async def hasty(flow: Flow):
        asyncio.create_task(flow.ask(echo(), "Never mind")).cancel()

    assert not hasty.run().degraded


def test_a_shutdown_that_cancels_every_task_does_not_wait_for_a_listener_that_never_began(caplog):
    heard = []

    async def listen(event):
        heard.append(asyncio.current_task())

    @workflow(listeners=[listen, listen])
    async def endless():
        await asyncio.Event().wait()

    async def main():
        run = asyncio.create_task(endless.arun(run_id="r"))
        while not heard:
            await asyncio.sleep(0)
        earlier = asyncio.all_tasks()
        while asyncio.all_tasks() <= earlier:  # until the second listener has its task
            await asyncio.sleep(0)
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
        await asyncio.wait([run])

    asyncio.run(main())

    assert "No answer within" not in caplog.text
    assert endless.runs.get("r").status == "interrupted"


def test_a_replay_starts_a_task_before_the_function_cancels_it():
    (release, released), worker = payments(), echo()

    @workflow
    async def job(flow: Flow):
        async def hold():
            try:
                await asyncio.sleep(30)
            finally:
                await release("lock")

        holder = asyncio.create_task(hold())
        await flow.ask(worker, "work")
        holder.cancel()
        await asyncio.wait([holder])
        await flow.review("Is that all?")

    job.run(run_id="r")

    assert (answer(job).is_complete, released) == (True, ["lock"])
