"""What a person is shown and told when they decide, on the page and in the command."""

import html
import json
import random
import re
from contextlib import suppress
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field
from support.processes import wait_until
from support.refunds import Receipt, refunds

from dalsegno import Decision, Failure, Review, Runs, TaskExecutionError, tool
from dalsegno.cli import build_app
from dalsegno.formatting import plain
from dalsegno.runtime.threads import spawn
from dalsegno.testing import call
from dalsegno.timeline.edits import unescaped
from dalsegno.workers import Worker


def text_of(response):
    return " ".join(html.unescape(re.sub(r"<[^>]+>", " ", response.text)).split())


def review_id():
    return Runs().pending()[0].id.rpartition(":")[2]


def send(browser, action, review=None, **typed):
    fields = {name.replace("field_", "field:"): text for name, text in typed.items()}
    return browser.post("/run?id=r", data={"action": action, "review": review or review_id(), **fields})


@pytest.fixture
def command(capfd):
    def command(*words):
        code = build_app(words[0])(list(words), standalone_mode=False)
        return code or 0, " ".join("".join(capfd.readouterr()).split())

    return command


@pytest.fixture
def paid():
    return []


@pytest.fixture
def start(clock, paid):
    def start(*amounts, **options):
        ensemble = refunds(paid, *amounts, **options)
        with suppress(TaskExecutionError):
            ensemble.run({"customer": "Ada Okoro"}, run_id="r")
        return ensemble

    return start


def test_the_command_sent_twice_does_not_approve_the_next_refund(start, command, paid):
    ensemble = start(300, 9000)
    assert command("review", "r", "--approve", "--by", "Bea")[0] == 0
    ensemble.resume("r")
    code, said = command("review", "r", "--approve")
    assert (code, "Approved by Bea" in said, "Refund 9000.0" in said) == (2, True, True)
    assert command("review", "r", "--approve", "--request", review_id())[0] == 0
    ensemble.resume("r")
    assert paid == [300, 9000]
    assert "refund took effect" in command("review", "r", "--approve")[1]


@pytest.mark.parametrize("by_worker", [False, True])
def test_one_person_may_answer_in_turn_unless_a_worker_has_moved_the_run_on(start, command, by_worker):
    ensemble = start(300, 9000)
    assert command("review", "r", "--approve")[0] == 0
    if by_worker:
        worker = Worker(ensemble)
        serving = spawn(worker.run)  # on the test's clock
        wait_until(lambda: Runs().get("r").pending_reviews)
        worker.stop()
        serving.result()
    else:
        ensemble.resume("r")
    assert command("review", "r", "--approve")[0] == (2 if by_worker else 0)


def test_the_command_shows_what_led_to_a_review(start, command):
    start(480)
    code, said = command("review", "r")
    assert (code, len(Runs().pending())) == (0, 1)
    assert all(text in said for text in ("Settle the complaint", "Ada Okoro", "cracked", "--request"))


def test_settle_sent_twice_does_not_retry_the_next_attempt(start, command, paid):
    ensemble = start(300, timeouts=2, reviewer=lambda _: Decision.approve())
    call_id = Runs().get("r").unsettled_calls[0].id
    assert command("settle", "r", "--retry", "--by", "Bea")[0] == 0
    assert "Settled as not done by Bea" in command("settle", "r", "--done", "--call", call_id)[1]
    with pytest.raises(TaskExecutionError):
        ensemble.resume("r")
    for named in [], ["--call", call_id], ["--call", call_id, "--attempt", "1"]:
        code, said = command("settle", "r", "--retry", *named)
        assert (code, f"--call {call_id} --attempt 2" in said) == (2, True)
    assert command("settle", "r", "--retry", "--call", call_id, "--attempt", "2")[0] == 0


