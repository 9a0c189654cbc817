"""An ordinary LangChain agent."""

from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from dalsegno.integrations.langchain import RecoveryMiddleware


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
    model = ChatOpenAI(model="gpt-4o-mini", base_url=f"{url}/v1", api_key="test-key")
    middleware = [RecoveryMiddleware()] if durable else []
    agent = create_agent(model, tools, system_prompt=instructions, middleware=middleware)
    agent = agent.with_config(recursion_limit=2) if has_one_turn else agent
    question = {"messages": [("user", prompt)]}
    if not stream:
        return str((await agent.ainvoke(question))["messages"][-1].text)
    parts = []
    async for part in agent.astream(question, stream_mode=["messages", "values"]):
        parts.append(part)
        on_event(part)
    return str([state for mode, state in parts if mode == "values"][-1]["messages"][-1].text)
