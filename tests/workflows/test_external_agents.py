"""The steps that adapters take for another framework's agent."""

import asyncio
import inspect
from functools import partial, wraps

import pytest
from pydantic import BaseModel
from support.external_agent import run_agent
from support.payments import paying
from support.pipelines import agent, fails, kinds, solo

from dalsegno import (
    Agent,
    AgentExecutionError,
    Budget,
    BudgetExceededError,
    Context,
    Decision,
    Done,
    Failure,
    MaxIterationsExceededError,
    OutcomeUnknownError,
    Review,
    RunMismatchError,
    Runs,
    StoreError,
    ToolExecutionError,
    ValidationError,
    tool,
    workflow,
)
from dalsegno.journal.envelopes import enveloped
from dalsegno.journal.sqlite import SQLiteStore
from dalsegno.models import ToolCall
from dalsegno.testing import ScriptedModel, call, http, truncated
from dalsegno.workflows.external import ExternalTool, Session, current_host, storable

pytestmark = pytest.mark.usefixtures("clock")


def hosting(model, *tools, prompt=lambda: "Go", **options):
    async def host():
        return await run_agent(model, *tools, prompt=prompt())

    return workflow(host, **options)


def told(model):
    return [message.text for message in model.requests[-1].messages if message.role == "tool"]


def test_calls_are_steps_on_the_ladder_and_a_resume_repeats_none():
    pay, paid = paying()
    model = ScriptedModel(http(503), call("pay", amount=5), truncated("Pa"), "<think>Hm.</think>Paid.")
    host = hosting(model, pay)
    assert fails(AgentExecutionError, host.run, run_id="r").failure.kind == "truncated"
    output = host.resume("r")
    assert (output.raw, output.degraded, paid, output.usage.model_calls) == ("Paid.", False, [5], 4)
    assert [(e.tool_name, e.arguments, e.result) for e in output.effects] == [
        ("pay", {"amount": 5}, "paid 5")
    ]


def test_a_call_written_as_text_is_corrected():
    model = ScriptedModel('<tool_call>{"name": "pay", "arguments": {"amount": 5}}</tool_call>', "No.")
    assert hosting(model, paying()[0]).run().raw == "No."
    assert "written as text" in model.requests[1].messages[-1].text


def test_an_unknown_outcome_stops_the_run_before_the_replys_next_effect():
    pay, paid = paying(TimeoutError())
    model = ScriptedModel([call("pay", amount=1), call("pay", amount=2)], "Done.")
    fails(OutcomeUnknownError, hosting(model, pay).run, run_id="r")
    assert paid == [1]
    Runs().settle("r", done=True)
    assert (hosting(model, pay).resume("r").raw, paid) == ("Done.", [1, 2])
    assert "took effect" in told(model)[0]


@pytest.mark.parametrize(
    ("replies", "is_degraded"),
    [
        ([call("pay", amount=5), call("pay", amount=5)], True),
        ([[call("pay", amount=5), call("pay", amount=5)]], True),
        ([[ToolCall("a", "pay", '{"amount": 5}')] * 2], False),
    ],
)
def test_a_model_gets_the_same_effect_once(replies, is_degraded):
    pay, paid = paying()
    host = hosting(model := ScriptedModel(*replies, http(401), "Done."), pay)
    fails(AgentExecutionError, host.run, run_id="r")
    assert (host.resume("r").degraded, paid) == (is_degraded, [5])
    assert "Not run again" in told(model)[1]
    assert model.requests[-1].messages == model.requests[-2].messages


def test_a_person_decides_on_a_repeat_after_another_effect_and_two_runs_of_an_agent_are_apart():
    pay, paid = paying()
    model = ScriptedModel(
        *(call("pay", amount=n) for n in (1, 2, 1)), "Done.", call("pay", amount=1), "Done."
    )

    @workflow
    async def twice():
        return [await run_agent(model, pay), await run_agent(model, pay)]

    (review,) = twice.run(run_id="r").pending_reviews
    Runs().decide(review.id, Decision.reject("Once is enough."))
    assert (twice.resume("r").degraded, paid) == (True, [1, 2, 1])


@pytest.mark.parametrize(
    ("decision", "amounts", "text"),
    [
        (Decision.approve(), [5], '"paid 5"'),
        (Decision.edit('{"amount": 3}'), [3], 'changed the arguments to {"amount": 3}'),
        (Decision.reject("Too much."), [], "Too much."),
    ],
)
def test_a_review_parks_and_the_model_is_told_the_decision(decision, amounts, text):
    pay, paid = paying(review=Review("Pay {amount}?"))
    host = hosting(model := ScriptedModel(call("pay", amount=5), "Done."), pay)
    (review,) = host.run(run_id="r").pending_reviews
    assert review.prompt == "Pay 5?"
    Runs().decide(review.id, decision)
    assert (host.resume("r").raw, paid) == ("Done.", amounts)
    assert text in told(model)[0]


