"""MCP over HTTP, against a scripted server that keeps sessions, as those before protocol 2026-07-28 do."""

import json
import threading
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.processes import wait_until

from dalsegno import Agent, Ensemble, File, OutcomeUnknownError, Task, ToolExecutionError
from dalsegno.integrations.mcp import MCPServer
from dalsegno.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("clock")

BOOK = {"name": "book", "inputSchema": {"type": "object"}, "outputSchema": {"type": "object"}}
BOOKED = {"content": [{"type": "text", "text": "Booked"}], "structuredContent": {}}


class Exchange(BaseHTTPRequestHandler):
    def do_POST(self):
        self.message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.heard.append(self.message["method"])
        self.server.script.get(self.message["method"], lambda self: self.send(400))(self)

    def send(self, status, body=""):
        self.send_response(status)
        self.send_header("Content-Type", "text/event-stream" if status == 200 else "text/plain")
        self.send_header("Mcp-Session-Id", "one")
        self.end_headers()
        self.wfile.write(body.encode())

    def answer(self, result):
        self.send(
            200, f"data: {json.dumps({'jsonrpc': '2.0', 'id': self.message['id'], 'result': result})}\n\n"
        )

    def log_message(self, *args):
        pass


class Office(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Exchange)
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "office", "version": "1"}}
        self.heard = []
        self.script = {
            "initialize": lambda exchange: exchange.answer({"protocolVersion": "2025-11-25", **about}),
            "notifications/initialized": lambda exchange: exchange.send(202),
            "tools/list": lambda exchange: exchange.answer({"tools": [BOOK]}),
            "tools/call": lambda exchange: exchange.answer(BOOKED),
        }

    def stop(self):
        self.shutdown()
        self.socket.close()


@pytest.fixture
def office():
    office = Office()
    threading.Thread(target=office.serve_forever, args=[0.01], daemon=True).start()
    yield office
    office.stop()


@pytest.fixture
def server(office):
    with MCPServer(f"http://127.0.0.1:{office.server_port}/mcp") as server:
        server.tools()
        yield server


def book(server, **options):
    return Ensemble([Task("Book", handler=server.tool("book", **options))]).run()


def test_a_stream_that_breaks_and_cannot_be_resumed_is_an_unknown_outcome(office, server):
    def die_in_mid_call(exchange):
        office.stop()
        exchange.send(200, "id: 1\nretry: 1\ndata:\n\n")

    office.script["tools/call"] = die_in_mid_call
    with pytest.raises(OutcomeUnknownError, match="connection_lost"):
        book(server)


@pytest.mark.parametrize("status", [404, 429])
def test_a_call_that_succeeded_is_not_repeated_when_its_schema_cannot_be_fetched(office, server, status):
    server.close()  # the next session has yet to list the tools
    office.script["tools/list"] = lambda exchange: exchange.send(status)

    assert book(server).raw == "Booked"
    assert office.heard.count("tools/call") == 1


def test_a_result_that_misses_its_schema_is_no_success(office, server):
    office.script["tools/call"] = lambda exchange: exchange.answer({"content": BOOKED["content"]})
    with pytest.raises(OutcomeUnknownError, match="malformed_output"):
        book(server)


def test_a_result_of_several_megabytes_arrives(office, server):
    result = {**BOOKED, "content": [{"type": "text", "text": "x" * 2_000_000}]}
    office.script["tools/call"] = lambda exchange: exchange.answer(result)
    assert len(book(server).raw) == 2_000_000


def test_an_empty_structured_result_is_kept(office, server):
    office.script["tools/call"] = lambda exchange: exchange.answer({**BOOKED, "content": []})
    assert book(server).parsed == {}


def test_a_call_that_is_too_large_is_a_refusal(office, server):
    office.script["tools/call"] = lambda exchange: exchange.send(413, "Request body too large")
    with pytest.raises(ToolExecutionError, match="too large") as caught:
        book(server)
    assert not caught.value.output.unsettled_calls


def test_a_server_that_answers_the_probe_with_an_error_keeps_its_other_calls(office, server):
    release, arrived = threading.Event(), threading.Event()
    office.script["tools/call"] = lambda exchange: (arrived.set(), release.wait(20), exchange.answer(BOOKED))
    office.script["tools/list"] = lambda exchange: exchange.send(429)
    with ThreadPoolExecutor() as pool:
        patient = pool.submit(book, server)
        arrived.wait(20)
        with pytest.raises(OutcomeUnknownError):
            book(server, timeout=0.05)
        wait_until(lambda: office.heard.count("tools/list") == 2)
        with pytest.raises(OutcomeUnknownError):  # by now the probe has had its answer
            book(server, timeout=0.05)
        release.set()

        assert patient.result().raw == "Booked"


def protocol_error(code):
    def send(exchange):
        error = {"code": code, "message": "There is no such berth."}
        exchange.send(
            200, f"data: {json.dumps({'jsonrpc': '2.0', 'id': exchange.message['id'], 'error': error})}\n\n"
        )

    return send


