from unittest.mock import AsyncMock, Mock

import pytest
from langchain_core.tools import tool as langchain_tool
from pydantic import BaseModel

from dalsegno import Agent, Context, Done, Ensemble, Failure, Review, Task, ValidationError, tool
from dalsegno.testing import ScriptedModel, call, swap

pytestmark = pytest.mark.usefixtures("clock")


class Receipt(BaseModel):
    id: str


def real(*_):
    raise AssertionError("a real function was called")


def cached(city: str) -> str:
    return real()


@tool(idempotent=True, fallback=cached)
def weather(city: str, days: int = 3) -> str:
    """The forecast."""
    return real()


def cancel(receipt: Receipt) -> None:
    real()


@tool(undo=cancel)
def book(ctx: Context, city: str) -> Receipt:
    return real()


def apologise(failure) -> str:
    return real()


scout = Agent("Scout", model="openai:small", tools=[weather], delegates=["Guide"])
guide = Agent("Guide", model="openai:large", fallback_models=["anthropic:spare"], delegates=[scout])
plan = Task("Plan {city}", name="plan", agent="Guide", fallback=apologise)
trip = Ensemble([plan, Task("Book", name="booking", handler=book, context=[plan])], agents=[guide])

BOOKED = {"book": lambda: {"id": "b1"}}


def ask_scout(*steps):
    return ScriptedModel(call("delegate_to_scout", task="Look"), *steps, "Fine.", "Go.")


def test_one_model_plays_every_agent_and_a_lambda_keeps_the_tools_types():
    model = ask_scout(call("weather", city="Oslo", days="2"))
    tools = {"weather": lambda city, days: f"{city} is dry for {days + 1} days", **BOOKED}

    output = swap(trip, model=model, tools=tools).run({"city": "Oslo"})

    assert model.requests[1].tools[0] == weather.schema
    assert model.requests[2].messages[-1].text == "Oslo is dry for 3 days"
    assert output.parsed == Receipt(id="b1")


def test_the_original_is_left_as_it_was():
    swap(trip, model=ScriptedModel(), tools=BOOKED)
    assert [model.name for model in trip.plan.models] == ["openai:large", "anthropic:spare", "openai:small"]
    assert trip.plan.tasks["booking"].handler.function is book.function


def test_a_fallback_model_is_swapped_by_its_name():
    models = {"anthropic:spare": ScriptedModel("Go.")}
    down = ScriptedModel(Failure("quota", "Spent."))

    output = swap(trip, model=down, models=models, tools=BOOKED).run({"city": "Oslo"})

    assert (output["plan"].raw, output.degraded) == ("Go.", True)


def test_a_list_for_a_role_is_its_whole_chain():
    first, other = ScriptedModel(), ScriptedModel()
    swapped = swap(trip, models={"Guide": [first], "Scout": other})
    assert swapped.plan.models == [first, other]


def test_a_tools_fallback_is_swapped_and_its_options_are_kept():
    model, broken = ask_scout(call("weather", city="Oslo")), Mock(side_effect=ConnectionResetError)
    tools = {"weather": broken, "cached": AsyncMock(return_value="Old news"), **BOOKED}

    output = swap(trip, model=model, tools=tools).run({"city": "Oslo"})

    assert broken.call_count == 6  # retried, as it is still idempotent
    broken.assert_called_with(city="Oslo", days=3)
    assert (model.requests[2].messages[-1].text, output.degraded) == ("Old news", True)


def test_a_handler_by_its_task_a_task_fallback_and_an_undo_are_swapped():
    undo = Mock(return_value=None)
    tools = {"booking": lambda c: {"id": c.outputs["plan"].raw}, "apologise": lambda: "sorry", "cancel": undo}
    swapped = swap(trip, model=ScriptedModel(respond=lambda _: Failure("auth", "No.")), tools=tools)

    output = swapped.run({"city": "Oslo"})
    swapped.rollback(output.run_id)

    undo.assert_called_once_with(receipt=Receipt(id="sorry"))


def test_a_verify_function_is_swapped():
    def find_booking(ctx: Context, city: str) -> Done:
        return real()

    ensemble = Ensemble([Task("Book", handler=tool(book, verify=find_booking))])
    tools = {"book": Mock(side_effect=TimeoutError), "find_booking": lambda city: Done(Receipt(id=city))}

    assert swap(ensemble, tools=tools).run({"city": "Oslo"}).parsed == Receipt(id="Oslo")


@pytest.mark.parametrize("fake", [lambda *given: max(given), max])
def test_a_function_that_names_no_parameter_gets_every_argument_in_order(fake):
    def larger(first: int, second: int) -> int:
        return real()

    model = ScriptedModel(call("larger", first=1, second=2), "Two.")
    ensemble = Ensemble([Task("Compare", agent=Agent("Judge", model=model, tools=[larger]))])

    swap(ensemble, tools={"larger": fake}).run()

    assert model.requests[-1].messages[-1].text == "2"


def test_a_tool_brings_its_own_options():
    reviewed = tool(lambda ctx: "booked", review=Review())
    output = swap(trip, model=ScriptedModel("Go."), tools={"book": reviewed}).run({"city": "Oslo"})
    assert output.pending_reviews[0].tool_name == "book"


def test_a_langchain_tool_is_swapped_under_its_schema():
    @langchain_tool
    def depth(port: str, metric: bool = True) -> str:
        """How deep it is."""
        return real()

    model = ScriptedModel(call("depth"), call("depth", port="Cork"), "Deep.")
    ensemble = Ensemble([Task("Sound it", agent=Agent("Pilot", model=model, tools=[depth]))])

    swap(ensemble, tools={"depth": lambda port, metric: f"{port} {metric}"}).run()

    assert "port: Field required" in model.requests[1].messages[-1].text
    assert model.requests[2].messages[-1].text == "Cork True"


def test_a_memory_store_is_shared_with_the_copy():
    ensemble = Ensemble([Task("Book", handler=book)], store=":memory:")
    output = swap(ensemble, tools=BOOKED).run({"city": "Oslo"})
    assert ensemble.runs.get(output.run_id).is_complete


@pytest.mark.parametrize(
    ("replacements", "message"),
    [
        ({"tools": {"wether": print}}, "no tool or handler is named 'wether'. Did you mean 'weather'?"),
        ({"models": {"Cook": ScriptedModel()}}, "Use one of: Guide, openai:large, anthropic:spare, Scout"),
        ({"models": ScriptedModel()}, "or use model="),
        ({"models": {"Guide": []}}, "it has no model"),
        ({"tools": {"weather": "sunny"}}, "Give a function"),
        ({"tools": {"cached": lambda a, b: ""}}, "needs (a, b), and the original has only (city)"),
    ],
)
def test_a_mistake_is_explained(replacements, message):
    with pytest.raises(ValidationError) as caught:
        swap(trip, **replacements)
    assert message in str(caught.value)
