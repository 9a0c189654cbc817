"""An ordinary pydantic-ai agent on the Chat Completions API."""

from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from dalsegno.integrations.pydantic_ai import Durability


async def run(
    url: str,
    tools: list,
    prompt: str,
    *,
    instructions: str = "Be brief.",
    stream: bool = False,
    durable: bool = True,
) -> str:
    model = OpenAIChatModel("gpt-4o-mini", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="test-key"))
    capabilities = [Durability()] if durable else []
    agent = Agent(model, instructions=instructions, tools=tools, capabilities=capabilities)
    async with agent:
        if not stream:
            return (await agent.run(prompt)).output
        async with agent.run_stream(prompt) as result:
            return await result.get_output()
