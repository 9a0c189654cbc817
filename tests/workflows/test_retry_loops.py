"""A function's own retry of a step that had, or may have had, a side effect."""

import asyncio
import threading
from contextlib import suppress

import pytest
from support.pipelines import fails, raising
from support.workflows import answer, crash_once, crashed, payments

from dalsegno import (
    Agent,
    Context,
    Decision,
    Ensemble,
    Failure,
    Flow,
    OutcomeUnknownError,
    Recovery,
    Task,
    TaskExecutionError,
    ValidationError,
    WorkflowError,
    tool,
    workflow,
)
from dalsegno.testing import ScriptedModel, call

NO = Failure("bad_request", "No.")


@tool(idempotent=True)
def log() -> None:
    """A step between two tries."""


def cashier(pay, setbacks):
    """An agent that pays, and then meets the next of `setbacks` in place of answering."""
    setbacks = list(setbacks)

    async def respond(request):
        if len(request.messages) == 1:
            return call("pay", what="tea")
        setback = setbacks.pop(0) if setbacks else None
        if setback == "hang":
            hanging.set()
            await asyncio.Future()
        return setback or request.messages[-1].text

    hanging = asyncio.Event()
    return Agent("Cashier", model=ScriptedModel(respond=respond), tools=[pay]), hanging


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize("failures", [1, 2])
def test_an_agent_that_is_asked_again_after_failing_does_not_pay_again_unasked(failures, crashes):
    (pay, paid), crash = payments(), crash_once() if crashes else lambda: None
    agent, _ = cashier(pay, [NO] * failures)

    @workflow
    async def order(flow: Flow):
        while True:
            with suppress(TaskExecutionError):
                return await flow.ask(agent, "Pay for the tea")
            await flow.call(log)
            crash()

    if crashes:
        crashed(order)
    output = order.run(run_id="r")
    for _ in range(failures):
        assert [review.tool_name for review in output.pending_reviews] == ["pay"]
        output = answer(order, decision=Decision.reject("It is paid."))

    assert (paid, output.is_complete, output.degraded) == (["tea"], True, True)


@pytest.mark.parametrize("crashes", [False, True])
def test_nor_does_one_that_is_asked_again_after_a_cancel(crashes):
    (pay, paid), crash = payments(), crash_once() if crashes else lambda: None
    agent, hanging = cashier(pay, ["hang"])

    @workflow
    async def order(flow: Flow):
        first = asyncio.create_task(flow.ask(agent, "Pay for the tea"))
        await hanging.wait()
        await asyncio.sleep(0.01)
        first.cancel()
        await asyncio.wait([first])
        await flow.call(log)
        crash()
        return await flow.ask(agent, "Pay for the tea")

    if crashes:
        crashed(order)

    assert (len(order.run(run_id="r").pending_reviews), paid) == (1, ["tea"])


@pytest.mark.parametrize("turns", [0, 1, 3, 30])
@pytest.mark.parametrize("is_child", [False, True])
def test_nor_does_one_whose_task_was_cancelled_and_never_awaited(turns, is_child):
    pay, paid = payments()
    agent, hanging = cashier(pay, ["hang"])
    child = Ensemble([Task("Pay for the tea", agent=agent)])

    @workflow
    async def order(flow: Flow):
        def step():
            return flow.run(child) if is_child else flow.ask(agent, "Pay for the tea")

        async def first_try():
            try:
                await asyncio.wait_for(step(), 60)
            finally:
                await asyncio.sleep(0.01)

        first = asyncio.create_task(first_try())
        await hanging.wait()
        first.cancel()
        for _ in range(turns):
            await asyncio.sleep(0)
        await step()

    if is_child:
        assert "another try would repeat" in str(fails(WorkflowError, order.run))
    else:
        assert len(order.run().pending_reviews) == 1
    assert paid == ["tea"]


def test_each_of_two_equal_branches_pays_once():
    pay, paid = payments()
    agent, _ = cashier(pay, [NO, NO])
    both_failed = asyncio.Barrier(2)

    @workflow
    async def order(flow: Flow):
        async def persist():
            with suppress(TaskExecutionError):
                await flow.ask(agent, "Pay for the tea")
            await both_failed.wait()
            await flow.ask(agent, "Pay for the tea")

        await asyncio.gather(persist(), persist())

    assert (len(order.run().pending_reviews), paid) == (2, ["tea", "tea"])


@pytest.mark.parametrize("crashes", [False, True])
def test_an_equal_step_after_the_retry_has_succeeded_is_a_new_one(crashes):
    (charge, keys), crash = keyed_charge([TimeoutError()] * 2), crash_once() if crashes else lambda: None

    @workflow
    async def persistent():
        for _ in range(3):
            with suppress(TaskExecutionError):
                await charge(5)
        crash()
        await charge(5)

    if crashes:
        crashed(persistent)
    persistent.run(run_id="r")

    assert keys[0] == keys[1] == keys[2] != keys[3]


def ordering_twice(pay):
    """A workflow that asks a cashier to pay, and then asks again."""
    agent, _ = cashier(pay, [NO])

    @workflow
    async def order(flow: Flow):
        for _ in range(2):
            with suppress(TaskExecutionError):
                await flow.ask(agent, "Pay for the tea")

    return order


def test_an_agents_keyed_call_keeps_its_key_when_the_agent_is_asked_again():
    keys = []

    @tool(idempotent=True, recovery=Recovery(attempts=1))
    async def pay(what: str, ctx: Context) -> None:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError

    ordering_twice(pay).run()

    assert keys == [keys[0]] * 2


