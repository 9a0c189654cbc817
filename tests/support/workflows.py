"""Agents, tools and interruptions to test workflows with."""

import asyncio

import pytest

from dalsegno import Agent, Decision, Failure, tool
from dalsegno.testing import ScriptedModel


class Crash(BaseException):
    """Breaks a run off where it is raised, as Ctrl-C does."""


def crash_once():
    """A function that raises `Crash` the first time that it is called."""
    calls = []

    def crash():
        calls.append(1)
        if len(calls) == 1:
            raise Crash

    return crash


def crashed(flow, inputs=None, run_id="r"):
    with pytest.raises(Crash):
        flow.run(inputs, run_id=run_id)


def prompt_of(request):
    return request.messages[0].text.splitlines()[0]


def echo(role="Echo", delays=None, failing=(), **options):
    """An agent that answers "prompt #n", where n counts its requests. `delays` are seconds by prompt."""

    async def respond(request):
        prompt, number = prompt_of(request), len(model.requests)
        await asyncio.sleep((delays or {}).get(prompt, 0))
        return Failure("bad_request", f"No {prompt}.") if prompt in failing else f"{prompt} #{number}"

    model = ScriptedModel(respond=respond)
    return Agent(role, model=model, **options)


def asked(agent):
    return [prompt_of(request) for request in agent.model.requests]


def payments(seconds=0, **options):
    """An async tool with a side effect, and the list of what it has been paid for."""
    paid = []

    async def pay(what: str, amount: int = 1) -> str:
        await asyncio.sleep(seconds)
        paid.append(what)
        return f"receipt for {what}"

    return tool(pay, **options), paid


def answer(flow, run_id="r", decision=None):
    """Decide on the run's first open review, and resume it."""
    flow.runs.decide(flow.runs.get(run_id).pending_reviews[0].id, decision or Decision.approve())
    return flow.resume(run_id)


def step_names(flow, run_id="r"):
    return [event.task_name for event in flow.runs.events(run_id) if event.type == "step_started"]
