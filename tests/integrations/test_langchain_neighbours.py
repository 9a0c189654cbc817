"""The middleware beside LangChain's other middleware, its MCP tools and LangGraph's retries."""

import asyncio
from contextlib import suppress
from contextvars import Context
from functools import partial

import fastmcp
import pytest
from langchain.agents import create_agent
from langchain.agents import middleware as theirs
from langchain.agents.structured_output import ProviderStrategy
from langchain_core import tools as lc
from langchain_core._api import suppress_langchain_beta_warning
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import FakeListChatModel
from langchain_core.messages import ToolMessage
from langchain_core.runnables import RunnableLambda, RunnablePassthrough
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState, StateGraph
from langgraph.types import RetryPolicy
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel
from support.chat_models import openai

from dalsegno import (
    AgentExecutionError,
    OutcomeUnknownError,
    Runs,
    ValidationError,
    WorkflowError,
    tool,
    workflow,
)
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer, call, truncated

pytestmark = pytest.mark.usefixtures("clock")

QUESTION = {"messages": "Pay"}
PAY = call("pay", amount=5)
THREAD = {"configurable": {"thread_id": "1"}}


def bank(fault=None):
    paid = []

    @lc.tool
    def pay(amount: int):
        """Pay."""
        paid.append(amount)
        if fault:
            raise fault
        return f"receipt {len(paid)}"

    return pay, paid


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    "other",
    [
        theirs.ModelRetryMiddleware(),
        theirs.ToolRetryMiddleware(),
        theirs.ModelFallbackMiddleware(FakeListChatModel(responses=[])),
    ],
)
def test_langchains_retries_and_fallbacks_are_refused_by_name(other, order):
    with pytest.raises(ValidationError, match=f"{other.name} can't be used"):
        create_agent(FakeListChatModel(responses=[]), middleware=[other, RecoveryMiddleware()][::order])


@theirs.wrap_tool_call
def careless(request, handler):
    for _ in range(3):
        with suppress(Exception):
            return handler(request)
    return ToolMessage("It failed. Try again.", tool_call_id=request.tool_call["id"])


@pytest.mark.parametrize("order", [1, -1])
def test_a_middleware_that_retries_and_catches_cannot_hide_an_unknown_outcome(order):
    pay, paid = bank(KeyError("receipt"))
    with ScriptedServer(PAY) as server, pytest.raises(OutcomeUnknownError):
        create_agent(openai(server), [pay], middleware=[careless, RecoveryMiddleware()][::order]).invoke(
            QUESTION
        )
    assert paid == [5]


@pytest.mark.parametrize(
    ("fault", "error", "is_hosted"),
    [
        (None, AgentExecutionError, False),
        (None, AgentExecutionError, True),
        (KeyError(), OutcomeUnknownError, False),
    ],
)
def test_a_nodes_retry_policy_repeats_no_side_effect(fault, error, is_hosted):
    pay, paid = bank(fault)
    with ScriptedServer(
        respond=lambda request: PAY if len(request.messages) == 1 else truncated("It")
    ) as server:
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()])
        policy = RetryPolicy(initial_interval=0, jitter=False)
        graph = (
            StateGraph(MessagesState).add_node("a", agent, retry_policy=policy).set_entry_point("a").compile()
        )
        for runs in (1, 2):
            with pytest.raises(error):
                workflow(lambda: graph.invoke(QUESTION), name="shop").run() if is_hosted else graph.invoke(
                    QUESTION
                )
            assert paid == [5] * runs


def invoked(runnable, given, config=None, *, is_async):
    return asyncio.run(runnable.ainvoke(given, config)) if is_async else runnable.invoke(given, config)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_nodes_retry_policy_cannot_pass_over_an_unknown_outcome_with_a_checkpointer(is_async):
    pay, paid = bank(KeyError())
    with ScriptedServer(PAY, "All is well.") as server:
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()])

        async def ask(state):
            return await agent.ainvoke(state)

        node = ask if is_async else lambda state: agent.invoke(state)
        policy = RetryPolicy(initial_interval=0, jitter=False)
        graph = StateGraph(MessagesState).add_node("a", node, retry_policy=policy).set_entry_point("a")
        graph = graph.compile(InMemorySaver())
        with pytest.raises(OutcomeUnknownError) as caught:
            invoked(graph, QUESTION, THREAD, is_async=is_async)
        Runs().settle(caught.value.run_id, done=True, result="Paid.")
        messages = invoked(graph, None, THREAD, is_async=is_async)["messages"]
    assert (paid, [each.text for each in messages[-2:]]) == ([5], ["Paid.", "All is well."])


