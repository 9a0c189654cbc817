"""The public Nominatim server's usage policy, with a loopback server in its place."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from dalsegno.cli import build_app
from dalsegno.errors import ValidationError
from dalsegno.locate import Nominatim, build_graph, public_server

HOUSE = {"house_number": "5", "road": "Main Street", "city": "Boston"}
HIT = {"lat": "42.36", "lon": "-71.06", "display_name": "A house", "place_rank": 30, "address": HOUSE}


@pytest.fixture
def server(clock, monkeypatch, tmp_path):
    seen = SimpleNamespace(status=200, agents=[], times=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.agents.append(self.headers["User-Agent"])
            seen.times.append(clock.now() - began)
            self.send_response(seen.status)
            self.end_headers()
            self.wfile.write(json.dumps([HIT] if "Main" in self.path else []).encode())

        def log_message(self, *_):
            pass

    began = clock.now()
    monkeypatch.setattr(public_server, "HOSTS", ("127.0.0.1",))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        seen.url = f"http://127.0.0.1:{http.server_port}"
        yield seen
        http.shutdown()


def ask(server, question):
    """Each question has a lookup of its own, as each command does."""
    graph = build_graph(precise_lookup=Nominatim(server.url, user_agent="acme"))
    return graph.invoke({"input": question})["final_output"]


@pytest.mark.parametrize("host", ["nominatim.openstreetmap.org", "Nominatim.OSM.org.:443"])
def test_a_lookup_cannot_be_made_without_the_applications_name(host):
    with pytest.raises(ValidationError, match="Give user_agent"):
        Nominatim(f"https://{host}/")


@pytest.mark.parametrize("name", ["", " ", "acme\r\nHost: x", "배달"])
def test_a_name_that_is_no_header_is_refused(name):
    with pytest.raises(ValidationError, match="one line of ASCII"):
        Nominatim("http://127.0.0.1", user_agent=name)


def test_the_command_sends_the_applications_name(server):
    command = ["locate", "5 Main St, Boston", "--nominatim", server.url]
    assert CliRunner().invoke(build_app(), command).exit_code == 2
    assert "OpenStreetMap" in CliRunner().invoke(build_app(), [*command, "--user-agent", "acme"]).stdout
    assert server.agents == ["acme"]


@pytest.mark.parametrize(
    ("question", "status"), [("5 Main St, Boston", "ok"), ("5 Elm St, Boston", "degraded")]
)
def test_a_hit_or_a_miss_is_asked_for_once_a_week(server, clock, question, status):
    first = ask(server, question)
    assert (first["status"], ask(server, question.upper()), len(server.times)) == (status, first, 1)
    clock.advance(7 * 24 * 3600)
    assert (ask(server, question), len(server.times)) == (first, 2)


def test_a_fault_is_not_cached_and_its_retry_waits_a_second(server):
    server.status = 503
    assert ask(server, "5 Main St, Boston")["status"] == "degraded"
    server.status = 200
    assert ask(server, "5 Main St, Boston")["status"] == "ok"
    assert server.times == [0, 1, 2]


def test_lookups_at_once_take_turns_and_share_results(server):
    with ThreadPoolExecutor(6) as pool:
        lookups = [
            pool.submit(copy_context().run, Nominatim(server.url, user_agent="acme"), f"{number} Elm St")
            for number in (1, 2, 3, 1, 2, 3)
        ]
    assert [lookup.result() for lookup in lookups] == [None] * 6
    assert server.times == [0, 1, 2]


@pytest.mark.parametrize("blocked", ["cache", "cache/dalsegno/nominatim.db"])
def test_nothing_is_sent_without_a_cache(server, tmp_path, blocked):
    (tmp_path / blocked).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / blocked).write_text("Neither a folder nor a database.")
    answer = ask(server, "5 Main St, Boston")
    assert "XDG_CACHE_HOME" in answer["diagnostics"]["last_error"]["message"]
    assert (answer["status"], server.times) == ("degraded", [])
