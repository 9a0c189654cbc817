import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.model_calls import anthropic_message, ask, completion, failure_of, read, request, sent

from dalsegno.failures import Failure
from dalsegno.testing import ScriptedServer, http


@pytest.mark.parametrize("kind", ["rate_limit", "overloaded", "connection_lost"])
def test_the_sdk_does_not_retry(provider, kind):
    with ScriptedServer(Failure(kind, "No."), "Never reached") as server:
        assert failure_of(getattr(server, provider)()).kind == kind
    assert len(server.requests) == 1


def test_a_redirect_is_not_followed(provider):
    with ScriptedServer() as elsewhere:
        moved = http(307, "", {"Location": f"{elsewhere.url}/v1/messages"})
        with ScriptedServer(moved) as server:
            assert failure_of(getattr(server, provider)()).status_code == 307
    assert elsewhere.requests == []


def test_a_stopped_server_is_a_request_that_never_arrived(provider):
    with ScriptedServer() as server:
        model = getattr(server, provider)()
    assert failure_of(model).kind == "connection"


def test_one_model_serves_many_threads_and_loops(provider):
    with ScriptedServer(respond=lambda request: request.messages[-1].text) as server:
        model = getattr(server, provider)()
        with ThreadPoolExecutor(8) as pool:
            answers = list(pool.map(lambda n: ask(model, str(n)).text, range(40)))
    assert answers == [str(n) for n in range(40)]


def test_models_on_one_loop_share_no_key_and_no_cookie(provider):
    async def both(server):
        for key in ("first-api-key", "second-api-key"):
            await getattr(server, provider)(api_key=key).complete(request())

    reply = completion() if provider == "openai" else anthropic_message()
    with ScriptedServer(http(200, reply.body, {"Set-Cookie": "session=first"}), "Hi") as server:
        asyncio.run(both(server))
    assert server.requests[1].headers["authorization"] == "Bearer second-api-key"
    assert "cookie" not in server.requests[1].headers


LOOPS = """
import asyncio, contextlib, gc, weakref
from dalsegno.failures import Failure
from dalsegno.models import Message, Request
from dalsegno.testing import ScriptedServer

async def main(server):
    loops.add(asyncio.get_running_loop())
    for model in (server.openai(), server.anthropic()):
        await model.complete(Request("", (Message("user", "Hi"),)))
        hung = asyncio.create_task(model.complete(Request("", (Message("user", "Hang"),))))
        seen = len(server.requests)
        while len(server.requests) == seen:
            await asyncio.sleep(0.001)
        await model.complete(Request("", (Message("user", "Hi"),)))

loops = weakref.WeakSet()
with ScriptedServer(respond=lambda r: "Hi" if r.messages[0].text == "Hi" else Failure("timeout", "")) as s:
    for _ in range(5):
        asyncio.run(main(s))
gc.collect()
print(len(loops))
"""


def test_a_finished_loop_leaves_nothing_behind():
    command = [sys.executable, "-W", "error::ResourceWarning", "-c", LOOPS]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("0\n", "")


def test_a_lone_surrogate_is_replaced_on_the_way_out(provider):
    assert "bad \ufffd, good 🎼" in str(sent(provider, "bad \ud83d, good 🎼")["messages"])


def test_a_lone_surrogate_is_replaced_on_the_way_in(provider):
    assert read(provider, "bad \ud83d, good 🎼").text == "bad \ufffd, good 🎼"


def test_a_setting_that_is_not_json_is_a_bad_request(provider):
    with ScriptedServer() as server:
        assert failure_of(getattr(server, provider)(), settings={"temperature": {1}}).kind == "bad_request"
    assert server.requests == []
