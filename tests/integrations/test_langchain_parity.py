"""An ensemble and the middleware decide alike, given the same replies and tools."""

import uuid
from decimal import Decimal
from typing import Annotated, Any

import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.structured_output import ToolStrategy
from langchain_core import tools as lc
from langchain_openai import ChatOpenAI

from dalsegno import (
    Agent,
    Done,
    Ensemble,
    Failure,
    MaxIterationsExceededError,
    NotDone,
    OutcomeUnknownError,
    Task,
    ToolExecutionError,
    tool,
)
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer, call

pytestmark = pytest.mark.usefixtures("clock")

UNPARSABLE, WRONG_TYPE, UNKNOWN = call("pay", "{"), call("pay", amount="five"), call("transfer", "{")
PAY = call("pay", amount=5)


def chat_model(server):
    return ChatOpenAI(model="scripted", base_url=f"{server.url}/v1", api_key="scripted-api-key")


def in_an_ensemble(model, function, **options):
    agent = Agent("Clerk", model=model, tools=[tool(function, **options)])
    return Ensemble([Task("Pay", agent=agent)]).run().degraded


def in_the_middleware(model, function, **options):
    agent = create_agent(
        model, [function], middleware=[RecoveryMiddleware(tools=[tool(function, **options)])]
    )
    return agent.invoke({"messages": "Pay"})["messages"][-1].response_metadata["dalsegno"]["degraded"]


@pytest.fixture(params=[in_an_ensemble, in_the_middleware])
def is_degraded(request):
    def run(function, *replies, **options):
        with ScriptedServer(*replies, "Done.") as server:
            run.requests = server.requests
            return request.param(chat_model(server), function, **options)

    return run


@lc.tool
def pay(amount: float, currency: str = "EUR") -> str:
    """Pay."""
    return "paid"


@pytest.mark.parametrize("mistake", [UNPARSABLE, WRONG_TYPE, UNKNOWN, call("pay", amount=True)])
def test_a_mistake_degrades_until_a_later_reply_makes_it_good(is_degraded, mistake):
    assert is_degraded(pay, mistake)
    assert is_degraded(pay, [mistake, PAY])
    assert not is_degraded(pay, mistake, PAY)


def test_a_streak_counts_one_kind_of_mistake_however_it_was_found(is_degraded):
    with pytest.raises(ToolExecutionError, match="kept making invalid calls"):
        is_degraded(pay, WRONG_TYPE, UNPARSABLE, WRONG_TYPE)
    assert not is_degraded(pay, UNPARSABLE, UNPARSABLE, UNKNOWN, UNPARSABLE, PAY)


def test_a_loop_is_seen_however_the_calls_are_spelled(is_degraded):
    spellings = [PAY, call("pay", amount=5.0), call("pay", amount=5, currency="EUR"), PAY, PAY]
    with pytest.raises(MaxIterationsExceededError, match="in a loop"):
        is_degraded(pay, *spellings, idempotent=True)
    messages = [each.body["messages"] for each in is_degraded.requests]
    assert ["three times" in each[-1]["content"] for each in messages] == [False, False, False, True, False]
    assert messages[4][: len(messages[3])] == messages[3]


@pytest.mark.parametrize(("annotation", "first", "again"), [(Any, 1, 1.0), (Decimal, "1.0", "1.00")])
def test_equal_values_are_the_same_side_effect(is_degraded, annotation, first, again):
    made = []

    @lc.tool
    def pay(amount: annotation) -> None:
        """Pay."""
        made.append(amount)

    assert is_degraded(pay, call("pay", amount=first), call("pay", amount=again))
    assert len(made) == 1


def test_a_generated_default_does_not_hide_a_repeat(is_degraded):
    class Payment(pydantic.BaseModel):
        amount: int
        reference: str = pydantic.Field(default_factory=lambda: uuid.uuid4().hex)

    made = []

    @lc.tool(args_schema=Payment)
    def pay(amount, reference=""):
        """Pay."""
        made.append(amount)

    assert is_degraded(pay, PAY, PAY)
    assert made == [5]


def test_values_that_show_only_their_address_are_told_apart(is_degraded):
    class Money:
        def __init__(self, cents):
            self.cents = cents

    made, as_money = [], pydantic.AfterValidator(Money)

    @lc.tool
    def pay(amount: Annotated[int, as_money, pydantic.PlainSerializer(lambda money: money.cents)]) -> None:
        """Pay."""
        made.append(amount.cents)

    assert not is_degraded(pay, *(call("pay", amount=n) for n in range(12)))
    assert made == list(range(12))


def test_each_attempt_and_each_check_gets_its_own_arguments(is_degraded):
    seen, faults = [], [TimeoutError(), Failure("rate_limit", "Wait.")]

    @lc.tool
    def pay(order: dict) -> None:
        """Pay."""
        seen.append(order["lines"].pop())
        if faults:
            raise faults.pop()

    def find(order):
        seen.append(order["lines"].pop())
        return NotDone()

    assert not is_degraded(pay, call("pay", order={"lines": [1, 2]}), verify=find)
    assert seen == [2] * 5


def test_verify_is_not_asked_if_what_it_is_given_fits_another_call(is_degraded):
    @lc.tool
    def pay(order: str, amount: int) -> None:
        """Pay."""
        if amount == 2:
            raise TimeoutError

    payments = [call("pay", order="K-7", amount=amount) for amount in (1, 2)]
    with pytest.raises(OutcomeUnknownError, match="identical call"):
        is_degraded(pay, *payments, verify=lambda order: Done("paid"))
    assert not is_degraded(pay, *payments, verify=lambda order, amount: Done("paid"))


def test_a_valid_call_that_was_sent_back_with_its_reply_degrades_until_it_is_made():
    other = call("pay", amount=6)
    with ScriptedServer([PAY, UNPARSABLE], other, "Done.", [PAY, UNPARSABLE], PAY, "Done.") as server:
        assert in_the_middleware(chat_model(server), pay)
        assert not in_the_middleware(chat_model(server), pay)


def test_a_corrected_typed_answer_is_not_degraded():
    class Tide(pydantic.BaseModel):
        hour: int

    with ScriptedServer(call("Tide", "{"), call("Tide", hour="six"), call("Tide", hour=6)) as server:
        middleware = [RecoveryMiddleware()]
        agent = create_agent(chat_model(server), response_format=ToolStrategy(Tide), middleware=middleware)
        state = agent.invoke({"messages": "When?"})
    assert state["structured_response"] == Tide(hour=6)
    assert not state["messages"][-2].response_metadata["dalsegno"]["degraded"]
