"""The server's replies as the official SDKs read them. No adapter of dalsegno's takes part."""

import json
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection, IncompleteRead

import anthropic
import openai
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from dalsegno import Failure
from dalsegno.models import Finish, Reply
from dalsegno.testing import (
    ScriptedServer,
    call,
    dropped,
    overloaded,
    paced,
    sse,
    stalled,
    truncated,
    unfinished,
)
from dalsegno.testing.script import USAGE

HELLO = [{"role": "user", "content": "Hello"}]
TEXT = "High tide\nis at 06:40, naïvely. 🌊 "
FULL = Reply(TEXT, (call("search", query="tides in Brest"), call("now")), USAGE)
CALLS = [("call_1", "search", {"query": "tides in Brest"}), ("call_2", "now", {})]


class Chat:
    path, whole_type, event_type = "/v1/chat/completions", ChatCompletion, ChatCompletionChunk
    body = {"model": "deepseek-chat", "messages": HELLO}  # noqa: RUF012
    streaming = {"stream_options": {"include_usage": True}}  # noqa: RUF012
    finishes = ("stop", "length", "content_filter")

    def client(self, url, **options):
        return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0, **options)

    def whole(self, client):
        return client.chat.completions.create(**self.body)

    def streamed(self, client, seen):
        with client.chat.completions.stream(**self.body, **self.streaming) as stream:
            for event in stream:
                seen += [event.delta] if event.type == "content.delta" and event.delta else []
            return stream.current_completion_snapshot

    def content(self, reply):
        message = reply.choices[0].message
        calls = [(c.id, c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls]
        return message.content, calls, reply.usage.prompt_tokens, reply.usage.completion_tokens

    def finish(self, reply):
        return reply.choices[0].finish_reason


class Responses(Chat):
    path, whole_type, event_type = "/v1/responses", Response, ResponseStreamEvent
    body = {"model": "gpt-5", "input": HELLO, "store": False}  # noqa: RUF012
    streaming = {}  # noqa: RUF012
    finishes = ("completed", "max_output_tokens", "content_filter")

    def whole(self, client):
        return client.responses.create(**self.body)

    def streamed(self, client, seen):
        with client.responses.stream(**self.body) as stream:
            for event in stream:
                seen += [event.delta] if event.type == "response.output_text.delta" else []
                if event.type == "error":
                    raise RuntimeError(event.message)
                if event.type in ("response.completed", "response.incomplete"):
                    return event.response
        return None

    def content(self, reply):
        calls = [
            (c.call_id, c.name, json.loads(c.arguments)) for c in reply.output if c.type == "function_call"
        ]
        return reply.output_text, calls, reply.usage.input_tokens, reply.usage.output_tokens

    def finish(self, reply):
        return reply and (reply.incomplete_details.reason if reply.incomplete_details else reply.status)


class Messages:
    path, whole_type, event_type = "/v1/messages", Message, RawMessageStreamEvent
    body = {"model": "claude", "messages": HELLO, "max_tokens": 99, "thinking": {"type": "adaptive"}}  # noqa: RUF012
    streaming = {}  # noqa: RUF012
    finishes = ("end_turn", "max_tokens", "refusal")

    def client(self, url, **options):
        return anthropic.Anthropic(base_url=url, api_key="none", max_retries=0, **options)

    def whole(self, client):
        return client.messages.create(**self.body)

    def streamed(self, client, seen):
        with client.messages.stream(**self.body) as stream:
            for piece in stream.text_stream:
                seen.append(piece)
            return stream.get_final_message()

    def content(self, reply):
        calls = [(block.id, block.name, block.input) for block in reply.content if block.type == "tool_use"]
        text = "".join(block.text for block in reply.content if block.type == "text")
        return text, calls, reply.usage.input_tokens, reply.usage.output_tokens

    def finish(self, reply):
        return reply.stop_reason


@pytest.fixture(params=[Chat, Responses, Messages])
def sdk(request):
    return request.param()


@contextmanager
def serving(sdk, *steps, **options):
    with ScriptedServer(*steps) as server, sdk.client(server.url, **options) as client:
        yield client
    assert (server.rejections, server.unused) == ([], [])


@contextmanager
def raw_response(sdk, step, **fields):
    with (
        ScriptedServer(step) as server,
        closing(HTTPConnection(server.url.removeprefix("http://"))) as client,
    ):
        client.request("POST", sdk.path, json.dumps(sdk.body | fields))
        with client.getresponse() as response:
            yield response


def data_of(response):
    lines = response.read().decode().split("\n")
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_the_sdk_reads_a_whole_reply(sdk):
    with serving(sdk, FULL) as client:
        assert sdk.content(sdk.whole(client)) == (TEXT, CALLS, 100, 20)


def test_the_sdk_assembles_the_same_reply_from_a_stream(sdk):
    seen = []
    with serving(sdk, FULL) as client:
        assert sdk.content(sdk.streamed(client, seen)) == (TEXT, CALLS, 100, 20)
    assert seen == ["High", " tide", "\nis", " at", " 06:40,", " naïvely.", " 🌊", " "]


@pytest.mark.parametrize("step", [FULL, truncated("Half"), Failure("content_filter", "")])
def test_replies_and_events_fit_the_sdks_types(sdk, step):
    with raw_response(sdk, step) as response:
        sdk.whole_type.model_validate_json(response.read())
    with raw_response(sdk, step, stream=True, **sdk.streaming) as response:
        assert response.chunked
        assert response.headers["content-type"].startswith("text/event-stream")
        events = [event for event in data_of(response) if event.get("type") != "ping"]
    assert len(TypeAdapter(list[sdk.event_type]).validate_python(events)) >= 3


def test_arguments_come_in_fragments(sdk):
    with raw_response(sdk, call("search", query="tides"), stream=True) as response:
        assert b'"{\\"query"' in response.read()


def test_chat_streams_usage_last_and_only_on_request():
    with raw_response(Chat, "Hi", stream=True) as response:
        assert not any("usage" in chunk for chunk in data_of(response))
    with raw_response(Chat, "Hi", stream=True, **Chat.streaming) as response:
        *others, last = data_of(response)
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 120)
    assert {chunk["usage"] for chunk in others} == {None}


