import asyncio
import json

import pytest
from support.model_calls import request
from support.raw_server import DROP, HANG, RawServer

from dalsegno import Agent, Budget, Ensemble, Task
from dalsegno.errors import BudgetExceededError
from dalsegno.failures import Failure
from dalsegno.models import ToolCall, adapter, anthropic, streams, transport

DONE = b"data: [DONE]\n\n"
WORDS = ("Tide ", "🌊\u2028", " at six.")


def chunk(finish=None, index=0, **delta):
    return {"choices": [{"index": index, "delta": delta, "finish_reason": finish}]}


def part(arguments="", name=None, **fields):
    return chunk(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def block(index, start, kind, field, *pieces):
    yield {"type": "content_block_start", "index": index, "content_block": start}
    for piece in pieces:
        yield {"type": "content_block_delta", "index": index, "delta": {"type": kind, field: piece}}
    yield {"type": "content_block_stop", "index": index}


def said(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def completed(*output, **fields):
    return {"type": "response.completed", "response": {"status": "completed", "output": output, **fields}}


def text_delta(text):
    return {"type": "response.output_text.delta", "delta": text}


# Each has thinking, then WORDS and a call, and its finish is its last event. Its first five end in a word.
STREAMS = {
    "chat": [
        *(chunk(reasoning_content=each) for each in "Hmm."),
        *(chunk(content=word) for word in WORDS),
        *(part("", "search", id="c1", index=0), part('{"q": ', index=0), part("1}", index=0)),
        chunk("tool_calls") | {"usage": {"prompt_tokens": 9, "completion_tokens": 30}},
    ],
    "responses": [
        *({"type": "response.reasoning_text.delta", "delta": each} for each in "Hmm."),
        *map(text_delta, WORDS),
        {"type": "response.function_call_arguments.delta", "delta": '{"q": 1}'},
        completed(
            said("".join(WORDS)),
            {"type": "function_call", "call_id": "c1", "name": "search", "arguments": '{"q": 1}'},
            usage={"input_tokens": 9, "output_tokens": 30},
        ),
    ],
    "messages": [
        {"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}},
        *list(block(0, {"type": "thinking"}, "thinking_delta", "thinking", "Hmm."))[:2],
        *block(1, {"type": "text", "text": ""}, "text_delta", "text", *WORDS),
        *block(
            2,
            {"type": "tool_use", "id": "c1", "name": "search"},
            "input_json_delta",
            "partial_json",
            '{"q"',
            ":1}",
        ),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 30}},
        {"type": "message_stop"},
    ],
}


@pytest.fixture(params=STREAMS)
def api(request):
    return request.param


async def outcome(model, **fields):
    """The reply or None, the failure or None, and the pieces."""
    pieces = []
    try:
        reply = await model.stream(request(**fields), pieces.append)
    except Failure as failure:
        return None, failure, pieces
    assert "".join(pieces) == reply.text
    return reply, reply.flaw(), pieces


def play(api, *pieces, settings=None, **options):
    async def main():
        async with RawServer() as server:
            server.stream(*pieces)
            result = await outcome(server.model(api, **options), settings=settings or {})
            assert server.requests[0]["stream"] is True
            return result

    return asyncio.run(main())


def test_only_the_answer_is_passed_on_as_it_arrives(api):
    reply, failure, pieces = play(api, *STREAMS[api])
    assert (failure, tuple(pieces)) == (None, WORDS)
    assert (reply.tool_calls, reply.usage.total_tokens) == ((ToolCall("c1", "search", '{"q": 1}'),), 39)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_framing_makes_no_difference(api, newline):
    events = (f"data:{json.dumps(each, ensure_ascii=False)}" for each in STREAMS[api])
    raw = ("\ufeff" + "\n\n: wait\n\ndata: ping\n\n".join(events)).replace("\n", newline).encode()
    reply, failure, pieces = play(api, *(raw[n : n + 3] for n in range(0, len(raw), 3)))
    assert (failure, tuple(pieces), len(reply.tool_calls)) == (None, WORDS, 1)


@pytest.mark.parametrize("ending", [(chunk("stop"), DONE), (DROP,)])
def test_a_fast_stream_loses_no_word_and_leaves_its_connection_usable(ending):
    words = [f"{n} " for n in range(60)]

    async def main():
        async with RawServer() as server:
            model = server.model("chat")
            for _ in range(2):
                server.stream(*(each for word in words for each in (chunk(content=word), 0.001)), *ending)
                _, failure, pieces = await outcome(model)
                if DROP in ending:
                    assert (failure.kind, pieces) == ("connection_lost", words[: len(pieces)])
                else:
                    assert (failure, pieces) == (None, words)

    asyncio.run(main())


@pytest.mark.parametrize("ending", [(), (DROP,), (DONE,), (b'data: {"ty',)])
def test_a_stream_that_is_cut_anywhere_is_a_lost_connection(api, ending):
    async def main():
        async with RawServer() as server:
            for cut in range(len(STREAMS[api])):
                server.stream(*STREAMS[api][:cut], *ending)
                _, failure, _ = await outcome(server.model(api))
                assert (failure.kind, failure.partial_text) == ("connection_lost", None)

    asyncio.run(main())


def test_a_damaged_event_is_not_passed_over(api):
    assert play(api, *STREAMS[api][:5], b'data: {"lo\n\n', *STREAMS[api][5:])[1].kind == "connection_lost"


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        ({"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}, "overloaded"),
        ({"type": "error", "code": "rate_limit_exceeded", "message": "Slow down"}, "rate_limit"),
        ({"error": {"code": "context_length_exceeded", "message": "No"}}, "context_overflow"),
        (b"event: error\ndata: Request timed out\n\n", "timeout"),
    ],
)
def test_an_error_event_is_classified(api, error, kind):
    assert play(api, *STREAMS[api][:5], error, *STREAMS[api][5:])[1].kind == kind


def test_a_broken_stream_has_been_paid_for(api):
    reply, _, _ = play(api, *STREAMS[api][:7], DROP, price=(1, 1))
    assert reply.usage.input_tokens > 0
    assert reply.usage.output_tokens > 1
    assert reply.usage.cost == pytest.approx(reply.usage.total_tokens / 1e6)


def test_broken_streams_use_up_a_budget():
    async def main():
        async with RawServer() as server:
            server.stream(chunk(content="word " * 200), DROP)
            task = Task("Go", agent=Agent("R", model=server.model("chat")))
            await Ensemble([task], store=":memory:", budget=Budget(max_tokens=100)).arun()

    with pytest.raises(BudgetExceededError, match="is spent"):
        asyncio.run(main())


@pytest.mark.parametrize("how", ["timeout", "cancel"])
def test_a_stream_that_is_given_up_closes_its_socket(api, how):
    async def main():
        async with RawServer() as server:
            server.stream(*STREAMS[api][:5], HANG)
            model = server.model(api, timeout=0.5 if how == "timeout" else 600)
            model.prepare()
            if how == "timeout":
                assert (await outcome(model))[1].kind == "timeout"
            else:
                call = asyncio.create_task(model.stream(request(), lambda text: call.cancel()))
                await asyncio.wait([call])
                assert call.cancelled()
            await server.left.wait()

    asyncio.run(main())


@pytest.mark.parametrize(("cut", "kind"), [(2, None), (5, "timeout")])
def test_pings_keep_only_a_thinking_claude_alive(monkeypatch, cut, kind):
    monkeypatch.setattr(adapter, "REQUEST_TIMEOUT", 0.6)
    events, pings = STREAMS["messages"], [{"type": "ping"}, 0.05] * 16
    failure = play("messages", *events[:cut], *pings, *events[cut:], name="claude-opus-5")[1]
    assert (failure and failure.kind) == kind
    assert anthropic.AnthropicModel("claude-opus-5").timeout == 3600


def test_a_finished_stream_need_not_be_closed(api, monkeypatch):
    monkeypatch.setattr(streams, "_LINGER", 0.01)
    assert play(api, *STREAMS[api], DONE, HANG)[1] is None


@pytest.mark.parametrize(("module", "limit"), [(transport, "MAX_STREAM"), (streams, "MAX_BODY")])
def test_a_stream_has_a_size_limit(api, monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 500)
    assert play(api, *STREAMS[api][:5], *STREAMS[api][4:5] * 200, HANG)[1].kind == "malformed_output"


def test_a_reply_is_read_by_its_content_type():
    async def main():
        async with RawServer() as server:
            server.stream(*STREAMS["chat"])
            server.answer({"choices": [{"message": {"content": "Whole"}, "finish_reason": "stop"}]})
            model = server.model("chat")
            assert (await model.complete(request())).text == "".join(WORDS)
            assert (await outcome(model))[1:] == (None, ["Whole"])
            assert [each.get("stream_options") for each in server.requests] == [None, {"include_usage": True}]

    asyncio.run(main())


A, B = ("f", '{"a":1}'), ("f", '{"a":2}')


@pytest.mark.parametrize(
    ("parts", "calls"),
    [
        ([part('{"a"', "f", id="1"), part(":1}"), part(B[1], "f", id="2")], [A, B]),  # no index
        ([part(A[1], "f", index=0), part(B[1], "f", index=0)], [A, B]),  # one index and no id
        ([part(A[1], "f", index=0, id="1"), part(A[1], "f", index=0, id="2")], [A, A]),
        ([part("", "f", index=0), part("", "f", index=1), part(B[1], index=1), part(A[1], index=0)], [A, B]),
        ([part('{"a"', "f", index=0, id="1"), part(":1}", "f", index=0, id="2")], [A]),  # a new id each time
        ([part('{"a"', "f", index=0, id="1"), part(":1}", index=1)], [A]),  # a new index each time
        ([part('{"a"', "f", index=0), part(":1}", index=0), part(A[1], "f", index=0)], [A]),  # sent again
        ([part('{"a"', "f", index=0), part('{"a":1', index=0), part(A[1], index=0)], [A]),  # all so far
        ([part("{}", "f", index=0), part('{"a"', index=0), part(":1}", index=0)], [A]),
        (
            [part('{"a":', "f", index=0), part('{"a":', index=0), part("1}}", index=0)],
            [("f", '{"a":{"a":1}}')],
        ),
        ([part({"a": 1}, "f", index=3), part(index=4)], [("f", '{"a": 1}')]),
    ],
)
def test_calls_are_joined_however_a_server_splits_them(parts, calls):
    reply, _, _ = play("chat", *parts, chunk("stop"))
    assert [(call.name, call.arguments) for call in reply.tool_calls] == calls


@pytest.mark.parametrize(
    ("events", "settings", "text"),
    [
        ([chunk(content="\ud83c"), chunk(content="\udf0a"), chunk(content="\ud83c")], {}, "🌊\ufffd"),
        ([chunk(content="ha"), chunk(content="haha")], {}, "hahaha"),
        ([chunk(content="A"), chunk(index=1, content="B")], {"n": 2}, "A"),
        ([chunk(content=[{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "A"}])], {}, "A"),
        ([{"choices": []}, chunk(content="A"), {"choices": [{"message": {"content": "AB"}}]}], {}, "AB"),
    ],
)
def test_chat_text_is_joined(events, settings, text):
    assert play("chat", *events, chunk("stop"), settings=settings)[0].text == text


def test_a_later_stop_does_not_hide_a_cut():
    failure = play("chat", chunk("length", content="Ha"), chunk("stop"))[1]
    assert (failure.kind, failure.partial_text) == ("truncated", "Ha")


@pytest.mark.parametrize("last", ["", "One two"])
def test_a_gateways_thinking_blocks_are_joined(last):
    parts = [("One", ""), (" two", ""), (last, "signed"), ("Next", "too")]
    chunks = [chunk(thinking_blocks=[{"type": "thinking", "thinking": a, "signature": b}]) for a, b in parts]
    blocks = play("chat", *chunks, chunk("stop"))[0].provider_data["message"]["thinking_blocks"]
    assert [(each["thinking"], each["signature"]) for each in blocks] == [("One two", "signed"), parts[-1]]


@pytest.mark.parametrize(
    ("events", "kind"),
    [
        ([completed(said("AB"))], None),
        ([text_delta("AB"), completed()], None),
        ([text_delta("A"), {"type": "response.output_item.done", "item": said("AB")}, completed()], None),
        ([text_delta("AB"), completed(said("Other"))], "malformed_output"),
        ([text_delta("AB"), {"type": "response.incomplete", "response": {}}], "truncated"),
        ([text_delta("AB"), {"type": "response.failed", "response": {"error": {"code": "x"}}}], "overloaded"),
    ],
)
def test_a_response_is_completed_from_its_events(events, kind):
    reply, failure, _ = play("responses", *events)
    assert (reply.text, failure and failure.kind) == ("AB", kind)