def test_an_edit_is_recorded_with_its_change_and_the_call_as_made(start, command, browser, paid):
    ensemble = start(480)
    assert "amount: 480.0 → 300" in command("review", "r", "--set", "amount=300", "--by", "Ana")[1]
    ensemble.resume("r")
    assert paid == [300]
    for shown in command("show", "r", "--verbose")[1], text_of(browser.get("/run?id=r")):
        assert "Edited by Ana" in shown
        assert "Changed amount from 480.0 to 300" in shown
        assert '"amount": 480' not in shown


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--set", "amount=-50"], "amount must be a number (more than 0)."),
        (["--set", "amount=lots"], "amount must be a number"),
        (["--set", "amount=NaN"], "amount must be a number"),
        (["--set", "amount="], "amount is missing."),
        (["--set", "amount=1", "--set", "amount=2"], "--set got two values for 'amount'."),
        (["--set", "sum=1"], "Choose from: order, amount, note."),
        (["--edit", '{"order": "A", "amount": 1'], "not valid JSON: look at line 1"),
        (["--edit", '{"order": "A", "amount": 1, "to": 2}'], "There is no field to."),
        (["--edit", "300"], 'It must be {"order": text, "amount": a number'),
    ],
)
def test_an_edit_that_does_not_fit_is_never_recorded(start, command, words, problem):
    start(480)
    before = Runs().events("r")
    code, said = command("review", "r", *words)
    assert (code, problem in said, Runs().events("r")) == (2, True, before)


def test_a_form_that_does_not_fit_comes_back_as_it_was_typed(start, browser):
    start(480)
    response = send(browser, "edit", field_amount="-50", field_note="\u2068x", reject="Hmm.")
    assert response.status_code == 400
    assert all(kept in response.text for kept in ('value="-50"', 'value="&#8296;x"', "Hmm.</textarea>"))


def test_an_edit_that_the_run_refuses_is_marked_and_offered_again(play, browser):
    def even(number):
        assert number % 2 == 0, "give an even number"
        return number

    @tool(review=Review())
    def order(count: Annotated[int, AfterValidator(even)], password: str = "open-sesame") -> str:
        """Order some."""
        return "Ordered."

    ensemble = play(call("order", count=2), "Done.", tools=[order])
    assert "open-sesame" not in json.dumps(Runs().pending()[0].to_dict())
    send(browser, "edit", field_count="37", confirmed="")
    ensemble.resume("r")
    page = browser.get("/run?id=r")
    assert all(text in page.text for text in ("edit refused", "give an even number", 'value="37"'))
    assert "open-sesame" not in page.text
    send(browser, "edit", field_count="38", field_password="[redacted]", confirmed="")
    assert json.loads(Runs().events("r")[-1].data["text"]) == {"count": 38, "password": "open-sesame"}


def test_a_typed_output_has_fields_also_inside_a_code_fence(play, browser):
    class Report(BaseModel):
        title: str
        receipt: Receipt
        tags: list[str] = Field(default_factory=list)

    draft = {"title": "\u2068A\u2069\r\n", "receipt": {"id": "7", "amount": 5}, "tags": ["x"]}
    ensemble = play(f"```json\n{json.dumps(draft)}\n```", review=Review(), output_type=Report)
    names = re.findall(r'name="field:([\w.]+)"', browser.get("/run?id=r").text)
    assert names == ["title", "receipt.id", "receipt.amount", "receipt.bank", "tags"]
    send(browser, "edit", confirmed="", field_title=plain(draft["title"]), **{"field_receipt.id": "8"})
    assert ensemble.resume("r").parsed == Report(**draft | {"receipt": {"id": "8", "amount": 5}})


@pytest.mark.parametrize("typed", [{"reject": "No."}, {"revise": "No."}, {"field_amount": "1"}])
def test_approve_asks_first_if_something_else_was_typed(start, browser, typed):
    start(480)
    assert "it will be dropped" in send(browser, "approve", **typed).text
    assert "data-typed" in send(browser, "approve", back="", **typed).text
    assert len(Runs().pending()) == 1
    send(browser, "approve", confirmed="", **typed)
    assert Runs().pending() == []


