"""An ordinary agent of the OpenAI Agents SDK."""

from agents import Agent, OpenAIChatCompletionsModel, Runner, function_tool, set_tracing_disabled
from openai import AsyncOpenAI

from dalsegno.integrations import openai_agents

set_tracing_disabled(True)


async def run(
    url: str,
    tools: list,
    prompt: str,
    *,
    instructions: str = "Be brief.",
    stream: bool = False,
    durable: bool = True,
    has_one_turn: bool = False,
    on_event=lambda event: None,
) -> str:
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="test-key") as client:
        model = OpenAIChatCompletionsModel("gpt-4o-mini", client)
        agent = Agent("Agent", instructions=instructions, model=model, tools=[*map(function_tool, tools)])
        agent = openai_agents.durable(agent) if durable else agent
        limit = {"max_turns": 1} if has_one_turn else {}
        if not stream:
            return (await Runner.run(agent, prompt, **limit)).final_output
        result = Runner.run_streamed(agent, prompt, **limit)
        async for event in result.stream_events():
            on_event(event)
        return result.final_output
