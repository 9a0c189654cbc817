"""`dalsegno ui` in a real Chromium, with a real worker behind it."""

import re
import runpy
import subprocess
import sys
import threading
from dataclasses import dataclass, replace
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from playwright.sync_api import expect

from dalsegno import Decision, Ensemble, OutcomeUnknownError, Runs

pytestmark = pytest.mark.live
expect.set_options(timeout=30_000)

DRAFT = "Hello <script>document.title = 'ran'</script><img src=x onerror=alert(1)>"

PIPELINE = f"""
from pathlib import Path

from dalsegno import Agent, Context, Ensemble, Review, Task
from dalsegno.testing import ScriptedModel

def polite(output):
    return "It is rude." if "idiot" in output.raw else None

def send(ctx: Context) -> str:
    with Path(__file__).with_name("outbox").open("a") as outbox:
        outbox.write(ctx.outputs["draft"].raw)
    if ctx.inputs["flaky"]:
        raise TimeoutError("The mail server did not answer.")
    return "Sent."

writer = Agent("Writer", model=ScriptedModel(respond=lambda _: {DRAFT!r}))
review = Review("Send this?", timeout=3600)
ensemble = Ensemble(name="mail", tasks=[
    Task("Write.", name="draft", agent=writer, review=review, output_guardrails=[polite]),
    Task("Send.", name="send", handler=send),
])
"""


@dataclass
class Served:
    process: subprocess.Popen
    link: str

    @property
    def url(self):
        return self.link.partition("/?")[0]


@pytest.fixture
def ensemble(tmp_path) -> Ensemble:
    (tmp_path / "mail.py").write_text(PIPELINE)
    return runpy.run_path(str(tmp_path / "mail.py"))["ensemble"]


