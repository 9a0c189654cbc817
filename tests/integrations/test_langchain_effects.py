"""The rules for side effects and for degrading, in a `create_agent` with the middleware."""

import asyncio
import threading

import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.tools import ToolRuntime
from langchain_core import tools as lc
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from support.sizes import thorough

from dalsegno import (
    AgentExecutionError,
    Done,
    Failure,
    MaxIterationsExceededError,
    NotDone,
    OutcomeUnknownError,
    Recovery,
    Review,
    ToolExecutionError,
    ValidationError,
    tool,
)
from dalsegno.integrations.langchain import RecoveryMiddleware

pytestmark = pytest.mark.usefixtures("clock")


class Declined(Exception):
    pass


class Script(BaseChatModel):
    """Each step is a list of calls or an error. When they run out, it says "Done."."""

    steps: list
    seen: list = pydantic.Field(default_factory=list)
    _llm_type = "script"

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        self.seen.append(messages)
        step = self.steps.pop(0) if self.steps else []
        if isinstance(step, Exception):
            raise step
        calls = [{"id": f"{len(self.seen)}.{n}", **call} for n, call in enumerate(step)]
        return ChatResult(
            generations=[ChatGeneration(message=AIMessage("" if calls else "Done.", tool_calls=calls))]
        )


def paying(amount=5, **more):
    return {"name": "pay", "args": {"amount": amount, **more}}


class Bank:
    """`pay` notes each attempt, and then meets the next fault."""

    def __init__(self, *faults):
        self.attempts, faults = [], list(faults)

        @lc.tool
        def pay(amount: float, runtime: ToolRuntime, currency: str = "EUR"):
            """Pay."""
            self.attempts.append(amount)
            fault = faults.pop(0) if faults else None
            if isinstance(fault, BaseException):
                raise fault
            return fault(runtime.tool_call_id) if fault else f"receipt-{len(self.attempts)}"

        self.pay = pay


@pytest.fixture(params=["sync", thorough("async")])
def ask(request):
    def ask(model, *tools, messages="Pay", **options):
        model = Script(steps=model) if isinstance(model, list) else model
        declared = [tool(each, **options) for each in tools]
        agent = create_agent(model, tools, middleware=[RecoveryMiddleware(tools=declared)])
        state = {"messages": messages}
        return (agent.invoke(state) if request.param == "sync" else asyncio.run(agent.ainvoke(state)))[
            "messages"
        ]

    return ask


def verdict(messages):
    label = messages[-1].response_metadata["dalsegno"]
    return "review" if label["needs_human_review"] else "degraded" if label["degraded"] else "clean"


def error_message(call_id):
    return ToolMessage("No receipt.", tool_call_id=call_id, status="error")


def in_a_command(call_id, status="success"):
    return Command(update={"messages": [ToolMessage("receipt-1", tool_call_id=call_id, status=status)]})


@pytest.mark.parametrize(
    "fault",
    [
        ValueError("1,030.00"),
        FileNotFoundError("receipts"),
        Failure("rate_limit", "From a ladder of its own.").replace(),
        SystemExit(1),
        asyncio.CancelledError(),
        error_message,
        lambda call_id: in_a_command(call_id, "error"),
    ],
)
def test_what_is_not_declared_is_an_unknown_outcome_with_three_cures(ask, fault):
    bank = Bank(fault)
    with pytest.raises(OutcomeUnknownError, match=r"tools=.*idempotent=True.*refusals=.*verify="):
        ask([[paying()], [paying()]], bank.pay, refusals=[Declined])
    assert bank.attempts == [5]


@pytest.mark.parametrize("fault", [Declined(), lambda _: pydantic.TypeAdapter(int).validate_python("x")])
def test_a_listed_type_is_a_refusal_though_langgraph_would_turn_it_into_text(ask, fault):
    bank = Bank(fault)
    messages = ask([[paying()], [paying()]], bank.pay, refusals=[Declined, pydantic.ValidationError])
    assert (bank.attempts, verdict(messages)) == ([5, 5], "clean")


@pytest.mark.parametrize("first", [None, in_a_command])
@pytest.mark.parametrize("again", [paying(), paying("5"), paying(5.0, currency="EUR")])
def test_a_repeat_is_not_made_and_the_model_gets_the_result(ask, first, again):
    bank = Bank(first)
    messages = ask([[paying()], [again]], bank.pay)
    assert (bank.attempts, verdict(messages)) == ([5], "degraded")
    assert messages[-2].text.startswith("Not run again")
    assert messages[-2].text.endswith("receipt-1")


