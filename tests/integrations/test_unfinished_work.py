"""Work that a framework leaves undone is labelled, or explained."""

import asyncio
import re

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.tools import StructuredTool
from langgraph.checkpoint.memory import InMemorySaver
from pydantic import BaseModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.chat_models import openai
from support.pipelines import fails

from dalsegno import AgentExecutionError, Failure, OutcomeUnknownError, Runs, workflow
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.integrations.pydantic_ai import Durability
from dalsegno.testing import ScriptedServer, call

THREAD = {"configurable": {"thread_id": "1"}}
SPENT = Failure("quota", "Spent.")


class Answer(BaseModel):
    text: str


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(("strategy", "payments"), [("early", []), ("exhaustive", [30])])
def test_a_call_that_pydantic_ai_skips_degrades_the_run(strategy, payments, stream):
    paid = []

    def pay(amount: int) -> None:
        paid.append(amount)

    @workflow
    async def desk() -> Answer:
        model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="test-key"))
        options = {"output_type": Answer, "end_strategy": strategy, "capabilities": [Durability()]}
        async with pydantic_ai.Agent(model, tools=[pay], **options) as agent:
            if not stream:
                return (await agent.run("Pay")).output
            async with agent.run_stream("Pay") as result:
                return await result.get_output()

    with ScriptedServer([call("pay", amount=30), call("final_result", text="Paid.")]) as server:
        output = desk.run()

    assert (paid, output.degraded) == (payments, not payments)
    assert ["'pay' was not made" in each.message for each in output.failures] == [True] * (not payments)


def manager(server, inner, checkpointer=None):
    def billing() -> str:
        """Ask the clerk."""
        return inner.invoke({"messages": "Look"})["messages"][-1].text

    tools = [StructuredTool.from_function(billing)]
    return create_agent(openai(server), tools, middleware=[RecoveryMiddleware()], checkpointer=checkpointer)


def invoke(agent, given, config=THREAD, *, is_async=False):
    result = asyncio.run(agent.ainvoke(given, config)) if is_async else agent.invoke(given, config)
    return result["messages"][-1]


@pytest.mark.parametrize("saver", [lambda: None, InMemorySaver], ids=["plain", "checkpointer"])
@pytest.mark.parametrize("faults", [[], [SPENT]], ids=["first model", "fallback"])
def test_a_sub_agents_fallback_degrades_the_outer_turn_only(saver, faults):
    with ScriptedServer(call("billing"), *faults, "Found.", "Done.", "Bye.") as server:
        middleware = [RecoveryMiddleware(fallback_models=[openai(server)])]
        agent = manager(server, create_agent(openai(server), middleware=middleware), saver())
        replies = [invoke(agent, {"messages": text}) for text in ("Go", "Thanks")]

    assert [reply.response_metadata["dalsegno"]["degraded"] for reply in replies] == [bool(faults), False]


def test_the_sub_agents_label_is_recorded_with_the_call():
    with ScriptedServer(call("billing"), SPENT, "Found.", "Done.", "Done again.") as server:
        middleware = [RecoveryMiddleware(fallback_models=[openai(server)])]
        agent = manager(server, create_agent(openai(server), middleware=middleware), InMemorySaver())
        invoke(agent, {"messages": "Go"})
        before_the_call = next(each for each in agent.get_state_history(THREAD) if each.next == ("tools",))
        reply = invoke(agent, None, before_the_call.config)

    assert (reply.text, reply.response_metadata["dalsegno"]["degraded"]) == ("Done again.", True)


def test_a_mistake_that_the_sub_agent_made_good_degrades_nothing():
    def look_up() -> str:
        """Look."""
        return "30"

    with ScriptedServer(call("billing"), call("nope"), call("look_up"), "Found.", "Done.") as server:
        inner = create_agent(openai(server), [look_up], middleware=[RecoveryMiddleware()])
        reply = invoke(manager(server, inner), {"messages": "Go"})

    assert reply.response_metadata["dalsegno"]["degraded"] is False


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_new_message_after_an_unknown_outcome_names_the_call_and_a_way_on(is_async):
    paid = []

    def pay(amount: int) -> str:
        """Pay."""
        paid.append(amount)
        raise TimeoutError

    with ScriptedServer(call("pay", amount=30), "Paid.", "Hello.") as server:
        agent = create_agent(
            openai(server), [pay], middleware=[RecoveryMiddleware()], checkpointer=InMemorySaver()
        )
        first = fails(OutcomeUnknownError, invoke, agent, {"messages": "Go"}, is_async=is_async)
        error = fails(OutcomeUnknownError, invoke, agent, {"messages": "Hello?"}, is_async=is_async)
        assert (error.run_id, error.tool_input) == (first.run_id, {"amount": 30})
        assert f"dalsegno settle {first.run_id}" in str(error)

        Runs().settle(error.run_id, done=True, result="receipt")
        settled = fails(AgentExecutionError, invoke, agent, {"messages": "Anyone?"}, is_async=is_async)
        [checkpoint] = {re.search(r"checkpoint_id '(.+?)'", str(each))[1] for each in (error, settled)}
        earlier = {"configurable": {"thread_id": "1", "checkpoint_id": checkpoint}}

        assert invoke(agent, None, earlier, is_async=is_async).text == "Paid."
        assert invoke(agent, {"messages": "Hello?"}, is_async=is_async).text == "Hello."
    assert paid == [30]
