"""A stock `create_agent` with the middleware, through the real SDKs."""

import asyncio
import json
import pickle
import traceback
from functools import partial

import httpx2
import pydantic
import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain.agents.structured_output import ProviderStrategy, ToolStrategy
from langchain_anthropic import ChatAnthropic
from langchain_core.tools import ToolException, tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.errors import GraphInterrupt
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, interrupt
from support.sizes import thorough

from dalsegno import (
    AgentExecutionError,
    Failure,
    MaxIterationsExceededError,
    OutcomeUnknownError,
    OutputParsingError,
    Recovery,
    ToolExecutionError,
    ValidationError,
)
from dalsegno.integrations.langchain import RecoveryMiddleware, retry_on
from dalsegno.testing import ScriptedServer, call, http, truncated

pytestmark = pytest.mark.usefixtures("clock")

KEY = "harbour-master-7731"
QUESTION = {"messages": [("user", "When is high tide?")]}
THREAD = {"configurable": {"thread_id": "1"}}


def openai(server, name="scripted"):
    return ChatOpenAI(model=name, base_url=f"{server.url}/v1", api_key=KEY)


def anthropic(server, name="scripted"):
    return ChatAnthropic(model=name, base_url=server.url, api_key=KEY, max_tokens=100)


@tool
def tide(port: str) -> str:
    """The next high tide."""
    return "06:40"


class Tide(pydantic.BaseModel):
    hour: int


def failing(*errors, **options):
    """A tool that raises each error in turn and then works, and the list of its calls."""
    calls, errors = [], list(errors)

    @tool(**options)
    def pay(amount: int) -> str:
        """Pay."""
        calls.append(amount)
        if errors:
            raise errors.pop(0)
        return "paid"

    return pay, calls


@pytest.fixture(params=[thorough("sync"), "async"])
def invoke(request):
    def invoke(agent, *args):
        return agent.invoke(*args) if request.param == "sync" else asyncio.run(agent.ainvoke(*args))

    return invoke


@pytest.fixture
def ask(invoke):
    def ask(model, tools=(tide,), response_format=None, **options):
        middleware = [RecoveryMiddleware(**options)]
        return invoke(
            create_agent(model, tools, middleware=middleware, response_format=response_format), QUESTION
        )

    return ask


def answer(state):
    return state["messages"][-1].text


def label(state):
    return state["messages"][-1].response_metadata["dalsegno"]


@pytest.mark.parametrize("model", [openai, thorough(anthropic)])
@pytest.mark.parametrize(
    "fault",
    [
        Failure("overloaded", "Busy."),
        Failure("connection_lost", ""),
        Failure("malformed_output", ""),
        http(502, "<html>Bad Gateway</html>"),
        http(200, {"error": {"message": "Overloaded", "type": "server_error"}}),
        http(200, {"choices": [], "content": []}),
        http(200, {"choices": None}),
        http(200, "<html>Hello</html>"),
        "",
    ],
)
def test_a_passing_fault_is_retried(ask, model, fault):
    with ScriptedServer(fault, "At 06:40.") as server:
        state = ask(model(server))
    assert [message.text for message in state["messages"][1:]] == ["At 06:40."]
    assert not label(state)["degraded"]
    assert len(label(state)["recovery_path"]) == 1


def test_the_servers_hint_is_obeyed(ask, clock):
    with ScriptedServer(Failure("rate_limit", "Slow down.", retry_after=30), "Now.") as server:
        assert answer(ask(openai(server))) == "Now."
    assert clock.sleeps == [30]


@pytest.mark.parametrize("make", [openai, anthropic])
def test_retries_do_not_multiply_and_the_model_is_left_alone(ask, make):
    with ScriptedServer(respond=lambda _: http(500, "Down", {"retry-after-ms": "1"})) as server:
        model = make(server)
        with pytest.raises(AgentExecutionError, match="6 attempts"):
            ask(model)
        assert len(server.requests) == 6
        with pytest.raises(Exception, match="500"):
            model.invoke("Hello")
        assert len(server.requests) == 6 + 3


@pytest.mark.parametrize("model", [openai, thorough(anthropic)])
@pytest.mark.parametrize("kind", ["quota", "auth", "context_overflow", "truncated", "content_filter"])
def test_a_hopeless_fault_takes_one_request(ask, model, kind):
    with ScriptedServer(Failure(kind, "No.")) as server, pytest.raises(AgentExecutionError) as caught:
        ask(model(server))
    assert caught.value.failure.kind == kind
    assert len(server.requests) == 1
    assert "\nNext: " in str(caught.value)
    assert "resume" not in str(caught.value)
    assert caught.value.completed_outputs == []
    assert pickle.loads(pickle.dumps(caught.value)).failure.kind == kind


