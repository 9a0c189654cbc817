"""pydantic-ai agents at a `ScriptedServer`, and the workflows that run them."""

import pytest
from pydantic_ai import Agent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from dalsegno import tool, workflow
from dalsegno.integrations.pydantic_ai import Durability
from support.workflows import Crash, crash_once

KEY = "scripted-api-key"


def chat(server, **options):
    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY, **options)
    return OpenAIChatModel("gpt-4o-mini", provider=provider)


def responses(server):
    provider = OpenAIProvider(base_url=f"{server.url}/v1", api_key=KEY)
    return OpenAIResponsesModel("gpt-4o-mini", provider=provider)


def claude(server):
    return AnthropicModel("claude-haiku-4-5", provider=AnthropicProvider(base_url=server.url, api_key=KEY))


MODELS = [chat, responses, claude]


def agent_at(server, *tools, idempotent=(), capabilities=(), **options):
    durability = Durability(idempotent=idempotent)
    return Agent(chat(server), tools=tools, capabilities=[*capabilities, durability], **options)


def paying(*errors, **options):
    """A tool that pays and then raises the next of `errors`, and the list of its payments."""
    paid, errors = [], list(errors)

    def pay(amount: int) -> str:
        paid.append(amount)
        if errors:
            raise errors.pop(0)
        return f"paid {amount}"

    return tool(pay, **options) if options else pay, paid


async def _drain(ctx, events):
    async for _ in events:
        pass


async def _output(agent, way):
    if way == "run_stream":
        async with agent.run_stream("Go") as result:
            return await result.get_output()
    if way == "iter":
        async with agent.iter("Go") as run:
            await _drain(None, run)
        return run.result.output
    return (await agent.run("Go", event_stream_handler=_drain if way == "handler" else None)).output


def hosting(agent, way="run", then=lambda: None, **options):
    async def host():
        output = await _output(agent, way)
        then()
        return output

    def sync_host():
        output = (
            agent.run_sync("Go").output if way == "run_sync" else agent.run_stream_sync("Go").get_output()
        )
        then()
        return output

    return workflow(sync_host if way.endswith("sync") else host, **options)


def replayed(agent, way="run"):
    """The output of a run that crashes after the agent has answered, and is resumed."""
    host = hosting(agent, way, crash_once())
    with pytest.raises(Crash):
        host.run(run_id="r")
    return host.resume("r")