@pytest.mark.parametrize(("ids", "expected"), [("ab", "degraded"), ("aa", "clean"), ("abb", "degraded")])
def test_a_call_that_is_in_one_reply_twice_is_made_once(ask, ids, expected):
    bank, model = Bank(), Script(steps=[[{**paying(), "id": each} for each in ids]])
    assert (verdict(ask(model, bank.pay)), bank.attempts) == (expected, [5])
    assert [message.text[-9:] for message in model.seen[-1][2:]] == ["receipt-1"] * len(ids)


def test_the_providers_duplicate_of_a_repeat_still_degrades(ask):
    assert verdict(ask([[paying()], [{**paying(), "id": "a"}] * 2], Bank().pay)) == "degraded"


def test_the_result_of_a_return_direct_tool_that_was_called_twice_is_the_answer(ask):
    bank = Bank()
    bank.pay.return_direct = True
    assert (ask([[paying(), paying()]], bank.pay)[-1].text, bank.attempts) == ("receipt-1", [5])


@pytest.mark.parametrize("steps", [[[paying()], [paying(6)], [paying()]], [[paying(), paying(6), paying()]]])
def test_a_repeat_after_another_effect_is_left_to_a_person(ask, steps):
    bank = Bank()
    messages = ask(steps, bank.pay)
    assert (sorted(bank.attempts), verdict(messages)) == ([5, 6], "review")

    assert verdict(ask([[paying()]], bank.pay, messages=[*messages, HumanMessage("Yes, again.")])) == "clean"
    assert len(bank.attempts) == 3


def test_allow_repeats_lifts_the_rule(ask):
    bank = Bank()
    assert verdict(ask([[paying(), paying()], [paying()]], bank.pay, allow_repeats=True)) == "clean"
    assert bank.attempts == [5, 5, 5]


def test_a_call_counts_as_a_person_edited_it():
    bank, thread = Bank(), {"configurable": {"thread_id": "1"}}
    model = Script(steps=[[paying(500), paying(50)], [paying(50)], Failure("auth", "No.")])
    middleware = [HumanInTheLoopMiddleware({"pay": True}), RecoveryMiddleware()]
    agent = create_agent(model, [bank.pay], middleware=middleware, checkpointer=InMemorySaver())
    edit, approve = {"type": "edit", "edited_action": paying(50)}, {"type": "approve"}

    agent.invoke({"messages": "Pay"}, thread)
    agent.invoke(Command(resume={"decisions": [edit, approve]}), thread)
    with pytest.raises(AgentExecutionError) as caught:
        agent.invoke(Command(resume={"decisions": [approve]}), thread)

    assert bank.attempts == [50]
    assert [effect.arguments for effect in caught.value.effects] == [{"amount": 50}]


@pytest.mark.parametrize(("kind", "attempts"), [("auth", 1), ("quota", 1), ("rate_limit", 6)])
def test_a_side_effect_tool_that_is_out_of_service_stops_the_agent(ask, kind, attempts):
    bank = Bank(*(Failure(kind, "No.") for _ in range(9)))
    with pytest.raises(ToolExecutionError) as caught:
        ask([[paying()]], bank.pay)
    assert (caught.value.failure.kind, len(bank.attempts)) == (kind, attempts)


@pytest.mark.parametrize(
    ("kind", "idempotent", "then", "expected"),
    [
        ("not_found", True, 6, "clean"),
        ("not_found", False, 6, "degraded"),
        ("not_found", False, 5, "clean"),
        ("unavailable", True, 6, "degraded"),
        ("auth", True, 6, "review"),
        ("auth", True, 5, "clean"),
    ],
)
def test_which_success_makes_a_failure_good(ask, kind, idempotent, then, expected):
    messages = ask([[paying()], [paying(then)]], Bank(Failure(kind, "No.")).pay, idempotent=idempotent)
    assert verdict(messages) == expected


@pytest.mark.parametrize("mistake", [paying("five"), {"name": "transfer", "args": {}}])
def test_a_mistake_degrades_until_it_is_made_good(ask, mistake):
    assert verdict(ask([[mistake]], Bank().pay)) == "degraded"
    assert verdict(ask([[mistake], [paying()]], Bank().pay)) == "clean"


