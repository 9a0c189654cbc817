"""A function's own retry of a step that had, or may have had, a side effect."""

import asyncio
from contextlib import suppress

import pytest
from support.workflows import crash_once, crashed, payments

from dalsegno import Agent, Context, Failure, Flow, Recovery, TaskExecutionError, tool, workflow
from dalsegno.testing import ScriptedModel, call

NO = Failure("bad_request", "No.")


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
def test_an_agent_that_is_asked_again_after_failing_does_not_pay_again(failures, crashes):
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

    assert (paid, len(output.effects) - failures, output.degraded) == (["tea"], 1, True)
    assert output.parsed.startswith("Not run again")
    assert output.parsed.endswith("receipt for tea")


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

    assert (order.run(run_id="r").parsed.endswith("receipt for tea"), paid) == (True, ["tea"])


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

    order.run()

    assert paid == ["tea", "tea"]


@pytest.mark.parametrize("crashes", [False, True])
def test_an_equal_step_after_the_retry_has_succeeded_is_a_new_one(crashes):
    keys, crash = [], crash_once() if crashes else lambda: None

    @tool(idempotent=True, recovery=Recovery(attempts=1))
    async def charge(amount: int, ctx: Context) -> None:
        keys.append(ctx.idempotency_key)
        if len(keys) < 3:
            raise TimeoutError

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


def test_an_agents_keyed_call_keeps_its_key_when_the_agent_is_asked_again():
    keys = []

    @tool(idempotent=True, recovery=Recovery(attempts=1))
    async def pay(what: str, ctx: Context) -> None:
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise TimeoutError

    agent, _ = cashier(pay, [NO])

    @workflow
    async def order(flow: Flow):
        for _ in range(2):
            with suppress(TaskExecutionError):
                await flow.ask(agent, "Pay for the tea")

    order.run()

    assert keys == [keys[0]] * 2
