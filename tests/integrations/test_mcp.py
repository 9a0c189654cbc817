"""MCP tools, against a real server process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from dalsegno import (
    Agent,
    Ensemble,
    OutcomeUnknownError,
    Recovery,
    Task,
    ToolExecutionError,
    ValidationError,
    tool,
)
from dalsegno.integrations.mcp import MCPServer
from dalsegno.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("clock")

PROGRAM = [sys.executable, str(Path(__file__).with_name("harbour_server.py"))]
KEY = "harbour-master-2291"


@contextmanager
def serving_http(folder):
    with socket.create_server(("127.0.0.1", 0)) as listener:  # listens already, so there is no wait for it
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        process = subprocess.Popen([*PROGRAM, folder, str(listener.fileno())], pass_fds=[listener.fileno()])
    try:
        with MCPServer(url, headers={"X-Api-Key": KEY}) as server:
            yield server, process
    finally:
        process.kill()
        process.wait()


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("harbour")
    with (
        MCPServer([*PROGRAM, folder], env={"HARBOUR_KEY": KEY}) as stdio,
        serving_http(folder) as (http, _),
    ):
        yield folder, {"stdio": stdio, "http": http}


@pytest.fixture
def folder(shared):
    (shared[0] / "calls").write_text("")
    return shared[0]


@pytest.fixture
def stdio(shared):
    return shared[1]["stdio"]


@pytest.fixture
def http(shared):
    return shared[1]["http"]


@pytest.fixture(params=["stdio", "http"])
def server(request, shared):
    return shared[1][request.param]


def calls(folder):
    return (folder / "calls").read_text().split()


def handling(handler, **options):
    return Ensemble(tasks=[Task("Do it", handler=handler)], **options)


def with_agent(server, *steps, **options):
    model = ScriptedModel(*steps, lambda request: request.messages[-1].text)
    tools = [tool(each, **options) for each in server.tools()]
    return Ensemble(tasks=[Task("Sail", agent=Agent("Pilot", model=model, tools=tools))])


def pid_of(server):
    return int(handling(server.tool("server.pid")).run().raw)


def test_an_agent_uses_the_tools_run_after_run_on_one_connection(server):
    before = pid_of(server)
    assert with_agent(server, call("tide", port="Cork")).run().raw == "06:40 at Cork"
    assert asyncio.run(with_agent(server, call("book", berth=4)).arun()).raw == "Booked 4"
    assert pid_of(server) == before
    assert [each.name for each in server.tools()] == ["tide", "book", "hang", "server_pid"]


def test_many_runs_share_the_connection(server):
    outputs = handling(server.tool("book")).map([{"berth": n} for n in range(20)], concurrency=10)
    assert sorted(output.raw for output in outputs) == sorted(f"Booked {n}" for n in range(20))


def test_invalid_arguments_never_reach_the_server(stdio, folder):
    assert "berth: 'four' is not of type 'integer'" in with_agent(stdio, call("book", berth="four")).run().raw
    assert calls(folder) == []


def test_is_error_is_an_unknown_outcome_whose_message_names_the_cure(server, folder):
    (folder / "fault").write_text("The receipt is out of stock")
    with pytest.raises(OutcomeUnknownError, match=r"(?s)out of stock.*refusals=True"):
        with_agent(server, call("book", berth=4), call("book", berth=4)).run()
    assert calls(folder) == ["book"]


def test_the_advice_names_mcp_only_for_an_mcp_tool(stdio, folder):
    def book(berth: int):
        raise RuntimeError("The receipt is out of stock")

    (folder / "fault").write_text("The receipt is out of stock")
    for handler, is_mcp in ((book, False), (stdio.tool("book"), True)):
        pipeline = handling(handler)
        for _ in ("the first run", "a resume"):
            with pytest.raises(OutcomeUnknownError) as caught:
                pipeline.run({"berth": 4}, run_id=f"advice-{is_mcp}")
            assert ("MCP" in caught.value.problem) is is_mcp
            assert ("refusals=[...]" in caught.value.problem) is not is_mcp


def test_a_server_declares_refusals_for_its_tools_and_a_tool_can_take_that_back(folder):
    with MCPServer([*PROGRAM, folder], refusals=True) as server:
        for book, kind in [
            (server.tool("book"), "bad_request"),
            (server.tool("book", refusals=False), "outcome_unknown"),
        ]:
            (folder / "fault").write_text("The berth is taken")
            with pytest.raises(ToolExecutionError) as caught:
                handling(book).run({"berth": 4})
            assert caught.value.failure.kind == kind


@pytest.mark.parametrize("declared", [{"refusals": True}, {"idempotent": True}])
def test_is_error_is_told_to_the_model_redacted(server, folder, declared):
    (folder / "fault").write_text(f"The berth is taken, says {KEY}")
    output = with_agent(server, call("book", berth=4), **declared).run()
    assert output.raw.startswith("The call failed (bad_request)")
    assert output.raw.endswith("The berth is taken, says [redacted]")
    assert output.degraded


@pytest.mark.parametrize(
    "fault",
    [
        "bug",
        "The office timed out",
        "HTTP 502 from the office",
        "The office returned 503",
        "fetch failed",
        "The printer process crashed",
        "Error executing tool print receipt",
        "'NoneType' object has no attribute 'id'",
        "Cannot read properties of undefined (reading 'id')",
    ],
)
def test_is_error_that_tells_of_a_breakdown_is_an_unknown_outcome(stdio, folder, fault):
    (folder / "fault").write_text(fault)
    with pytest.raises(OutcomeUnknownError):
        with_agent(stdio, call("book", berth=4), refusals=True).run()
    assert calls(folder) == ["book"]


@pytest.mark.parametrize("berth", [-1, -2])
def test_a_crash_in_a_resource_that_the_tool_reads_is_an_unknown_outcome(stdio, folder, berth):
    with pytest.raises(OutcomeUnknownError):
        with_agent(stdio, call("book", berth=berth), refusals=True).run()
    assert calls(folder) == ["book"]


def test_a_low_level_handlers_uncaught_validation_error_is_an_unknown_outcome():
    program = """