@pytest.mark.parametrize(("is_async", "has_checkpointer"), [(False, False), (True, False), (False, True)])
def test_the_agents_with_retry_repeats_no_side_effect(is_async, has_checkpointer):
    pay, paid = bank()
    with ScriptedServer(*[PAY, truncated("It")] * 3) as server:
        saver = InMemorySaver() if has_checkpointer else None
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()], checkpointer=saver)
        for turns in (1, 2):  # the same message from the caller is a new turn
            with pytest.raises(AgentExecutionError):
                invoked(agent.with_retry(wait_exponential_jitter=False), QUESTION, THREAD, is_async=is_async)
            assert paid == [5] * turns


def retried(agent, *, is_in_chain):
    runnable = RunnablePassthrough() | agent if is_in_chain else agent
    return runnable.with_retry(wait_exponential_jitter=False)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("place", ["alone", "in a chain", "with its own callbacks"])
def test_with_retry_repeats_no_side_effect_of_a_batch(is_async, place):
    def respond(request):
        text = request.messages[0].text
        if text == "Flaky":
            return next(flaky)
        return call("pay", amount=int(text)) if len(request.messages) == 1 else truncated("It")

    (pay, paid), flaky = bank(), iter([truncated("It"), "Hello."])
    inputs = [{"messages": text} for text in ("Flaky", "1", "2", "2")]
    with ScriptedServer(respond=respond) as server:
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()])
        hidden = RunnableLambda(lambda given: agent.invoke(given, {"callbacks": []}))
        runnable = retried(hidden if "callbacks" in place else agent, is_in_chain="chain" in place)
        batch = partial(runnable.abatch if is_async else runnable.batch, inputs, return_exceptions=True)
        state, *errors = asyncio.run(batch()) if is_async else batch()
    assert (sorted(paid), state["messages"][-1].text) == ([1, 2, 2], "Hello.")
    assert [error.effects[0].arguments["amount"] for error in errors] == [1, 2, 2]


@pytest.mark.parametrize("is_async", [False, True])
def test_with_retry_repeats_no_side_effect_of_a_batch_whose_first_error_is_not_the_agents(is_async):
    def check(given):
        if given["messages"] == "Bad":
            raise ConnectionError
        return given

    pay, paid = bank()
    with ScriptedServer(*[PAY, truncated("It")] * 3) as server:
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()])
        chain = (RunnableLambda(check) | agent).with_retry(wait_exponential_jitter=False)
        inputs = [{"messages": "Bad"}, QUESTION]
        batch = partial(chain.abatch if is_async else chain.batch, inputs, return_exceptions=True)
        errors = asyncio.run(batch()) if is_async else batch()
    assert (paid, [*map(type, errors)]) == ([5], [ConnectionError, AgentExecutionError])


def test_with_retry_repeats_no_side_effect_if_the_chain_raises_an_error_of_its_own():
    def ask(given):
        with suppress(AgentExecutionError):
            return agent.invoke(given)
        raise ConnectionError

    pay, paid = bank()
    with ScriptedServer(*[PAY, truncated("It")] * 3) as server:
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()])
        with pytest.raises(ConnectionError):
            RunnableLambda(ask).with_retry(wait_exponential_jitter=False).invoke(QUESTION)
    assert paid == [5]


@pytest.mark.parametrize(("is_in_chain", "is_retried"), [(False, False), (False, True), (True, False)])
def test_another_call_with_the_same_text_does_not_get_a_retried_calls_error(is_in_chain, is_retried):
    class Meanwhile(BaseCallbackHandler):
        raise_error = True

        def on_chain_start(self, *_, tags, **__):
            if "retry:attempt:2" in tags:
                other = retried(agent, is_in_chain=False) if is_retried else agent
                answers.append(Context().run(other.invoke, QUESTION)["messages"][-1].text)

    (pay, paid), answers = bank(), []
    script = PAY, truncated("It"), *[truncated("It")] * is_retried, "Hello."
    with ScriptedServer(*script) as server:
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()])
        with pytest.raises(AgentExecutionError):
            retried(agent, is_in_chain=is_in_chain).invoke(QUESTION, {"callbacks": [Meanwhile()]})
    assert (paid, answers) == ([5], ["Hello."])


@pytest.mark.parametrize("config", [None, {"callbacks": []}], ids=["inherited", "own"])
def test_the_with_retry_of_a_function_around_the_agent_repeats_no_side_effect(config):
    pay, paid = bank()
    with ScriptedServer(PAY, truncated("It")) as server:
        agent = create_agent(openai(server), [pay], middleware=[RecoveryMiddleware()])
        function = RunnableLambda(lambda given: agent.invoke(given, config))
        with pytest.raises(AgentExecutionError, match="cut off"):
            function.with_retry(wait_exponential_jitter=False).invoke(QUESTION)
    assert (paid, len(server.requests)) == ([5], 2)


