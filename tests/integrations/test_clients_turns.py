"""A loop's later requests skip the SDK. They are what the SDK would have sent, whatever the loop changes."""

import io
import itertools
import socket

import anthropic
import httpx2
import openai
import pytest
from support.model_calls import completion
from support.payments import paying
from support.pipelines import fails
from support.sdk_loops import APIS, loop, user
from support.sizes import thorough

from dalsegno import AgentExecutionError, Recovery, workflow
from dalsegno.integrations.clients import wrap
from dalsegno.models import ToolCall, senders, transport
from dalsegno.testing import ScriptedServer, call, http

pytestmark = pytest.mark.usefixtures("clock")
each_api = pytest.mark.parametrize("api", APIS.values(), ids=APIS)
CHAT, RESPONSES, MESSAGES = APIS.values()
SCRIPT = call("pay", amount=1), [call("pay", amount=2), call("pay", amount=3)], call("pay", amount=4), "Paid."


def run(function):
    def host():
        return function()

    return workflow(host).run()


def both_ways(api, ask, *script, make=None):
    """Return what the server got from a wrapped client, and from a plain one."""
    got = []
    for is_wrapped in (True, False):
        with ScriptedServer(*script, respond=lambda _: "Done.") as server:
            client = (make or api.client)(server)
            run(lambda: ask(wrap(client, idempotent=["pay"]) if is_wrapped else client))  # noqa: B023
        varying = ("host", "content-length")
        headers = [
            {k.lower(): v for k, v in r.headers.items() if k.lower() not in varying} for r in server.requests
        ]
        got.append([(r.path, r.body, each) for r, each in zip(server.requests, headers, strict=True)])
    return got


@each_api
def test_only_the_first_request_is_built_by_the_sdk_and_all_are_as_it_builds_them(api):
    seen, built = [], []

    def ask(client):
        client._client.build_request = counting(client._client.build_request)
        loop(api, client, lambda amount: f"paid {amount} €", seen=seen)
        built.append("|")

    def counting(build):
        return lambda **options: built.append("built") or build(**options)

    def make(server):
        return api.client(server, default_headers={"x-team": "t"}, default_query={"v": "1"}, timeout=7)

    wrapped, plain = both_ways(api, ask, *SCRIPT, make=make)
    assert (wrapped, built) == (plain, ["built", "|", *["built"] * 4, "|"])
    data = [each.model_dump(exclude={"tools", "instructions"}, exclude_unset=True) for each in seen]
    assert data[:4] == data[4:]
    assert [(type(each), each._request_id) for each in seen[:4]] == [(type(seen[-1]), None)] * 4


@each_api
def test_a_later_stream_skips_the_sdk_too(api):
    def ask(client):
        history = user()
        for _ in range(2):
            with api.endpoint(client).create(**api.options(history, stream=True, metadata=omit)) as events:
                read.append((type(events), [*filter(None, map(api.piece, events))]))
            history += [{"role": "assistant", "content": "Fine."}, *user("More")]
            if len(read) == 1:
                client._client.build_request = None  # so that the SDK can build no other

    read, omit = [], (anthropic if api is MESSAGES else openai).omit
    wrapped, plain = both_ways(api, ask, "One two.", "Three four.")
    assert [body[api.history] for _, body, _ in wrapped] == [body[api.history] for _, body, _ in plain]
    assert read[:2] == read[2:]


def edit_text(client, history, options):
    history[0]["content"] = "Stop"


def edit_a_reply(client, history, options):
    history[1].tool_calls[0].function.arguments = '{"amount": 9}'


def set_a_field_to_its_default(client, history, options):
    history[1].audio = None


def drop_a_turn(client, history, options):
    del history[1:3]


def edit_a_tool(client, history, options):
    options["tools"][0]["function"]["description"] = "Pays."


def change_the_key(client, history, options):
    client.api_key = "another-test-key"


def add_a_header(client, history, options):
    options["extra_headers"] = {"x-turn": "3"}


