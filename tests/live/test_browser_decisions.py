"""Deciding in a real Chromium, on SQLite and on PostgreSQL. Nothing unread may take a click or a key."""

import re
from contextlib import nullcontext, suppress

import pytest
from playwright.sync_api import expect
from stores.servers import new_database
from support.refunds import refunds

from dalsegno import Agent, Decision, Ensemble, Review, Runs, Task, TaskExecutionError
from dalsegno.dashboard import Dashboard
from dalsegno.testing import ScriptedModel

pytestmark = pytest.mark.live
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def runs(request, tmp_path_factory):
    is_sqlite = request.param == "sqlite"
    with (
        nullcontext(tmp_path_factory.mktemp("store") / "runs.db") if is_sqlite else new_database() as location
    ):
        yield Runs(location)


@pytest.fixture(scope="module")
def dashboard(runs):
    with Dashboard(runs) as dashboard:
        yield dashboard


class Desk:
    """A manager's browser. The run is "r", and the test plays its worker."""

    def __init__(self, context, dashboard, runs):
        self.context, self.runs, self.paid, self.problems = context, runs, [], []
        context.clock.install(time=0)  # it runs on, and can skip a pause
        self._dashboard, self.page = dashboard, self.new_tab()

    def new_tab(self):
        page = self.context.new_page()
        page.on("pageerror", lambda error: self.problems.append(error))
        page.on("console", lambda said: "Content Security" in said.text and self.problems.append(said.text))
        return page

    def start(self, *amounts, **options):
        self.open(refunds(self.paid, *amounts, store=self.runs.store, **options))

    def open(self, ensemble):
        self.ensemble = ensemble
        with suppress(TaskExecutionError):
            ensemble.run({"customer": "Ada Okoro"}, run_id="r")
        self.visit("/run?id=r")

    def visit(self, path, page=None):
        token = f"{'&' if '?' in path else '?'}token={self._dashboard.token}"
        (page or self.page).goto(self._dashboard.url + path + token)

    def work(self):
        with suppress(TaskExecutionError):
            self.ensemble.resume("r")

    def colleague_approves(self, run_id="r"):
        self.runs.decide(self.runs.get(run_id).pending_reviews[0].id, Decision.approve(), by="Bea")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def press(self, name):
        self.page.mouse.move(0, 0)
        self.page.clock.run_for(1200)
        with self.page.expect_navigation():
            self.button(name).click()

    def unfold(self, name):
        self.page.locator("summary").get_by_text(name, exact=True).click()


@pytest.fixture
def desk(request, chromium, dashboard, runs):
    with chromium.new_context(**getattr(request, "param", {})) as context:
        desk = Desk(context, dashboard, runs)
        yield desk
    for run in runs.list():
        runs.delete(run.run_id)
    assert desk.problems == []


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_a_card_that_a_colleague_decides_stays_and_the_next_comes_below(desk):
    desk.start(300, 9000)
    page, cards = desk.page, desk.page.locator(".decision")
    for text in "Settle the complaint", "Ada Okoro", "cracked tank":
        expect(cards).to_contain_text(text)
    expect(desk.button("Approve")).to_be_enabled()
    before, spot = cards.bounding_box(), centre(desk.button("Approve"))
    page.mouse.move(*spot)

    desk.colleague_approves()
    desk.work()
    expect(cards).to_contain_text(["Approved by Bea", "Refund 9000"])
    page.mouse.click(*spot)
    assert cards.first.bounding_box() == pytest.approx(before, abs=2)
    assert len(desk.runs.pending()) == 1


def test_a_button_that_comes_under_the_pointer_waits_until_that_has_left_it(desk):
    """The inbox's link, the back button and a redirect all bring a page up under a resting pointer."""
    desk.start(9000)
    page, spot = desk.page, centre(desk.button("Approve"))
    desk.visit("/reviews")
    page.mouse.move(*spot)
    page.go_back()
    for _ in range(2):  # however long it has been there
        expect(desk.button("Approve")).to_be_enabled()
        page.mouse.click(*spot)
        expect(page.get_by_text("Nothing was sent")).to_be_visible()
    assert len(desk.runs.pending()) == 1

    desk.press("Approve")
    assert desk.runs.pending() == []


