"""The items that the command and the dashboard both draw."""

import pytest
from rich.console import Console
from support.pipelines import agent, raising, solo, step

from dalsegno import Context, Decision, Done, Ensemble, Failure, Review, Runs, tool
from dalsegno.cli.tree import run_tree
from dalsegno.journal.entries import Entry, read_entries
from dalsegno.redacted_runs import RedactedRun
from dalsegno.testing import call
from dalsegno.timeline.items import ItemReader

pytestmark = pytest.mark.usefixtures("clock")


def delegating(role, to):
    return agent(
        lambda request: call(request.tools[0].name, task="When?"), "1911.", role=role, delegates=[to]
    )


def test_the_tree_puts_each_delegates_steps_under_the_call_to_it():
    flaky, _ = raising(Failure("overloaded", "Busy."), idempotent=True)
    clerk = agent(call("flaky", query="dam"), "1911.", role="Clerk", tools=[flaky])
    run = solo(delegating("Chief", delegating("Archivist", clerk))).run({})
    screen = Console(width=200)
    with screen.capture() as drawn:
        screen.print(run_tree(RedactedRun.read(Runs(), run.run_id), verbose=True))
    lines = drawn.get().splitlines()
    said = [
        "work  done",
        "── delegate_to_archivist",
        "── delegate_to_clerk",
        "✓ flaky returned",
        "result: ok",
    ]
    depths = [next(line.index("──") for line in lines if words in line) for words in said]
    assert depths == [1, 5, 9, 13, 17]
    assert "✗ flaky: overloaded → retrying in 0." in drawn.get()


def test_a_listeners_events_make_items_without_their_content():
    heard, (flaky, _) = [], raising()
    worker = agent(Failure("overloaded", "Busy."), call("flaky"), "Done.", tools=[flaky])
    solo(worker, ensemble={"listeners": [heard.append]}).run({})
    items = map(ItemReader(is_workflow=False).read, map(Entry.from_public, heard))
    titles = [item.title.split()[-1] for item in items if item]
    assert titles == ["Analyst", "overloaded", "replied", "flaky", "returned", "replied"]


def told(run):
    return [(i.title, i.note) for task in RedactedRun.read(Runs(), run.run_id).tasks() for i in task.items]


def test_a_verified_call_and_a_repeated_one_are_told_as_such():
    paying, _ = raising(TimeoutError(), verify=lambda query: Done("Paid"))
    steps = told(solo(agent(call("flaky"), call("flaky"), "Done.", tools=[paying])).run({}))
    assert ("flaky: outcome_unknown", "it may have taken effect") in steps
    assert ("Verified that flaky took effect", "by its verify function") in steps
    assert ("flaky: asked for again, and not run; it got the recorded result", "") in steps
    assert [title for title, _ in steps].count("Calling flaky") == 1


def test_an_idempotent_tool_is_not_said_to_have_had_a_side_effect():
    @tool(idempotent=True)
    def look(ctx: Context) -> str:
        return "Seen."

    _, started, finished = told(solo(look).run({}))
    assert started == ("Calling look", "idempotent, and may have a side effect")
    assert finished[1].endswith("no side effect")


@pytest.mark.parametrize(("on_reject", "stops"), [("stop", True), ("continue", False)])
def test_a_rejection_says_whether_it_stops_later_tasks(on_reject, stops):
    tasks = [step("first", review=Review(on_reject=on_reject)), step("second")]
    steps = told(Ensemble(tasks, reviewer=lambda _: Decision.reject("No.")).run({}))
    assert (("The tasks that depend on this one do not run", "") in steps) is stops


def test_a_run_may_be_newer_than_the_events_that_were_read():
    run = Ensemble([step("first"), step("second", only_if=lambda ctx: False)]).run({})
    entries = read_entries(Runs().store, run.run_id)
    assert [task.status for task in RedactedRun(run, entries).tasks()] == ["done", "skipped"]
    assert [task.status for task in RedactedRun(run, entries[:1]).tasks()] == ["done", "no output"]
