"""A framework's requests go by aiohttp, and its HTTP client's settings still hold."""

import asyncio
import json
import socket
import ssl

import httpcore2
import httpx2
import pytest
from pydantic_ai import Agent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider
from support.raw_http import response, serving
from workers.tls import NAME, TlsFront

from dalsegno import AgentExecutionError, Recovery, workflow
from dalsegno.integrations.pydantic_ai import Durability

CHOICE = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "Done."}}
BODY = json.dumps({"id": "c", "object": "chat.completion", "created": 1, "model": "m", "choices": [CHOICE]})
REPLY = response(BODY.encode(), "Content-Type: application/json", "Set-Cookie: seat=7")


def ask(client, *replies, tls=None, at_once=1, between=lambda: None):
    """Ask until each reply is used. Return the kind of any failure, and the heads of the requests."""

    async def main():
        async with serving(*replies, tls=tls) as (port, heads):
            url = f"https://{NAME}:{port}" if tls else f"http://127.0.0.1:{port}"
            provider = OpenAIProvider(base_url=url, api_key="the-test-api-key", http_client=client)
            agent = Agent(OpenAIChatModel("m", provider=provider), capabilities=[Durability()])

            @workflow(recovery=Recovery(attempts=1))
            async def host():
                for _ in range(len(replies) // at_once):
                    await asyncio.gather(*(agent.run("Go") for _ in range(at_once)))
                    between()

            try:
                await host.arun()
            except AgentExecutionError as error:
                return error.failure.kind, heads
            return None, heads

    return asyncio.run(main())


@pytest.fixture
def sockets(monkeypatch):
    """The options and the local address of each socket as it connects. Any name is this machine."""
    resolve, connect, seen = socket.getaddrinfo, socket.socket.connect, []

    def note(sock, address):
        seen.append((sock.getsockopt(socket.IPPROTO_IP, socket.IP_TTL), sock.getsockname()[0]))
        connect(sock, address)

    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *rest, **more: resolve("127.0.0.1", *rest, **more))
    monkeypatch.setattr(socket.socket, "connect", note)
    return seen


def test_hooks_headers_and_cookies_apply_and_the_clients_own_pool_stays_unused():
    seen = []

    async def hook(reply):
        seen.append(reply.status_code)

    def between():
        seen.append(len(client._transport._pool.connections))

    client = httpx2.AsyncClient(headers={"x-team": "blue"}, event_hooks={"response": [hook]})
    kind, heads = ask(client, REPLY, REPLY, between=between)

    assert (kind, seen) == (None, [200, 0, 200, 0])
    assert [("x-team: blue" in head, "cookie: seat=7" in head) for head in heads] == [
        (True, False),
        (True, True),
    ]


def test_a_setting_that_is_changed_later_applies():
    client = httpx2.AsyncClient()
    _, heads = ask(client, REPLY, REPLY, between=lambda: setattr(client, "headers", {"x-team": "red"}))

    assert ["x-team: red" in head for head in heads] == [False, True]


@pytest.mark.usefixtures("sockets")
@pytest.mark.parametrize(("is_trusted", "has_own", "works"), [(1, 1, True), (0, 1, False), (1, 0, False)])
def test_its_trust_and_its_own_certificate_are_used(tmp_path, is_trusted, has_own, works):
    files, server = TlsFront("127.0.0.1:0", tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(files.certificate, files.key)
    server.load_verify_locations(files.certificate)
    server.verify_mode, own = ssl.CERT_REQUIRED, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if is_trusted:
        own.load_verify_locations(files.certificate)
    if has_own:
        own.load_cert_chain(files.certificate, files.key)

    kind, heads = ask(httpx2.AsyncClient(verify=own), REPLY, tls=server)

    assert (kind is None, len(heads)) == (works, works)


@pytest.mark.parametrize(("limit", "connections"), [(1, 1), (None, 3)])
def test_its_limit_on_connections_holds(sockets, limit, connections):
    client = httpx2.AsyncClient(limits=httpx2.Limits(max_connections=limit))
    slow = [REPLY[:9], *[b""] * 10, REPLY[9:]]

    assert (ask(client, slow, slow, slow, at_once=3)[0], len(sockets)) == (None, connections)


def test_its_socket_options_and_its_local_address_hold(sockets):
    ttl = [(socket.IPPROTO_IP, socket.IP_TTL, 7)]
    for options in {"socket_options": ttl}, {"local_address": "127.0.0.1"}:
        assert ask(httpx2.AsyncClient(transport=httpx2.AsyncHTTPTransport(**options)), REPLY)[0] is None

    assert (sockets[0][0], sockets[1][1]) == (7, "127.0.0.1")


def test_its_read_timeout_holds():
    assert ask(httpx2.AsyncClient(timeout=httpx2.Timeout(30, read=0.05)), None)[0] == "timeout"


@pytest.mark.parametrize("layer", ["class", "instance", "pool"])
def test_a_patched_transport_sees_each_request(layer, monkeypatch):
    client, seen = httpx2.AsyncClient(), []
    owner = {"class": httpx2.AsyncHTTPTransport, "instance": client._transport}.get(
        layer, httpcore2.AsyncConnectionPool
    )
    original = owner.handle_async_request

    async def traced(*arguments):
        seen.append(layer)
        return await original(*arguments)

    def patch():
        monkeypatch.setattr(owner, "handle_async_request", traced)

    assert (ask(client, REPLY, REPLY, between=patch)[0], seen) == (None, [layer])
