"""The real exceptions of real clients, provoked by a loopback server that misbehaves on request."""

import asyncio
import http.client
import json
import os
import socket
import struct
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import aiohttp
import anthropic
import botocore.config
import botocore.session
import geopy.adapters
import geopy.geocoders
import httpx
import httpx2
import openai
import pytest
import requests
import urllib3
from google import genai

from dalsegno.failures import classify, is_refusal

KEY = "loopback-key"
HELLO = [{"role": "user", "content": "Hello"}]
SPENT = "Your credit balance is too low."


class Misbehaving(BaseHTTPRequestHandler):
    """Does what the first part of the path says."""

    def do_POST(self):
        self.rfile.read(int(self.headers.get("content-length", 0)))
        fault = self.path.split("/")[1]
        if fault == "hang":
            self.server.closing.wait()
        elif fault == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        elif fault == "cut":
            self.answer(200, "{", {"content-length": 99})
        elif fault == "stall":
            self.answer(503, "", {"content-length": 99})
            self.server.closing.wait()
        elif fault == "redirect":
            self.answer(303, "", {"location": "/404"})
        elif fault == "event":
            event = json.dumps({"type": "error", "error": {"type": "rate_limit_error", "message": "Wait."}})
            self.answer(200, f"event: error\ndata: {event}\n\n", {"content-type": "text/event-stream"})
        elif fault == "spent":
            self.answer(400, json.dumps({"message": SPENT, "error": {"message": SPENT}}), {})
        elif fault != "close":
            self.answer(int(fault), json.dumps({"error": {"message": "No."}}), {"retry-after": 7})

    do_GET = do_POST

    def answer(self, status, body, headers):
        self.send_response(status)
        for name, value in {
            "content-type": "application/json",
            "content-length": len(body),
            **headers,
        }.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *args):
        pass


@pytest.fixture(scope="module")
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Misbehaving) as httpd:
        httpd.closing = threading.Event()
        threading.Thread(target=httpd.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.closing.set()
        httpd.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:  # bound, so that nothing else can listen there
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("LANGSMITH_TRACING", "false")


def with_openai(url, timeout, stream=False):
    with openai.OpenAI(base_url=url, api_key=KEY, timeout=timeout, max_retries=0) as client:
        list(client.chat.completions.create(model="m", messages=HELLO, stream=stream))


def with_anthropic(url, timeout, stream=False):
    with anthropic.Anthropic(base_url=url, api_key=KEY, timeout=timeout, max_retries=0) as client:
        list(client.messages.create(model="m", messages=HELLO, max_tokens=9, stream=stream))


def with_langchain(url, timeout):
    chat = pytest.importorskip("langchain_openai").ChatOpenAI
    chat(model="m", base_url=url, api_key=KEY, timeout=timeout, max_retries=0).invoke("Hello")


def with_genai(url, timeout):
    options = {"base_url": url, "timeout": int(timeout * 1_000), "retry_options": {"attempts": 1}}
    with genai.Client(api_key=KEY, vertexai=False, http_options=options) as client:
        client.models.generate_content(model="m", contents="Hello")


def with_genai_interactions(url, timeout):
    options = {"base_url": url, "timeout": int(timeout * 1_000), "retry_options": {"attempts": 1}}
    with genai.Client(api_key=KEY, vertexai=False, http_options=options) as client:
        client.interactions.create(model="m", input="Hello")


def with_botocore(url, timeout):
    config = botocore.config.Config(read_timeout=timeout, retries={"total_max_attempts": 1})
    keys = {"aws_access_key_id": KEY, "aws_secret_access_key": KEY}
    session = botocore.session.get_session()
    client = session.create_client("bedrock-runtime", "us-east-1", endpoint_url=url, config=config, **keys)
    client.converse(modelId="m")


def with_httpx(url, timeout):
    httpx.post(url, timeout=timeout).raise_for_status()


def with_async_httpx2(url, timeout):
    async def post():
        async with httpx2.AsyncClient(timeout=timeout) as client:
            (await client.post(url)).raise_for_status()

    asyncio.run(post())


def with_requests(url, timeout):
    requests.post(url, timeout=timeout).raise_for_status()


def with_aiohttp(url, timeout):
    async def post():
        async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(timeout)) as session:
            reply = await session.post(url)
            reply.raise_for_status()
            await reply.read()

    asyncio.run(post())


def with_urllib(url, timeout):
    urllib.request.build_opener().open(url, b"", timeout).read()


def with_geopy(url, timeout, adapter=geopy.adapters.URLLibAdapter):
    scheme, domain = url.split("://")
    options = {"scheme": scheme, "domain": domain, "timeout": timeout, "adapter_factory": adapter}
    geopy.geocoders.Nominatim(user_agent="tests", **options).geocode("Oslo")


def with_geopy_on_requests(url, timeout):
    with_geopy(url, timeout, lambda **options: geopy.adapters.RequestsAdapter(max_retries=0, **options))


CLIENTS = [function for name, function in list(globals().items()) if name.startswith("with_")]


def outcome(call, url, timeout=30, **options):
    try:
        call(url, timeout, **options)
    except Exception as error:
        failure = classify(error)
        return failure, is_refusal(error, failure, [Exception])
    pytest.fail("The call succeeded.")


