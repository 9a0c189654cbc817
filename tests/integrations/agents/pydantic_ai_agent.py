"""An ordinary pydantic-ai agent on the Chat Completions API."""

from pydantic_ai import Agent, UsageLimits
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
    has_one_turn: bool = False,
    on_event=None,
) -> str:
    model = OpenAIChatModel("gpt-4o-mini", provider=OpenAIProvider(base_url=f"{url}/v1", api_key="test-key"))
    capabilities = [Durability()] if durable else []
    agent = Agent(model, instructions=instructions, tools=tools, capabilities=capabilities)
    limit = {"usage_limits": UsageLimits(request_limit=1)} if has_one_turn else {}
    async with agent:
        if not stream:
            return (await agent.run(prompt, **limit)).output
        async with agent.run_stream(prompt, **limit) as result:
            if on_event:
                async for text in result.stream_text(debounce_by=None):
                    on_event(text)
            return await result.get_output()
