"""What the pages say, and what they keep to themselves."""

import html
import re
import sqlite3
from contextlib import closing

import pytest

from dalsegno import Agent, Budget, Context, Decision, Ensemble, Failure, Review, Runs, Task, tool
from dalsegno.testing import ScriptedModel, call, truncated

MARKUP = "<script>alert(1)</script>"


@tool(idempotent=True)
def look(word: str) -> str:
    return f"Found {word}."


def no_secrets(output):
    return "It gives something away." if "swordfish" in output.raw else None


def words(response):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", response.text)).split())


def links(response, pattern):
    return [html.unescape(link) for link in re.findall(rf'href="({pattern}[^"]*)"', response.text)]


@pytest.mark.parametrize(
    ("path", "says"), [("/", "No runs yet"), ("/runs", "No runs yet"), ("/reviews", "No review is waiting")]
)
def test_an_empty_store_says_so(browser, path, says):
    assert says in words(browser.get(path))


@pytest.mark.parametrize(
    ("steps", "options", "diagnosis"),
    [
        ([Failure("auth", "Bad key.")], {}, "Configuration"),
        ([Failure("overloaded", "Busy.")] * 6, {}, "Outage"),
        ([call("look", word="x")] * 5, {"tools": [look]}, "Looping agent"),
        (["Draft."], {"review": Review(timeout=60)}, "Absent reviewer"),
        (["Draft."], {"review": Review(timeout=60, on_timeout="fail")}, "Absent reviewer"),
        ([RuntimeError("Oops.")], {}, "Bug"),
    ],
)
def test_the_front_page_names_what_is_the_matter(browser, play, clock, steps, options, diagnosis):
    play(*steps, **options)
    clock.advance(60)
    assert "1 run needs you 0 Outcome unknown 0 Waiting for review 1 Escalated" in words(browser.get("/"))
    assert f"{diagnosis.lower()} r " in words(browser.get("/"))
    assert f"{diagnosis}: r" in words(browser.get("/run?id=r"))


@pytest.mark.parametrize(
    ("fault", "why"),
    [("auth", "met a bad key or a spent quota"), ("timeout", "and may have taken effect")],
)
def test_a_completed_run_says_why_it_needs_a_person(browser, play, fault, why):
    def charge(ctx: Context) -> str:
        raise Failure(fault, f"Not {ctx.idempotency_key}.")

    play(call("charge"), "Sorry.", tools=[tool(charge, idempotent=True)])
    for page in words(browser.get("/")), words(browser.get("/run?id=r")):
        assert (why in page, "Nobody answered" in page) == (True, False)


def test_endings_by_design_need_nobody(browser, play):
    play("Draft.", review=Review(), run_id="stopped")
    Runs().cancel("stopped")
    play(call("look", word="x"), tools=[look], budget=Budget(max_model_calls=1), run_id="spent")
    assert "Nothing needs you" in words(browser.get("/"))
    assert "Deliberate stop" in words(browser.get("/run?id=stopped"))
    assert "Over budget" in words(browser.get("/run?id=spent"))


@pytest.mark.parametrize("window", ["1h", "24h", "72h", "30d"])
def test_the_chart_counts_degraded_runs_among_the_others(browser, play, window):
    play("Done.", run_id="plain")
    play(Failure("quota", "Spent."), spare=["Done."])
    page = words(browser.get("/", params={"last": window}))
    assert "0 error 0 timed out 0 stopped 2 completed 0 unfinished 1 of them degraded" in page
    assert "quota model main first just now , last just now 0 1" in page


def test_a_review_shows_its_time_left(browser, play, clock):
    play("Draft.", review=Review("Is it kind?", timeout=3600))
    clock.advance(1200)
    for path in "/", "/reviews":
        assert "40 min left r Review: Is it kind?" in words(browser.get(path))


def test_the_timeline_tells_of_attempts_waits_and_fallbacks(browser, play):
    slow, spent = Failure("rate_limit", "Slow down.", retry_after=30), Failure("quota", "Spent.")
    play(call("look", word="tide"), slow, spent, spare=["High at six."], tools=[look])
    story = (
        r"\$0.0020 .* main asked for look .* Found tide\. .* rate_limit retrying in 3\d s Request "
        r"Slow down\. .* quota falling back .* spare answered fallback .* Output High at six\."
    )
    assert re.search(story, words(browser.get("/run?id=r")))


def test_a_delegates_steps_are_marked_as_its_own(browser):
    helper = Agent("Archivist", model=ScriptedModel("In 1911.", name="small"))
    asks = ScriptedModel(lambda request: call(request.tools[0].name, task="When?"), "1911.")
    chief = Agent("Chief", model=asks, delegates=[helper])
    Ensemble(tasks=[Task("Date it.", agent=chief)]).run({}, run_id="r")
    assert re.search(r"archivist small answered", words(browser.get("/run?id=r")))