def test_a_finish_has_the_providers_word(sdk):
    steps = ["Done", truncated("Half"), Reply("No", usage=USAGE, finish=Finish.FILTERED)]
    with serving(sdk, *steps, *steps) as client:
        assert tuple(sdk.finish(sdk.whole(client)) for _ in steps) == sdk.finishes
        assert tuple(sdk.finish(sdk.streamed(client, [])) for _ in steps) == sdk.finishes


@pytest.mark.parametrize(
    ("fault", "complaint"), [(dropped, "connection"), (stalled, "timed out"), (overloaded, "overloaded")]
)
def test_a_stream_breaks_after_its_text(sdk, fault, complaint):
    seen = []
    with (
        serving(sdk, fault("High tide is"), timeout=0.4 if fault is stalled else 60) as client,
        pytest.raises(Exception, match=f"(?i){complaint}"),
    ):
        sdk.streamed(client, seen)
    assert seen == ["High", " tide", " is"]


def test_an_unfinished_stream_ends_cleanly_with_no_finish(sdk):
    seen = []
    with serving(sdk, unfinished("High tide")) as client:
        assert sdk.finish(sdk.streamed(client, seen)) is None
    assert seen == ["High", " tide"]


def test_a_whole_reply_breaks_halfway(sdk):
    with raw_response(sdk, dropped("Hi")) as response, pytest.raises(IncompleteRead):
        response.read()
    with raw_response(sdk, unfinished("Hi")) as response, pytest.raises(json.JSONDecodeError):
        json.loads(response.read())
    with raw_response(sdk, overloaded("Hi")) as response:
        assert response.status == (529 if isinstance(sdk, Messages) else 503)
    with serving(sdk, stalled("Hi"), timeout=0.3) as client, pytest.raises(Exception, match="timed out"):
        sdk.whole(client)


def test_a_failure_comes_before_a_stream_begins(sdk):
    with (
        serving(sdk, Failure("rate_limit", "Slow down.")) as client,
        pytest.raises((openai.RateLimitError, anthropic.RateLimitError)),
    ):
        sdk.streamed(client, [])


def test_a_paced_stream_sends_each_word_before_it_waits(sdk):
    with raw_response(sdk, paced("First second", 3600), stream=True) as response:
        received = b""
        while b"First" not in received:
            received += response.read1()
    assert b"second" not in received


def test_a_paced_reply_waits_between_its_words(sdk, monkeypatch):
    waits, wait = [], threading.Event.wait
    monkeypatch.setattr(threading.Event, "wait", lambda e, t=None: waits.append(t) if t else wait(e, t))
    with serving(sdk, *[paced("One two three", 7)] * 2) as client:
        sdk.streamed(client, [])
        sdk.whole(client)
    assert waits == [7, 7, 14]


def test_a_raw_stream_is_sent_as_written(sdk):
    with raw_response(sdk, sse({"type": "ping"}, "da", b"", b"ta: \xff\n\n", {"a": 1})) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        assert response.read() == b'event: ping\ndata: {"type": "ping"}\n\ndata: \xff\n\ndata: {"a": 1}\n\n'


def test_streamed_thinking_is_accepted_back_wherever_the_cache_marks_move():
    mark = {"cache_control": {"type": "ephemeral"}}
    marked = [{"role": "user", "content": [{"type": "text", "text": "Hello", **mark}]}]
    with serving(Messages(), "Hi", "Again") as client:
        with client.messages.stream(**Messages.body | {"messages": marked}) as stream:
            said = stream.get_final_message().content
        history = [*HELLO, {"role": "assistant", "content": said}, *marked]
        assert client.messages.create(**Messages.body | {"messages": history}).content[1].text == "Again"
    assert said[0].type == "thinking"


def test_a_reasoning_item_must_come_back_whole_with_its_call():
    result = {"type": "function_call_output", "call_id": "call_1", "output": "Found."}
    with ScriptedServer(call("now"), "Noon") as server, Responses().client(server.url) as client:
        thought, made = (item.to_dict() for item in Responses().whole(client).output)
        for items, complaint in [
            ([made, result], "required 'reasoning' item"),
            ([thought], "required following item"),
            ([thought | {"encrypted_content": None}, made, result], "not found"),
            ([thought | {"encrypted_content": "scripted-0"}, made, result], "could not be verified"),
            ([thought, thought, made, result], "Duplicate"),
        ]:
            with pytest.raises(openai.BadRequestError, match=complaint):
                client.responses.create(**Responses.body | {"input": HELLO + items})
        reply = client.responses.create(**Responses.body | {"input": [*HELLO, thought, made, result]})
    assert reply.output_text == "Noon"
