"""LangChain's agent on LangGraph's SQLite checkpointer."""

from typing import Annotated

import aiosqlite
from langchain.agents import AgentState
from langchain_core.messages import AnyMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.graph.message import _messages_delta_reducer

from benchmarks.contenders.langchain import build_agent
from benchmarks.contenders.pipeline import Pipeline


class Checkpointed(Pipeline):
    """By default, a checkpoint is written while the next step runs."""

    durability = None
    state_schema = None

    async def __aenter__(self):
        self.db = await aiosqlite.connect(self.setup.store)
        saver = AsyncSqliteSaver(self.db)
        self.agent = build_agent(self.setup, checkpointer=saver, state_schema=self.state_schema)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.db.close()

    async def ask(self, prompt: str, book: str) -> str:
        return await self._invoke({"messages": [{"role": "user", "content": prompt}]}, book)

    async def resume(self, book: str) -> str:
        return await self._invoke(None, book)

    async def _invoke(self, update, thread: str) -> str:
        config = {"configurable": {"thread_id": thread}}
        state = await self.agent.ainvoke(update, config, durability=self.durability)
        return state["messages"][-1].text


class Synchronous(Checkpointed):
    durability = "sync"


class DeltaState(AgentState):
    messages: Annotated[list[AnyMessage], DeltaChannel(_messages_delta_reducer)]


class Delta(Checkpointed):
    state_schema = DeltaState
