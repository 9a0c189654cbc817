import asyncio
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from pydantic import BaseModel

from dalsegno import Agent, Decision, Done, Ensemble, Failure, Task, ValidationError, tool, workflow
from dalsegno.testing import RealModelError, ScriptedModel, call, swap

pytestmark = pytest.mark.usefixtures("clock")


class Receipt(BaseModel):
    id: str


def real():
    raise AssertionError("a real function was called")


def cached(city: str) -> str:
    return real()


@tool(idempotent=True, fallback=cached)
def weather(city: str) -> str:
    return real()


def cancel(receipt: Receipt) -> None:
    real()


def find_booking(city: str) -> Done:
    return real()


@tool(undo=cancel, verify=find_booking)
def book(city: str, nights: int = 1) -> Receipt:
    return real()


def notify(text: str) -> None:
    real()


def apologise() -> str:
    return real()


scout = Agent("Scout", model="openai:small", tools=[weather])
guide = Agent("Guide", model="openai:large", fallback_models=["anthropic:spare"], delegates=[scout])
plan = Ensemble([Task("Plan {city}", name="plan", agent=guide)], name="plan")


@workflow
def booking(flow, city: str) -> str:
    return f"{flow.run(plan, {'city': city}).raw} {book(city).id}"


@workflow
async def trip(flow, city: str, loudly: bool = False) -> str:
    booked = await flow.run(booking, {"city": city})
    if loudly:
        await flow.call(notify, booked.raw)
    return booked.raw


BOOKED = {"book": lambda city: {"id": city}}


def test_a_swap_reaches_every_part_of_a_child_at_any_depth():
    model = ScriptedModel(call("delegate_to_scout", task="Look"), call("weather", city="Oslo"), "Dry.", "Go.")
    undo = Mock(return_value=None)
    tools = {
        "weather": Mock(side_effect=ConnectionResetError),
        "cached": lambda city: f"{city} was dry",
        "book": Mock(side_effect=TimeoutError),
        "find_booking": lambda city: Done(Receipt(id=city)),
        "cancel": undo,
    }
    swapped = swap(trip, model=model, tools=tools)

    output = swapped.run({"city": "Oslo"})
    swapped.rollback(output.run_id)

    assert (output.parsed, model.requests[2].messages[-1].text) == ("Go. Oslo", "Oslo was dry")
    undo.assert_called_once_with(receipt=Receipt(id="Oslo"))


def test_an_agent_named_by_role_and_a_steps_fallback_are_swapped():
    @workflow(agents=[scout])
    async def look(flow):
        return await flow.ask("Scout", "Look", fallback=apologise)

    models = {"Scout": ScriptedModel(Failure("auth", "No."))}
    assert swap(look, models=models, tools={"apologise": lambda: "Sorry."}).run().parsed == "Sorry."


def test_swaps_compose_and_the_later_one_wins():
    first = swap(trip, model=ScriptedModel(name="first"), tools={**BOOKED, "notify": real})
    sent = Mock(return_value=None)
    second = swap(first, models={"first": ScriptedModel("Go.")}, tools={"notify": sent})

    assert second.run({"city": "Oslo", "loudly": True}).parsed == "Go. Oslo"
    sent.assert_called_once_with(text="Go. Oslo")


def test_a_swapped_copy_resumes_the_originals_run():
    paid = []

    def pay(amount: int) -> str:
        paid.append(amount)
        return "Paid."

    @workflow
    async def order(flow):
        receipt = await flow.call(pay, 5)
        note = await flow.ask(Agent("Clerk", model=ScriptedModel("Noted.")), receipt)
        return await flow.review("Close it?", note)

    parked = order.run()
    order.runs.decide(parked.pending_reviews[0].id, Decision.approve())
    other = tool(lambda total, currency="EUR": real())

    output = swap(order, models={"Clerk": ScriptedModel()}, tools={"pay": other}).resume(parked.run_id)

    assert (output.parsed, paid) == ("Noted.", [5])


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"tools": {"bok": print}}, "no tool or handler is named 'bok'. Did you mean 'book'?"),
        ({"tools": {"notfy": print}}, "Did you mean 'notify'?"),
        ({"models": {"Scot": ScriptedModel()}}, "Did you mean 'Scout'?"),
        ({"models": {3: ScriptedModel()}}, "a name or an Agent"),
        ({"tools": {"cached": lambda a, b: ""}}, "needs (a, b)"),
    ],
)
def test_a_mistake_is_refused_before_any_run(replacements, message):
    with pytest.raises(ValidationError) as caught:
        swap(trip, **replacements)
    assert message in str(caught.value)


def test_a_function_that_turns_out_to_be_no_step_fails_the_run():
    def shout(text):
        return text.upper()

    @workflow
    def greet(flow):
        return shout("hello")

    with pytest.raises(ValidationError, match="no step used a tool or handler named 'shout'"):
        swap(greet, tools={"shout": str.lower}).run()


def test_a_tool_or_a_function_given_as_the_key_need_not_be_reached():
    @workflow
    def idle(flow, busy: bool = False):
        return book("Oslo").id if busy else "Idle."

    assert swap(idle, tools=BOOKED).run().parsed == "Idle."
    swapped = swap(
        trip, models={guide: ScriptedModel("Go."), scout: ScriptedModel()}, tools={**BOOKED, notify: real}
    )
    assert swapped.run({"city": "Oslo"}).parsed == "Go. Oslo"


def test_names_are_found_through_helpers_containers_and_deps():
    crew = SimpleNamespace(agents={"first": scout})

    async def look(flow):
        return await flow.ask(crew.agents["first"], "Look")

    @workflow
    async def survey(flow):
        return await asyncio.gather(look(flow), flow.call(flow.deps.notify, "Hello"))

    sent = Mock(return_value=None)
    swapped = swap(survey, models={"Scout": ScriptedModel("Dry.")}, tools={"notify": sent})

    assert swapped.run(deps=SimpleNamespace(notify=notify)).parsed == ["Dry.", None]
    sent.assert_called_once_with(text="Hello")


def test_a_memory_store_is_shared_with_the_copy():
    private = replace(trip, store=":memory:")
    output = swap(private, model=ScriptedModel("Go."), tools=BOOKED).run({"city": "Oslo"})
    assert private.runs.get(output.run_id).is_complete


@pytest.mark.parametrize("in_a_child", [False, True])
def test_the_sandbox_refuses_a_model_that_is_first_named_mid_run(dalsegno_sandbox, in_a_child):
    @workflow
    async def stubborn(flow):
        await flow.ask(Agent("Clerk", model=ScriptedModel("Noted.")), "Note it")
        try:
            await (
                flow.run(booking, {"city": "Oslo"}) if in_a_child else flow.ask(guide, "Go", optional=True)
            )
        except BaseException:
            return "Swallowed."

    with pytest.raises(RealModelError, match="openai:large and anthropic:spare and openai:small"):
        stubborn.run(run_id="r1")

    assert dalsegno_sandbox.runs.get("r1").usage.model_calls == 1
    assert swap(stubborn, model=ScriptedModel("Go."), tools=BOOKED).resume("r1").is_complete


def test_a_tool_inside_another_step_is_swapped_and_its_substitute_may_call_it():
    sent = []

    @tool
    async def send(text: str) -> None:
        sent.append(text)

    @tool
    async def notify() -> None:
        await send("hello")

    async def spy(text):
        await send(f"seen {text}")

    @workflow
    async def job():
        await notify()
        await send("bye")

    assert swap(job, tools={send: spy}).run().is_complete
    assert sent == ["seen hello", "seen bye"]
