"""Whoever settles a call is told of the side effects that it has had through other tools."""

import asyncio
import os
from importlib import import_module

import pytest
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool, ToolException
from langgraph.checkpoint.memory import InMemorySaver
from support.chat_models import openai
from support.pipelines import fails, solo, throw
from support.processes import die

from dalsegno import Failure, NotDone, OutcomeUnknownError, Runs, tool, workflow
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer, call

MODULES = ["pydantic_ai_agent", "openai_agents_agent", "langchain_agent", "sdk_loop"]
SPENT = Failure("quota", "Spent.")
PAID = "Calls inside it that took effect: pay(amount=30)."


def pay(amount: int) -> str:
    """Pay."""
    return "receipt 7"


def desk(module, url, inner=pay):
    run = import_module(f"integrations.agents.{module}").run

    async def billing() -> str:
        """Have the bill paid."""
        return await run(url, [inner], "Pay")

    @workflow(name="desk")
    async def serve(password: str = "") -> str:
        return await run(url, [billing], "Settle up")

    return serve


@pytest.mark.parametrize("module", MODULES)
def test_a_sub_agents_payment_is_named_with_one_next_step(module):
    with ScriptedServer(call("billing"), call("pay", amount=30), SPENT) as server:
        error = fails(OutcomeUnknownError, desk(module, server.url).run, run_id="r")

    run = Runs().get("r")
    assert PAID in str(error)
    assert PAID in run.cause
    assert run.unsettled_calls[0].done_inside == ["pay(amount=30)"]
    assert str(error).count("Next:") == 1
    assert "undo what took effect" in run.next_step
    assert "idempotent=True" not in str(error)


def killed_in_a_payment(url, store):
    os.environ["DALSEGNO_STORE"] = store

    def pay(amount: int, memo: str) -> str:
        """Pay."""
        die()

    if not (pid := os.fork()):
        try:
            desk("sdk_loop", url, pay).run({"password": "quinceGarden77"}, run_id="r")
        finally:
            os._exit(1)
    os.waitpid(pid, 0)


def test_a_kill_leaves_what_the_sub_agent_had_asked_for(fork):
    with ScriptedServer(call("billing"), call("pay", amount=30, memo="quinceGarden77")) as server:
        fork(killed_in_a_payment, server.url, os.environ["DALSEGNO_STORE"]).result()
        line = "Calls inside it that may have taken effect: pay(amount=30, memo='[redacted]')."
        assert line in Runs().get("r").cause
        assert line in str(fails(OutcomeUnknownError, desk("sdk_loop", server.url).resume, "r"))


def test_a_plain_step_names_what_was_done_and_what_was_begun_without_secrets():
    class Client:
        def __repr__(self):
            return "Client(plumOrchard4242)"

    charge = tool(lambda client, password, amount: "ok", name="charge")
    look_up = tool(lambda: "found", name="look_up", idempotent=True)
    refused = tool(lambda: throw(Failure("not_found", "No.")), name="refused")
    ship = tool(lambda box: throw(ConnectionResetError()), name="ship")

    def order():
        look_up()
        charge(Client(), "quinceGarden77", amount=30)
        fails(Failure, refused)
        ship("A")

    @workflow
    def shop(flow):
        flow.call(order)

    for pipeline in shop, solo(order):
        error = fails(OutcomeUnknownError, pipeline.run)
        [open_call] = pipeline.runs.get(error.run_id).unsettled_calls
        assert open_call.done_inside == ["charge(client='<Client>', password='[redacted]', amount=30)"]
        assert open_call.begun_inside == ["ship(box='A')"]
        assert "may have taken effect: ship(box='A')." in str(error)


def test_a_task_that_runs_out_of_time_names_them():
    async def order():
        tool(pay)(30)
        await asyncio.sleep(30)

    assert PAID in str(fails(OutcomeUnknownError, solo(order, timeout=0.3).run))


def test_a_nested_runs_payment_is_named_with_that_run():
    inner = solo(lambda: tool(pay)(30) and throw(TimeoutError()))
    text = str(fails(OutcomeUnknownError, solo(lambda: inner.run(run_id="inner").raw).run))

    assert (text.count("Next:"), text.count(PAID)) == (1, 2)
    assert "That was in the run 'inner'." in text


@pytest.mark.usefixtures("clock")
def test_verify_does_not_have_an_observed_payment_made_again():
    paid = []
    charge = tool(lambda: paid.append(30), name="charge")
    order = tool(lambda: charge() or throw(TimeoutError()), name="order", verify=lambda: NotDone())

    assert "part of it is done" in str(fails(OutcomeUnknownError, solo(order).run))
    assert paid == [30]


def test_a_later_attempt_does_not_inherit_them():
    faults = [lambda: tool(pay)(30), lambda: None]
    pipeline = solo(lambda: [faults.pop(0)(), throw(TimeoutError())])
    run_id = fails(OutcomeUnknownError, pipeline.run).run_id

    assert "pay(" not in str(fails(OutcomeUnknownError, pipeline.resume, run_id, retry_unknown=True))


@pytest.mark.parametrize("has_checkpointer", [False, True])
@pytest.mark.parametrize("last_reply", [SPENT, "Paid."], ids=["fails", "refuses"])
def test_langchain_names_them_outside_a_workflow(has_checkpointer, last_reply):
    with ScriptedServer(call("billing"), call("pay", amount=30), last_reply) as server:
        inner = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()])

        def billing() -> str:
            """Have the bill paid."""
            inner.invoke({"messages": "Pay"})
            raise ToolException("Try again.")

        agent = create_agent(
            openai(server),
            [StructuredTool.from_function(billing)],
            middleware=[RecoveryMiddleware()],
            checkpointer=InMemorySaver() if has_checkpointer else None,
        )
        config = {"configurable": {"thread_id": "1"}}
        text = str(fails(OutcomeUnknownError, agent.invoke, {"messages": "Go"}, config))

    assert PAID in text
    assert text.count("Next:") == 1
