"""A durable agent's tool runs an agent that is not durable, whose reply nothing checks."""

from importlib import import_module

import pytest
from langchain.agents import create_agent
from support.chat_models import openai
from support.workflows import answer

from dalsegno import Flow, workflow
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer, call, truncated

each_framework = pytest.mark.parametrize("module", ["pydantic_ai_agent", "langchain_agent"])
CUT_OFF = truncated("Half of the")


def delegating(module, *replies, durable=False, stream=False, runs=2):
    """Return the output of a run that has been replayed."""
    run = import_module(f"integrations.agents.{module}").run

    async def research() -> str:
        """Ask the researcher."""
        return " ".join(
            [await run(server.url, [], "Why?", durable=durable, stream=stream) for _ in range(runs)]
        )

    @workflow
    async def desk(flow: Flow) -> str:
        text = await run(server.url, [research], "Go")
        await flow.review("Is that all?")
        return text

    with ScriptedServer(call("research"), *replies, lambda request: request.messages[-1].text) as server:
        desk.run(run_id="r")
        return answer(desk)


@each_framework
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("replies", [(CUT_OFF, "Whole."), ("Whole.", CUT_OFF)], ids=["first", "second"])
def test_a_cut_off_reply_degrades_the_run(module, replies, stream):
    output = delegating(module, *replies, stream=stream)

    assert ("Half of the" in output.raw, output.degraded) == (True, True)
    assert ["'research'" in each.message and "cut off" in each.message for each in output.failures] == [True]


@each_framework
def test_whole_replies_do_not(module):
    assert not delegating(module, "One.", "Two.").degraded


@each_framework
def test_nor_does_one_that_a_durable_delegate_has_asked_for_again(module):
    output = delegating(module, "", "Whole.", durable=True, runs=1)

    assert (output.raw, output.degraded) == ("Whole.", False)


def test_outside_a_workflow_langchains_reply_has_the_label():
    def research() -> str:
        """Ask the researcher."""
        return openai(server).invoke("Why?").text

    with ScriptedServer(call("research"), CUT_OFF, "Done.") as server:
        agent = create_agent(openai(server), [research], middleware=[RecoveryMiddleware()])
        reply = agent.invoke({"messages": "Go"})["messages"][-1]

    assert reply.response_metadata["dalsegno"]["degraded"]