@pytest.mark.parametrize(
    "reply",
    [protocol_error(-32602), protocol_error(-32601), lambda exchange: exchange.send(422, "No such berth")],
    ids=["invalid params", "method not found", "HTTP 422"],
)
@pytest.mark.parametrize("refusals", [False, True])
def test_an_error_that_a_handler_can_raise_is_a_refusal_only_if_declared(office, server, reply, refusals):
    office.script["tools/call"] = reply
    with pytest.raises(ToolExecutionError, match="such berth") as caught:
        book(server, refusals=refusals)
    assert isinstance(caught.value, OutcomeUnknownError) is not refusals


def test_a_request_timeout_from_a_gateway_is_an_unknown_outcome(office, server):
    office.script["tools/call"] = lambda exchange: exchange.send(408)
    with pytest.raises(OutcomeUnknownError):
        book(server, refusals=True)


# Files and structured content

PNG, PDF = b"\x89PNG\r\n\x1a\n a chart of the harbour", b"%PDF-1.7 a permit for the berth"


def text(said):
    return {"type": "text", "text": said}


def image(data=PNG, media_type="image/png", kind="image"):
    return {"type": kind, "data": b64encode(data).decode(), "mimeType": media_type}


def blob(data, name, media_type):
    resource = {"uri": f"file:///office/{name}", "blob": b64encode(data).decode(), "mimeType": media_type}
    return {"type": "resource", "resource": resource}


@pytest.fixture
def told(office, server):
    """Has an agent make one booking with this result, and returns what its model is told."""

    def run(*content, structured=None):
        result = {"content": content, "structuredContent": structured or {}}
        office.script["tools/call"] = lambda exchange: exchange.answer(result)
        model = ScriptedModel(call("book"), "Done.")
        output = Ensemble([Task("Book", agent=Agent("Pilot", model=model, tools=server.tools()))]).run()
        assert (output.raw, len(output.effects), office.heard.count("tools/call")) == ("Done.", 1, 1)
        message = model.requests[-1].messages[-1]
        assert output.degraded == ("left out" in message.text)
        return message

    return run


def test_images_and_pdfs_reach_the_model_in_order_with_the_text(told):
    message = told(
        text("The chart:"), image(), text("The permit:"), blob(PDF, "permit.pdf", "application/pdf")
    )
    assert message.files == (File(data=PNG), File(data=PDF, name="permit.pdf"))
    places = [message.text.index(each) for each in ("The chart:", "file.png", "The permit:", "permit.pdf")]
    assert places == sorted(places)
    assert image()["data"] not in message.text


@pytest.mark.parametrize(
    ("block", "reason"),
    [
        (lambda: image(b"RIFF....WAVEfmt ", "audio/wav", "audio"), "audio/wav. A model takes only"),
        (lambda: blob(b"PK\x03\x04" + PDF, "all.zip", "application/zip"), "all.zip, application/zip"),
        (lambda: image(b"<svg></svg>", "image/svg+xml"), "unknown type"),
        (lambda: image(b"an error page"), "unknown type"),
        (lambda: image(b""), "empty"),
        (lambda: {**image(), "data": "é"}, "Base64 is invalid"),
        (lambda: image(PNG + bytes(32 * 2**20)), "over the limit of 32 MiB"),
    ],
)
def test_what_no_model_can_take_is_named_and_the_side_effect_stands(told, block, reason):
    message = told(text("Booked"), block())
    assert message.text.startswith("Booked\n[The tool ran, but part of its result is left out")
    assert reason in message.text
    assert (message.files, len(message.text) < 200) == ((), True)


@pytest.mark.parametrize(
    ("texts", "structured", "is_added"),
    [
        (["Booked"], {"berth": 4}, True),
        (["Booked"], {"result": "Berth 4"}, True),
        (['{"berth": 4}'], {"berth": 4, "fee": 9}, True),
        (["Booked", '{\n  "fee": 9,\n  "berth": 4\n}'], {"berth": 4, "fee": 9}, False),
        (["Booked"], {"result": "Booked"}, False),
        (["4"], {"result": 4}, False),
        (["Cork", '{"berth": 4}'], {"result": ["Cork", {"berth": 4}]}, False),
    ],
)
def test_structured_content_is_sent_once(told, texts, structured, is_added):
    message = told(*map(text, texts), structured=structured)
    assert message.text == "\n".join(texts + [json.dumps(structured)] * is_added)


def test_base64_in_structured_content_is_not_pasted(told):
    message = told(image(), structured={"berth": 4, "chart": image()["data"]})
    assert message.files == (File(data=PNG),)
    assert "berth" in message.text
    assert image()["data"] not in message.text


def test_an_error_with_an_image_keeps_its_text(office, server):
    result = {"content": [text("No berth"), image()], "isError": True}
    office.script["tools/call"] = lambda exchange: exchange.answer(result)
    with pytest.raises(OutcomeUnknownError, match=r"No berth\s+.The error came with file.png"):
        book(server)
