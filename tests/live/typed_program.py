"""mypy and pyright must infer each of these types. test_types.py runs them."""

from datetime import datetime
from typing import assert_type

from pydantic import BaseModel

from dalsegno import Agent, Context, EnsembleOutput, Flow, SyncFlow, Workflow, tool, workflow

agent = Agent("Planner", model="openai:any")


class Plan(BaseModel):
    questions: list[str]


@tool
def count(text: str, ctx: Context) -> int:
    return len(text)


@tool(idempotent=True)
async def fetch(url: str) -> bytes:
    return url.encode()


def plain(number: int) -> list[int]:
    return [number]


@workflow(name="child")
def blocking(flow: SyncFlow) -> None:
    assert_type(flow.ask(agent, "Plan", output_type=Plan), Plan)
    assert_type(flow.ask(agent, "Plan"), str)
    assert_type(flow.call(count, "text"), int)
    assert_type(flow.call(fetch, "url"), bytes)
    assert_type(flow.review("Fine?", "text"), str)


@workflow
async def report(flow: Flow) -> datetime:
    assert_type(await flow.ask(agent, "Plan", output_type=Plan, key="plan"), Plan)
    assert_type(await flow.ask(agent, "Plan", output_type=list[int]), list[int])
    assert_type(await flow.ask(agent, "Plan", timeout=5), str)
    assert_type(await flow.call(count, text="text"), int)
    assert_type(await flow.call(fetch, "url", key=1), bytes)
    assert_type(await flow.call(plain, 1), list[int])
    assert_type(await fetch("url"), bytes)
    assert_type(await flow.review("Fine?", "text"), str)
    assert_type(await flow.run(blocking), EnsembleOutput)
    return flow.now()


assert_type(report, Workflow)