def test_a_repeat_that_a_person_allows_has_a_new_idempotency_key():
    keys = []

    @tool(idempotent=True)
    async def pay(what: str, ctx: Context) -> None:
        keys.append(ctx.idempotency_key)

    order = ordering_twice(pay)
    order.run(run_id="r")

    assert (answer(order).is_complete, len(set(keys))) == (True, 2)


def keyed_charge(faults, **options):
    """A tool that raises the faults in turn, and the keys that it has sent."""
    faults, keys = list(faults), []

    async def charge(amount: int, ctx: Context) -> None:
        keys.append(ctx.idempotency_key)
        if faults:
            raise faults.pop(0)

    return tool(charge, idempotent=True, recovery=Recovery(attempts=1), **options), keys


def three_tries(charge, between=lambda: None):
    @workflow
    async def persistent():
        for _ in range(3):
            with suppress(TaskExecutionError):
                return await charge(5)
            between()
        return "gave up"

    return persistent


def test_a_refusal_does_not_end_the_doubt_about_an_earlier_try():
    charge, keys = keyed_charge([TimeoutError(), Failure("rate_limit", "Slow down.")])

    three_tries(charge).run()

    assert keys == [keys[0]] * 3


def test_a_retry_does_not_fall_back_after_a_try_that_may_have_arrived():
    elsewhere, other_keys = keyed_charge([], name="elsewhere")
    charge, keys = keyed_charge([TimeoutError(), ConnectionRefusedError()], fallback=elsewhere)

    three_tries(charge).run()

    assert (len(keys), other_keys) == (3, [])


def test_a_key_that_expires_between_two_tries_is_not_sent_again(clock):
    charge, keys = keyed_charge([TimeoutError()], idempotent_for=60)

    fails(OutcomeUnknownError, three_tries(charge, lambda: clock.advance(61)).run)

    assert len(keys) == 1


def test_a_step_with_a_key_is_no_retry_of_another():
    charge, keys = keyed_charge([TimeoutError()])

    @workflow
    async def rent(flow: Flow):
        for month in "jan", "feb":
            with suppress(TaskExecutionError):
                await flow.call(charge, 900, key=month)

    rent.run()

    assert len(set(keys)) == 2


def test_retry_failed_leaves_a_failure_whose_retry_succeeded():
    flaky, calls = raising(NO)

    @workflow
    async def job(flow: Flow):
        for _ in range(2):
            with suppress(TaskExecutionError):
                await flow.call(flaky)
                break
        await flow.review("Is that all?")

    job.run(run_id="r")
    answer(job, decision=Decision.reject("Not yet."))

    assert (len(job.resume("r", retry_failed=True).pending_reviews), len(calls)) == (1, 2)


@pytest.mark.parametrize(("has_effect", "has_keys"), [(True, False), (True, True), (False, False)])
def test_a_child_that_failed_after_a_side_effect_is_tried_again_only_under_a_key(has_effect, has_keys):
    pay, paid = payments(idempotent=not has_effect)
    writer = Agent("Writer", model=ScriptedModel(NO, "Thank you."))
    billing = Ensemble([Task("Pay", handler=pay), Task("Write", agent=writer)], name="billing")

    @workflow
    async def job(flow: Flow):
        for n in range(2):
            with suppress(TaskExecutionError):
                return (await flow.run(billing, {"what": "tea"}, key=n if has_keys else None)).raw
        return None

    is_refused = has_effect and not has_keys
    if is_refused:
        assert "after it had called pay" in str(fails(ValidationError, job.run, run_id="r"))

    assert (job.run(run_id="r").raw, len(paid)) == ("Thank you.", 1 if is_refused else 2)


@pytest.mark.parametrize("tries_again", [True, False])
def test_a_side_effect_whose_thread_was_given_up_on_is_not_made_again(tries_again):
    paid, has_begun, may_end = [], threading.Event(), threading.Event()

    @tool
    def pay() -> str:
        paid.append(has_begun.set())
        assert may_end.wait(30)
        return "receipt"

    @workflow
    async def job():
        first = asyncio.create_task(asyncio.to_thread(pay))
        await asyncio.to_thread(has_begun.wait)
        first.cancel()
        await asyncio.wait([first])
        may_end.set()
        return await asyncio.to_thread(pay) if tries_again else None

    if tries_again:
        assert "await flow.call(pay" in str(fails(ValidationError, job.run))
    else:
        assert job.run().degraded
    assert len(paid) == 1


def test_another_child_of_the_same_name_is_no_retry_and_a_rollback_gets_past_a_refusal():
    undone = []
    pay, paid = payments(undo=undone.append)
    failing = Ensemble([Task("Pay", handler=pay), Task("Fail", handler=raising(NO)[0])])
    other = Ensemble([Task("Pay", handler=pay)])

    @workflow
    async def job(flow: Flow):
        for child in failing, failing, other:
            with suppress(Exception):
                await flow.run(child, {"what": "tea"})

    job.run(run_id="r")

    assert (job.rollback("r").failures, len(paid), len(undone)) == ([], 2, 2)


def test_an_error_that_wraps_a_steps_error_gives_its_cause_and_its_advice():
    agent = Agent("Writer", model=ScriptedModel(Failure("quota", "No credit is left.")))

    @workflow
    async def job(flow: Flow):
        try:
            await flow.ask(agent, "Write")
        except TaskExecutionError as error:
            raise RuntimeError("Out of tries.") from error

    said = str(fails(WorkflowError, job.run))

    assert all(part in said for part in ("Out of tries.", "No credit is left.", "Next: Add credit"))