@pytest.mark.parametrize(
    ("then", "error"),
    [
        ([Failure("auth", "No.")], AgentExecutionError),
        ([[paying()]] * 9, MaxIterationsExceededError),
        ([[paying(6)]], OutcomeUnknownError),
    ],
)
def test_every_error_names_the_effects_before_it(ask, then, error):
    with pytest.raises(error, match=r"took place: pay\(amount=5\)\.") as caught:
        ask([[paying()], *then], Bank(None, TimeoutError()).pay)
    assert [effect.result for effect in caught.value.effects] == ["receipt-1"]


def test_an_error_tells_of_the_other_calls_of_its_reply(ask):
    all_started = threading.Barrier(3)

    @lc.tool
    def pay(amount: int) -> str:
        """Pay."""
        all_started.wait(20)
        if amount != 1:
            raise Failure("auth", "No.") if amount == 2 else TimeoutError()
        return "paid"

    with pytest.raises(OutcomeUnknownError, match=r"took place: pay\(amount=1\)\.") as caught:
        ask([[paying(2), paying(3), paying(1)]], pay)
    assert caught.value.tool_input == {"amount": 3}


def test_verify_finds_the_effect(ask):
    bank = Bank(TimeoutError())
    messages = ask(
        [[paying("5")], [paying()]], bank.pay, verify=lambda amount, currency: Done([amount, currency])
    )
    assert (messages[2].text, bank.attempts) == ('[5.0, "EUR"]', [5])


def test_not_done_counts_after_the_wait_and_the_call_is_made_again(ask, clock):
    bank = Bank(TimeoutError())
    assert verdict(ask([[paying()]], bank.pay, verify=lambda: NotDone())) == "clean"
    assert (bank.attempts, clock.sleeps) == ([5, 5], [30])


def test_an_effect_that_shows_late_is_not_made_again(ask):
    bank, findings = Bank(TimeoutError()), [Done("late"), NotDone()]
    assert (ask([[paying()]], bank.pay, verify=lambda: findings.pop())[2].text, bank.attempts) == (
        "late",
        [5],
    )


def test_verified_attempts_are_bounded(ask):
    bank = Bank(TimeoutError(), *(Failure("rate_limit", "Wait.") for _ in range(9)))
    with pytest.raises(ToolExecutionError, match="rate_limit"):
        ask([[paying()]], bank.pay, verify=lambda: NotDone(), recovery=Recovery(attempts=3))
    with pytest.raises(ToolExecutionError, match=r"none of its attempts \(1\)"):
        ask([[paying()]], Bank(TimeoutError()).pay, verify=lambda: NotDone(), recovery=Recovery(attempts=1))
    assert len(bank.attempts) == 3


def test_a_call_that_may_still_be_running_is_not_made_again(ask):
    release, looks = threading.Event(), []

    class Pay(lc.BaseTool):
        name: str = "pay"
        description: str = "Pay."

        def _run(self, amount: int):
            release.wait(20)

    def find():
        looks.append(None)
        if len(looks) == 2:
            release.set()
        return NotDone()

    with pytest.raises(OutcomeUnknownError, match="may still be running"):
        ask([[paying()]], Pay(), verify=find, timeout=0.05)
    assert len(looks) == 2


def test_verify_settles_nothing_with_a_wrong_answer_or_an_identical_earlier_call(ask):
    with pytest.raises(OutcomeUnknownError, match="returned a bool"):
        ask([[paying()]], Bank(TimeoutError()).pay, verify=lambda: False)

    bank = Bank(None, TimeoutError())
    earlier = [*ask([[paying()]], bank.pay), HumanMessage("Again.")]
    with pytest.raises(OutcomeUnknownError, match="identical call"):
        ask([[paying()]], bank.pay, messages=earlier, verify=lambda: Done("receipt-1"))


@pytest.mark.parametrize(
    "option",
    [
        {"fallback": print},
        {"undo": print},
        {"review": Review()},
        {"idempotent_for": 60},
        {"name": "transfer"},
        {"description": "Transfer."},
        {"verify": lambda ctx: NotDone()},
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused_by_name(ask, option):
    model = Script(steps=[])
    with pytest.raises(ValidationError, match=f"{next(iter(option))}="):
        ask(model, Bank().pay, **option)
    assert not model.seen


def test_a_bare_langchain_tool_declares_nothing():
    with pytest.raises(ValidationError, match=r"dalsegno\.tool"):
        RecoveryMiddleware(tools=[Bank().pay])
