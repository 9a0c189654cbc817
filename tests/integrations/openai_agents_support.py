"""Workflows that run an agent of the OpenAI Agents SDK."""

import agents
from agents import Runner
from openai import AsyncOpenAI, DefaultAsyncHttpxClient
from support.workflows import crash_once, crashed

from dalsegno import workflow
from dalsegno.integrations.openai_agents import durable

agents.set_tracing_disabled(True)

APIS = {"chat": agents.OpenAIChatCompletionsModel, "responses": agents.OpenAIResponsesModel}


def model(server, api="chat"):
    http = DefaultAsyncHttpxClient(verify=False)  # loading certificates is slow
    return APIS[api](
        "gpt-4o-mini", AsyncOpenAI(base_url=f"{server.url}/v1", api_key="test-key", http_client=http)
    )


def hosting(agent, way="run", *, idempotent=(), on_result=id, events=None, options=None, **run_options):
    def finish(result):
        on_result(result)
        return result.final_output

    async def run():
        return finish(await Runner.run(durable(agent, idempotent=idempotent), "Go", **run_options))

    def run_sync():
        return finish(Runner.run_sync(durable(agent, idempotent=idempotent), "Go", **run_options))

    async def run_streamed():
        result = Runner.run_streamed(durable(agent, idempotent=idempotent), "Go", **run_options)
        async for event in result.stream_events():
            ([] if events is None else events).append(event)
        return finish(result)

    return workflow({"run": run, "run_sync": run_sync, "run_streamed": run_streamed}[way], **options or {})


def replayed(agent, way="run", *, on_result=id, **options):
    """Break the workflow off when the agent has answered, and return the output of its resume."""
    crash = crash_once()
    flow = hosting(agent, way, on_result=lambda result: (on_result(result), crash()), **options)
    crashed(flow)
    return flow.resume("r")


def told(server):
    return [
        message["content"] for message in server.requests[-1].body["messages"] if message["role"] == "tool"
    ]