def test_a_long_task_shows_its_latest_events(browser):
    model = ScriptedModel(*(call("look", word=f"w{n}") for n in range(105)), "Done.")
    Ensemble(tasks=[Task("Go.", agent=Agent("A", model=model, tools=[look], max_iterations=200))]).run(
        {}, run_id="r"
    )
    page = words(browser.get("/run?id=r"))
    assert "9 earlier events" in page
    assert "Found w104." in page


@pytest.mark.parametrize(
    ("steps", "options"),
    [
        (["It is swordfish."] * 3, {}),
        (["It is swordfish.", "I can't say."], {"review": Review()}),
        ([truncated("It is swordfish")], {"output_guardrails": []}),  # with one, it is not even stored
        ([], {"handler": lambda: "It is swordfish."}),
        ([], {"inputs": {"word": "swordfish"}, "input_guardrails": [lambda ctx: "No."]}),
    ],
)
def test_blocked_text_is_on_no_page(browser, play, steps, options):
    play(*steps, **{"output_guardrails": [no_secrets]} | options)
    assert "swordfish" in str(Runs().events("r"))
    for path in "/", "/runs", "/reviews", "/run?id=r", "/metrics":
        assert "swordfish" not in browser.get(path).raise_for_status().text


def test_a_runs_page_lists_its_side_effects_and_marks_the_undone(browser, play):
    def pay(amount: int) -> str:
        return "Paid."

    tools = [look, tool(pay, undo=lambda amount: None)]
    ensemble = play(call("look", word="x"), call("pay", amount=5), Failure("auth", "No."), tools=tools)
    assert 'Side effects pay in task write {"amount": 5} Timeline' in words(browser.get("/run?id=r"))
    ensemble.rollback("r")
    assert "Side effects pay in task write undone" in words(browser.get("/run?id=r"))


def test_a_blocked_edit_is_not_shown_to_the_next_reviewer(browser, play):
    ensemble = play("Draft.", output_guardrails=[no_secrets], review=Review())
    Runs().decide(Runs().pending()[0].id, Decision.edit("It is swordfish."))
    ensemble.resume("r")
    page = words(browser.get("/run?id=r"))
    assert "The last edit was refused" in page
    assert "swordfish" not in page


def test_stored_text_is_only_ever_text(browser, play):
    nasty = f'"></textarea>{MARKUP}'
    steps = call("look", word=nasty), Failure("overloaded", nasty, source=nasty), f"{nasty}\u202e\x1b"
    play(*steps, run_id=nasty, tools=[look], inputs={"x": nasty}, labels={nasty: nasty}, review=Review("{x}"))
    [own] = {*links(browser.get("/"), r"/run\?")}
    for path in "/", "/runs", "/reviews", own:
        page = browser.get(path).raise_for_status()
        assert MARKUP not in page.text
        assert nasty in words(page)
    assert r"\u202e\x1b" in browser.get(own).text


@pytest.mark.parametrize("run_id", ["..", "a/b?c=d&e#f", "50% ü:1"])
def test_any_id_has_a_page(browser, play, run_id):
    play("Done.", run_id=run_id)
    [own] = links(browser.get("/runs"), r"/run\?")
    assert f"Completed: {run_id}" in words(browser.get(own))


def test_paging_keeps_the_filters(browser, play):
    for n in range(53):
        play(handler=lambda: 1, run_id=f"r{n}", labels={"team": "red" if n else "blue"})
    first = browser.get("/runs?state=completed&pipeline=notes&label=team%3Dred")
    [older] = links(first, r"/runs\?[^\"]*before")
    assert len(links(first, r"/run\?")) == 50
    assert links(browser.get(older), r"/run\?") == ["/run?id=r2", "/run?id=r1"]


def test_a_run_is_found_by_a_part_of_its_id(browser, play):
    play("Done.", run_id="ticket-7")
    assert links(browser.get("/runs?search=+KET-"), r"/run\?") == ["/run?id=ticket-7"]
    assert "A run has exactly this id: ticket-7" in words(browser.get("/runs?search=ticket-7"))


@pytest.mark.parametrize(
    ("path", "status", "says"),
    [
        ("/run?id=missing", 404, "There is no run"),
        ("/run", 400, "blank"),
        ("/?last=ever", 400, "Give one of: 1h"),
        ("/runs?state=happy", 400, "Give one of: completed"),
        ("/runs?label=team", 400, "key=value"),
        ("/runs?before=%00", 400, "printable"),
        ("/runs?since=soon", 400, "as in 30d"),
        ("/runs?kind=luck", 400, "one of: rate_limit"),
        ("/runs/delete", 400, "Give one of: resume"),
        ("/nowhere", 404, "Not Found"),
    ],
)
def test_a_bad_address_is_explained(browser, path, status, says):
    response = browser.get(path)
    assert response.status_code == status
    assert says in words(response)


def test_a_damaged_run_spoils_only_its_own_page(browser, play):
    play(Failure("auth", "Bad key."))
    with closing(sqlite3.connect(Runs().store.location)) as db, db:
        db.execute("UPDATE events SET data = '{' WHERE seq = 2")
    assert browser.get("/").status_code == 200
    assert "damaged" in words(browser.get("/run?id=r"))
