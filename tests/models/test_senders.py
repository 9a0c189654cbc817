"""A request goes straight to its server or through a proxy. All but the route is the same for both."""

import asyncio
import gzip
import importlib
import json
import socket
import ssl
import time
from contextlib import asynccontextmanager, suppress

import pytest
from support.model_calls import completion, failure_of, request
from workers.tls import TlsFront

from dalsegno import Agent, Ensemble, Task, TaskExecutionError
from dalsegno.failures import Failure, classify
from dalsegno.models import Message, OpenAIModel, Request, senders, transport
from dalsegno.testing import FakeClock, ScriptedServer, http

NAME = "temporal.test"  # the name in the certificate. It resolves to loopback here
BODY = json.dumps(completion().body).encode()
CHUNKED = b"Transfer-Encoding: chunked\r\n\r\n%x\r\n%b\r\n" % (len(BODY), BODY)  # with no last chunk


def response(body=BODY, *headers, status=200):
    lines = [f"HTTP/1.1 {status} Status", f"Content-Length: {len(body)}", *headers, "", ""]
    return "\r\n".join(lines).encode() + body


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(
        socket, "getaddrinfo", lambda _, *args, **options: resolve("127.0.0.1", *args, **options)
    )
    for name in ("http_proxy", "https_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


@asynccontextmanager
async def serving(*replies, tls=None):
    """Yield a port and the heads of its requests. It closes after the last reply, and `None` is a hang.

    A reply that is a list is sent in those pieces.
    """
    heads, left, writers = [], list(replies), []

    async def serve(reader, writer):
        writers.append(writer)
        with suppress(asyncio.IncompleteReadError, OSError, asyncio.CancelledError):
            while left:
                heads.append((await reader.readuntil(b"\r\n\r\n")).decode().lower())
                await reader.readexactly(int(heads[-1].partition("content-length: ")[2].split()[0]))
                reply = await reader.read() if left[0] is None else left[0]
                for piece in reply if isinstance(reply, list) else [reply]:
                    writer.write(piece)
                    await asyncio.sleep(0.02 if isinstance(reply, list) else 0)
                del left[0]
        writer.close()

    server = await asyncio.start_server(serve, "127.0.0.1", 0, ssl=tls)
    try:
        yield server.sockets[0].getsockname()[1], heads
    finally:
        server.close()
        for writer in writers:
            writer.close()


@pytest.fixture(params=["direct", "proxied"])
def exchange(request, monkeypatch):
    """Make a call for each reply. Return each call's reply or failure, and the requests' heads."""

    def exchange(*replies, login="", text="Hi", **options):
        async def main():
            async with serving(*replies) as (port, heads):
                if request.param == "proxied":
                    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{port}")
                url = f"http://{login}{NAME}:{port}/v1?api-version=1"
                model = OpenAIModel("m", base_url=url, api_key="the-api-key", **options)
                return [await outcome(model, text) for _ in replies], heads

        outcomes, heads = asyncio.run(main())
        assert heads[0].startswith("post http://" if request.param == "proxied" else "post /v1/")
        return outcomes, heads

    return exchange


async def outcome(model, text="Hi"):
    try:
        return await model.complete(Request("", (Message("user", text),)))
    except Exception as error:
        return classify(error)


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        (b"", "connection_lost"),
        (b"No HTTP at all\r\n\r\n", "connection_lost"),
        (response()[:-5], "connection_lost"),
        (b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nnonsense\r\n", "connection_lost"),
        (response(b"No gzip", "Content-Encoding: gzip"), "malformed_output"),
        (response(b"Down.", status=503), "overloaded"),
        ([b"HTTP/1.1 200 OK\r\n" + CHUNKED, b"HTTP/1.1 502 Bad Gateway\r\n\r\n"], "connection_lost"),
        (response(BODY, "Content-Length: 5"), "connection_lost"),
        (response(status=401)[:-5], "auth"),
        (response(b"No gzip", "Content-Encoding: gzip", status=401), "auth"),
        (b"HTTP/1.1 401 No\r\n" + CHUNKED + b"nonsense\r\n", "auth"),
    ],
)
def test_a_broken_reply_is_classified(exchange, reply, kind):
    [failure], heads = exchange(reply, timeout=5)
    assert (failure.kind, len(heads)) == (kind, 1)
    assert "api-version" not in failure.message


