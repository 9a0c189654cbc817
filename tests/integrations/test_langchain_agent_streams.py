"""An agent with the middleware whose `messages` stream is read, in each provider's format."""

import asyncio
from contextlib import aclosing, suppress
from functools import partial

import pytest
from langchain.agents import create_agent
from support.chat_models import anthropic, openai

from dalsegno import Flow, WorkflowError, workflow
from dalsegno.integrations.langchain import RecoveryMiddleware
from dalsegno.testing import ScriptedServer, call, overloaded, paced, unfinished

pytestmark = pytest.mark.usefixtures("clock")

responses = partial(openai, model="gpt-5", use_responses_api=True)
MODELS = [openai, responses, partial(responses, output_version="v1"), anthropic]
QUESTION = {"messages": "Pay"}


def shop(model):
    paid = []

    def pay(amount: int):
        """Pay."""
        paid.append(amount)
        return "receipt"

    return create_agent(model, [pay], middleware=[RecoveryMiddleware()]), paid


def said(agent):
    return [each.text for each, _ in agent.stream(QUESTION, stream_mode="messages") if each.type != "tool"]


@pytest.mark.parametrize("model", MODELS)
def test_a_broken_stream_is_retried_and_cut_arguments_are_not_completed(model):
    broken = unfinished(call("pay", amount=1)), overloaded(call("pay", amount=2))
    script = *broken, call("pay", '{"amount": 10'), call("pay", amount=100), "Paid."
    with ScriptedServer(*script) as server:
        agent, paid = shop(model(server))
        assert ("".join(said(agent)), paid, server.rejections) == ("Paid.", [100], [])


@pytest.mark.parametrize("model", MODELS[1:3])
def test_unparsable_arguments_leave_a_history_that_responses_takes(model):
    with ScriptedServer(call("pay", '{"amount": '), call("pay", amount=100), "Paid.") as server:
        agent, paid = shop(model(server))
        agent.invoke(QUESTION)
    assert (paid, server.rejections) == ([100], [])


def said_in_events(agent):
    return [text for each in agent.stream_events(QUESTION, version="v3").messages for text in each.text]


@pytest.mark.filterwarnings("ignore:.*v3")
@pytest.mark.parametrize(("model", "said"), [*((each, said) for each in MODELS), (openai, said_in_events)])
def test_a_replay_gives_the_same_chunks(model, said):
    readings = []

    def read():
        readings.append(said(agent))
        assert len(readings) == 2

    with ScriptedServer(call("pay", amount=5), "It is paid.") as server:
        agent, paid = shop(model(server))
        with pytest.raises(WorkflowError):
            workflow(read).run(run_id="r")
        workflow(read).resume("r")
    assert (readings[0], paid) == (readings[1], [5])
    assert [*filter(None, readings[1])] == ["It", " is", " paid."]


async def first_word(stream):
    async for chunk, _ in stream:
        if chunk.text:
            return chunk.text
    return None


async def first_word_and_close(stream):
    async with aclosing(stream):
        return await first_word(stream)


def messages(agent):
    return agent.astream(QUESTION, stream_mode="messages")


async def events(agent):
    async with aclosing(agent.astream_events(QUESTION, version="v2")) as stream:
        async for event in stream:
            if event["event"] == "on_chat_model_stream":
                yield event["data"]["chunk"], None


@pytest.mark.parametrize("is_broken", [False, True])
def test_events_have_the_text_once_after_a_broken_attempt_and_in_a_replay(is_broken, clock):
    readings = []

    @workflow
    async def read():
        readings.append("".join([chunk.text async for chunk, _ in events(agent)]))
        assert len(readings) == 2

    with ScriptedServer(call("pay", amount=5), *[unfinished("It is")] * is_broken, "It is paid.") as server:
        agent, paid = shop(openai(server))
        with pytest.raises(WorkflowError):
            read.run(run_id="r")
        read.resume("r")
    assert (readings, paid) == (["It is paid."] * 2, [5])


def test_a_replay_gives_the_events_of_a_recorded_tool_call():
    readings = []

    @workflow
    async def read():
        found = [each async for each in agent.astream_events(QUESTION) if "_tool_" in each["event"]]
        readings.append([(each["event"], each["name"], each["data"]["input"]) for each in found])
        readings.append(found[-1]["data"]["output"].text)
        assert len(readings) == 4

    with ScriptedServer(call("pay", amount=5), "It is paid.") as server:
        agent, paid = shop(openai(server))
        with pytest.raises(WorkflowError):
            read.run(run_id="r")
        read.resume("r")
    expected = [(name, "pay", {"amount": 5}) for name in ("on_tool_start", "on_tool_end")]
    assert (readings, paid) == ([expected, "receipt"] * 2, [5])


@pytest.mark.parametrize("stream", [messages, events])
@pytest.mark.parametrize("read", [first_word, first_word_and_close])
def test_an_abandoned_reply_is_recorded_and_a_replay_stops_at_the_same_word(read, stream):
    posted, executions = [], []

    def post(text: str):
        posted.append(text)

    @workflow
    async def preview(flow: Flow):
        executions.append(word := await read(stream(agent)))
        await flow.call(post, word)
        assert len(executions) == 2

    with ScriptedServer(paced("one two three", 0.03)) as server:
        agent, _ = shop(openai(server))
        with pytest.raises(WorkflowError):
            preview.run(run_id="r")
        assert not preview.resume("r").degraded
    assert (executions, posted, len(server.requests)) == (["one", "one"], ["one"], 1)


def test_a_function_that_returns_at_the_first_word_has_its_usage():
    @workflow
    async def preview():
        return await first_word(agent.astream(QUESTION, stream_mode="messages"))

    with ScriptedServer(paced("one two three", 0.03)) as server:
        agent, _ = shop(openai(server))
        output = preview.run()
    assert (output.parsed, output.degraded, output.usage.output_tokens) == ("one", False, 20)


def test_the_readers_timeout_does_not_wait_for_the_rest_of_the_reply():
    @workflow
    async def preview():
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as limit:
                async for chunk, _ in agent.astream(QUESTION, stream_mode="messages"):
                    if chunk.text:
                        limit.reschedule(0)

    with ScriptedServer(paced("one two three four five six seven", 0.1)) as server:
        agent, _ = shop(openai(server))
        assert not preview.run().usage.output_tokens


def test_a_runs_connections_close_with_its_event_loop():
    """Or the client would close them when it is collected, and log that the loop is closed."""
    with ScriptedServer("Paid.") as server:
        sockets = []

        async def note(response):
            sockets.append(response.extensions["network_stream"].get_extra_info("socket"))

        model = openai(server)
        model.root_async_client._client.event_hooks["response"].append(note)

        @workflow
        async def ask():
            await shop(model)[0].ainvoke(QUESTION)
            assert sockets[0].fileno() >= 0

        asyncio.run(ask.arun())
        assert [each.fileno() for each in sockets] == [-1]