@pytest.fixture
def served(chromium, ensemble, tmp_path):
    """The command, with run "letter" waiting for its review."""
    ensemble.run({"flaky": False}, run_id="letter")
    command = [sys.executable, "-m", "dalsegno", "ui", str(tmp_path / "mail.py"), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        yield Served(process, process.stdout.readline().strip())
        process.terminate()


@pytest.fixture
def page(chromium, served):
    """Signed in, on the front page. A script's error or a breach of the policy fails the test."""
    with chromium.new_context() as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Content Security" in said.text and problems.append(said.text))
        page.goto(served.link)
        yield page
        assert problems == []


def start_editing(page, text):
    page.get_by_role("link", name="Send this?").click()
    page.get_by_text("Edit", exact=True).click()
    page.get_by_label("The text to go on with").fill(text)


def send_the_edit(page):
    page.get_by_role("button", name="Check the edit").click()
    page.mouse.move(0, 0)
    page.get_by_role("button", name="Approve with this edit").click()


def await_a_refresh(page):
    for _ in range(2):  # the second is asked for only once the first has been applied
        with page.expect_response(page.url.partition("#")[0]):
            pass


def test_a_draft_is_edited_and_approved_and_the_run_completes(page, tmp_path):
    start_editing(page, "Dear reader,\nhello.")
    send_the_edit(page)
    expect(page.locator("#standing")).to_have_text("completed")
    expect(page.locator("#task-send")).to_contain_text("Sent.")
    assert (tmp_path / "outbox").read_text() == "Dear reader,\nhello."


def test_an_unknown_outcome_is_settled_and_not_repeated(page, ensemble, tmp_path):
    with pytest.raises(OutcomeUnknownError):
        replace(ensemble, reviewer=lambda _: Decision.approve()).run({"flaky": True}, run_id="lost")
    page.locator("#held-up").get_by_role("link", name="outcome unknown").click()  # it appears by itself
    page.get_by_text("Yes, it did").click()
    page.get_by_label("What the tool would have returned").fill("Found in the mail log.")
    page.get_by_role("button", name="Settle as done").click()
    expect(page.locator("#standing")).to_have_text("completed")
    assert Runs().get("lost").raw == "Found in the mail log."
    assert (tmp_path / "outbox").read_text() == DRAFT


def test_markup_in_an_output_is_shown_as_text_also_after_an_update(page):
    page.get_by_role("link", name="Send this?").click()
    expect(page.locator("#decisions pre")).to_have_text(DRAFT)
    Runs().decide(Runs().pending()[0].id, Decision.approve())
    expect(page.locator("#task-draft pre.output")).to_have_text(DRAFT)
    expect(page.locator("#standing")).to_have_text("completed")
    assert page.locator("main script, main img").count() == 0
    assert page.title() != "ran"


def test_updates_leave_a_reviewers_typing_alone(page):
    start_editing(page, "Half a thou")
    await_a_refresh(page)
    page.keyboard.type("ght")
    field = page.get_by_label("The text to go on with")
    expect(field).to_have_value("Half a thought")

    Runs().decide(Runs().pending()[0].id, Decision.approve())
    expect(page.locator("#standing")).to_have_text("completed")
    expect(field).to_have_value("Half a thought")
    expect(page.get_by_role("alert")).to_contain_text("answered elsewhere")
    expect(page.get_by_role("button", name="Check the edit")).to_be_disabled()


def test_a_refused_edit_comes_back_to_be_mended(page):
    start_editing(page, "Dear idiot")
    send_the_edit(page)
    expect(page.get_by_text("The last edit was refused")).to_be_visible()
    expect(page.get_by_label("The text to go on with")).to_have_value("Dear idiot")


def test_a_plain_approval_asks_before_it_discards_an_edit(page):
    start_editing(page, "Better.")
    page.get_by_role("button", name="Approve", exact=True).click()
    expect(page.locator(".confirmation")).to_contain_text("Better.")
    page.mouse.move(0, 0)
    page.get_by_role("button", name="Go back").click()
    expect(page.get_by_label("The text to go on with")).to_have_value("Better.")
    assert len(Runs().pending()) == 1


def test_a_review_is_approved_by_keyboard_alone(page):
    for target in "Send this?", "Approve":
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.locator("a:focus, button:focus", has_text=target).count():
                break
        expect(page.locator(":focus")).to_be_enabled()
        with page.expect_navigation():
            page.keyboard.press("Enter")
    expect(page.locator("#standing")).to_have_text("completed")


def test_no_page_is_wider_than_a_phone(page, served):
    page.set_viewport_size({"width": 360, "height": 700})
    for path in "/", "/runs", "/reviews", "/run?id=letter":
        page.goto(served.url + path)
        expect(page.locator("#main")).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_a_page_says_when_it_is_out_of_date(page, served):
    page.get_by_role("link", name="Send this?").click()
    page.wait_for_load_state()
    served.process.terminate()
    expect(page.get_by_text("This page is out of date")).to_be_visible()


def test_the_token_is_in_no_address_but_the_first(page, served):
    requests = []
    page.on("request", lambda request: requests.append(request))
    page.goto(served.link)
    page.get_by_role("link", name="Send this?").click()
    page.wait_for_url("**/run?id=letter*")
    assert len(requests) > 2
    assert [each.url for each in requests if "token" in f"{each.url} {each.headers}"] == [served.link]
    page.go_back()
    assert re.fullmatch(rf"{served.url}/\w+/", page.url)


def test_another_local_server_gets_nothing_that_opens_the_dashboard(page, served, tmp_path):
    received = []

    class Recorder(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            received.append(self.headers)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Recorder, directory=tmp_path)) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.get_by_role("link", name="Send this?").click()
        page.locator("#decisions").get_by_label("Your name").fill("Ann")
        page.get_by_role("button", name="Approve", exact=True).click()
        expect(page.get_by_text("Approved by Ann").first).to_be_visible()
        with page.expect_navigation():
            page.evaluate("url => location.assign(url)", f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
    assert {
        (each["cookie"], each["referer"]) for each in received if each["sec-fetch-dest"] == "document"
    } == {(None, None)}
    assert page.evaluate("localStorage.length") == 0


@pytest.mark.parametrize("old_root", ["", "/" + "0" * 24])
def test_a_typed_address_or_an_old_bookmark_opens_in_a_browser_that_is_signed_in(page, served, old_root):
    page.goto(f"{served.url}{old_root}/run?id=letter#timeline")
    expect(page.get_by_role("heading", name="Send this?")).to_be_visible()
    assert page.url.endswith("/run?id=letter#timeline")


def test_a_browser_without_the_token_sees_nothing(chromium, served):
    with chromium.new_context() as context:
        response = context.new_page().goto(f"{served.url}/run?id=letter")
        assert (response.status, "Hello" in response.text()) == (401, False)


def test_a_form_on_another_site_is_refused(page, served, tmp_path):
    (tmp_path / "index.html").write_text(
        f'<form method="post" action="{served.url}/run?id=letter"><button name="action" value="cancel">Go'
    )
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}/")
        other.shutdown()
    page.get_by_role("button").click()
    expect(page.get_by_text("came from another site")).to_be_visible()
    assert Runs().get("letter").status == "waiting"