def test_a_changed_prompt_is_paid_again_and_never_repeats_or_loses_an_effect():
    pay, paid = paying()
    times = iter(range(9))
    model = ScriptedModel(
        call("pay", amount=5), http(401), call("pay", amount=6), call("pay", amount=5), "Done."
    )
    host = hosting(model, pay, prompt=lambda: f"It is {next(times)}")
    fails(AgentExecutionError, host.run, run_id="r")
    fails(RunMismatchError, host.resume, "r")
    assert (host.resume("r").raw, paid) == ("Done.", [5])


@pytest.mark.parametrize(
    ("replies", "is_degraded"),
    [
        ([call("look", order="bad")], True),
        ([call("look", order="bad"), call("look", order="good")], False),
        ([call("nothing")], True),
        ([call("nothing"), call("look", order="good")], False),
    ],
)
def test_a_failure_is_told_and_degrades_until_it_is_made_good(replies, is_degraded):
    looked = []

    @tool(idempotent=True)
    def look(order: str) -> str:
        looked.append(order)
        if order == "bad":
            raise Failure("not_found", "No such order.")
        return "found"

    host = hosting(ScriptedModel(*replies, http(401), "Done."), look)
    fails(AgentExecutionError, host.run, run_id="r")
    assert host.resume("r").degraded == is_degraded
    assert looked.count("bad") <= 1


def test_a_side_effect_that_is_out_of_service_stops_the_agent():
    pay, paid = paying(Failure("auth", "Bad key."))
    host = hosting(ScriptedModel(call("pay", amount=5), "Done."), pay)
    assert fails(ToolExecutionError, host.run, run_id="r").output.needs_human_review
    assert (host.resume("r").degraded, paid) == (False, [5])


class Order(BaseModel):
    id: int


def test_a_declared_tool_gets_its_context_and_its_verify_and_undo_get_typed_values():
    seen = []

    def verify(order, ctx: Context):
        seen.append((order, ctx.idempotency_key))
        return Done(Order(id=2))

    @tool(verify=verify, undo=seen.append)
    def ship(ctx: Context, order: Order) -> Order:
        seen.append(ctx.idempotency_key)
        raise TimeoutError

    host = hosting(ScriptedModel(call("ship", order={"id": 1}), "Done."), ship)
    assert host.rollback(host.run().run_id).undone == ["ship"]
    assert seen[1:] == [(Order(id=1), seen[0]), Order(id=2)]


def test_a_decorated_tool_still_gets_its_context_from_the_engines_own_agents():
    @tool
    def whoami(ctx: Context, greeting: str) -> str:
        return f"{greeting} {ctx.run_id}"

    wrapper = wraps(whoami)(lambda *args, **kwargs: whoami(*args, **kwargs))
    for each in wrapper, partial(wrapper):
        worker = agent(call("whoami", greeting="Hi"), lambda r: r.messages[-1].text, tools=[each])
        assert solo(worker).run().raw.startswith("Hi ")
    assert list(inspect.signature(whoami).parameters) == ["greeting"]


def test_effects_undo_and_a_repeat_leave_out_the_frameworks_envelope():
    undone = []
    pay = tool(lambda amount: enveloped("receipt", {"hidden": 1}), name="pay", undo=undone.append)
    host = hosting(model := ScriptedModel(call("pay", amount=5), call("pay", amount=5), "Done."), pay)
    assert [effect.result for effect in host.run(run_id="r").effects] == ["receipt"]
    host.rollback("r")
    assert (undone, ["hidden" in text for text in told(model)]) == (["receipt"], [True, False])


def test_a_loop_and_a_budget_stop_the_agent():
    look = tool(lambda: "same", name="look", idempotent=True)
    looping = ScriptedModel(respond=lambda _: call("look"))
    fails(MaxIterationsExceededError, hosting(looping, look).run)
    assert len(looping.requests) == 5
    fails(BudgetExceededError, hosting(looping, look, budget=Budget(max_model_calls=2)).run)
    assert "price" in str(fails(ValidationError, hosting(looping, look, budget=Budget(max_cost=1)).run))
    assert len(looping.requests) == 7