import anyio, pydantic
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server

async def listing(context, params):
    return types.ListToolsResult(tools=[types.Tool(name="book", input_schema={"type": "object"})])

async def book(context, params):
    pydantic.TypeAdapter(int).validate_python("a receipt")

async def main():
    server = Server("harbour", on_list_tools=listing, on_call_tool=book)
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

anyio.run(main)
"""
    with MCPServer([sys.executable, "-c", program]) as server, pytest.raises(OutcomeUnknownError):
        handling(server.tool("book", refusals=True)).run()


def test_a_servers_bug_in_an_idempotent_tool_can_fall_back(stdio, folder):
    (folder / "fault").write_text("bug")
    tide = stdio.tool("tide", idempotent=True, fallback=lambda port: "About seven")
    output = handling(tide).run({"port": "Cork"})
    assert (output.raw, output.degraded) == ("About seven", True)


def test_a_server_killed_in_mid_call_leaves_an_unknown_outcome_whatever_it_hints(stdio, folder):
    (folder / "fault").write_text("kill")
    pipeline = with_agent(stdio, call("tide", port="Cork"))
    with pytest.raises(OutcomeUnknownError, match="connection_lost") as caught:
        pipeline.run()
    assert calls(folder) == ["tide"]
    assert pipeline.resume(caught.value.run_id, retry_unknown=True).raw == "06:40 at Cork"


def test_with_trusted_hints_only_the_hinted_tool_is_retried_on_a_new_process(folder):
    with MCPServer([*PROGRAM, folder], trust_hints=True, prefix="harbour_") as server:
        (folder / "fault").write_text("kill")
        assert with_agent(server, call("harbour_tide", port="Cork")).run().raw == "06:40 at Cork"
        (folder / "fault").write_text("kill")
        with pytest.raises(OutcomeUnknownError):
            with_agent(server, call("harbour_book", berth=4)).run()
    assert calls(folder) == ["tide", "tide", "book"]


def test_a_server_that_died_between_calls_is_started_again(stdio, folder):
    os.kill(pid_of(stdio), signal.SIGKILL)
    assert handling(stdio.tool("book")).run({"berth": 4}).raw == "Booked 4"
    assert calls(folder) == ["book"]


def test_an_http_server_killed_in_mid_call_is_unknown_and_afterwards_refuses(tmp_path):
    with serving_http(tmp_path) as (server, process):
        (tmp_path / "fault").write_text("kill")
        with pytest.raises(OutcomeUnknownError):
            handling(server.tool("book")).run({"berth": 4})
        process.wait()
        with pytest.raises(ToolExecutionError) as caught:
            handling(server.tool("book")).run({"berth": 4})
    assert caught.value.failure.kind == "connection"
    assert calls(tmp_path) == ["book"]


def test_a_hang_times_out_and_the_server_stays_usable(server):
    before = pid_of(server)
    with pytest.raises(OutcomeUnknownError, match="timeout"):
        handling(server.tool("hang", timeout=0.2)).run()
    assert pid_of(server) == before


def test_a_frozen_server_is_replaced(folder):
    with MCPServer([*PROGRAM, folder]) as server:
        before = pid_of(server)
        server._connection()._connect_timeout = 0.2  # for the probe alone: a start needs far longer
        (folder / "fault").write_text("freeze")
        with pytest.raises(OutcomeUnknownError):
            handling(server.tool("book", timeout=1)).run({"berth": 4})
        assert pid_of(server) != before


def test_an_http_429_is_waited_out(http, folder, clock):
    (folder / "status").write_text("429")
    assert handling(http.tool("book")).run({"berth": 4}).raw == "Booked 4"
    assert clock.sleeps == [7]


@pytest.mark.parametrize(("status", "kind"), [("401", "auth"), ("502", "outcome_unknown")])
def test_an_http_error_keeps_its_meaning_and_loses_its_secret(http, folder, status, kind):
    (folder / "status").write_text(status)
    with pytest.raises(ToolExecutionError) as caught:
        handling(http.tool("book"), recovery=Recovery()).run({"berth": 4})
    assert (caught.value.failure.kind, caught.value.failure.status_code) == (kind, int(status))
    assert KEY not in str(caught.value) + str(caught.value.failure.traceback)


def test_closing_stops_the_process(stdio):
    pid = pid_of(stdio)
    stdio.close()
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_program_that_never_closes_its_server_leaves_no_process(tmp_path):
    script = f"""
