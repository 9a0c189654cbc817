"""A function tries an agent again after a setback that was no step's. A person decides on its side effect."""

import asyncio
from contextlib import suppress
from importlib import import_module

import agents
import pydantic_ai
import pytest
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.workflows import answer

from dalsegno import Decision, workflow
from dalsegno.integrations.openai_agents import durable
from dalsegno.integrations.pydantic_ai import Durability
from dalsegno.testing import ScriptedServer, call

each_framework = pytest.mark.parametrize(
    "module", ["pydantic_ai_agent", "openai_agents_agent", "langchain_agent"]
)
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])

UNTRACED = agents.RunConfig(tracing_disabled=True)


class Desk:
    """Has an agent asked twice for a refund. `time_out` ends the first try."""

    def __init__(self, in_refund=lambda: asyncio.sleep(0)):
        self.paid, self._in_refund = [], in_refund

    def tools(self):
        async def refund(amount: int) -> str:
            """Pay the customer back."""
            self.paid.append(amount)
            await self._in_refund()
            return "receipt 7"

        return [refund]

    def time_out(self):
        with suppress(RuntimeError):  # the first try is over
            self._timeout.reschedule(0)

    def twice(self, attempt, *, resumes=True):
        """Return the refunds, and the tools that a person is asked about. The person rejects each."""

        def respond(request):
            return "Done." if request.messages[-1].role == "tool" else call("refund", amount=30)

        @workflow
        async def serve(url: str):
            with suppress(Exception):
                async with asyncio.timeout(None) as self._timeout:
                    await attempt(url, is_first=True)
            return await attempt(url, is_first=False)

        with ScriptedServer(respond=respond) as server:
            reviews = serve.run({"url": server.url}, run_id="r").pending_reviews
            if reviews and resumes:
                assert answer(serve, decision=Decision.reject("It is paid.")).is_complete
        return self.paid, [review.tool_name for review in reviews]


def asking(module, desk, stream, **first):
    run = import_module(f"integrations.agents.{module}").run
    return lambda url, is_first: run(url, desk.tools(), "Refund", stream=stream, **first if is_first else {})


@each_framework
@either_way
def test_with_no_setback_the_second_run_is_no_retry(module, stream):
    assert (desk := Desk()).twice(asking(module, desk, stream)) == ([30, 30], [])


def clerk(url, tools, **options):
    client = OpenAIProvider(base_url=f"{url}/v1", api_key="test-key").client
    model, tools = agents.OpenAIChatCompletionsModel("m", client), [*map(agents.function_tool, tools)]
    return durable(agents.Agent("Clerk", model=model, tools=tools, **options))


def test_equal_streams_that_one_task_starts_together_are_no_retries():
    async def attempt(url, is_first):
        agent = clerk(url, desk.tools())
        for run in [agents.Runner.run_streamed(agent, "Refund", run_config=UNTRACED) for _ in range(2)]:
            async for _ in run.stream_events():
                pass

    desk = Desk()
    assert desk.twice(attempt) == ([30] * 4, [])


@each_framework
@either_way
def test_after_the_frameworks_limit_on_turns(module, stream):
    assert (desk := Desk()).twice(asking(module, desk, stream, has_one_turn=True)) == ([30], ["refund"])


@each_framework
@either_way
def test_after_a_timeout_that_falls_inside_the_tool(module, stream):
    async def outlast_the_timeout():
        desk.time_out()
        await asyncio.sleep(0.3)

    desk = Desk(outlast_the_timeout)  # a replay does not enter the tool, so it would have no timeout
    assert desk.twice(asking(module, desk, stream), resumes=False) == ([30], ["refund"])


@each_framework
def test_after_an_error_of_the_streams_reader(module):
    def show(event):
        if "Done" in repr(event):
            raise ConnectionError

    desk = Desk()
    assert desk.twice(asking(module, desk, True, on_event=show)) == ([30], ["refund"])


async def validated(url, tools, check):
    provider = OpenAIProvider(base_url=f"{url}/v1", api_key="test-key")
    agent = pydantic_ai.Agent(
        OpenAIChatModel("m", provider=provider), tools=tools, capabilities=[Durability()]
    )

    @agent.output_validator
    async def validate(text: str) -> str:
        await check()
        return text

    return (await agent.run("Refund")).output


async def guarded(url, tools, check):
    @agents.output_guardrail
    async def guard(context, agent, output):
        await check()
        return agents.GuardrailFunctionOutput(None, False)

    agent = clerk(url, tools, output_guardrails=[guard])
    return (await agents.Runner.run(agent, "Refund", run_config=UNTRACED)).final_output


@pytest.mark.parametrize("run", [validated, guarded])
def test_after_a_timeout_that_falls_inside_a_check_of_the_answer(run):
    async def attempt(url, is_first):
        async def check():
            if is_first:
                desk.time_out()
                await asyncio.Future()

        return await run(url, desk.tools(), check)

    desk = Desk()
    assert desk.twice(attempt) == ([30], ["refund"])