def test_an_agent_inside_a_tool_is_retried_and_counted():
    pay, paid = paying()

    async def delegate() -> str:
        return await run_agent(ScriptedModel(http(503), call("pay", amount=5), "Inner."), pay)

    output = hosting(model := ScriptedModel(call("delegate"), "Outer."), delegate).run()
    assert (told(model), paid, output.usage.model_calls, kinds(output)) == (
        ['"Inner."'],
        [5],
        5,
        ["overloaded"],
    )


def test_outside_a_workflow_it_is_refused():
    assert "only inside a workflow" in str(fails(ValidationError, asyncio.run, run_agent(ScriptedModel())))


def test_a_frameworks_timeout_leaves_a_side_effect_unknown():
    async def slow(_):
        await asyncio.sleep(10)

    @workflow
    async def host():
        external = ExternalTool(name="slow", invoke=slow, timeout=0.01)
        await Session(current_host("The agent")).call(ToolCall("1", "slow", "{}"), external)

    with pytest.raises(OutcomeUnknownError, match="timeout"):
        host.run()


def test_an_adapter_may_keep_the_options_the_types_and_its_envelope_apart_from_the_function():
    undone = []

    def invoke(arguments):
        if arguments["amount"] == "6":
            raise Failure("quota", "Spent.")
        return storable("paid", {"kind": "receipt"})

    external = ExternalTool(
        name="pay",
        invoke=invoke,
        parameters={"properties": {"amount": {}}},
        options=tool(print, undo=lambda result: undone.append(result), fallback=lambda amount: amount + 1),
        typed=lambda arguments: {"amount": int(arguments["amount"])},
    )

    @workflow
    async def host():
        session = Session(current_host("The agent"))
        outcomes = [await session.call(call("pay", amount=amount), external) for amount in "56"]
        return [[each.data, each.used_fallback] for each in outcomes]

    output = host.run()
    host.rollback(output.run_id)
    assert (output.parsed, undone) == ([[invoke({"amount": "5"}), False], [7, True]], ["paid"])


@pytest.mark.parametrize("is_one_reply", [False, True])
def test_an_agent_inside_a_tool_gets_the_same_effect_once(is_one_reply):
    (pay, paid), twice = paying(), [call("pay", amount=5), call("pay", amount=5)]
    inner = ScriptedModel(*([twice] if is_one_reply else twice), "Inner.")

    async def delegate() -> str:
        return await run_agent(inner, pay)

    host = hosting(ScriptedModel(call("delegate"), http(401), "Outer."), delegate)
    fails(AgentExecutionError, host.run, run_id="r")
    assert (host.resume("r").degraded, paid) == (True, [5])
    assert "Not run again" in told(inner)[1]


def test_an_agent_inside_a_tool_is_stopped_in_a_loop():
    (pay, paid), inner = paying(), ScriptedModel(*[call("pay", amount=5)] * 20, "Inner.")

    async def delegate() -> str:
        return await run_agent(inner, pay)

    error = fails(OutcomeUnknownError, hosting(ScriptedModel(call("delegate")), delegate).run)
    assert ("in a loop" in str(error), paid) == (True, [5])


def test_a_refusal_that_an_agent_inside_a_tool_passes_over_degrades_the_run():
    def pay(amount: int) -> str:
        raise Failure("bad_request", "The card is closed.")

    async def delegate() -> str:
        return await run_agent(ScriptedModel(call("pay", amount=5), "Paid."), pay)

    host = hosting(ScriptedModel(call("delegate"), http(401), "Outer."), delegate)
    fails(AgentExecutionError, host.run, run_id="r")
    assert host.resume("r").degraded


class LostAfterAResult(SQLiteStore):
    """Takes no write after the first that has a call's result."""

    is_lost = False

    def append(self, append):
        if self.is_lost:
            raise StoreError("The disk is gone.")
        self.is_lost = any(row.type == "call_finished" for row in append.rows)
        return super().append(append)


@pytest.mark.parametrize("step", ["call", "ask"])
def test_what_an_agent_inside_a_tool_left_undone_is_recorded_with_the_tools_result(step, tmp_path):
    pay, paid = paying(Failure("bad_request", "The card is closed."))

    async def delegate() -> str:
        return await run_agent(ScriptedModel(call("pay", amount=5), "Paid."), pay)

    model = ScriptedModel(respond=lambda sent: "Done." if sent.messages[1:] else call("delegate"))

    async def host(flow):
        clerk = Agent("Clerk", model=model, tools=[delegate])
        return await (flow.call(delegate) if step == "call" else flow.ask(clerk, "Go"))

    fails(StoreError, workflow(host, store=LostAfterAResult(tmp_path / "s.db")).run, run_id="r")
    tried = [*paid]
    assert (workflow(host, store=tmp_path / "s.db").resume("r").degraded, paid) == (True, tried)
