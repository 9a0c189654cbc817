"""LangGraph's functional API, on SQLite, with sync durability."""

from contextlib import asynccontextmanager

from langgraph.checkpoint.sqlite.aio import AsyncSqliteSaver
from langgraph.func import entrypoint, task


@asynccontextmanager
async def tasks(store, effect, steps):
    step = task(effect)
    async with AsyncSqliteSaver.from_conn_string(str(store)) as saver:

        @entrypoint(checkpointer=saver)
        async def pay_all(count: int) -> None:
            for number in range(count):
                await step(number)

        yield lambda run: pay_all.ainvoke(steps, {"configurable": {"thread_id": run}}, durability="sync")