def test_a_second_click_or_key_press_does_not_approve_the_next_refund(desk):
    desk.start(300, 9000)
    page, spot = desk.page, centre(desk.button("Approve"))

    def with_a_quick_worker(route):
        response = route.fetch(max_redirects=0)
        desk.work()
        route.fulfill(response=response)

    page.route(
        re.compile(r"/run\?"), lambda r: with_a_quick_worker(r) if r.request.post_data else r.fallback()
    )
    page.clock.pause_at(3600)
    desk.press("Approve")
    expect(page.locator(".decision")).to_contain_text(["refund took effect", "Refund 9000"])
    page.mouse.click(*spot)
    desk.button("Approve").focus()
    for _ in range(4):  # also straight at the new button, every 400 ms
        page.clock.run_for(400)
        page.keyboard.press("Enter")
        page.mouse.click(*centre(desk.button("Approve")))
    expect(page.get_by_text("Nothing was sent")).to_be_visible()
    assert (desk.paid, len(desk.runs.pending())) == ([300], 1)


def test_the_inboxs_rows_keep_their_places(desk):
    desk.start(300, 9000)
    desk.ensemble.run(run_id="other")
    desk.visit("/reviews")
    rows = desk.page.locator("#reviews li")
    places = [row.bounding_box()["y"] for row in rows.all()]
    desk.colleague_approves()
    desk.work()
    desk.page.clock.fast_forward(5000)
    expect(rows).to_contain_text(["no longer waiting", "other", "Refund 9000"])
    assert [row.bounding_box()["y"] for row in rows.all()[:2]] == pytest.approx(places, abs=2)


@pytest.mark.parametrize("desk", [{}, {"java_script_enabled": False}], indirect=True, ids=["js", "no-js"])
def test_an_amount_is_edited_in_a_field_and_the_change_is_shown(desk):
    desk.start(480)
    page = desk.page
    page.get_by_label("Your name").last.fill("Ana Peña")
    desk.unfold("Edit")
    page.get_by_label("amount").fill("300")
    page.keyboard.press("Enter")  # which must not press "Approve"
    desk.press("Check the edit")
    expect(page.locator(".changes td")).to_have_text(["amount", "480.0", "300"])
    desk.press("Approve with this edit")
    desk.work()
    page.reload()
    expect(page.locator(".outcome")).to_contain_text(re.compile(r"Edited by Ana Peña.*as it was made", re.S))
    assert desk.paid == [300]


def test_a_reason_under_reject_makes_approve_ask_first_and_outlives_the_tab(desk):
    desk.start(480)
    desk.unfold("Reject")
    desk.page.get_by_label("Why?").fill("A likely fraud.")
    desk.page.close()
    desk.page = desk.new_tab()
    desk.visit("/run?id=r")
    expect(desk.page.get_by_text("may repeat it to a customer").last).to_be_visible()
    desk.press("Approve")
    expect(desk.page.locator(".confirmation")).to_contain_text("A likely fraud.")
    assert len(desk.runs.pending()) == 1


def test_a_tab_that_is_out_of_date_is_told_who_came_first(desk):
    desk.start(300, 9000)
    desk.page.route(re.compile(r"/run\?"), lambda r: r.fallback() if r.request.post_data else r.abort())
    desk.colleague_approves()
    desk.work()
    expect(desk.page.get_by_text("This page is out of date")).to_be_visible()
    desk.press("Approve")
    expect(desk.page.get_by_role("alert")).to_contain_text(re.compile(r"Approved by Bea.*took effect"))
    assert (desk.paid, len(desk.runs.pending())) == ([300], 1)


def test_an_edit_leaves_direction_isolates_and_line_ends_as_they_were(desk):
    draft = "Dear \u2068שרה\u2069,\r\nit costs 5.\r\n"
    writer = Agent("Writer", model=ScriptedModel(draft))
    desk.open(Ensemble([Task("Write.", agent=writer, review=Review())], store=desk.runs.store))
    desk.unfold("Edit")
    box = desk.page.get_by_label("The text to go on with")
    box.fill(box.input_value().replace("Dear", "Hello"))
    desk.press("Check the edit")
    desk.press("Approve with this edit")
    assert desk.ensemble.resume("r").raw == draft.replace("Dear", "Hello")


def test_a_typed_result_is_settled_in_fields(desk):
    desk.start(300, timeouts=1, reviewer=lambda _: Decision.approve())
    desk.unfold("Yes, it did")
    desk.page.get_by_label("amount").fill("300")
    desk.press("Settle as done")
    expect(desk.page.get_by_role("alert")).to_contain_text("id is missing")
    desk.page.locator("[name='field:id']").fill("007")
    desk.press("Settle as done")
    expect(desk.page.locator("#calls")).to_contain_text("Settled as done by")
    assert desk.runs.get("r").effects[0].result == {"id": "007", "amount": 300}
