"""A person edits redacted text, and the tool or the next task still gets the real secret."""

import html
import json
import os
import pty
import re
import sys
from unittest.mock import AsyncMock

import pytest
from starlette.testclient import TestClient

from dalsegno import Agent, Ensemble, Review, Runs, Task, tool
from dalsegno.cli import build_app
from dalsegno.cli.progress import ProgressPrinter
from dalsegno.cli.reviewer import TerminalReviewer
from dalsegno.dashboard import create_app
from dalsegno.testing import ScriptedModel, call

pytestmark = pytest.mark.usefixtures("clock")

A, B, R = "sk-" + "Aa1" * 8, "sk-" + "Bb2" * 8, "[redacted]"


@pytest.fixture
def browser():
    client = TestClient(create_app(Runs(), token="t" * 20), base_url="http://127.0.0.1:8347")
    client.headers["Authorization"] = f"Bearer {'t' * 20}"
    return client


def edit(browser, text):
    review = Runs().pending()[0].id.rpartition(":")[2]
    return browser.post("/run?id=r", data={"action": "edit", "review": review, "text": text})


def drafting(text):
    ensemble = Ensemble([Task("Write", agent=Agent("Writer", model=ScriptedModel(text)), review=Review())])
    ensemble.run(run_id="r")
    return ensemble


def calling(settings, **options):
    """A pipeline at the review of a call, and the list that the call's argument will be put in."""
    received = []

    @tool(review=Review())
    def connect(settings: dict) -> None:
        received.append(settings)

    agent = Agent("Ops", model=ScriptedModel(call("connect", settings=settings), "Done."), tools=[connect])
    ensemble = Ensemble([Task("Connect", agent=agent)], **options)
    ensemble.run(run_id="r")
    return ensemble, received


@pytest.mark.parametrize(
    ("draft", "edited", "sent"),
    [
        (f"Use {A} today.", f"Please use {R} tomorrow.", f"Please use {A} tomorrow."),
        (f"Key {A} is ready.", f"The new one, {R} is ready.", f"The new one, {A} is ready."),
        (f"Test: {A}\nLive: {B}", f"Live: {R}\nTest: {R}\nBye.", f"Live: {B}\nTest: {A}\nBye."),
        (f"Test: {A}\nLive: {B}", f"Live: {R}", f"Live: {B}"),
        (f"{A} test\n{B} live", f"{R} live\n{R} test", f"{B} live\n{A} test"),
        (f"- {A}\n- {B}", f"- {R}\n- {R}", f"- {A}\n- {B}"),
        (f"Use {A}.", f"Use {B}.", f"Use {B}."),
        (f"Mr {R} has {A}.", f"Mr {R} has {R} now.", f"Mr {R} has {A} now."),
        ('{"password": "plum", "n": 1}', f'{{"n": 2, "password": "{R}"}}', '{"n": 2, "password": "plum"}'),
    ],
)
def test_an_untouched_secret_in_a_draft_keeps_its_value(browser, draft, edited, sent):
    ensemble = drafting(draft)
    assert edit(browser, edited).status_code == 200
    assert ensemble.resume("r").raw == sent


@pytest.mark.parametrize(
    ("draft", "edited"),
    [
        (f"Test: {A}\nLive: {B}", f"Key: {R}"),
        (f"- {A}\n- {B}", f"- {R}"),
        (f"Ann has {A} now.", f"{R} has {R} now."),
        (f"Ann has {A} now.", f"Dear {R}, it is on its way."),
        ("Use what only the worker knows to be secret.", f"Use {R}."),
    ],
)
def test_an_edit_that_cannot_be_matched_is_refused_and_kept(browser, draft, edited):
    drafting(draft)
    reply = edit(browser, edited)
    assert reply.status_code == 400
    assert "write the real value" in reply.text
    assert f"<pre>{edited}</pre>" in reply.text
    assert len(Runs().pending()) == 1


def host(name, password):
    return {"host": name, "password": password}


@pytest.mark.parametrize(
    ("given", "edited", "sent"),
    [
        (host("a", 1234), host("b", R), host("b", 1234)),
        (host("a", "plum"), host("a", "pear"), host("a", "pear")),
        ({"auth": {"id": "x"}, "n": 1}, {"auth": R, "n": 2}, {"auth": {"id": "x"}, "n": 2}),
        (
            {"run": "ship --token plum -n 1"},
            {"run": f"ship --token {R} -n 2"},
            {"run": "ship --token plum -n 2"},
        ),
        (
            {"to": [host("a", "plum"), host("b", "pear")]},
            {"to": [host("b", R), host("c", R)]},
            {"to": [host("b", "pear"), host("c", "plum")]},
        ),
        (
            {"argv": ["ship", "--token", "plum", "--password", "pear"]},
            {"argv": ["ship", "-v", "--password", R, "--token", R]},
            {"argv": ["ship", "-v", "--password", "pear", "--token", "plum"]},
        ),
        (host("a", "plum"), {"host": "a", "secret": R}, None),
        (host("a", "plum"), host(R, R), None),
        ({"to": [host("a", "plum"), host("b", "pear")]}, {"to": [host("c", R)]}, None),
    ],
)
def test_a_tool_gets_the_real_arguments_or_the_edit_is_refused(browser, given, edited, sent):
    ensemble, received = calling(given)
    assert edit(browser, json.dumps({"settings": edited})).status_code == (200 if sent else 400)
    ensemble.resume("r")
    assert received == ([sent] if sent else [])


def test_the_form_starts_from_redacted_text_and_can_be_sent_back(browser):
    ensemble, received = calling(host("old", "plum"))
    shown = html.unescape(re.search(r"<textarea.*?>(.*?)</textarea>", browser.get("/run?id=r").text, re.S)[1])
    assert json.loads(shown) == host("old", R)
    form = {"action": "edit", "review": Runs().pending()[0].id.rpartition(":")[2], "confirmed": ""}
    browser.post("/run?id=r", data=form | {"field:settings": shown.strip().replace("old", "new")})
    ensemble.resume("r")
    assert received == [host("new", "plum")]


def test_the_command_restores_secrets_too():
    ensemble, received = calling(host("old", "plum"))
    review = build_app("review")
    assert review(["review", "r", "--edit", json.dumps({"other": R})], standalone_mode=False) == 2
    review(["review", "r", "--edit", json.dumps({"settings": host("new", R)})], standalone_mode=False)
    ensemble.resume("r")
    assert received == [host("new", "plum")]


def test_the_terminal_asks_again_after_an_edit_that_it_cannot_match(monkeypatch, capfd):
    ours, theirs = pty.openpty()
    with os.fdopen(ours, "w") as keys, os.fdopen(theirs) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(TerminalReviewer, "_drop_early_keys", AsyncMock())
        edits = json.dumps({"other": R}), json.dumps(host("new", R))
        print("e", *edits, "y", sep="\n", file=keys, flush=True)
        _, received = calling(
            host("old", "plum"), reviewer=TerminalReviewer(ProgressPrinter(["work"]), Runs())
        )
    assert received == [host("new", "plum")]
    assert "can't be matched" in capfd.readouterr().err