from dalsegno import Ensemble, Task
from dalsegno.integrations.mcp import MCPServer
server = MCPServer({[*PROGRAM, str(tmp_path)]})
print(Ensemble(tasks=[Task("Look", handler=server.tool("server.pid"))]).run().raw)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stderr == ""
    with pytest.raises(ProcessLookupError):
        os.kill(int(done.stdout), 0)


@pytest.mark.parametrize(
    ("command", "said"),
    [
        (["no-such-program"], "No such file"),
        ([sys.executable, "-c", "exit('Bad key, password=hunter22')"], r"Bad key, password=\[redacted\]"),
        ([sys.executable, "-c", "import sys; exit(sys.argv[2])", "--api-key", KEY], r"output: \[redacted\]"),
        ([sys.executable, "-c", "import sys; sys.stdin.read()"], "within connect_timeout"),
    ],
)
def test_a_server_that_does_not_start_says_why(command, said):
    with pytest.raises(ValidationError, match=said):
        MCPServer(command, connect_timeout=0.3 if "timeout" in said else 30).tools()


def test_mistakes_in_setting_up_are_explained(stdio):
    with pytest.raises(ValidationError, match="as a list"):
        MCPServer("python server.py")
    with pytest.raises(ValidationError, match="Choose from: tide, book"):
        stdio.tool("tides")
