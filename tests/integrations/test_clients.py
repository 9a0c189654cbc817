"""A wrapped client's requests are steps, through each way in that its SDK has."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import anthropic
import httpx
import httpx2
import openai
import pytest
from pydantic import BaseModel
from support.payments import paying
from support.pipelines import fails
from support.sdk_loops import APIS, async_loop, loop, user
from support.sizes import thorough

from dalsegno import AgentExecutionError, Budget, BudgetExceededError, ValidationError, tool, workflow
from dalsegno.errors import WorkflowError
from dalsegno.integrations.clients import wrap
from dalsegno.testing import ScriptedServer, call, dropped, http, paced, sse, stalled, truncated

pytestmark = pytest.mark.usefixtures("clock")
each_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)
sync_and_async = pytest.mark.parametrize("is_async", [False, thorough(True)], ids=["sync", "async"])
CHAT, RESPONSES, MESSAGES = APIS.values()


def hosting(function, **options):
    def host():
        return function()

    return workflow(host, **options)


def looping(api, server, pay, is_async, **options):
    async def in_async(flow):
        async with wrap(api.client(server, True), tools=[pay]) as client:
            return await async_loop(api, client, partial(flow.call, pay), **options)

    if is_async:
        return workflow(in_async)
    return hosting(lambda: loop(api, wrap(api.client(server), tools=[pay]), pay, **options))


def reading(api, server, pieces, is_async=False):
    def in_sync():
        events = api.endpoint(wrap(api.client(server), idempotent=["pay"])).create(
            **api.options(user(), stream=True)
        )
        pieces.extend(filter(None, map(api.piece, events)))

    async def in_async():
        async with wrap(api.client(server, True), idempotent=["pay"]) as client:
            async for event in await api.endpoint(client).create(**api.options(user(), stream=True)):
                pieces.extend(filter(None, [api.piece(event)]))

    return workflow(in_async if is_async else in_sync)


@each_api
@sync_and_async
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_resume_gets_the_same_objects_and_repeats_nothing(api, is_async, stream, tmp_path):
    (pay, paid), seen = paying(), []
    script = (
        http(503),
        [call("pay", amount=5), call("pay", amount=6)],
        http(401),
        "<think>Hm.</think>All paid.",
    )
    with ScriptedServer(*script) as server:
        host = looping(api, server, pay, is_async, stream=stream, seen=seen)
        assert fails(AgentExecutionError, host.run, run_id="r").failure.kind == "auth"
        output = host.resume("r")
    assert (output.raw, output.degraded, paid, len(server.requests)) == ("All paid.", False, [5, 6], 4)
    assert seen[0] == seen[1]
    assert type(seen[0]).__module__.startswith(("openai.", "anthropic."))
    assert output.usage.cost > 0
    assert not any(
        b"the-test-api-key" in file.read_bytes()
        for file in (tmp_path / "store").glob("runs.db*")
        if file.is_file()
    )


@each_api
@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_a_cut_reply_never_passes_and_a_call_in_text_is_corrected(api, stream):
    pay, _ = paying()
    written = '<tool_call>{"name": "pay", "arguments": {"amount": 5}}</tool_call>'
    with ScriptedServer(truncated("Pa"), call("pay", amount=5), written, "No.") as server:
        host = looping(api, server, pay, False, stream=stream)
        assert fails(AgentExecutionError, host.run).failure.kind == "truncated"
        assert host.run().raw == "No."
    assert "written as text" in str(server.requests[-1].body[api.history][-1])


@each_api
def test_the_sdks_retries_do_not_multiply_with_ours(api):
    with ScriptedServer(respond=lambda _: http(500)) as server:
        client = wrap(api.client(server), idempotent=["pay"]).with_options(max_retries=5)
        error = fails(AgentExecutionError, hosting(lambda: loop(api, client, None)).run)
    assert len(server.requests) == error.output.usage.model_calls > 1


@each_api
@sync_and_async
def test_a_broken_stream_goes_on_only_if_the_next_begins_with_what_was_read(api, is_async):
    pieces = []
    with ScriptedServer(dropped("One two"), "One two three.", dropped("One two"), "Four five.") as server:
        host = reading(api, server, pieces, is_async)
        assert not host.run().degraded
        assert pieces == ["One", " two", " three."]
        pieces.clear()
        assert fails(AgentExecutionError, host.run, run_id="r").failure.kind == "connection_lost"
        assert pieces == ["One", " two"]
        pieces.clear()
        host.resume("r")
    assert "".join(pieces) == "Four five."


@each_api
def test_a_replay_cuts_the_text_as_it_came_and_the_workflows_stream_shows_it(api):
    runs = []

    def read():
        events = api.endpoint(client).create(**api.options(user(), stream=True))
        runs.append([*filter(None, map(api.piece, events))])
        assert len(runs) > 1

    with ScriptedServer("One two three.", "Four five.") as server:
        client, host = wrap(api.client(server), idempotent=["pay"]), hosting(read)
        fails(WorkflowError, host.run, run_id="r")
        host.resume("r")
        shown = [event.text for event in host.stream() if event.type == "text"]
    assert runs[0] == runs[1] == ["One", " two", " three."]
    assert "".join(shown) == "Four five."


def test_a_caller_that_stops_reading_still_has_the_reply_checked():
    def peek():
        with client.chat.completions.create(**CHAT.options(user(), stream=True)) as events:
            return next(filter(None, map(CHAT.piece, events)))

    with ScriptedServer("One two.", truncated("One tw")) as server:
        client = wrap(CHAT.client(server), idempotent=["pay"])
        assert hosting(peek).run().raw == "One"
        assert fails(AgentExecutionError, hosting(peek).run).failure.kind == "truncated"


@pytest.mark.parametrize("way", ["kept", "dropped", "async"])
def test_a_side_effect_waits_until_the_stream_that_it_follows_is_recorded(way):
    (pay, paid), options = paying(), CHAT.options(user(), stream=True)

    def in_sync():
        events = wrap(CHAT.client(server), idempotent=["pay"]).chat.completions.create(**options)
        piece = next(filter(None, map(CHAT.piece, events)))
        if way == "dropped":
            del events
        return pay(len(piece))

    async def in_async(flow):
        async for event in await wrap(CHAT.client(server, True), idempotent=["pay"]).chat.completions.create(
            **options
        ):
            if piece := CHAT.piece(event):
                break
        return await flow.call(pay, len(piece))

    host = workflow(in_async if way == "async" else in_sync)
    with ScriptedServer(paced(truncated("Three tw"), 0.02), paced("One two three.", 0.02)) as server:
        assert (fails(AgentExecutionError, host.run, run_id="r").failure.kind, paid) == ("truncated", [])
        assert (host.resume("r").degraded, paid) == (False, [3])


def test_a_stream_that_is_left_open_is_still_recorded_and_checked():
    @workflow
    async def host():
        client = wrap(CHAT.client(server, True))
        async for _ in await client.chat.completions.create(**ASK, stream=True):
            return

    with ScriptedServer(paced("One two.", 0.02), paced(truncated("One tw"), 0.02)) as server:
        assert [host.run().degraded for _ in range(2)] == [False, True]


def test_a_loop_that_catches_a_streams_failure_is_degraded():
    def read():
        with suppress(AgentExecutionError):
            list(wrap(CHAT.client(server)).chat.completions.create(**ASK, stream=True))

    with ScriptedServer(dropped("One two"), "Four five.") as server:
        assert hosting(read).run().degraded


def test_thinking_and_citations_survive_a_stream():
    citation = {"type": "char_location", "cited_text": "Six", "document_index": 0}

    def block(index, start, *deltas):
        yield {"type": "content_block_start", "index": index, "content_block": start}
        yield from ({"type": "content_block_delta", "index": index, "delta": each} for each in deltas)
        yield {"type": "content_block_stop", "index": index}

    text = {"type": "text", "text": ""}
    thought = {"type": "thinking_delta", "thinking": "Hm."}, {"type": "signature_delta", "signature": "sig"}
    message = {
        "id": "m",
        "role": "assistant",
        "content": [],
        "usage": {"input_tokens": 9, "output_tokens": 1},
    }
    stream = sse(
        {"type": "message_start", "message": message},
        *block(0, {"type": "thinking", "thinking": "", "signature": ""}, *thought),
        *block(1, text, {"type": "text_delta", "text": "It is "}),
        *block(
            2, text, {"type": "citations_delta", "citation": citation}, {"type": "text_delta", "text": "six."}
        ),
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 7}},
        {"type": "message_stop"},
    )

    def ask(client):
        with client.messages.stream(**MESSAGES.options(user())) as events:
            return events.get_final_message().model_dump(mode="json")

    with ScriptedServer(stream, stream) as server:
        client = MESSAGES.client(server)
        assert hosting(lambda: ask(wrap(client, idempotent=["pay"]))).run().parsed == ask(client)


class Tide(BaseModel):
    hour: int


ASK = {"model": "gpt-4o-mini", "messages": user()}
ASK_CLAUDE = {"model": "claude-haiku-4-5", "messages": user(), "max_tokens": 500}
WAYS_IN = {
    "parse": (CHAT, lambda c: c.chat.completions.parse(**ASK, response_format=Tide)),
    "raw": (CHAT, lambda c: c.with_raw_response.chat.completions.create(**ASK).parse()),
    "beta": (CHAT, lambda c: c.beta.chat.completions.create(**ASK)),
    "other http client": (CHAT, lambda c: c.copy(http_client=httpx2.Client()).chat.completions.create(**ASK)),
    "older httpx": (CHAT, lambda c: c.copy(http_client=httpx.Client()).chat.completions.create(**ASK)),
    "wrapped twice": (CHAT, lambda c: wrap(c).chat.completions.create(**ASK)),
    "responses.parse": (CHAT, lambda c: c.responses.parse(model="m", input="Go", text_format=Tide)),
    "beta.responses": (CHAT, lambda c: c.beta.responses.create(model="m", input="Go")),
    "messages.parse": (MESSAGES, lambda c: c.messages.parse(**ASK_CLAUDE, output_format=Tide)),
    "beta.messages": (MESSAGES, lambda c: c.beta.messages.create(**ASK_CLAUDE)),
    "messages raw": (MESSAGES, lambda c: c.with_raw_response.messages.create(**ASK_CLAUDE).parse()),
    "no middleware": (MESSAGES, lambda c: c.with_options(middleware=[]).messages.create(**ASK_CLAUDE)),
}


@pytest.mark.parametrize(("api", "ask"), WAYS_IN.values(), ids=WAYS_IN)
def test_no_way_in_slips_past_the_journal(api, ask):
    with ScriptedServer('{"hour": 6}') as server:
        client = wrap(api.client(server))
        assert "only inside a workflow" in str(fails(ValidationError, ask, client))
        output = hosting(lambda: repr(ask(client))).run()
    assert (output.usage.model_calls, '"hour": 6' in output.raw) == (1, True)


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_takes_steps_and_is_followed_through_its_thread(stream):
    (pay, paid), sent = paying(), []

    @anthropic.beta_tool(name="pay")
    def runnable(amount: int) -> str:
        return pay(amount)

    def run():
        runner = client.beta.messages.tool_runner(**ASK_CLAUDE, tools=[runnable], stream=stream)
        return runner.until_done().content[0].text

    def answer(request):
        sent.append(json.loads(request.content))
        block = {"type": "tool_use", "id": f"call_{len(sent)}", "name": "pay", "input": {"amount": 5}}
        block, reason = (
            (block, "tool_use") if len(sent) < 3 else ({"type": "text", "text": "Paid."}, "end_turn")
        )
        body = {"id": f"m{len(sent)}", "role": "assistant", "content": [block], "stop_reason": reason}
        body["usage"] = {"input_tokens": 9, "output_tokens": 3}
        return httpx2.Response(401) if len(sent) == 3 else httpx2.Response(200, json=body)

    http_client = httpx2.Client(transport=httpx2.MockTransport(answer))
    client = wrap(anthropic.Anthropic(api_key="the-test-api-key", http_client=http_client), tools=[pay])
    fails(AgentExecutionError, hosting(run).run, run_id="r")
    output = hosting(run).resume("r")
    assert (output.raw, output.degraded, paid) == ("Paid.", True, [5])
    assert [each["thread"].get("previous_message_id") for each in sent] == [None, "m1", "m2", "m2"]


def test_a_stream_that_is_given_up_cancels_its_step():
    async def host():
        async with wrap(CHAT.client(server, True), idempotent=["pay"]) as client:
            has_read = asyncio.Event()

            async def read():
                async for _ in await client.chat.completions.create(**ASK, stream=True):
                    has_read.set()

            reader = asyncio.create_task(read())
            await has_read.wait()
            reader.cancel()
            await asyncio.wait([reader])
            return await async_loop(CHAT, client, None)

    with ScriptedServer(stalled("One two"), "Three.") as server:
        output = workflow(host).run()
    assert (output.raw, output.degraded) == ("Three.", False)


def test_the_clients_settings_hold_and_it_stays_as_it_was():
    """This reads the SDKs' private `_client`."""
    hooked = []
    with ScriptedServer("One.", "Two.") as server:
        http_client = httpx2.Client(event_hooks={"request": [hooked.append]}, headers={"x-proxy": "p"})
        options = {"default_headers": {"x-team": "t"}, "timeout": 7, "http_client": http_client}
        azure = openai.AzureOpenAI(azure_endpoint=server.url, api_key="azure-key", api_version="v", **options)
        client = wrap(azure)
        assert hosting(lambda: CHAT.text(client.chat.completions.create(**ASK))).run().raw == "One."
        assert CHAT.text(azure.chat.completions.create(**ASK)) == "Two."
        fails(openai.NotFoundError, client.embeddings.create, model="m", input="Go")
    first, second, _ = server.requests
    assert (type(client), first.path, first.headers) == (type(azure), second.path, second.headers)
    assert [request.extensions["timeout"]["read"] for request in hooked] == [7, 7, 7]


