import asyncio
import itertools
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from support.pipelines import agent, fails, solo
from support.processes import die, wait_until

from dalsegno import Budget, Decision, Ensemble, Review, Runs, Task, ValidationError, tool
from dalsegno.testing import ScriptedModel


def doubling(broken=()):
    done = []

    @tool(idempotent=True)
    def double(n: int) -> int:
        done.append(n)
        if n in broken:
            raise ValueError("Not that one.")
        return 2 * n

    return solo(double), done


def items(*numbers):
    return [{"n": n} for n in numbers]


def test_outputs_come_in_order_failed_ones_too_and_a_second_map_does_only_the_rest():
    broken = {2}
    ensemble, done = doubling(broken)
    first = list(ensemble.map(items(1, 2, 3, 1)))
    assert [output.parsed for output in first] == [2, None, 6, 2]
    assert (first[1].exit_reason, len({output.run_id for output in first})) == ("error", 4)
    broken.clear()
    done.clear()
    assert [output.parsed for output in ensemble.map(items(9, 1, 1, 3, 2, 1))] == [18, 2, 2, 6, 4, 2]
    assert sorted(done) == [1, 2, 9]


def test_a_key_names_the_run():
    ensemble, _ = doubling()
    assert [output.run_id for output in ensemble.map(items(1, 2), key="n")] == ["pipeline-1", "pipeline-2"]
    (changed,) = ensemble.map(items(5), key=lambda item: 1)
    assert "other inputs" in changed.cause


def test_a_bad_item_fails_alone():
    ensemble, done = doubling()
    outputs = list(ensemble.map([{"n": 1}, {"m": 1}, "text", {"n": 1}, {"n": 2}], key="n"))
    assert [output.is_complete for output in outputs] == [True, False, False, False, True]
    assert "same key" in outputs[3].cause
    assert sorted(done) == [1, 2]
    fails(ValidationError, ensemble.map, {"n": 1})


def test_items_are_taken_as_they_are_needed_and_leaving_early_leaves_nothing_running():
    counter = itertools.count()
    with closing(doubling()[0].map(({"n": n} for n in counter), concurrency=2)) as outputs:
        assert [output.parsed for output in itertools.islice(outputs, 3)] == [0, 2, 4]
    assert next(counter) <= 3 + 4
    assert Runs().list(status="running") == []


def test_concurrency_is_bounded_and_used():
    async def scenario():
        three, working, most = asyncio.Barrier(3), set(), []

        async def work(n: int):
            working.add(n)
            most.append(len(working))
            await three.wait()
            working.remove(n)

        async def source():
            for item in items(*range(9)):
                yield item

        return [output.is_complete async for output in solo(work).amap(source(), concurrency=3)], max(most)

    assert asyncio.run(scenario()) == ([True] * 9, 3)


def test_one_budget_covers_what_a_map_newly_spends():
    model = ScriptedModel(respond=lambda request: "ok")
    ensemble = Ensemble([Task("{n}", agent=agent(model=model))])
    for spent in (3, 6, 7):
        outputs = list(ensemble.map(items(*range(7)), budget=Budget(max_model_calls=3)))
        assert sum(output.is_complete for output in outputs) == len(model.requests) == spent
        assert len(outputs) == 7


def test_the_items_are_read_in_the_callers_thread():
    with closing(sqlite3.connect(":memory:")) as db:
        rows = db.execute(f"SELECT * FROM (VALUES {', '.join(f'({n})' for n in range(9))})")
        outputs = doubling()[0].map(({"n": n} for (n,) in rows), concurrency=2)
        assert [output.parsed for output in outputs] == list(range(0, 18, 2))


@pytest.mark.parametrize("is_async", [False, True])
def test_when_the_items_raise_those_under_way_are_finished_first(is_async):
    ensemble, seen = doubling()[0], []
    source = ({"n": int(text)} for text in "12x3")

    async def consume():
        async for output in ensemble.amap(source):
            seen.append(output)

    fails(ValueError, lambda: asyncio.run(consume()) if is_async else seen.extend(ensemble.map(source)))
    assert [output.parsed for output in seen] == [2, 4]


def test_leaving_early_lets_side_effects_under_way_finish():
    started, paid = set(), []

    async def pay(n: int):
        started.add(n)
        while len(started) < 3:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.5 * n)
        paid.append(n)

    with closing(solo(pay).map(items(0, 1, 2))) as outputs:
        next(outputs)
    assert [output.is_complete for output in solo(pay).map(items(0, 1, 2))] == [True] * 3
    assert paid == [0, 1, 2]


def test_a_program_that_leaves_a_map_unfinished_still_exits():
    program = """if True:
        import sys
        from dalsegno import Ensemble, Task
        outputs = Ensemble([Task("a", handler=sys.getdefaultencoding)]).map([{}] * 50)
        print(next(outputs).raw)
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("utf-8\n", "")


def test_mapping_again_leaves_an_item_that_a_person_has_cancelled():
    paid = []
    refund = tool(lambda ctx: paid.append(1), name="refund", review=Review())
    ensemble = Ensemble([Task("Refund", handler=refund)])
    (waiting,) = ensemble.map([{"order": "A"}])
    ensemble.runs.decide(waiting.pending_reviews[0].id, Decision.approve())
    ensemble.runs.cancel(waiting.run_id)

    assert ([each.exit_reason for each in ensemble.map([{"order": "A"}])], paid) == (["user_exit_early"], [])
    assert (ensemble.resume(waiting.run_id).is_complete, paid) == (True, [1])


def reviewed(decision, then):
    """A pipeline whose draft gets that decision. A task beside it calls `then` with the run's id."""

    @tool(idempotent=True)
    def other(ctx):
        wait_until(lambda: "review_decided" in [event.type for event in Runs().events(ctx.run_id)])
        if decision.action == "reject":
            wait_until(lambda: Runs().get(ctx.run_id).missing.get("draft", "").startswith("a reviewer"))
        then(ctx.run_id)

    draft = Task("Draft", name="draft", handler=lambda: "text", review=Review())
    tasks = [draft, Task("Other", handler=other), Task("Send", handler=lambda: "sent", context=[draft])]
    return Ensemble(tasks, workflow="parallel", reviewer=lambda _: decision)


def is_resumed_by_mapping(ensemble):
    (output,) = ensemble.map([{"order": "A"}])
    return "run_resumed" in [event.type for event in ensemble.runs.events(output.run_id)]


@pytest.mark.parametrize("decision", [Decision.stop(), Decision.reject("No.")], ids=["stop", "rejection"])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_mapping_again_tells_a_cancel_from_a_reviewers_answer(is_cancelled, decision):
    ensemble = reviewed(decision, lambda run_id: is_cancelled and Runs().cancel(run_id))
    (first,) = ensemble.map([{"order": "A"}])

    assert (first.exit_reason, is_resumed_by_mapping(ensemble)) == ("user_exit_early", not is_cancelled)


def die_after_a_rejection(store):
    os.environ["DALSEGNO_STORE"] = store  # a fork has the variables of the first test that made one
    list(reviewed(Decision.reject("No."), lambda _: die()).map([{"order": "A"}]))


def test_mapping_again_leaves_an_item_that_was_cancelled_after_a_rejection_and_a_crash(fork):
    assert fork(die_after_a_rejection, os.environ["DALSEGNO_STORE"]).exit_code() == -signal.SIGKILL
    (run,) = Runs().list()
    Runs().cancel(run.run_id)

    assert not is_resumed_by_mapping(reviewed(Decision.reject("No."), lambda _: None))