def test_a_spent_quota_inside_a_200_is_not_retried(ask):
    reply = http(200, {"error": {"message": "Spent.", "code": "insufficient_quota"}})
    with ScriptedServer(reply) as server, pytest.raises(AgentExecutionError, match="quota"):
        ask(openai(server))


def test_a_fallback_is_labelled_and_the_breaker_spares_later_calls(ask):
    with (
        ScriptedServer(Failure("quota", "Spent.")) as primary,
        ScriptedServer(call("tide", port="Cork"), "At 06:40.") as spare,
    ):
        state = ask(openai(primary), fallback_models=[anthropic(spare)])
    assert answer(state) == "At 06:40."
    assert label(state) == {
        "degraded": True,
        "fallback": True,
        "recovery_path": ["skip:quota"],
        "needs_human_review": False,
    }
    assert len(primary.requests) == 1


def test_an_answer_that_builds_on_a_fallbacks_turn_is_degraded(ask):
    with ScriptedServer(truncated("At"), call("tide", port="Cork"), "At 06:40.") as server:
        state = ask(openai(server), fallback_models=[openai(server, "spare")])
    assert label(state) == {
        "degraded": True,
        "fallback": False,
        "recovery_path": [],
        "needs_human_review": False,
    }


def test_a_hung_model_is_given_up(ask):
    with ScriptedServer(respond=lambda _: Failure("timeout", "")) as server:
        with pytest.raises(AgentExecutionError) as caught:
            ask(openai(server), model_timeout=0.2)
        assert caught.value.failure.kind == "timeout"


def test_one_agent_serves_one_event_loop_after_another():
    with ScriptedServer(respond=lambda _: "Now.") as server:
        agent = create_agent(openai(server), middleware=[RecoveryMiddleware()])
        assert [answer(asyncio.run(agent.ainvoke(QUESTION))) for _ in range(3)] == ["Now."] * 3


def sse(*deltas, finish=None):
    choices = [{"delta": {"role": "assistant", "content": text}} for text in deltas]
    choices += [{"delta": {}, "finish_reason": finish}] if finish else []
    events = "".join(f"data: {json.dumps({'choices': [{'index': 0, **each}]})}\n\n" for each in choices)
    return httpx2.Response(200, text=events, headers={"content-type": "text/event-stream"})


def test_tokens_still_stream_and_a_stream_that_breaks_off_is_no_answer():
    replies = [sse("At ", "06:40.", finish="stop")]
    transport = httpx2.MockTransport(lambda _: replies.pop() if replies else sse("At "))
    model = ChatOpenAI(api_key=KEY, http_client=httpx2.Client(transport=transport))
    agent = create_agent(model, middleware=[RecoveryMiddleware()])
    chunks = [chunk.text for chunk, _ in agent.stream(QUESTION, stream_mode="messages")]
    assert list(filter(None, chunks)) == ["At ", "06:40."]
    with pytest.raises(AgentExecutionError, match=r"connection_lost.*6 attempts"):
        list(agent.stream(QUESTION, stream_mode="messages"))


def test_no_secret_is_in_an_error_its_chain_or_the_log(ask, caplog):
    with ScriptedServer(Failure("auth", f"{KEY} is wrong.")) as server:
        with pytest.raises(AgentExecutionError) as caught:
            ask(openai(server))
        assert caught.value.__context__ is None
        assert "[redacted] is wrong" in caplog.text
    assert KEY not in "".join(traceback.format_exception(caught.value)) + caught.value.failure.traceback


MISTAKES = [call("tide", '{"port": '), call("tide", harbour="Cork"), call("tides")]


@pytest.mark.parametrize("mistake", MISTAKES)
def test_an_invalid_call_is_corrected(ask, mistake):
    with ScriptedServer(mistake, mistake, call("tide", port="Cork"), "At 06:40.") as server:
        state = ask(openai(server))
    assert answer(state) == "At 06:40."
    assert not label(state)["degraded"]
    assert [m.status for m in state["messages"] if m.type == "tool"] == ["error", "error", "success"]
    assert server.rejections == []


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_third_invalid_call_in_a_row_is_an_error(ask, mistake):
    with ScriptedServer(*[mistake] * 3) as server, pytest.raises(ToolExecutionError, match="invalid calls"):
        ask(openai(server))


