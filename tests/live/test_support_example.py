"""examples/support in a real Chromium, through a lost connection, a killed server and an approval."""

import json
import os
import shutil
import socket
import subprocess
import sys

import pytest
from docs.pages import ROOT
from playwright.sync_api import expect, sync_playwright
from support.processes import wait_until

from dalsegno import Decision, Runs

pytestmark = pytest.mark.live
expect.set_options(timeout=30_000)

LOOKED_UP = (
    "Order A-1002 is the espresso machine, and you paid 480.00 for it. If anything is wrong with it, "
    "ask me for a refund, and I will pass your request to a manager straight away."
)
PAID = "Good news: your refund is approved and paid. It goes back to the card that you paid with."

# The history replaces a reply's text in the end, so a doubled word on the way would otherwise go unseen.
WATCH_REPLIES = """
new MutationObserver(() => {
    for (const turn of document.querySelectorAll("section"))
        saw([...turn.querySelectorAll(".reply")].map((reply) => reply.textContent).join(""));
}).observe(document, { childList: true, subtree: true });
"""


class Server:
    """The example's process, which can be killed and started again on the same port."""

    def __init__(self, ledger):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.ledger = ledger

    def start(self):
        variables = {**os.environ, "PORT": str(self.port), "BANK_LEDGER": str(self.ledger)}
        self.process = subprocess.Popen([sys.executable, ROOT / "examples/support/app.py"], env=variables)
        wait_until(lambda: self.process.poll() is not None or self._is_listening())
        assert self.process.poll() is None

    def kill(self):
        self.process.kill()
        self.process.wait()

    def refunds(self):
        lines = self.ledger.read_text().splitlines() if self.ledger.exists() else []
        return [json.loads(line)["amount"] for line in lines]

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path / "ledger.jsonl")
    server.start()
    yield server
    server.kill()


@pytest.fixture
def seen():
    """Every text that a turn's replies have had on the page."""
    return set()


@pytest.fixture
def page(server, seen):
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("There is no chromium on PATH. Source .ci/chromium.sh to install it.")
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=path, args=["--no-proxy-server"]).new_page()
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.expose_function("saw", lambda text: seen.add(text))
        page.add_init_script(WATCH_REPLIES)
        page.goto(f"http://127.0.0.1:{server.port}")
        yield page
        assert errors == []


def say(page, text):
    page.get_by_label("Your message").fill(text)
    page.get_by_role("button", name="Send").click()


def replies(page):
    return page.locator(".reply:not(:empty)")


def await_the_first_words(page):
    page.wait_for_function("document.querySelector('section:last-child .reply:not(:empty)')")


def assert_cut_in_mid_reply(page):
    expect(page.get_by_role("status")).to_contain_text("The connection is lost")
    assert 0 < len(replies(page).last.text_content()) < len(LOOKED_UP)


def await_the_end(page):
    expect(page.get_by_role("button", name="Send")).to_be_enabled()


def test_a_conversation_survives_a_disconnect_a_kill_and_a_review_with_one_refund(page, server, seen):
    say(page, "What is order A-1002?")
    await_the_first_words(page)
    page.context.set_offline(True)
    page.evaluate("window.stop()")  # going offline leaves the open connections alone
    assert_cut_in_mid_reply(page)
    page.context.set_offline(False)
    await_the_end(page)
    expect(replies(page)).to_have_text([LOOKED_UP])

    say(page, "Say that again?")
    await_the_first_words(page)
    server.kill()
    assert_cut_in_mid_reply(page)
    server.start()
    await_the_end(page)
    expect(replies(page)).to_have_text([LOOKED_UP] * 2)
    expect(page.locator(".activity")).to_have_text(["Looking up the order ✓"] * 2)

    say(page, "Please refund it.")
    expect(page.get_by_text("Waiting for a manager")).to_be_visible()
    page.reload()
    expect(page.get_by_text("Waiting for a manager")).to_be_visible()
    assert server.refunds() == []

    (request,) = Runs().pending()
    Runs().decide(request.id, Decision.approve())
    wait_until(server.refunds)
    server.kill()  # the money has moved, and the customer has not been told
    server.start()
    await_the_end(page)

    expect(replies(page)).to_have_text([LOOKED_UP, LOOKED_UP, PAID])
    expect(page.locator(".user")).to_have_count(3)
    expect(page.locator(".receipt")).to_have_text(["Refunded 480.00 for order A-1002"])
    expect(page.locator(".waiting, .problem")).to_have_count(0)
    assert server.refunds() == [480]
    assert len(seen) > 2
    assert [text for text in seen if not (LOOKED_UP.startswith(text) or PAID.startswith(text))] == []


def test_a_message_that_met_a_dead_server_is_sent_once_and_stays_text(page, server):
    markup = "<img src=x onerror=\"document.title = 'ran'\"> hello"
    await_the_end(page)
    server.kill()
    say(page, markup)
    expect(page.get_by_role("status")).to_contain_text("The connection is lost")
    server.start()
    page.reload()
    await_the_end(page)

    expect(page.locator(".user")).to_have_text([markup])
    expect(replies(page)).to_contain_text(["Which one is it?"])
    assert (page.title(), len(Runs().list())) == ("Support", 1)


def test_a_refused_message_a_stopped_turn_and_a_degraded_reply_are_labelled(page):
    say(page, " ")
    expect(page.locator(".problem")).to_have_text("Sorry, we could not take this message.")

    say(page, "Refund A-1001.")
    expect(page.get_by_text("Waiting for a manager")).to_be_visible()
    Runs().cancel(Runs().pending()[0].run_id)
    expect(page.locator(".problem").last).to_have_text("Sorry, we could not finish this reply.")

    def degrade(route):
        changes = {"exit_reason": "completed", "degraded": True}
        route.fulfill(json=[message | changes for message in route.fetch().json()])

    page.route("**/messages", degrade)
    page.reload()
    expect(page.locator(".problem")).to_contain_text("It may be incomplete.")