@pytest.mark.parametrize("call", CLIENTS)
class TestEveryClient:
    def test_a_refused_connection_never_arrived(self, call, closed_port):
        failure, refusal = outcome(call, closed_port)
        assert (failure.kind, failure.status_code, refusal) == ("connection", None, True)

    def test_a_failed_name_lookup_never_arrived(self, call, monkeypatch):
        def fail(*args, **kwargs):
            raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

        monkeypatch.setattr(socket, "getaddrinfo", fail)
        failure, refusal = outcome(call, "http://localhost:9")
        assert (failure.kind, refusal) == ("connection", True)

    def test_a_failed_handshake_never_arrived(self, call, server):
        failure, refusal = outcome(call, server.replace("http:", "https:"))
        assert (failure.kind, refusal) == ("connection", True)

    @pytest.mark.parametrize("fault", ["close", "reset", "cut"])
    def test_a_dropped_request_may_have_arrived(self, call, server, fault):
        failure, refusal = outcome(call, f"{server}/{fault}")
        assert (failure.kind, refusal) == ("connection_lost", False)

    def test_an_unanswered_request_may_have_arrived(self, call, server):
        failure, refusal = outcome(call, f"{server}/hang", timeout=0.3)
        assert (failure.kind, refusal) == ("timeout", False)

    @pytest.mark.parametrize(("status", "kind"), [(401, "auth"), (429, "rate_limit"), (503, "overloaded")])
    def test_a_reply_keeps_its_status(self, call, server, status, kind):
        failure, refusal = outcome(call, f"{server}/{status}")
        assert (failure.kind, failure.status_code, refusal) == (kind, status, status < 500)
        assert failure.retry_after == 7


@pytest.mark.parametrize("call", [call for call in CLIENTS if call is not with_aiohttp])  # it drops the body
def test_the_body_is_read(call, server):
    failure, _ = outcome(call, f"{server}/spent")
    assert (failure.kind, failure.message) == ("quota", SPENT)


@pytest.mark.parametrize("call", [with_openai, with_anthropic])
def test_an_error_event_in_a_stream_is_read(call, server):
    failure, refusal = outcome(call, f"{server}/event", stream=True)
    assert (failure.kind, failure.message, refusal) == ("rate_limit", "Wait.", False)


@pytest.mark.skipif(sys.platform != "linux", reason="Other systems refuse when the backlog is full.")
@pytest.mark.parametrize("call", [with_openai, with_httpx, with_async_httpx2, with_requests, with_urllib])
def test_a_connect_timeout_never_arrived(call):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=0) as full,
        socket.create_connection(full.getsockname()),
    ):
        failure, refusal = outcome(call, f"http://127.0.0.1:{full.getsockname()[1]}", timeout=0.2)
    assert (failure.kind, refusal) == ("connection", True)


@pytest.mark.parametrize("call", [with_requests, with_aiohttp])
def test_a_404_after_a_redirect_is_no_refusal(call, server):
    failure, refusal = outcome(call, f"{server}/redirect")
    assert (failure.kind, refusal) == ("not_found", False)


@pytest.mark.parametrize("call", [with_httpx, with_requests, with_urllib, with_openai])
def test_a_refused_second_try_does_not_clear_a_lost_first_one(call, server, closed_port):
    def twice(url, timeout):
        try:
            call(f"{server}/close", timeout)
        except Exception:
            call(url, timeout)

    failure, refusal = outcome(twice, closed_port)
    assert (failure.kind, refusal) == ("connection", False)


@pytest.mark.parametrize("call", [with_httpx, with_requests, with_urllib, with_openai])
def test_a_refused_first_try_does_not_clear_a_lost_second_one(call, server, closed_port):
    def twice(url, timeout):
        try:
            call(closed_port, timeout)
        except Exception:
            call(url, timeout)

    failure, refusal = outcome(twice, f"{server}/close")
    assert (failure.kind, refusal) == ("connection_lost", False)


def test_a_stalled_error_body_is_not_waited_for(server):
    assert outcome(with_urllib, f"{server}/stall", timeout=None)[0].kind == "overloaded"


def test_an_unread_streamed_reply_is_classified_by_its_status(server):
    with httpx.stream("GET", f"{server}/404") as reply, pytest.raises(httpx.HTTPStatusError) as raised:
        reply.raise_for_status()
    assert classify(raised.value).kind == "not_found"


def test_exhausted_retries_keep_the_last_status(server):
    retry = urllib3.Retry(total=0, status_forcelist=[503])
    with requests.Session() as session:
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        failure, _ = outcome(lambda url, timeout: session.get(url, timeout=timeout), f"{server}/503")
    assert (failure.kind, failure.status_code) == ("overloaded", 503)


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (http.client.RemoteDisconnected(), "connection_lost"),
        (httpx.ConnectTimeout("slow"), "connection"),
        (httpx.PoolTimeout("busy"), "connection"),
        (httpx.UnsupportedProtocol("ftp"), "bad_request"),
        (requests.ConnectionError("?"), "connection_lost"),
        (requests.JSONDecodeError("Expecting value", "", 0), "malformed_output"),
        (aiohttp.ConnectionTimeoutError(), "connection"),
        (aiohttp.SocketTimeoutError(), "timeout"),
        (urllib.request.URLError(ConnectionRefusedError()), "connection"),
        (urllib.request.URLError(FileNotFoundError()), "not_found"),
        (urllib.request.HTTPError("/", 404, "Not Found", {}, None), "not_found"),
        (botocore.exceptions.NoCredentialsError(), "auth"),
        (
            botocore.exceptions.EventStreamError({"Error": {"Code": "throttlingException"}}, "Op"),
            "rate_limit",
        ),
        (openai.ContentFilterFinishReasonError(), "content_filter"),
        (geopy.exc.GeocoderTimedOut(), "timeout"),
        (geopy.exc.GeocoderQuotaExceeded(), "quota"),
        (geopy.exc.GeocoderParseError(), "malformed_output"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_a_class_alone_has_a_meaning(error, kind):
    assert classify(error).kind == kind
