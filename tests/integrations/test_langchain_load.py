"""A stock agent, with 30% of its model requests given a recoverable fault. `pytest -s` prints the counts."""

import asyncio
import random
import re
from collections import Counter

import pytest
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from support.sizes import sizes

from dalsegno import Failure
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer, call, http

AT_ONCE, TASKS, FAULT_RATE = 20, 3, 0.3

FAULTS = [
    Failure("rate_limit", "Slow down.", retry_after=0.05),
    http(503, {"error": {"message": "Unavailable.", "type": "server_error"}}),
    http(502, "<html>Bad Gateway</html>"),
    Failure("connection_lost", ""),
    http(200, {"error": {"message": "The provider failed.", "code": 502}}),
    "",
    http(200, {"choices": []}),
    call("look_up", '{"key": '),
    call("look_for", key="x"),
]


@tool
def look_up(key: str) -> str:
    """The value of a key."""
    return f"value of {key}"


def unreliable_model():
    """Each task has its own seeded dice, so the order in which requests arrive changes nothing."""
    dice = {}

    def respond(request):
        key = request.messages[0].text
        die = dice.setdefault(key, random.Random(key))
        if die.random() < FAULT_RATE:
            return die.choice(FAULTS)
        found = re.search(r"value of \S+", request.messages[-1].text)  # a repeat's result has a preface
        return found[0] if found else call("look_up", key=key)

    return respond


async def run(agent, number):
    for task in range(TASKS):
        key = f"{number}/{task}"
        try:
            state = await agent.ainvoke({"messages": [("user", key)]})
        except Exception:
            return "raised"
        if state["messages"][-1].text != f"value of {key}":
            return "silently wrong"
    return "right"


def endings(middleware, runs):
    async def run_all(agent):
        room = asyncio.Semaphore(AT_ONCE)

        async def in_turn(number):
            async with room:
                return await run(agent, number)

        return Counter(await asyncio.gather(*map(in_turn, range(runs))))

    with ScriptedServer(respond=unreliable_model()) as server:
        model = ChatOpenAI(model="scripted", base_url=f"{server.url}/v1", api_key="scripted-api-key")
        counts = asyncio.run(run_all(create_agent(model, [look_up], middleware=middleware)))
    print(f"\n{dict(counts)} in {len(server.requests)} requests")
    return counts


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("runs", sizes(5, 200))
def test_with_the_middleware_runs_end_right_and_none_silently_wrong(runs):
    counts = endings([RecoveryMiddleware()], runs)
    assert counts["right"] >= 0.97 * runs
    assert counts["silently wrong"] == 0


@pytest.mark.thorough
def test_without_it_the_same_load_does_harm():
    assert endings([], 200)["silently wrong"] > 0.2 * 200
