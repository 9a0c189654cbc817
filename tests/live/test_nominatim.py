"""The location assistant against a real Nominatim that knows central Helsinki."""

import os
import socket

import pytest

from dalsegno.locate import Nominatim, build_graph

URL = os.environ.get("DALSEGNO_LIVE_NOMINATIM", "")

pytestmark = [
    pytest.mark.live,
    pytest.mark.skipif(
        not URL, reason="Set DALSEGNO_LIVE_NOMINATIM to a Nominatim server that knows Helsinki."
    ),
]


def ask(question, url=URL):
    return build_graph(precise_lookup=Nominatim(url)).invoke({"input": question})


@pytest.mark.parametrize(
    "question",
    [
        "Where is Mannerheimintie 5, Helsinki?",
        "find mannerheimintie 5, 00100 helsinki",
        "Where is Mannerheimvägen 5 in Helsingfors?",
        "Mannerheimintie 5, Helsinki 위치 알려줘",
    ],
)
def test_a_house_that_exists_is_precise(question):
    out = ask(question)["final_output"]
    assert (out["status"], out["result"]["city"]) == ("ok", "Helsinki")
    assert (out["result"]["latitude"], out["result"]["longitude"]) == pytest.approx(
        (60.1695, 24.94), abs=0.001
    )


def test_a_named_place_is_precise():
    out = ask("Where is Ateneum in Helsinki?")["final_output"]
    assert out["status"] == "ok"
    assert "Kaivokatu" in out["result"]["address"]


@pytest.mark.parametrize("address", ["Mannerheimintie 9999", "Mannerheimintie", "Nosuchstreet 5"])
def test_anything_less_is_degraded(address):
    state = ask(f"Where is {address}, Helsinki?")
    assert (state["final_output"]["status"], state["error_category"]) == ("degraded", "not_found")
    assert state["final_output"]["result"]["city"] == "Helsinki"


def test_a_stopped_server_is_degraded_after_one_retry():
    with socket.socket() as stopped:  # a port with no listener, as a stopped server leaves it
        stopped.bind(("127.0.0.1", 0))
        state = ask("Where is Mannerheimintie 5, Helsinki?", f"http://127.0.0.1:{stopped.getsockname()[1]}")
    path = ["primary_failed", "retry_scheduled", "primary_failed", "fallback_success"]
    assert (state["final_output"]["status"], state["final_output"]["recovery_path"]) == ("degraded", path)