def test_an_async_client_serves_runs_in_turn_and_in_threads():
    async def host():
        return await async_loop(CHAT, client, None)

    with ScriptedServer(respond=lambda _: "Done.") as server, ThreadPoolExecutor(3) as pool:
        client, flow = wrap(CHAT.client(server, True), idempotent=["pay"]), workflow(host)
        outputs = [flow.run(), flow.run(), *pool.map(lambda _: flow.run(), range(6))]
    assert ({output.raw for output in outputs}, len(server.requests)) == ({"Done."}, 8)


ADDED = {"type": "tool_addition", "tool": {"definition": {"name": "wire", "input_schema": {}}}}


@pytest.mark.parametrize(
    ("api", "options", "named"),
    [
        *((api, {}, "'pay'") for api in APIS.values()),
        (CHAT, {"tools": [], "n": 2}, "n="),
        (CHAT, {"tools": [], "functions": [{"name": "pay"}]}, "functions="),
        (CHAT, {"tools": [], "web_search_options": {}}, "'web_search'"),
        (RESPONSES, {"tools": [], "background": True}, "background="),
        (RESPONSES, {"tools": [], "conversation": "c"}, "conversation="),
        (RESPONSES, {"tools": [{"type": "mcp", "server_label": "bank"}]}, "'bank'"),
        (RESPONSES, {"tools": [{"type": "custom", "name": "sql"}]}, "function tool"),
        (RESPONSES, {"tools": [{"type": "namespace", "name": "n", "tools": RESPONSES.tools}]}, "'pay'"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "'web_search'"),
        (MESSAGES, {"tools": [], "messages": [*user(), {"role": "system", "content": [ADDED]}]}, "'wire'"),
    ],
)
def test_a_request_that_a_replay_could_not_honour_is_refused_unsent(api, options, named):
    with ScriptedServer() as server:
        ask = partial(api.endpoint(wrap(api.client(server))).create, **api.options(user(), **options))
        assert named in str(fails(ValidationError, hosting(ask).run))
    assert server.requests == []


