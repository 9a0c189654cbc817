"""Looking into a run in a real Chromium, on SQLite and on PostgreSQL."""

import re
from contextlib import nullcontext

import pytest
from playwright.sync_api import expect
from stores.servers import new_database
from support import histories

from dalsegno import Runs
from dalsegno.dashboard import Dashboard

pytestmark = pytest.mark.live
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def runs(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "runs.db"
    with nullcontext(path) if request.param == "sqlite" else new_database() as location:
        yield Runs(location)


@pytest.fixture(scope="module")
def visit(chromium, runs):
    """Open a run's page on a phone. A script's error, a dialog or a breach of the policy fails the tests."""
    with (
        Dashboard(runs) as dashboard,
        chromium.new_context(viewport={"width": 390, "height": 800}) as context,
    ):
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.on("console", lambda said: "Content Security" in said.text and problems.append(said.text))

        def visit(run_id):
            page.goto(f"{dashboard.url}/run?id={run_id}&token={dashboard.token}")
            return page

        yield visit
        assert problems == []


def test_a_wrong_answer_shows_all_that_was_sent_and_returned(runs, visit):
    histories.wrong_answer(runs.store)
    page = visit("wrong")
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    text = page.locator("#timeline").inner_text()
    for words in (
        "Serve Ada Okoro",
        "scan.png, image/png",
        "A-404",
        "When was it sent?",
        "on Monday",
        "<img src=x",
    ):
        assert words in text
    assert not re.search(r"QUUX|plum-orchard|\$file|the last entry", page.content())
    assert page.evaluate("document.documentElement.scrollWidth") <= 390

    page.get_by_role("link", name="Show all 21,014 characters").click()
    expect(page.locator("main")).to_contain_text("the last entry")
    visit("wrong").get_by_role("link", name="Request", exact=True).last.click()
    expect(page.locator("main")).to_contain_text("no guardrail has passed this text")
    expect(page.locator("main")).to_contain_text("Read an order's ledger.")
    assert "QUUX" not in page.content()


def test_a_run_of_three_days_has_its_dates_and_the_costs_of_its_failures(runs, visit):
    histories.three_days(runs.store)
    task = visit("days").locator("#task-audit")
    assert len(set(task.locator(".day").all_inner_texts())) == 3
    expect(task.locator(".heading")).to_contain_text(re.compile(r"failed.*\$0\.0010", re.DOTALL))
    expect(task.locator("li", has_text="content_filter")).to_contain_text("$0.000016")


def test_a_slow_read_shows_as_running_until_it_returns(runs, visit):
    with histories.slow_read(runs.store):
        page = visit("slow")
        line = page.locator("li.running")
        expect(line).to_contain_text(re.compile(r"Waiting for archive [\d.]+ s so far"))
        expect(line).not_to_have_text(line.text_content())
    expect(page.locator("#task-read")).to_contain_text("archive returned")
    expect(line).to_have_count(0)


def test_a_long_run_is_small_and_leads_to_its_middle(runs, visit):
    histories.long_run(105, runs.store)
    page = visit("long")
    assert len(page.content()) < 300_000
    assert "Read the book." in page.content()
    assert "Page 2." not in page.content()
    page.locator(".gap a").click()
    expect(page.locator("main")).to_contain_text("Page 2.")
