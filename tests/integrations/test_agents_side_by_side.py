"""Agents that a plain `def` runs at once, and the code around an agent when the run stops."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from importlib import import_module
from multiprocessing.pool import ThreadPool

import pydantic_ai
import pytest
from langchain.agents import create_agent
from langchain_core.runnables import RunnableConfig, RunnableLambda, RunnableParallel
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Send
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.chat_models import openai
from support.processes import wait_until
from support.workflows import answer

from dalsegno import (
    Budget,
    BudgetExceededError,
    OutcomeUnknownError,
    Review,
    WorkflowUsageError,
    tool,
    workflow,
)
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.integrations.pydantic_ai import Durability
from dalsegno.testing import ScriptedServer, call

pytestmark = pytest.mark.timeout(30)

USERS = ["ann", "bob", "cy"]
CANCELLED = [f"cancelled {each}" for each in USERS]
QUESTION = {"messages": "Cancel my plan."}
MODULES = ["pydantic_ai_agent", "openai_agents_agent", "langchain_agent", "sdk_loop"]
user = ContextVar("user")


def cancels(request):
    return request.messages[-1].text if request.messages[-1].role == "tool" else call("cancel_plan")


def check_resume(serve_all, cancelled):
    """The users' requests and calls are all equal. The last user's come first."""

    @workflow
    def job(flow):
        return [serve_all(server), flow.review("Is that all?")][0]

    with ScriptedServer(respond=cancels) as server:
        job.run(run_id="r")
        output = answer(job)
    assert (output.parsed, output.degraded) == (CANCELLED, False)
    assert (cancelled, len(server.requests)) == (USERS[::-1], 6)


def has_its_turn(name, cancelled):
    return set(USERS[USERS.index(name) + 1 :]) <= set(cancelled)


@pytest.mark.parametrize("module", MODULES)
def test_each_task_of_asyncio_run_keeps_its_own_results(module):
    run, cancelled = import_module(f"integrations.agents.{module}").run, []

    async def cancel_plan() -> str:
        """Cancel the user's plan."""
        cancelled.append(user.get())
        return f"cancelled {user.get()}"

    async def serve(url, name):
        user.set(name)
        while not has_its_turn(name, cancelled):
            await asyncio.sleep(0.005)
        return await run(url, [cancel_plan], "Cancel my plan.")

    async def main(url):
        return await asyncio.gather(*(serve(url, each) for each in USERS))

    check_resume(lambda server: asyncio.run(main(server.url)), cancelled)


def test_a_langchain_agent_in_a_bare_thread_is_refused_before_it_spends():
    @workflow
    def job():
        agent = create_agent(openai(server), [], middleware=[RecoveryMiddleware()])
        with ThreadPool(1) as pool:
            pool.map(agent.invoke, [QUESTION])

    with ScriptedServer("Done.") as server, pytest.raises(WorkflowUsageError, match=r"threading\.Thread"):
        job.run()
    assert not server.requests


def by_batch(serve):
    return RunnableLambda(serve).batch(USERS)


def by_parallel(serve):
    parts = {each: lambda _, each=each: serve(each) for each in USERS}
    return list(RunnableParallel(parts).invoke({}).values())


def by_send(serve):
    graph = StateGraph(MessagesState).add_node("serve", lambda sent: {"messages": serve(sent["name"])})
    graph.add_conditional_edges(START, lambda _: [Send("serve", {"name": each}) for each in USERS])
    return [message.text for message in graph.compile().invoke({"messages": []})["messages"]]


def by_pool(serve):
    with ThreadPoolExecutor() as pool:
        return list(pool.map(serve, USERS))


@pytest.mark.parametrize("spread", [by_batch, by_parallel, by_send, by_pool])
def test_each_thread_of_a_langchain_agent_keeps_its_own_results(spread):
    cancelled = []

    def cancel_plan(config: RunnableConfig) -> str:
        """Cancel the user's plan."""
        cancelled.append(config["configurable"]["user"])
        return f"cancelled {config['configurable']['user']}"

    def serve_all(server):
        agent = create_agent(openai(server), [cancel_plan], middleware=[RecoveryMiddleware()])

        def serve(name):
            wait_until(lambda: has_its_turn(name, cancelled))
            return str(agent.invoke(QUESTION, {"configurable": {"user": name}})["messages"][-1].text)

        return spread(serve)

    check_resume(serve_all, cancelled)


@pytest.mark.timeout(8)  # less than a stuck replay's patience
def test_a_sync_stream_whose_instructions_have_changed_resumes_without_a_long_wait():
    hours = iter(["It is nine.", "It is ten."])

    @workflow
    def job(flow):
        model = OpenAIChatModel("m", provider=OpenAIProvider(base_url=f"{server.url}/v1", api_key="test-key"))
        agent = pydantic_ai.Agent(model, instructions=next(hours), capabilities=[Durability()])
        with agent.run_stream_sync("When?") as stream:
            text = "".join(stream.stream_text(delta=True))
        flow.review("Is that all?")
        return text

    with ScriptedServer("Soon.", "Now.") as server:
        job.run(run_id="r")
        assert answer(job).raw == "Now."


@pytest.mark.parametrize("stop", ["review", "unknown", "budget"])
@pytest.mark.parametrize("way", ["invoke", "stream", "batch", "asyncio.run", "worker"])
def test_the_code_around_a_langchain_agent_cannot_catch_a_stop(way, stop):
    caught, ended = [], threading.Event()

    def cancel_plan() -> str:
        """Cancel the user's plan."""
        raise TimeoutError("Billing did not answer.")

    async def serve_async():
        try:
            await agent.ainvoke(QUESTION)
        except Exception as error:
            caught.append(error)
        finally:
            ended.set()

    async def with_a_worker():
        await asyncio.wait([asyncio.create_task(serve_async())])

    def serve():
        ask = {
            "invoke": lambda: agent.invoke(QUESTION),
            "stream": lambda: list(agent.stream(QUESTION, stream_mode="messages")),
            "batch": lambda: caught.extend(agent.batch([QUESTION] * 2, return_exceptions=True)),
            "asyncio.run": lambda: asyncio.run(serve_async()),
        }
        try:
            ask[way]()
        except Exception as error:
            caught.append(error)
        finally:
            ended.set()

    options = tool(cancel_plan, review=Review("Cancel?") if stop == "review" else None)
    budget = Budget(max_model_calls=1) if stop == "budget" else None
    job = workflow(with_a_worker if way == "worker" else serve, name="job", budget=budget)
    with ScriptedServer(respond=lambda _: call("missing" if budget else "cancel_plan")) as server:
        agent = create_agent(openai(server), [cancel_plan], middleware=[RecoveryMiddleware(tools=[options])])
        if stop == "review":
            assert job.run().status == "waiting"
        else:
            with pytest.raises(BudgetExceededError if budget else OutcomeUnknownError):
                job.run()
        assert ended.wait(5)
    assert caught == []