def test_what_arrived_before_a_connection_broke_is_read(exchange):
    event = b'data: {"error": {"code": "insufficient_quota", "message": "You exceeded your quota."}}\n\n'
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    [failure], _ = exchange(head + b"%x\r\n%b\r\nnonsense\r\n" % (len(event), event))
    assert failure.kind == "quota"


def test_an_error_that_is_cut_off_keeps_its_headers(exchange):
    [failure], _ = exchange(response(BODY, "Retry-After: 7", status=429)[:-5])
    assert (failure.kind, failure.retry_after) == ("rate_limit", 7)


TWICE = response(BODY, f"content-length: {len(BODY)}")


@pytest.mark.parametrize(
    "reply",
    [
        TWICE,
        [TWICE[:3], TWICE[3:50], TWICE[50:]],
        b"HTTP/1.1 103 Early Hints\r\n\r\n" + TWICE,
        b"HTTP/1.1 200 OK\r\nContent-Length: %d, %d\r\n\r\n%b" % (len(BODY), len(BODY), BODY),
        b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n" + CHUNKED + b"0\r\n\r\n",
    ],
    ids=["twice", "in pieces", "after hints", "as a list", "with chunks"],
)
def test_a_reply_with_a_needless_length_is_read(exchange, reply):
    replies, heads = exchange(reply, reply)
    assert [each.text for each in replies] == [json.loads(BODY)["choices"][0]["message"]["content"]] * 2
    assert len(heads) == 2


@pytest.mark.parametrize(("status", "kind"), [(407, "auth"), (403, "auth"), (502, "connection")])
def test_a_refused_tunnel_is_classified_by_its_status(monkeypatch, status, kind):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(response(b"", status=status))
        writer.close()

    async def main():
        async with await asyncio.start_server(refuse, "127.0.0.1", 0) as proxy:
            monkeypatch.setenv("HTTPS_PROXY", f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}")
            return await outcome(OpenAIModel("m", base_url=f"https://{NAME}/v1", api_key="the-api-key"))

    assert asyncio.run(main()).kind == kind


def test_a_redirect_names_base_url_and_its_target_without_secrets(exchange):
    [failure], _ = exchange(response(b"", f"Location: https://ann:pw@{NAME}/v2?sig=abc", status=308))
    assert failure.message == (
        "Redirects are not followed, so base_url must be the final address. "
        f"The server redirects to 'https://{NAME}/v2'."
    )


def test_a_request_that_timed_out_is_not_said_to_be_running():
    with socket.create_server(("127.0.0.1", 0)) as silent, FakeClock():
        model = OpenAIModel("m", base_url=f"http://127.0.0.1:{silent.getsockname()[1]}/v1", timeout=0.1)
        with pytest.raises(TaskExecutionError) as caught:
            Ensemble([Task("Hi", agent=Agent("A", model=model))], store=":memory:").run()
    assert caught.value.failure.message.endswith("No answer within 0.1 s.")


def test_silence_is_a_timeout(exchange):
    [failure], _ = exchange(None, timeout=0.2)
    assert failure.kind == "timeout"


def test_compression_long_headers_and_a_long_prompt_are_understood(exchange):
    packed = response(gzip.compress(BODY), "Content-Encoding: gzip", f"X-Trace: {'a' * 50_000}")
    [reply], [head] = exchange(packed, text="word " * 300_000)
    assert not isinstance(reply, Failure)
    assert "accept-encoding: gzip" in head
    assert "/v1/chat/completions?api-version=1 " in head


def test_the_size_limit_counts_what_is_decompressed(exchange, monkeypatch):
    monkeypatch.setattr(transport, "MAX_BODY", 2**20)
    [failure], _ = exchange(response(gzip.compress(b" " * 2**22 + BODY), "Content-Encoding: gzip"))
    assert failure.message == "The reply is over 1 MiB."


