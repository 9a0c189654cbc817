"""Each mistake gets an error that gives its cure, runs nothing, and loses nothing."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.pipelines import agent, fails, names, solo
from support.workflows import asked, echo, payments

from dalsegno import Flow, Review, SyncFlow, ValidationError, WorkflowError, tool, workflow
from dalsegno.testing import call
from dalsegno.workflows import step_lookup


def refusal(body):
    """The message that `body` is refused with. The step before it must stay saved."""
    worker = echo()

    @workflow
    async def job(flow: Flow):
        await flow.ask(worker, "first")
        return await body(flow)

    error = fails(ValidationError, job.run, run_id="r")
    assert (job.runs.get("r").exit_reason, names(job.runs.get("r").completed_outputs)) == ("error", ["Echo"])
    return str(error)


def test_a_sync_tool_on_the_event_loop_is_refused():
    sent = []

    @tool
    def send():
        sent.append(1)

    async def body(flow):
        send()

    assert "await flow.call(send, ...)" in refusal(body)
    assert sent == []


def test_a_reviewed_tool_inside_another_step_is_refused():
    pay, paid = payments(review=Review())

    @tool(idempotent=True)
    async def checkout():
        await pay("rent")

    assert "pay has a review" in refusal(lambda flow: checkout())
    assert paid == []


def test_a_side_effect_inside_an_idempotent_tool_is_refused():
    pay, paid = payments()

    @tool(idempotent=True)
    async def look_up():
        await pay("rent")

    assert "take idempotent=True off look_up" in refusal(lambda flow: look_up())
    assert paid == []


def test_a_side_effect_inside_an_agents_idempotent_tool_is_refused():
    pay, paid = payments()

    @tool(idempotent=True)
    async def look_up():
        await pay("rent")

    worker = agent(call("look_up"), "Done.", tools=[look_up])

    assert "take idempotent=True off look_up" in refusal(lambda flow: flow.ask(worker, "Look"))
    assert paid == []


def test_a_step_inside_a_step_is_refused():
    worker = echo("Inner")

    async def body(flow):
        @tool(idempotent=True)
        async def outer():
            await flow.ask(worker, "inner")

        await outer()

    assert "can't take steps of its own" in refusal(body)
    assert asked(worker) == []


def test_a_run_of_its_own_inside_the_function_is_refused():
    worker = echo("Inner")

    assert "flow.run(pipeline, inputs)" in refusal(lambda flow: solo(worker).arun())
    assert asked(worker) == []


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (lambda flow: flow.call(payments()[0], wrong=1), "The arguments don't fit pay"),
        (lambda flow: flow.call("pay"), "a function"),
        (lambda flow: flow.call(solo(echo())), "flow.run"),
        (lambda flow: flow.ask(echo(), None), "prompt"),
        (lambda flow: flow.ask(echo(), "x", handler=print), "no option 'handler'"),
        (lambda flow: flow.ask("Nobody", "x"), "Nobody"),
        (lambda flow: flow.ask(echo(), "x", key=1.5), "key"),
        (lambda flow: flow.review("Fine?", 5), "text"),
        (lambda flow: flow.run(print), "an Ensemble or a workflow"),
        (lambda flow: flow.run(workflow(lambda n: n, name="child"), {"m": 1}), "needs the input 'n'"),
        (lambda flow: workflow(lambda: 1, name="child")(), "flow.run(child, inputs)"),
    ],
)
def test_a_step_that_makes_no_sense_is_refused(body, said):
    assert said in refusal(body)


@pytest.mark.parametrize(
    ("inputs", "said"),
    [
        ({}, "needs the input 'count'"),
        ({"count": 1, "cuont": 2}, "has no parameter 'cuont'. It takes: count."),
        ({"count": "many"}, "count"),
        ({"count": 1, "flow": 2}, "has no parameter 'flow'"),
    ],
)
def test_inputs_that_do_not_fit_start_no_run(inputs, said):
    @workflow
    async def job(flow: Flow, count: int): ...

    assert said in str(fails(ValidationError, job.run, inputs))
    assert said in str(fails(ValidationError, job.submit, inputs))
    assert job.runs.list() == []


def test_a_function_that_cannot_be_a_workflow_is_refused():
    async def stream():
        yield 1

    async def mixed(flow: SyncFlow): ...

    assert "workflow(shop.refund)" in str(fails(ValidationError, workflow, lambda self, order: None))
    assert "generator" in str(fails(ValidationError, workflow, stream))
    assert "Annotate the parameter as Flow" in str(fails(ValidationError, workflow, mixed))
    assert "version" in str(fails(ValidationError, workflow, print, version=1.5))
    assert "name=" in str(fails(ValidationError, workflow, "report"))


@pytest.mark.parametrize("result", [object(), threading.Lock(), (n for n in range(3))])
def test_a_result_that_cannot_be_stored_loses_no_step(result):
    (pay, paid), results = payments(), ["fine", result]

    @workflow
    async def job():
        await pay("rent")
        return results.pop()

    assert "what it returned can't be stored" in str(fails(WorkflowError, job.run, run_id="r"))
    assert (job.resume("r").raw, paid) == ("fine", ["rent"])


async def swallows_a_refusal(flow, pay):
    with suppress(Exception):
        await flow.call(pay, object())


async def swallows_a_second_key(flow, pay):
    await flow.call(str.upper, "a", key="k")
    await asyncio.gather(flow.call(pay, "rent", key="k"), return_exceptions=True)


async def swallows_it_inside_a_step(flow, pay):
    @tool(idempotent=True)
    async def look_up():
        with suppress(Exception):
            await pay("rent")

    await look_up()


async def forgets_to_await(flow, pay):
    pay("rent").close()


async def forgets_to_await_an_agent(flow, pay):
    flow.ask(echo(), "forgot").close()


async def leaves_a_task_at_work(flow, pay):
    async def later():
        await flow.ask(echo(delays={"slow": 30}), "slow")
        await pay("rent")

    return asyncio.create_task(later()).done()


async def leaves_a_task_before_its_step(flow, pay):
    async def later():
        await asyncio.sleep(30)
        await pay("rent")

    return asyncio.create_task(later()).done()


async def forgets_a_task_that_crashes(flow, pay):
    async def later(customer):
        await pay(customer["what"])

    await asyncio.wait([asyncio.create_task(later({}))])


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (swallows_a_refusal, "A step was refused: pay is given"),
        (swallows_a_second_key, "was used twice"),
        (swallows_it_inside_a_step, "A call was refused: pay has a side effect"),
        (forgets_to_await, "'pay' was never awaited"),
        (forgets_to_await_an_agent, "'Echo' was never awaited"),
        (leaves_a_task_at_work, "was in the step 'Echo'"),
        (leaves_a_task_before_its_step, "could still take a step"),
        (forgets_a_task_that_crashes, "'later' raised KeyError"),
    ],
)
def test_work_that_is_left_undone_degrades_the_run(body, said):
    pay, paid = payments()

    @workflow
    async def job(flow: Flow):
        await body(flow, pay)

    output = job.run(run_id="r")

    assert (output.degraded, job.runs.get("r").degraded, paid) == (True, True, [])
    assert [said in failure.message for failure in output.failures] == [True]


def test_a_task_with_no_flow_or_tool_may_outlive_the_function():
    async def keep_alive():
        await asyncio.sleep(30)

    @workflow
    async def job():
        return asyncio.create_task(keep_alive()).done()

    assert not job.run().degraded


def test_a_step_that_was_not_awaited_is_named():
    @workflow
    async def job(flow: Flow):
        return flow.ask(echo(), "forgot")

    assert "and did not await it" in str(fails(WorkflowError, job.run))


@pytest.mark.parametrize("is_async", [True, False])
def test_a_flow_that_is_kept_takes_no_step(is_async):
    (pay, paid), kept = payments(), []

    async def keep(flow):
        kept.append(flow)

    job = workflow(keep if is_async else lambda flow: kept.append(flow), name="job")
    job.run(run_id="r")
    before = job.runs.events("r")

    def late():
        step = kept[0].call(pay, "late")
        return asyncio.run(step) if is_async else step

    assert "has ended" in str(fails(ValidationError, late))
    assert "has ended" in str(fails(ValidationError, kept[0].now))
    assert (paid, job.runs.events("r")) == ([], before)


def test_a_sync_flow_works_from_the_functions_own_threads():
    pay, paid = payments()

    @workflow
    def job(flow: SyncFlow):
        with ThreadPoolExecutor(3) as pool:
            receipts = list(pool.map(lambda what: flow.call(pay, what), "abc"))
        return flow.review("Fine?", " ".join(receipts))

    first = job.run(run_id="r").pending_reviews

    assert (job.resume("r").pending_reviews, sorted(paid)) == (first, ["a", "b", "c"])


def test_a_function_that_passes_the_limit_of_steps_is_refused(monkeypatch):
    assert step_lookup.MAX_STEPS >= 100_000
    monkeypatch.setattr(step_lookup, "MAX_STEPS", 20)

    @tool(idempotent=True)
    async def tick(): ...

    @workflow
    async def endless():
        while True:
            try:
                await tick()
            except Exception:
                continue

    error = fails(ValidationError, endless.run)

    assert ("20 steps, which is the limit" in str(error), len(error.completed_outputs)) == (True, 20)
