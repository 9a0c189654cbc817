"""The examples in Python. Those marked `py` get loopback servers in place of the reader's own."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from docs.pages import PAGES, block, blocks, commands, filled_in, gist

from dalsegno import Failure
from dalsegno.testing import ScriptedServer

GUARDED_MCP_SERVER = """
import socket
import uvicorn
from mcp.server import MCPServer
from starlette.responses import Response

server = MCPServer("harbour")
server.tool(name="high_tide")(lambda: "06:40")
serve = server.streamable_http_app()

async def app(scope, receive, send):
    is_let_in = scope["type"] == "lifespan" or (b"authorization", b"Bearer harbour-token") in scope["headers"]
    await (serve if is_let_in else Response(status_code=401))(scope, receive, send)

listener = socket.create_server(("127.0.0.1", 0))
print(f"http://127.0.0.1:{listener.getsockname()[1]} is up", flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
"""


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_a_page_runs_as_one_program_and_prints_what_it_shows(page, reader):
    program, shown = "\n".join(blocks(page, "python")), "\n".join(blocks(page, "text"))
    assert gist(reader.run_python(program)) == gist(shown)
    if "run_id=" in program:  # a run of that name, left in the store, must not spoil a second try
        assert gist(reader.run_python(program)) == gist(shown)


def run_on_openai(reader, program, *replies):
    with ScriptedServer(*replies) as server:
        reader.variables |= {"OPENAI_BASE_URL": f"{server.url}/v1", "OPENAI_API_KEY": "test-key"}
        return reader.run_python(program)


def test_the_readmes_commands_install_and_then_call_make():
    assert commands(block("README.md", "sh")) == ["pip install .", "make demo", "make test"]


def test_the_readmes_own_agent_answers_in_a_recorded_run(reader):
    assert run_on_openai(reader, block("README.md", "py", 1), "The moon.").endswith("The moon.\n")
    assert [run.pipeline for run in reader.runs.list()] == ["answer"]


def test_the_readmes_workflow_asks_for_a_review_and_its_tasks_publish(reader):
    use = 'print(report.run({"topic": "tides"}).pending_reviews[0].output.raw)'
    program = "\n".join([block("README.md", "py", 2), use, block("README.md", "py", 3)])
    assert run_on_openai(reader, program, "A draft.", "The article.") == "A draft.\nThe article.\n"


def test_each_model_is_asked_in_turn_with_its_own_key(reader):
    spent = Failure("quota", "Spent.")
    with ScriptedServer(spent) as openai, ScriptedServer(spent) as groq, ScriptedServer("The moon.") as local:
        reader.variables |= {"OPENAI_BASE_URL": f"{openai.url}/v1", "OPENAI_API_KEY": "openai-key"}
        reader.variables["GROQ_API_KEY"] = "groq-key"
        addresses = {"https://api.groq.com": groq.url, "http://localhost:11434": local.url}
        printed = reader.run_python(filled_in(block("models.md", "py"), addresses))

    assert printed == "The moon. (from a fallback)\n"
    keys = [request.headers.get("authorization") for s in (openai, groq, local) for request in s.requests]
    assert keys[:2] == ["Bearer openai-key", "Bearer groq-key"]
    assert keys[2] not in keys[:2]


def test_a_remote_mcp_server_is_sent_the_token_and_lists_its_tools(reader):
    (reader.home / "server.py").write_text(GUARDED_MCP_SERVER)
    reader.variables["HARBOUR_TOKEN"] = "harbour-token"
    with reader.serving("python server.py", once_it_says="is up") as said:
        example = filled_in(block("mcp.md", "py"), {"https://harbour.example.com": said.split()[0]})
        assert reader.run_python(example) == "['high_tide']\n"


@pytest.fixture
def posts(reader):
    """What arrives at the reader's SLACK_WEBHOOK_URL."""
    bodies = []

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        reader.variables["SLACK_WEBHOOK_URL"] = f"http://127.0.0.1:{server.server_port}/hook"
        yield bodies
        server.shutdown()


def test_the_webhook_posts_the_alert_that_is_shown(reader, posts):
    reader.run_python(block("observability.md", "py"))
    assert [json.loads(gist(body)) for body in posts] == [json.loads(gist(block("observability.md", "json")))]