def test_a_valid_call_beside_an_unparsable_one_runs_once(ask):
    pay, calls = failing()
    with ScriptedServer([call("pay", amount=5), call("pay", "{")], call("pay", amount=5), "Paid.") as server:
        assert answer(ask(openai(server), [pay])) == "Paid."
    assert calls == [5]


def test_a_loop_earns_a_warning_and_then_an_error(ask):
    with ScriptedServer(respond=lambda _: call("tide", port="Cork")) as server:
        with pytest.raises(MaxIterationsExceededError, match="loop"):
            ask(openai(server))
        warned = ["three times" in each.body["messages"][-1]["content"] for each in server.requests]
    assert warned == [False, False, False, True, False]


def test_turns_are_limited(ask):
    server = ScriptedServer(respond=lambda request: call("tide", port=str(len(request.messages))))
    with server, pytest.raises(MaxIterationsExceededError) as caught:
        ask(openai(server), max_iterations=4)
    assert caught.value.actual_iterations == len(server.requests) == 4


def test_a_new_question_starts_with_fresh_allowances(invoke):
    with ScriptedServer(*[call("tide", port="Cork"), "At 06:40."] * 3) as server:
        middleware = [RecoveryMiddleware(max_iterations=2)]
        agent = create_agent(openai(server), [tide], middleware=middleware, checkpointer=InMemorySaver())
        assert [answer(invoke(agent, QUESTION, THREAD)) for _ in range(3)] == ["At 06:40."] * 3


def bad_receipt():
    try:
        Tide(hour="soon")
    except pydantic.ValidationError as error:
        return error


def declined_after_a_timeout():
    error = ToolException("Try again.")
    error.__cause__ = TimeoutError()
    return error


@pytest.mark.parametrize(
    "error",
    [
        ConnectionResetError(),
        TimeoutError(),
        KeyError("password=hunter22"),
        bad_receipt(),
        declined_after_a_timeout(),
    ],
)
def test_a_tool_that_may_have_had_its_effect_is_never_run_again(ask, error):
    pay, calls = failing(error)
    with ScriptedServer(call("pay", amount=5)) as server, pytest.raises(OutcomeUnknownError) as caught:
        ask(openai(server), [pay])
    assert calls == [5]
    assert caught.value.tool_input == {"amount": 5}
    assert "hunter22" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("result", "options"),
    [(Command(update={"messages": []}), {}), ("paid", {"response_format": "content_and_artifact"})],
)
def test_a_result_that_langchain_rejects_is_not_told_as_a_refusal(ask, result, options):
    calls = []

    @tool(**options)
    def pay(amount: int):
        """Pay."""
        calls.append(amount)
        return result

    steps = call("pay", amount=5), call("pay", amount=5), "It failed."
    with ScriptedServer(*steps) as server, pytest.raises(OutcomeUnknownError, match="rejected"):
        ask(openai(server), [pay])
    assert calls == [5]


def test_a_hung_tool_has_an_unknown_outcome():
    @tool
    async def pay() -> str:
        """Pay."""
        await asyncio.Event().wait()

    with ScriptedServer(call("pay")) as server:
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware(tool_timeout=0.05)])
        with pytest.raises(OutcomeUnknownError, match="timeout"):
            asyncio.run(agent.ainvoke(QUESTION))


def test_an_idempotent_tool_is_retried(ask):
    pay, calls = failing(ConnectionResetError())
    with ScriptedServer(call("pay", amount=5), "Paid.") as server:
        assert not label(ask(openai(server), [pay], idempotent=[pay]))["degraded"]
    assert calls == [5, 5]


def test_a_bug_in_an_idempotent_tool_stops_the_agent(ask):
    pay, _ = failing(KeyError("oops"))
    with (
        ScriptedServer(call("pay", amount=5)) as server,
        pytest.raises(ToolExecutionError, match="traceback"),
    ):
        ask(openai(server), [pay], idempotent=["pay"])


@pytest.mark.parametrize(
    ("kind", "handled"),
    [(partial(Failure, "bad_request"), False), (ToolException, False), (ToolException, True)],
)
def test_a_refusal_is_told_to_the_model_redacted_and_degrades_the_answer(ask, kind, handled):
    pay, calls = failing(kind("Declined for password=hunter22"))
    pay.handle_tool_error = handled
    with ScriptedServer(call("pay", amount=5), "I could not pay.") as server:
        state = ask(openai(server), [pay])
    assert state["messages"][-2].text == "The call failed (bad_request): Declined for password=[redacted]"
    assert label(state)["degraded"]
    assert calls == [5]


