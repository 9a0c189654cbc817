"""Each button does what it says, once."""

import html
import re

import pytest

from dalsegno import Failure, Review, Runs, TaskExecutionError, ask_human
from dalsegno.testing import call


def form(browser, action):
    """What the button for `action` would send from the page of run "r", or `None` if there is none."""
    for source in re.findall(r"<form.*?</form>", browser.get("/run?id=r").text, re.DOTALL):
        if f'name="action" value="{action}"' in source:
            hidden = re.findall(r'type="hidden" name="(\w+)" value="([^"]*)"', source)
            return {"action": action, **{name: html.unescape(value) for name, value in hidden}}
    return None


def press(browser, action, **typed):
    return browser.post("/run?id=r", data=form(browser, action) | typed)


@pytest.fixture
def sent():
    return []


@pytest.fixture
def unsure(play, sent):
    """A pipeline whose side effect times out the first two times."""

    def send() -> int:
        sent.append(1)
        if len(sent) <= 2:
            raise TimeoutError("No answer.")
        return 7

    return play(handler=send)


@pytest.mark.parametrize(
    ("action", "text", "raw"),
    [
        ("approve", "", "First."),
        ("edit", "One.\r\nTwo.", "One.\nTwo."),
        ("reject", "", None),
    ],
)
def test_a_decision_lets_the_run_go_on(browser, play, action, text, raw):
    ensemble = play("First.", review=Review())
    assert "Queued" in press(browser, action, text=text).text
    output = ensemble.resume("r")
    assert (output.is_complete, output.raw) == (True, raw)


def test_revise_has_the_agent_try_again(browser, play):
    ensemble = play("First.", "Second.", review=Review())
    press(browser, "revise", text="Shorter.")
    assert ensemble.resume("r").pending_reviews[0].output.raw == "Second."


@pytest.mark.parametrize("action", ["stop", "cancel"])
def test_a_run_is_stopped_and_then_asked_to_go_on(browser, play, action):
    play("First.", review=Review())
    assert form(browser, "resume") is None
    press(browser, action)
    assert Runs().get("r").exit_reason == "user_exit_early"
    press(browser, "resume")
    assert Runs().stats().by_need == {"worker": 1}


def test_an_escalation_is_dismissed_and_its_run_kept(browser, play, clock):
    play("First.", review=Review(timeout=60))
    assert form(browser, "dismiss") is None
    clock.advance(60)
    page = press(browser, "dismiss").text
    assert "dismissed by" in page
    assert "Absent reviewer" in page
    assert "Nothing needs you" in browser.get("/").text
    assert (form(browser, "dismiss"), Runs().get("r").exit_reason) == (None, "timeout")


def test_a_dismissal_from_an_old_page_does_not_cancel_a_run_that_went_on(browser, play):
    play(Failure("auth", "Bad key."))
    stale = form(browser, "dismiss")
    press(browser, "resume")
    for sent in stale, stale | {"seen": "999"}:
        assert browser.post("/run?id=r", data=sent).status_code == 409
    assert Runs().get("r").status == "waiting"


def test_a_question_is_answered_in_words(browser, play):
    def repeat(request):
        return request.messages[-1].text

    ensemble = play(call("ask_human", question="Which port?"), repeat, tools=[ask_human])
    press(browser, "edit", text="Brest")
    assert ensemble.resume("r").raw == "Brest"


def test_a_late_decision_is_refused_and_its_text_handed_back(browser, play, clock):
    play("First.", review=Review(timeout=60))
    late = form(browser, "edit") | {"text": "An hour's <work>."}
    clock.advance(60)
    response = browser.post("/run?id=r", data=late)
    assert response.status_code == 409
    assert "Nobody answered in time" in response.text
    assert "An hour&#39;s &lt;work&gt;." in response.text


@pytest.mark.parametrize("data", [{}, {"action": "explode"}, {"action": "edit"}, {"action": "retry"}])
def test_an_incomplete_form_changes_nothing(browser, play, data):
    play("First.", review=Review())
    before = Runs().events("r")
    assert browser.post("/run?id=r", data=data).status_code == 400
    assert Runs().events("r") == before


def test_only_what_can_be_done_is_offered(browser, play):
    play(Failure("auth", "Bad key."), "Done.").resume("r")
    assert [form(browser, action) for action in ("resume", "cancel", "approve", "done")] == [None] * 4


def test_a_call_settled_as_done_is_not_made_again(browser, unsure, sent):
    assert (form(browser, "resume"), form(browser, "dismiss")) == (None, None)
    press(browser, "done", text="41")
    assert (unsure.resume("r").parsed, sent) == (41, [1])


def test_a_result_of_the_wrong_type_is_refused_or_can_be_put_right(browser, unsure):
    assert "must be a whole number" in press(browser, "done", text="forty-one").text
    Runs().settle("r", done=True, result="forty-one")
    with pytest.raises(TaskExecutionError):
        unsure.resume("r")
    press(browser, "done", **{"field:value": "41"})
    assert unsure.resume("r").parsed == 41


def test_a_retry_sent_twice_does_not_settle_the_next_attempt(browser, unsure, sent):
    retry = form(browser, "retry")
    browser.post("/run?id=r", data=retry)
    with pytest.raises(TaskExecutionError):
        unsure.resume("r")
    assert browser.post("/run?id=r", data=retry).status_code == 409
    assert len(Runs().get("r").unsettled_calls) == 1
    press(browser, "retry")
    assert (unsure.resume("r").parsed, len(sent)) == (7, 3)