def add_an_iterator(client, history, options):
    history.append({"role": "user", "content": iter([{"type": "text", "text": "More"}])})


def omit_a_field(client, history, options):
    history[0]["name"] = openai.omit


EDITS = [
    *(edit_text, edit_a_reply, set_a_field_to_its_default, drop_a_turn, edit_a_tool),
    *(change_the_key, add_a_header, add_an_iterator, omit_a_field),
]


@pytest.mark.parametrize("edit", EDITS)
def test_a_change_between_two_requests_is_sent(edit):
    def ask(client):
        history = user()
        options = {"tools": [{"type": "function", "function": {"name": "pay", "parameters": {}}}]}
        for _ in range(2):
            reply = client.chat.completions.create(**CHAT.options(history, **options))
            history += CHAT.turns(reply, [(id, "paid") for id, _ in CHAT.calls(reply)])
        edit(client, history, options)
        client.chat.completions.create(**CHAT.options(history, **options))

    wrapped, plain = both_ways(CHAT, ask, *SCRIPT[:2])
    assert wrapped == plain


@pytest.mark.parametrize(
    "later", [{"b": {"const": 1}, "a": {"const": 1}}, {"a": {"const": True}, "b": {"const": 1}}], ids=str
)
def test_a_schema_that_only_python_finds_equal_is_sent_as_it_is(later):
    def ask(client):
        for fields in ({"a": {"const": 1}, "b": {"const": 1}}, later):
            function = {"name": "pay", "parameters": {"type": "object", "properties": fields}}
            client.chat.completions.create(
                **CHAT.options(user(), tools=[{"type": "function", "function": function}])
            )

    wrapped, _ = both_ways(CHAT, ask)
    assert repr(wrapped[1][1]["tools"][0]["function"]["parameters"]["properties"]) == repr(later)


def test_a_file_in_a_later_message_is_read_by_the_sdk():
    def ask(client):
        source = {"type": "base64", "media_type": "application/pdf", "data": io.BytesIO(b"%PDF-1.4")}
        for content in ("Go", [{"type": "document", "source": source}]):
            client.messages.create(**MESSAGES.options(user(content)))

    wrapped, plain = both_ways(MESSAGES, ask)
    assert wrapped == plain


def fetching_keys(server):
    keys = (f"the-test-key-{n}" for n in itertools.count())
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=lambda: next(keys))


def with_a_hook(server):
    client, numbers = CHAT.client(server), itertools.count()
    client._client.event_hooks["request"].append(
        lambda sent: sent.headers.update({"x-n": str(next(numbers))})
    )
    return client


def with_its_own_http_client(server):
    return CHAT.client(server, http_client=httpx2.Client(cookies={"session": "s"}))


@pytest.mark.parametrize("make", [fetching_keys, with_a_hook, with_its_own_http_client])
def test_what_a_client_does_for_each_request_is_still_done(make):
    wrapped, plain = both_ways(
        CHAT, lambda client: loop(CHAT, client, lambda amount: "paid"), *SCRIPT, make=make
    )
    assert wrapped == plain


def test_a_library_that_patches_the_sdk_sees_every_request(monkeypatch):
    kind, sizes = openai.resources.chat.Completions, []

    def traced(self, create=kind.create, **options):
        sizes.append(len(options["messages"]))
        return create(self, **options)

    pay, _ = paying()
    with ScriptedServer(*SCRIPT) as server:
        client = wrap(CHAT.client(server), tools=[pay])
        monkeypatch.setattr(kind, "create", traced)
        run(lambda: loop(CHAT, client, pay))
    assert sizes == [1, 3, 6, 8]


@each_api
def test_a_resume_finds_its_steps_whichever_way_the_requests_go(api):
    (pay, paid), options = paying(), {}

    @workflow
    def host(flow):
        loop(api, wrap(api.client(server, **options), tools=[pay]), pay)
        flow.review("Fine?")

    with ScriptedServer(*SCRIPT) as server:
        host.run(run_id="r")
        options["http_client"] = httpx2.Client()
        assert host.resume("r").pending_reviews
    assert (paid, len(server.requests)) == ([1, 2, 3, 4], 4)


