"""The Nominatim lookup against a loopback server that sends made-up replies."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from dalsegno.errors import ValidationError
from dalsegno.locate import Nominatim, build_graph
from dalsegno.testing import FakeClock


def place(lat="40.7", **address):
    address = {"house_number": "5", "road": "Main Street", "city": "New York", "postcode": "11201"} | address
    return {"lat": lat, "lon": "-73.99", "display_name": "A house", "place_rank": 30, "address": address}


@pytest.fixture
def ask():
    reply, requests = {}, []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_response(reply["status"])
            self.end_headers()
            self.wfile.write(reply["body"].encode())

        def log_message(self, *_):
            pass

    def ask(question, body, status=200):
        reply.update(status=status, body=body if isinstance(body, str) else json.dumps(body))
        graph = build_graph(precise_lookup=Nominatim(f"http://127.0.0.1:{server.server_port}"))
        return graph.invoke({"input": question}) | {"requests": requests}

    with HTTPServer(("127.0.0.1", 0), Handler) as server, FakeClock():
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield ask
        server.shutdown()


@pytest.mark.parametrize(
    ("question", "hits", "status"),
    [
        ("5 Main St, New York, NY 11201", [place()], "ok"),
        ("5 Main St, Apt 7, New York", [place()], "ok"),
        ("5 Main St, Brooklyn", [place(suburb="Brooklyn")], "ok"),
        ("5 Route 66, New York", [place(road="Route 66")], "ok"),
        ("5a Main St, New York", [place(), place(house_number="5 A")], "ok"),
        ("5 Main St, New York", [place(house_number="3;5")], "ok"),
        ("5 Main St, New York", [place(house_number="")], "degraded"),
        ("5 Main St, New York", [place(house_number="55")], "degraded"),
        ("5a Main St, New York", [place()], "degraded"),
        ("5-7 Main St, New York", [place()], "degraded"),
        ("9999 Main St, Apt 5, New York", [place()], "degraded"),
        ("9999 Route 5, New York", [place(road="Route 5")], "degraded"),
        ("Main St, New York", [place()], "degraded"),
        ("5 Main St, New York", [place(), place(lat="40.8")], "degraded"),
        ("5 Main St, New York", [place(road="Elm Street")], "degraded"),
        ("5 Main St, New York", [], "degraded"),
        ("5 Main St, Boston", [place()], "failed"),
    ],
)
def test_only_the_house_that_was_asked_for_is_precise(ask, question, hits, status):
    out = ask(question, hits)["final_output"]
    assert out["status"] == status
    assert ("OpenStreetMap" in out["message"]) == (status != "degraded")


@pytest.mark.parametrize(
    ("status", "body", "category", "requests"),
    [
        (503, "busy", "transient", 2),
        (429, "slow down", "transient", 2),
        (403, "blocked", "service_unavailable", 1),
        (200, "<html>Sign in</html>", "malformed_output", 1),
        (200, [1, 2], "malformed_output", 1),
        (200, {"hello": "world"}, "malformed_output", 1),
    ],
)
def test_a_servers_fault_is_classified_and_its_body_is_not_shown(ask, status, body, category, requests):
    state = ask("5 Main St, New York", body, status)
    assert (state["error_category"], len(state["requests"])) == (category, requests)
    assert state["final_output"]["status"] == "degraded"
    assert "<html>" not in json.dumps(state)


@pytest.mark.parametrize("url", ["", "127.0.0.1:8080", "ftp://127.0.0.1", "http://me:hunter2@127.0.0.1"])
def test_a_bad_url_is_refused_without_being_repeated(url):
    with pytest.raises(ValidationError, match="Give one such as") as caught:
        Nominatim(url)
    assert "hunter2" not in str(caught.value)
