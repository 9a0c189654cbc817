"""A LangChain chat model's stream gets the verdict that its whole reply would."""

import asyncio
import json
import threading
from functools import partial

import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from support.chat_models import KEY, anthropic, openai

from dalsegno import Agent, Ensemble, Failure, File, Task
from dalsegno.failures import classify
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.models.langchain import LangChainModel
from dalsegno.testing import ScriptedServer, call, http, truncated

TIDE = ToolSchema("tide", "The next tide.", {"type": "object", "properties": {"days": {"type": "integer"}}})
REQUEST = Request("", (Message("user", "When?"),), tools=(TIDE,))


async def key():
    return KEY


def stream(chat_model):
    pieces = []
    return asyncio.run(LangChainModel(chat_model).stream(REQUEST, pieces.append)), pieces


def complete(chat_model):
    return asyncio.run(LangChainModel(chat_model).complete(REQUEST))


def sse(*events):
    body = "".join(f"event: {each.get('type', 'message')}\ndata: {json.dumps(each)}\n\n" for each in events)
    return http(200, body, {"content-type": "text/event-stream"})


def chunk(finish=None, usage=None, **delta):
    choice = {"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": finish}
    return {"id": "c", "model": "m", "choices": [choice], "usage": usage}


def openai_events(arguments):
    asked = {"index": 0, "id": "a", "type": "function", "function": {"name": "tide", "arguments": arguments}}
    return [chunk(content="One "), chunk(content="moment."), chunk(tool_calls=[asked]), chunk("tool_calls")]


def anthropic_events(arguments):
    def block(index, start, delta):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}

    usage, use = {"input_tokens": 9, "output_tokens": 4}, {"id": "a", "name": "tide", "input": {}}
    return [
        {"type": "message_start", "message": {"id": "m", "model": "m", "content": [], "usage": usage}},
        *block(0, {"type": "text", "text": ""}, {"type": "text_delta", "text": "One moment."}),
        *block(1, {"type": "tool_use", **use}, {"type": "input_json_delta", "partial_json": arguments}),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage},
    ]


FORMATS = pytest.mark.parametrize(
    ("make", "events"), [(openai, openai_events), (anthropic, anthropic_events)]
)


@pytest.mark.parametrize(
    "make", [openai, anthropic, partial(openai, api_key=key), partial(openai, use_responses_api=True)]
)
@pytest.mark.parametrize("step", ["High tide is at 06:40.", call("tide", days=2), truncated("High tide is")])
def test_a_stream_gives_what_the_whole_reply_does(make, step):
    def gist(reply):
        return reply.text, [(c.name, c.arguments) for c in reply.tool_calls], reply.finish, reply.usage

    with ScriptedServer(step, step) as server:
        whole, (streamed, pieces) = complete(make(server)), stream(make(server))
    assert gist(streamed) == gist(whole)
    assert streamed.usage.input_tokens == 100
    assert "".join(pieces) == whole.text
    assert len(pieces) > 1 or not whole.text


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("make", [openai, anthropic, partial(openai, use_responses_api=True)])
def test_a_streamed_run_sends_its_calls_and_their_files_back(make):
    def chart(days: int) -> File:
        return File(data=b"%PDF-1.7")

    with ScriptedServer(call("chart", days=2), Failure("overloaded", "Busy."), "At 06:40.") as server:
        pilot = Agent("Pilot", model=make(server), tools=[chart])
        *events, last = Ensemble([Task("When?", agent=pilot)]).stream()
    assert "".join(each.text for each in events if each.type == "text") == last.output.raw == "At 06:40."
    assert (server.rejections, server.requests[-1].body["stream"]) == ([], True)
    assert "JVBERi0xLjc=" in str(server.requests[-1].body)


@FORMATS
@pytest.mark.parametrize("options", [{}, {"require_finish_signal": False}])
def test_a_stream_that_ends_before_its_finish_is_a_failure(make, events, options):
    sent = events('{"days": 2}')
    with ScriptedServer(*(sse(*sent[:n]) for n in range(len(sent) + 1))) as server:
        model = make(server, **options)
        for _ in sent:
            try:
                failure = stream(model)[0].flaw()
            except Exception as error:
                failure = classify(error)
            assert failure.kind in ("connection_lost", "malformed_output", "truncated")
        assert stream(model)[0].flaw() is None


@FORMATS
def test_arguments_that_are_cut_off_are_not_completed(make, events):
    with ScriptedServer(*[sse(*events('{"days": 1'))] * 2) as server:
        for reply in (stream(make(server))[0], complete(make(server, streaming=True))):
            assert [each.arguments for each in reply.tool_calls] == ['{"days": 1']


def test_usage_that_comes_with_every_chunk_is_counted_once():
    def usage(n):
        return {"prompt_tokens": 9, "completion_tokens": n, "total_tokens": 9 + n}

    with ScriptedServer(
        sse(chunk(usage=usage(1), content="At "), chunk("stop", usage(2), content="six."))
    ) as server:
        reply, _ = stream(openai(server))
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (9, 2)


@pytest.mark.parametrize("make", [openai, anthropic])
def test_a_stream_is_one_request(make):
    with ScriptedServer(Failure("overloaded", "Busy.")) as server, pytest.raises(Exception, match="Busy"):
        stream(make(server))
    assert len(server.requests) == 1


def test_a_model_that_does_not_stream_gives_one_piece():
    with ScriptedServer("At 06:40.") as server:
        reply, pieces = stream(openai(server, disable_streaming=True))
    assert (reply.flaw(), reply.usage.input_tokens, pieces) == (None, 100, ["At 06:40."])


def test_a_cancelled_stream_is_closed_and_passes_on_no_more_text():
    go_on, closed, pieces = threading.Event(), threading.Event(), []

    class Endless(BaseChatModel):
        _llm_type, _generate = "endless", None

        def _stream(self, messages, **options):
            try:
                while True:
                    yield ChatGenerationChunk(message=AIMessageChunk("la "))
                    go_on.wait(20)
            finally:
                closed.set()

    async def leave_early():
        def hear(text):
            pieces.append(text)
            reading.cancel()

        reading = asyncio.create_task(LangChainModel(Endless()).stream(Request("", REQUEST.messages), hear))
        await asyncio.wait([reading])
        go_on.set()
        assert await asyncio.to_thread(closed.wait, 20)

    asyncio.run(leave_early())
    assert pieces == ["la "]