def test_the_agents_with_retry_goes_ahead_if_nothing_was_done():
    with ScriptedServer(truncated("It"), "Hello.") as server:
        agent = create_agent(openai(server), middleware=[RecoveryMiddleware()])
        state = agent.with_retry(wait_exponential_jitter=False).invoke(QUESTION)
    assert state["messages"][-1].text == "Hello."


@pytest.mark.parametrize("kind", [theirs.ModelCallLimitMiddleware, theirs.ToolCallLimitMiddleware])
def test_a_limit_whose_notice_would_pass_for_the_answer_is_refused(kind):
    def shop(exit_behavior):
        middleware = [kind(run_limit=1, exit_behavior=exit_behavior), RecoveryMiddleware()]
        agent = create_agent(openai(server), [bank()[0]], middleware=middleware)
        return workflow(lambda: agent.invoke(QUESTION)["messages"][-1].text, name="shop")

    with ScriptedServer(PAY, call("pay", amount=6)) as server:
        with pytest.raises(ValidationError, match='exit_behavior="error"'):
            shop("end")
        with pytest.raises(WorkflowError, match="limit"):
            shop("error").run()


def test_a_call_that_a_limit_has_blocked_degrades_the_answer():
    pay, paid = bank()
    with ScriptedServer(*[PAY, call("pay", amount=6), "Paid."] * 2) as server:
        middleware = [theirs.ToolCallLimitMiddleware(run_limit=1), RecoveryMiddleware()]
        agent = create_agent(openai(server), [pay], middleware=middleware)
        assert agent.invoke(QUESTION)["messages"][-1].response_metadata["dalsegno"]["degraded"]
        assert workflow(lambda: agent.invoke(QUESTION)["messages"][-1].text, name="shop").run().degraded
    assert paid == [5, 5]


@pytest.mark.parametrize(
    ("fault", "refusals", "is_refused"),
    [
        (ToolError("Declined."), [], False),
        (ToolError("Declined."), [lc.ToolException], True),
        (KeyError("receipt"), [lc.ToolException], False),
    ],
)
def test_an_mcp_servers_error_is_no_refusal_unless_that_is_declared(fault, refusals, is_refused):
    with suppress_langchain_beta_warning():
        from langchain.mcp import as_langchain_tool
    mcp = MCPServer("bank")

    @mcp.tool()
    async def pay(amount: int) -> str:
        raise fault

    async def run(server):
        async with fastmcp.Client(mcp) as client:
            remote = await as_langchain_tool((await client.list_tools())[0], client)
            middleware = [RecoveryMiddleware(tools=[tool(remote, refusals=refusals)])]
            with suppress(OutcomeUnknownError):
                return await create_agent(openai(server), [remote], middleware=middleware).ainvoke(QUESTION)

    with ScriptedServer(PAY, "It was declined.") as server:
        state = asyncio.run(run(server))
    assert (bool(state), len(server.requests)) == (is_refused, 1 + is_refused)


@pytest.mark.parametrize(("allow_repeats", "each_turn"), [(False, 1), (True, 2)])
def test_a_summary_neither_repeats_a_recorded_side_effect_nor_hides_a_new_one(allow_repeats, each_turn):
    pay, paid = bank()
    middleware = [
        theirs.SummarizationMiddleware(
            FakeListChatModel(responses=["So far."]), trigger=("messages", 4), keep=("messages", 2)
        ),
        RecoveryMiddleware(tools=[tool(pay, allow_repeats=allow_repeats)]),
    ]
    with ScriptedServer(*[PAY, call("pay", amount=6), PAY, "Paid."] * 2) as server:
        agent = create_agent(openai(server), [pay], middleware=middleware, checkpointer=InMemorySaver())
        for turns in (1, 2):
            agent.invoke(QUESTION, {"configurable": {"thread_id": "1"}})
            assert (paid.count(5), paid.count(6)) == (turns * each_turn, turns)


def test_a_call_named_after_the_response_format_is_sent_back():
    class Total(BaseModel):
        amount: int

    with ScriptedServer(call("Total", amount=5), '{"amount": 5}') as server:
        agent = create_agent(
            openai(server),
            [bank()[0]],
            response_format=ProviderStrategy(Total),
            middleware=[RecoveryMiddleware()],
        )
        assert agent.invoke(QUESTION)["structured_response"] == Total(amount=5)
    assert "as your reply's text" in server.requests[1].body["messages"][-1]["content"]