def test_no_cookie_is_kept_and_no_redirect_is_followed(exchange):
    moved = response(b"", "Set-Cookie: session=first", "Location: /elsewhere", status=307)
    [failure, _], heads = exchange(moved, response())
    assert failure.status_code == 307
    assert "cookie" not in heads[1]
    assert "elsewhere" not in heads[1]


def test_a_login_in_the_address_is_basic_authentication(exchange):
    _, [head] = exchange(response(), login="ann:p%40ss@")
    assert "authorization: basic YW5uOnBAc3M=".lower() in head


def test_the_connection_is_probed(exchange, monkeypatch):
    options, original = [], socket.socket.setsockopt
    monkeypatch.setattr(
        socket.socket, "setsockopt", lambda s, *args: (options.append(args), original(s, *args))
    )
    exchange(response(), response())
    assert options.count((socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)) == 1


@pytest.mark.parametrize(("host", "no_proxy"), [(NAME, NAME), ("127.0.0.1", "")])
def test_no_proxy_and_loopback_go_straight(monkeypatch, host, no_proxy):
    async def main():
        async with serving(response()) as (proxy, proxied), serving(response()) as (port, direct):
            monkeypatch.setenv("ALL_PROXY", f"http://127.0.0.1:{proxy}")
            monkeypatch.setenv("NO_PROXY", no_proxy)
            await OpenAIModel("m", base_url=f"http://{host}:{port}/v1").complete(request())
        return len(proxied), len(direct)

    assert asyncio.run(main()) == (0, 1)


@pytest.mark.parametrize(
    ("host", "is_trusted", "kind"),
    [(NAME, True, None), (NAME, False, "connection"), ("other.test", True, "connection")],
)
def test_the_certificate_is_checked(tmp_path, monkeypatch, host, is_trusted, kind):
    front = TlsFront("127.0.0.1:0", tmp_path)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(front.certificate, front.key)
    if is_trusted:
        monkeypatch.setenv("SSL_CERT_FILE", str(front.certificate))
    monkeypatch.setattr(transport, "_ssl_context", transport._ssl_context.__wrapped__)

    async def main():
        async with serving(response(), tls=tls) as (port, heads):
            model = OpenAIModel("m", base_url=f"https://{host}:{port}/v1", api_key="the-api-key")
            return getattr(await outcome(model), "kind", None), len(heads)

    assert asyncio.run(main()) == (kind, 0 if kind else 1)


def test_a_handshake_that_hangs_never_arrived(monkeypatch):
    monkeypatch.setattr(senders, "CONNECT_TIMEOUT", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"https://127.0.0.1:{silent.getsockname()[1]}/v1"
        assert failure_of(OpenAIModel("m", base_url=url, timeout=20)).kind == "connection"


def test_a_busy_loop_does_not_give_up_on_a_connection_that_is_made(monkeypatch):
    monkeypatch.setattr(senders, "CONNECT_TIMEOUT", 0.1)
    connect = socket.socket.connect

    def connect_and_stall(sock, address):
        asyncio.get_running_loop().call_soon(time.sleep, 0.2)
        connect(sock, address)

    with ScriptedServer("Hi") as server, monkeypatch.context() as patch:
        patch.setattr(socket.socket, "connect", connect_and_stall)
        assert asyncio.run(outcome(server.openai())).text == "Hi"


def test_errors_are_the_sdks_own(provider):
    sdk = importlib.import_module(provider)
    with ScriptedServer(http(429, {"error": {"message": "Slow down."}})) as server:
        model = getattr(server, provider)()
        with pytest.raises(sdk.RateLimitError, match="Slow down"):
            asyncio.run(model.complete(request()))
    with pytest.raises(sdk.APIConnectionError):
        asyncio.run(model.complete(request()))


def test_a_header_with_a_line_break_is_not_sent(provider):
    with ScriptedServer() as server:
        failure = failure_of(getattr(server, provider)(), settings={"extra_headers": {"X-Team": "a\r\nb: c"}})
    assert (failure.kind, server.requests) == ("bad_request", [])
