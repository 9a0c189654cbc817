"""Finding, counting and acting on many runs, in a real Chromium, on both stores."""

import threading
import time
from contextlib import ExitStack, suppress
from itertools import pairwise
from urllib.parse import urljoin

import pytest
from playwright.sync_api import expect
from stores.servers import new_database
from support.processes import PATIENCE

from dalsegno import Agent, Ensemble, Failure, Runs, Task, TaskExecutionError, Usage
from dalsegno.dashboard import Dashboard
from dalsegno.models import Reply
from dalsegno.testing import FakeClock, ScriptedModel

pytestmark = pytest.mark.live
expect.set_options(timeout=30_000)

BAD_KEY = Failure("auth", "The key was revoked.")
LONG_NAME = "customer-support-" * 8 + "triage"
PHONE = {"width": 360, "height": 740}


def play(runs, run_id, *steps, name="notes", spare=(), inputs=None, **labels):
    spares = [ScriptedModel(*spare, name="spare")] if spare else []
    agent = Agent("Writer", model=ScriptedModel(*steps, name="main"), fallback_models=spares)
    ensemble = Ensemble([Task("Write.", name="write", agent=agent)], name=name, store=runs.store)
    with suppress(TaskExecutionError):
        ensemble.run(inputs, run_id=run_id, labels=labels)


@pytest.fixture(params=["sqlite", "postgres"])
def runs(request, tmp_path):
    """Three runs of three days ago that have just failed again, and three of today."""
    with ExitStack() as stack:
        runs = Runs(
            tmp_path / "runs.db" if request.param == "sqlite" else stack.enter_context(new_database())
        )
        for age in 3 * 86400, 0:
            with FakeClock(start=time.time() - age):
                for n in range(3):
                    play(runs, f"old-{n}", BAD_KEY, name=LONG_NAME, batch="may")
        tiny = Reply("Done.", usage=Usage(1, 9, 2, 0.000016))
        play(runs, "cheap", tiny, inputs={"who": "Jürgen Straße"}, batch="may", team="red")
        play(runs, "covered", Failure("quota", "Spent."), spare=["Done."], batch="june")
        play(runs, "plain", "Done.")
        yield runs


@pytest.fixture
def page(chromium, runs):
    with Dashboard(runs) as dashboard, chromium.new_context(base_url=dashboard.url) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda said: "Content Security" in said.text and problems.append(said.text))
        page.goto(dashboard.link)
        yield page
        assert problems == []


def expect_runs(page, *ids):
    expect(page.locator("#runs .id")).to_have_text([*ids])


def test_a_search_leads_to_a_list_and_a_label_to_its_batch(page):
    page.get_by_label("Find runs").fill("RGEN STRASSE")
    page.keyboard.press("Enter")
    expect_runs(page, "cheap")
    for part in "#runs", "#totals":
        expect(page.locator(part)).to_contain_text("$0.000016")

    page.get_by_role("link", name="Clear").click()
    expect(page.locator("#run-covered")).to_contain_text("Degraded at write: a fallback stood in (quota)")
    page.get_by_role("link", name="batch=may").first.click()
    expect(page.locator("#progress")).to_contain_text("1 of 4 runs completed, 3 ended otherwise")
    expect(page.get_by_label("State").locator("option")).to_have_count(6)
    page.get_by_label("State").select_option("error")
    page.get_by_role("button", name="Filter").click()
    expect_runs(page, "old-2", "old-1", "old-0")


def test_failures_bars_and_counts_lead_to_their_runs(page, runs):
    page.get_by_role("link", name="1 hour").click()
    expect(page.locator(".failures tr", has_text="auth")).to_contain_text("model main first")
    for target, ids in [
        (".failures a:has-text('auth')", ["old-2", "old-1", "old-0"]),
        (".chart rect.degraded", ["covered"]),
        (".legend .completed a", ["plain", "covered", "cheap"]),
    ]:
        page.locator(target).click()
        expect_runs(page, *ids)
        page.go_back()

    retrying, go_on = threading.Event(), threading.Event()

    def hang(request):
        retrying.set()
        go_on.wait(PATIENCE)
        return "Done."

    runs.dismiss_all(runs.escalated())
    (live := threading.Thread(target=play, args=(runs, "live", Failure("overloaded", "Busy."), hang))).start()
    try:
        assert retrying.wait(PATIENCE)
        page.reload()
        expect(page.get_by_role("heading", level=1)).to_have_text("1 run is retrying")
        assert 'dalsegno_retrying_runs{source="main"} 1.0' in page.goto(urljoin(page.url, "metrics")).text()
        page.go_back()
        page.get_by_role("link", name="retrying after a failure of main").click()
        expect_runs(page, "live")
    finally:
        go_on.set()
        live.join()


def test_all_that_was_counted_is_resumed_or_dismissed_and_nothing_else(page, runs):
    page.goto(urljoin(page.url, "runs?kind=auth"))
    page.get_by_role("link", name="Resume all").click()
    expect(page.locator("#restart")).to_contain_text("restart")
    play(runs, "late", BAD_KEY)
    runs.cancel("old-0")
    page.get_by_role("button", name="Resume 3 runs").click()
    expect(page.get_by_role("status")).to_contain_text("Queued 2 runs Left alone: 1 run")
    assert [run.run_id for run in runs.list(need="worker")] == ["old-2", "old-1"]

    page.get_by_role("link", name="Back to the list").click()
    page.get_by_role("link", name="Dismiss all").click()
    page.get_by_label("Your name").fill("Ada")
    page.get_by_role("button", name="Dismiss 1 run").click()
    expect(page.get_by_role("status")).to_contain_text("Dismissed 1 run")
    assert (runs.events("late")[-1].data, runs.list(need="attention")) == ({"by": "Ada"}, [])


def test_labels_and_causes_stay_legible_on_a_phone_and_beside_a_long_name(page):
    front = page.url
    for size in PHONE, {"width": 1280, "height": 800}:
        page.set_viewport_size(size)
        for path in "/runs?batch=may", "/?last=1h", "/?last=72h", "/?last=30d":
            page.goto(front + path[1:])
            assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]
            ticks = [tick.bounding_box() for tick in page.locator(".tick:visible").all()]
            assert len(ticks) >= 3 or "runs" in path
            assert all(left["x"] + left["width"] < right["x"] for left, right in pairwise(ticks))
        cause = page.locator("#run-old-0 .why")
        expect(cause).to_contain_text("The key was revoked.")
        assert cause.evaluate("e => e.scrollWidth <= e.clientWidth && e.scrollHeight <= e.clientHeight")