def test_a_form_sent_twice_is_told_what_happened(start, browser, paid):
    ensemble, first = start(300, 9000), review_id()
    send(browser, "approve", by="Bea")
    ensemble.resume("r")
    said = text_of(send(browser, "approve", first))
    assert re.search(r"had already closed. Approved by Bea at .*? refund took effect", said)
    send(browser, "reject")  # under the name that the browser remembers
    assert (paid, Runs().events("r")[-1].data["by"]) == ([300], "Bea")


def test_a_late_settlement_is_told_who_came_first(start, browser):
    start(300, timeouts=1, reviewer=lambda _: Decision.approve())
    form = {"call": Runs().get("r").unsettled_calls[0].id, "seen": Runs().events("r")[-1].seq}
    assert (
        "it will be dropped" in browser.post("/run?id=r", data=form | {"action": "retry", "text": "x"}).text
    )
    Runs().settle("r", done=True, by="Bea")
    response = browser.post("/run?id=r", data=form | {"action": "retry"})
    assert response.status_code == 409
    assert re.search(r"Settled as done by Bea at .*? The call took effect", text_of(response))


def test_a_late_cancel_says_what_the_run_did(start, browser):
    start(300, reviewer=lambda _: Decision.approve())
    said = text_of(browser.post("/run?id=r", data={"action": "cancel"}))
    assert "had ended before your cancel came. It completed. Its side effects: refund" in said


def test_a_late_cancel_does_not_dismiss_an_escalation(play, browser):
    play(Failure("auth", "Bad key."))
    assert browser.post("/run?id=r", data={"action": "cancel", "seen": "1"}).status_code == 409
    assert Runs().get("r").needs_human_review


def test_a_cancel_that_the_run_outruns_is_shown(play, browser):
    def pay() -> str:
        Runs().cancel("r", by="Bea")
        return "Paid."

    play(handler=pay)
    assert Runs().get("r").is_complete
    assert "The cancel came too late Bea asked to cancel" in text_of(browser.get("/run?id=r"))


def test_what_an_edit_does_not_touch_is_unchanged():
    chance = random.Random(16)
    pieces = ["a", " ", "\n", "\r\n", "\u2068", "\u2069", "\\u2068", "\x1b", "\u202e", "\\", "שרה"]
    for _ in range(500):
        left, right = ("".join(chance.choices(pieces, k=chance.randrange(8))) for _ in range(2))
        original = f"{left}OLD{right}"
        assert unescaped(plain(original).replace("OLD", "NEW"), original) == f"{left}NEW{right}"


def test_a_typed_result_is_settled_by_its_fields(start, command):
    ensemble = start(300, 200, timeouts=2, reviewer=lambda _: Decision.approve())
    assert "id is missing" in command("settle", "r", "--done", "--set", "amount=300")[1]
    assert command("settle", "r", "--done", "--set", "amount=300", "--set", "id=007")[0] == 0
    with pytest.raises(TaskExecutionError):
        ensemble.resume("r")
    run = Runs().get("r")
    assert run.effects[0].result == {"id": "007", "amount": 300}
    assert list(run.unsettled_calls[0].result_schema["properties"]) == ["id", "amount", "bank"]
    intents = [event.data for event in Runs().events("r") if event.type == "call_started"]
    assert [bool(intent["result_schema"]) for intent in intents] == [True, False]


def test_the_side_effects_inside_a_call_are_named_where_it_is_settled(browser, command, play):
    def order():
        tool(lambda amount: "paid", name="pay")(30)
        raise TimeoutError

    play(handler=order)
    card = browser.get("/run?id=r").text.partition("Did order take effect?")[2]

    assert "Calls inside it that took effect: pay(amount=30)." in card
    assert "First undo what took effect" in card
    shown = command("show", "r")[1]
    assert "pay(amount=30)" in shown
    assert "--retry # once its effects are undone" in " ".join(shown.split())
