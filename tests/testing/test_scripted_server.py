import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from support.model_calls import SEARCH, ask, failure_of, request

from dalsegno.failures import Category, Failure, Kind
from dalsegno.models import Finish, Message, Reply, ToolCall
from dalsegno.testing import ScriptedServer, call, http

both = pytest.mark.parametrize("provider", ["openai", "anthropic"])

CALLED = Message("assistant", "Looking.", (ToolCall("a", "search", '{"query": "tides"}'),))
RESULT = Message("tool", "Found.", tool_call_id="a")


def connect(server):
    return closing(HTTPConnection(server.url.removeprefix("http://")))


def post(connection, path, body):
    connection.request("POST", path, json.dumps(body))
    response = connection.getresponse()
    return response.status, response.read().decode()


@both
def test_a_function_sees_the_request_that_the_adapter_was_given(provider):
    seen = []
    fields = {"tools": (SEARCH,), "settings": {"max_tokens": 9, "temperature": 0}}
    with ScriptedServer(lambda request: seen.append(request) or call("search", query="ü")) as server:
        reply = ask(getattr(server, provider)("gpt-5"), "Go", CALLED, RESULT, "More", **fields)
    assert seen == [request("Go", CALLED, RESULT, "More", **fields)]
    assert reply.tool_calls == (ToolCall("call_1", "search", '{"query": "ü"}'),)
    assert (reply.usage.input_tokens, reply.usage.output_tokens) == (100, 20)


@both
@pytest.mark.parametrize("kind", [kind for kind in Kind if kind.category is not Category.SEVERE])
def test_a_failure_arrives_as_its_own_kind(provider, kind):
    with ScriptedServer(Failure(kind, "Scripted.")) as server:
        failure = failure_of(getattr(server, provider)(timeout=0.05 if kind == "timeout" else 600))
    assert failure.kind == ("connection_lost" if kind == "connection" else kind)


@both
@pytest.mark.parametrize("finish", Finish)
def test_a_reply_arrives_with_its_finish_and_no_invented_usage(provider, finish):
    with ScriptedServer(Reply("Text", finish=finish)) as server:
        reply = ask(getattr(server, provider)())
    assert (reply.text, reply.finish, reply.usage.total_tokens) == ("Text", finish, None)


@both
def test_a_raised_failure_keeps_its_hint(provider):
    def busy(request):
        raise Failure("rate_limit", "Slow down.", retry_after=1.5)

    with ScriptedServer(busy) as server:
        failure = failure_of(getattr(server, provider)())
    assert (failure.status_code, failure.retry_after) == (429, 1.5)


@both
def test_raw_arguments_arrive_as_written(provider):
    with ScriptedServer(call("search", '{"query": ')) as server:
        assert ask(getattr(server, provider)()).tool_calls[0].arguments == '{"query": '


def test_raw_replies_share_one_connection_and_requests_are_kept():
    body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
    with ScriptedServer(http(418, "Tea"), http(200, {"a": 1})) as server, connect(server) as connection:
        assert post(connection, "/v1/chat/completions", body) == (418, "Tea")
        socket = connection.sock
        assert post(connection, "/v1/elsewhere", body)[0] == 404
        assert post(connection, "/v1/chat/completions", body) == (200, '{"a": 1}')
        assert connection.sock is socket
    assert (server.requests[0].path, server.requests[0].body) == ("/v1/chat/completions", body)


@both
@pytest.mark.parametrize("history", [[CALLED], [RESULT], [CALLED, "Wait", RESULT], [CALLED, RESULT, RESULT]])
def test_an_unpaired_call_or_result_is_refused_and_uses_no_step(provider, history):
    with ScriptedServer("Unused") as server:
        failure = failure_of(getattr(server, provider)(), "Go", *history, tools=(SEARCH,))
    assert (failure.kind, len(server.rejections), server.unused) == ("bad_request", 1, ["Unused"])


def chat(model, id="abcDEF123", name="search", then=(), **fields):
    made = {"id": id, "type": "function", "function": {"name": name, "arguments": "{}"}}
    said = {"role": "assistant", "tool_calls": [made], **fields}
    result = {"role": "tool", "tool_call_id": id, "content": "Found."}
    return "/v1/chat/completions", {"model": model, "messages": [said, result, *then]}


def messages(*blocks, **fields):
    turns = [{"role": "assistant", "content": blocks}]
    return "/v1/messages", {"model": "m", "max_tokens": 2000, "messages": turns, **fields}


TEXT = {"type": "text", "text": "Hi"}


@pytest.mark.parametrize(
    ("sent", "complaint"),
    [
        (chat("m", name="a.b"), "tool name"),
        (chat("m", id="x" * 41), "40 characters"),
        (chat("gemini-3"), "thought_signature"),
        (chat("deepseek-chat"), "reasoning_content"),
        (chat("mistral", id="call_1"), "9 letters"),
        (chat("mistral", reasoning_content="Hm"), "Extra inputs"),
        (chat("mistral", then=[{"role": "user", "content": "Hi"}]), "'user' after 'tool'"),
        (messages(TEXT, max_tokens=None), "max_tokens"),
        (messages({"type": "text", "text": " "}), "non-empty"),
        (messages({"type": "text", "text": "\ud83d"}), "not well formed"),
        (messages({"type": "tool_use", "id": "a:0", "name": "a", "input": {}}), "id"),
        (messages({"type": "thinking", "thinking": "Edited", "signature": "scripted-0"}), "changed"),
        (messages(TEXT, thinking={"type": "enabled", "budget_tokens": 1024}), "must start with"),
        (("/v1/messages", []), "JSON object"),
    ],
)
def test_a_providers_own_rule_is_enforced(sent, complaint):
    with ScriptedServer() as server, connect(server) as connection:
        status, text = post(connection, *sent)
    assert status == 400
    assert complaint in text


@pytest.mark.parametrize(
    ("steps", "fault"),
    [
        ([], AssertionError),
        ([lambda request: 1 / 0], ZeroDivisionError),
        ([Failure("severe", "")], TypeError),
    ],
)
def test_a_fault_of_the_script_is_raised_at_the_end(steps, fault):
    with pytest.raises(fault), ScriptedServer(*steps) as server:
        failure_of(server.openai())


def test_250_requests_are_served_at_once():
    everyone = threading.Barrier(250)

    async def crowd(model):
        return await asyncio.gather(*(model.complete(request()) for _ in range(250)))

    with ScriptedServer(respond=lambda request: str(everyone.wait(60))) as server:
        assert len({reply.text for reply in asyncio.run(crowd(server.openai()))}) == 250


@pytest.mark.parametrize("stuck_in_a_step", [False, True])
def test_stopping_does_not_wait_for_a_hung_request(stuck_in_a_step):
    arrived, released = threading.Event(), threading.Event()

    def hang(request):
        arrived.set()
        if stuck_in_a_step:
            released.wait()
        return Failure("timeout", "Hung.")

    with ThreadPoolExecutor(1) as pool:
        with ScriptedServer(hang) as server:
            failure = pool.submit(failure_of, server.openai())
            arrived.wait()
        assert failure.result().kind == "connection_lost"
    released.set()
