"""An async client that the user keeps between runs, and uses in an agent's tool."""

import asyncio

import agents
import pydantic_ai
import pytest
from openai import AsyncOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.processes import wait_until

from dalsegno import workflow
from dalsegno.integrations.openai_agents import durable
from dalsegno.integrations.pydantic_ai import Durability
from dalsegno.runtime import loop_threads
from dalsegno.testing import ScriptedServer, call


@pytest.fixture
def server(monkeypatch):
    def respond(request):
        return call("summarise") if request.tools and request.messages[-1].role != "tool" else "Done."

    monkeypatch.setattr(loop_threads, "STUCK", 60)  # a loaded machine must not pass for a stuck loop
    with ScriptedServer(respond=respond) as server:
        yield server


def client_of(server):
    return AsyncOpenAI(base_url=f"{server.url}/v1", api_key="test", max_retries=0)


def summariser(client):
    async def summarise() -> str:
        reply = await client.chat.completions.create(model="m", messages=[{"role": "user", "content": "Sum"}])
        return reply.choices[0].message.content

    return summarise


def pydantic_agent(client, *tools):
    model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
    return pydantic_ai.Agent(model, tools=tools, capabilities=[Durability()])


@pytest.mark.parametrize("way", ["pydantic-ai", "pydantic-ai, sync", "OpenAI Agents, sync"])
def test_a_tool_may_share_the_models_client_from_run_to_run(server, way):
    client = client_of(server)
    theirs = pydantic_agent(client, summariser(client))
    model = agents.OpenAIChatCompletionsModel("m", client)
    other = durable(agents.Agent("A", model=model, tools=[agents.function_tool(summariser(client))]))
    config = agents.RunConfig(tracing_disabled=True)

    async def ask():
        return (await theirs.run("Go")).output

    function = {
        "pydantic-ai": ask,
        "pydantic-ai, sync": lambda: theirs.run_sync("Go").output,
        "OpenAI Agents, sync": lambda: agents.Runner.run_sync(other, "Go", run_config=config).final_output,
    }[way]
    outputs = [workflow(function, name="ask").run() for _ in range(4)]
    assert [(output.raw, output.failures) for output in outputs] == [("Done.", [])] * 4
    assert len(server.requests) == 12


def test_a_models_client_still_works_on_the_users_own_loop_after_a_run(server):
    client = client_of(server)
    workflow(lambda: pydantic_agent(client).run_sync("Go").output, name="ask").run()

    async def use():
        async with client:
            return await summariser(client)()

    assert asyncio.run(use()) == "Done."


def test_clients_that_are_closed_after_each_run_leave_no_connections_open(server):
    clients, sockets = [], []

    async def note(response):
        sockets.append(response.extensions["network_stream"].get_extra_info("socket"))

    @workflow
    async def ask() -> None:
        async with client_of(server) as client:
            clients.append(client)
            client._client.event_hooks["response"].append(note)
            await pydantic_agent(client).run("Go")

    for _ in range(3):
        ask.run()
    wait_until(lambda: [each.fileno() for each in sockets[:2]] == [-1, -1])