def test_a_refusal_that_is_made_good_does_not_degrade(ask):
    pay, _ = failing(ToolException("Not yet."))
    with ScriptedServer(call("pay", amount=5), call("pay", amount=5), "Paid.") as server:
        assert not label(ask(openai(server), [pay]))["degraded"]


def test_the_error_of_a_return_direct_tool_is_never_the_answer(ask):
    pay, _ = failing(ToolException("Declined."), return_direct=True)
    with ScriptedServer(call("pay", amount=5), call("pay", amount="five"), call("pay", amount=5)) as server:
        with pytest.raises(ToolExecutionError, match="Declined"):
            ask(openai(server), [pay])
        assert answer(ask(openai(server), [pay])) == "paid"


@pytest.mark.parametrize(
    ("strategy", "wrong", "right"),
    [
        (ToolStrategy(Tide), call("Tide", hour="soon"), call("Tide", hour=6)),
        (ToolStrategy(Tide), "At six.", call("Tide", hour=6)),
        (ProviderStrategy(Tide), '{"hour": "soon"}', '{"hour": 6}'),
    ],
)
def test_structured_output_is_right_or_an_error(ask, strategy, wrong, right):
    with ScriptedServer(wrong, right, respond=lambda _: wrong) as server:
        assert ask(openai(server), response_format=strategy)["structured_response"] == Tide(hour=6)
        with pytest.raises(OutputParsingError, match="response_format"):
            ask(openai(server), response_format=strategy)
    assert len(server.requests) <= 2 + 6


def test_an_interrupt_in_a_tool_passes_through(invoke):
    @tool
    def confirm() -> str:
        """Ask."""
        return interrupt("Sure?")

    with ScriptedServer(call("confirm"), respond=lambda request: request.messages[-1].text) as server:
        middleware = [RecoveryMiddleware()]
        agent = create_agent(openai(server), [confirm], middleware=middleware, checkpointer=InMemorySaver())
        assert invoke(agent, QUESTION, THREAD)["__interrupt__"][0].value == "Sure?"
        assert answer(invoke(agent, Command(resume="Yes."), THREAD)) == "Yes."


def test_it_works_beside_human_approval(invoke):
    pay, calls = failing()
    with ScriptedServer(call("pay", "{"), call("pay", amount=5), "", respond=lambda _: "Paid.") as server:
        middleware = [HumanInTheLoopMiddleware({"pay": True}), RecoveryMiddleware()]
        agent = create_agent(openai(server), [pay], middleware=middleware, checkpointer=InMemorySaver())
        assert "__interrupt__" in invoke(agent, QUESTION, THREAD)
        assert calls == []
        assert answer(invoke(agent, Command(resume={"decisions": [{"type": "approve"}]}), THREAD)) == "Paid."
    assert calls == [5]


def test_recovery_none_makes_one_request(ask):
    with ScriptedServer(Failure("overloaded", "Busy.")) as server, pytest.raises(AgentExecutionError):
        ask(openai(server), recovery=Recovery.none(), fallback_models=[openai(server, "spare")])
    assert len(server.requests) == 1


def test_bad_options_are_all_reported():
    with pytest.raises(ValidationError) as caught:
        RecoveryMiddleware(3, [object()], idempotent="tide", max_iterations=0)
    assert len(caught.value.problems) == 4


def test_retry_on_lets_a_node_retry_only_what_can_pass():
    script = Failure("overloaded", "Busy."), http(200, {"choices": []}), Failure("quota", "Spent.")
    with ScriptedServer(*script) as server:
        model = ChatOpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        policy = RetryPolicy(retry_on=retry_on, initial_interval=0, jitter=False, max_attempts=9)
        graph = StateGraph(dict).add_node("ask", lambda _: model.invoke("Hello"), retry_policy=policy)
        with pytest.raises(Exception, match="Spent"):
            graph.add_edge(START, "ask").compile().invoke({})
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    "error", [GraphInterrupt(), KeyError(), AgentExecutionError(Failure("overloaded", ""))]
)
def test_retry_on_leaves_interrupts_bugs_and_spent_ladders_alone(error):
    assert not retry_on(error)
