"""A reader may act on streamed text before its reply is recorded. A kill then never repeats that effect."""

import os
import signal

import agents
import pytest
from integrations import openai_agents_support
from langchain.agents import create_agent
from support import pydantic_agents
from support.chat_models import openai
from support.pipelines import fails
from support.processes import die

from dalsegno import RunMismatchError, tool, workflow
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.integrations.openai_agents import durable
from dalsegno.testing import ScriptedServer, stalled
from dalsegno.workflows import sequencer


async def from_langchain(server):
    agent = create_agent(openai(server), middleware=[RecoveryMiddleware()])
    async for chunk, _ in agent.astream({"messages": "Go"}, stream_mode="messages"):
        yield chunk.text


async def from_pydantic_ai(server):
    async with pydantic_agents.agent_at(server).run_stream("Go") as result:
        async for piece in result.stream_text(delta=True, debounce_by=None):
            yield piece


async def from_openai_agents(server):
    agent = durable(agents.Agent("Pilot", model=openai_agents_support.model(server)))
    async for event in agents.Runner.run_streamed(agent, "Go").stream_events():
        yield getattr(getattr(event, "data", None), "delta", "")


def announcing(read, server, store, posted, then=lambda: None):
    @tool
    async def post(text: str) -> None:
        posted.append(text)

    @workflow(store=store)
    async def announce() -> str:
        pieces = []
        async for piece in read(server):
            if piece and not pieces:
                await post(piece)
                then()
            pieces += filter(None, [piece])
        return "".join(pieces)

    return announce


READERS = from_langchain, from_pydantic_ai, from_openai_agents


def killed_after_the_first_word(folder):
    """Run each reader in a fork of its own, and return their exit codes."""
    codes = []
    for read in READERS:
        if not (pid := os.fork()):
            try:
                with ScriptedServer(stalled("Rain today.")) as server:
                    announcing(read, server, folder / read.__name__, [], die).run(run_id="r")
            finally:
                os._exit(1)
        codes.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    return codes


@pytest.mark.thorough
def test_a_resume_that_gets_other_text_stops_and_shows_both_calls(fork, tmp_path, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 0.1)
    assert fork(killed_after_the_first_word, tmp_path).result() == [-signal.SIGKILL] * len(READERS)
    for read in READERS:
        with ScriptedServer("Sun today.") as server:
            host = announcing(read, server, tmp_path / read.__name__, posted := [])
            message = str(fails(RunMismatchError, host.resume, "r"))
        assert all(part in message for part in ("post(text='Rain')", "post(text='Sun')", "waive=")), message
        assert posted == []