def test_the_proxy_that_the_client_found_is_used(monkeypatch):
    with ScriptedServer() as server, ScriptedServer(*SCRIPT) as proxy:
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        client = wrap(CHAT.client(server), idempotent=["pay"])
        assert run(lambda: loop(CHAT, client, lambda amount: "paid")).raw == "Paid."
    assert (len(proxy.requests), server.requests) == (4, [])


def test_a_redirect_is_followed_as_by_the_sdk():
    with ScriptedServer("Moved.") as there:
        moved = http(307, "", {"location": f"{there.url}/v1/chat/completions"})
        with ScriptedServer(moved) as server:
            assert (
                run(lambda: loop(CHAT, wrap(CHAT.client(server), idempotent=["pay"]), None)).raw == "Moved."
            )


@each_api
@pytest.mark.parametrize("stream", [False, thorough(True)], ids=["whole", "streamed"])
def test_a_lone_surrogate_is_replaced(api, stream):
    def ask():
        client = wrap(api.client(server), idempotent=["pay"])
        return loop(api, client, lambda amount: "a\udcffb", stream=stream, history=user("c\ud800d"))

    with ScriptedServer(SCRIPT[0], "Paid.") as server:
        assert run(ask).raw == "Paid."
    assert all(text in str(server.requests[-1].body) for text in ("a\ufffdb", "c\ufffdd"))


@each_api
@pytest.mark.filterwarnings("ignore:Pydantic serializer")
def test_arguments_that_are_no_json_go_back_as_an_empty_object(api):
    def ask():
        endpoint, history = api.endpoint(wrap(api.client(server), idempotent=["pay"])), user()
        history += api.turns(endpoint.create(**api.options(history)), [("c1", "That was no JSON.")])
        return api.text(endpoint.create(**api.options(history)))

    with ScriptedServer(ToolCall("c1", "pay", '{"amount": '), "Sorry.") as server:
        assert run(ask).raw == "Sorry."


def failure_at(client):
    def host():
        loop(CHAT, wrap(client, idempotent=["pay"]), None)

    return fails(AgentExecutionError, workflow(host, recovery=Recovery.none()).run).failure


def test_the_clients_time_to_connect_holds(monkeypatch):
    monkeypatch.setattr(senders, "CONNECT_TIMEOUT", 3600)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url, timeout = f"https://127.0.0.1:{silent.getsockname()[1]}", httpx2.Timeout(3600, connect=0.05)
        client = openai.OpenAI(base_url=url, api_key="the-test-api-key", timeout=timeout)
        assert failure_at(client).kind == "connection"


@pytest.mark.parametrize("make", [CHAT.client, with_its_own_http_client])
def test_a_reply_is_read_only_up_to_the_limit(make, monkeypatch):
    monkeypatch.setattr(transport, "MAX_BODY", 100)
    with ScriptedServer("Long enough.") as server:
        assert "The reply is over" in failure_at(make(server)).message


def with_cookie(step, session):
    return http(*step, {"set-cookie": f"session={session}; Path=/", "retry-after-ms": "1"})


@pytest.mark.parametrize("make", [CHAT.client, with_its_own_http_client])
@pytest.mark.parametrize("headers", [{}, {"Cookie": "mine=1"}], ids=["jar", "header"])
def test_cookies_are_kept_as_by_the_client_alone(make, headers):
    def ask(client):
        for _ in range(3):
            client.chat.completions.create(**CHAT.options(user(), extra_headers=headers))
        with pytest.raises(openai.NotFoundError):
            client.embeddings.create(model="m", input="Go")

    busy, fine = (503, ""), (200, completion().body)
    script = [*map(with_cookie, [busy, fine, fine, fine], "abcd")]
    wrapped, plain = (
        [sent.get("cookie") for *_, sent in each] for each in both_ways(CHAT, ask, *script, make=make)
    )
    assert wrapped == plain
    assert wrapped[-1].endswith("session=d")