def test_misuse_is_named():
    async def blocking():
        client.chat.completions.create(**ASK, stream=True)

    with ScriptedServer() as server:
        client = wrap(CHAT.client(server))
        assert "block the workflow's event loop" in str(fails(ValidationError, workflow(blocking).run))
        assert "WebSocket" in str(fails(ValidationError, client.responses.connect))
        assert "Decorate the function" in str(fails(ValidationError, wrap, client, tools=[print]))
        assert "the client is a str" in str(fails(ValidationError, wrap, "gpt-4o"))


def test_requests_count_in_the_budget_also_inside_a_step():
    @tool(idempotent=True)
    def summarise(n: int) -> str:
        return loop(CHAT, client, None, stream=True)

    with ScriptedServer("One.") as server:
        client = wrap(CHAT.client(server), idempotent=["pay"])
        host = hosting(lambda: [summarise(1), loop(CHAT, client, None)], budget=Budget(max_model_calls=1))
        fails(BudgetExceededError, host.run)
    assert len(server.requests) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_the_scripted_server_keeps_the_thread_of_anthropics_tool_runner(stream):
    @anthropic.beta_tool
    def pay(amount: int) -> str:
        return f"receipt {amount}"

    def summary(request):
        results = [message.text for message in request.messages if message.role == "tool"]
        return f"{request.system} {request.tools[0].name}: {', '.join(results)}"

    with ScriptedServer(call("pay", amount=1), call("pay", amount=2), summary) as server:
        messages = anthropic.Anthropic(base_url=server.url, api_key="test-key").beta.messages
        runner = messages.tool_runner(**ASK_CLAUDE, system="Clerk.", tools=[pay], stream=stream)
        assert runner.until_done().content[0].text == "Clerk. pay: receipt 1, receipt 2"
        other = {"type": "continue", "previous_message_id": "msg_other"}
        with pytest.raises(anthropic.BadRequestError, match="previous_message_id"):
            messages.create(**ASK_CLAUDE, extra_body={"thread": other})
