"""The calls of one reply."""

import asyncio
import threading

import pytest
from support.pipelines import agent, fails, solo

from dalsegno import (
    AgentExecutionError,
    Constraints,
    Context,
    Decision,
    Done,
    OutcomeUnknownError,
    Recovery,
    Review,
    Runs,
    tool,
)
from dalsegno.testing import call, http


def results(worker):
    return [message.text for message in worker.model.requests[-1].messages if message.role == "tool"]


def logged(log, name, **options):
    """A tool that notes its start and its end, and lets others run in between."""

    async def function(item: str = "") -> str:
        log.append(f"{name}{item}(")
        for _ in range(3):
            await asyncio.to_thread(Runs().list)
        log.append(f"){name}{item}")
        return "ok"

    return tool(function, name=name, **options)


def test_lookups_run_at_once_and_are_answered_in_the_order_of_the_calls():
    together, done = threading.Barrier(4, timeout=10), [threading.Event() for _ in range(5)]
    done[4].set()

    def look(n: int) -> str:
        together.wait()
        assert done[n + 1].wait(10)
        return f"result {n}"

    def finish(event):
        if event.type == "call_answered":
            done[int(event.data["call"].rpartition(".")[2]) - 1].set()

    calls = [call("look", n=n) for n in range(4)]
    worker = agent(calls, http(401), "ok", tools=[tool(look, idempotent=True)])
    pipeline = solo(worker, ensemble={"listeners": [finish]})
    fails(AgentExecutionError, pipeline.run, run_id="r")
    assert results(worker) == [f"result {n}" for n in range(4)]
    pipeline.resume("r")
    assert worker.model.requests[2].messages == worker.model.requests[1].messages


def test_a_side_effect_runs_alone_so_a_later_lookup_sees_it():
    log = []

    async def keyed(ctx: Context) -> str:
        return await logged(log, "keyed").function(ctx.idempotency_key[:0])

    tools = [logged(log, "look", idempotent=True), logged(log, "pay"), tool(keyed, idempotent=True)]
    calls = [
        call("look", item="1"),
        call("pay", item="1"),
        call("pay", item="2"),
        call("keyed"),
        call("look"),
    ]
    solo(agent(calls, "ok", tools=tools)).run()
    assert "".join(log) == "look1()look1pay1()pay1pay2()pay2keyed()keyedlook()look"


def manager_of(*delegates, then=("done",)):
    calls = [call(f"delegate_to_{each.role.lower()}", task="Go") for each in delegates]
    return agent(calls, *then, role="Manager", delegates=[*dict.fromkeys(delegates)])


def test_delegates_overlap_and_their_side_effects_do_not():
    log, together = [], asyncio.Barrier(2)

    def paying(item):
        async def step(request):
            await asyncio.wait_for(together.wait(), 10)
            return call("pay", item=item)

        return agent(step, f"paid {item}", role=item, tools=[logged(log, "pay")])

    manager = manager_of(paying("A"), paying("B"))
    solo(manager).run()
    assert "".join(log) in ("payA()payApayB()payB", "payB()payBpayA()payA")
    assert results(manager) == ["paid A", "paid B"]


def test_two_delegates_that_make_the_same_side_effect_make_it_once():
    log = []
    pay = logged(log, "pay")
    output = solo(manager_of(*(agent(call("pay"), "ok", role=role, tools=[pay]) for role in "AB"))).run()
    assert (log, output.degraded) == (["pay(", ")pay"], True)


def test_no_side_effect_starts_after_a_siblings_outcome_is_unknown():
    paid = []

    def pay(item: str) -> str:
        paid.append(item)
        raise TimeoutError

    delegates = [agent(call("pay", item=role), "ok", role=role, tools=[pay]) for role in "AB"]
    fails(OutcomeUnknownError, solo(manager_of(*delegates)).run)
    assert len(paid) == 1


def test_a_resume_settles_one_delegates_call_before_another_can_repeat_it():
    paid, findings, has_paid = [], [None, Done("receipt")], asyncio.Event()

    async def pay() -> str:
        paid.append(1)
        has_paid.set()
        raise TimeoutError

    async def second(request):
        await has_paid.wait()
        return call("pay")

    checked = tool(pay, verify=lambda: findings.pop(0))
    slow, quick = (
        agent(second, "ok", role="A", tools=[checked]),
        agent(call("pay"), "ok", role="B", tools=[checked]),
    )
    pipeline = solo(manager_of(slow, quick))
    fails(OutcomeUnknownError, pipeline.run, run_id="r")
    assert pipeline.resume("r").raw == "done"
    assert paid == [1]


def test_a_failing_delegate_keeps_what_its_sibling_had_under_way():
    has_failed = asyncio.Event()

    async def answer(request):
        await has_failed.wait()
        return "B's work"

    async def listen(event):
        if event.type == "attempt_failed":
            has_failed.set()

    manager = manager_of(agent(http(401), "A's work", role="A"), agent(answer, role="B"))
    pipeline = solo(manager, ensemble={"listeners": [listen]})
    fails(AgentExecutionError, pipeline.run, run_id="r")
    pipeline.resume("r")
    assert results(manager) == ["A's work", "B's work"]


def test_a_cap_counts_the_delegations_that_are_under_way():
    helper = agent("one", "two", role="A")
    manager = manager_of(helper, helper, helper)
    solo(manager, constraints=Constraints(max_calls={"A": 2})).run()
    assert [text[:7] for text in sorted(results(manager)[:2])] + [results(manager)[2][:7]] == [
        "one",
        "two",
        "Refused",
    ]


@pytest.mark.parametrize("order", [1, -1])
def test_delegates_park_together_and_go_on_in_any_order(order):
    log = []
    pay = logged(log, "pay", review=Review())
    pipeline = solo(manager_of(*(agent(call("pay", item=r), "ok", role=r, tools=[pay]) for r in "AB")))
    reviews = sorted(pipeline.run(run_id="r").pending_reviews, key=lambda each: each.arguments["item"])
    for review in reviews[::order]:
        Runs().decide(review.id, Decision.approve())
        output = pipeline.resume("r")
        assert log[-1] == f")pay{review.arguments['item']}"
    assert (output.raw, len(log)) == ("done", 4)


def test_a_timeout_stops_every_call():
    cancelled = []

    async def hang(n: int) -> str:
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(n)

    worker = agent([call("hang", n=1), call("hang", n=2)], tools=[tool(hang, idempotent=True)])
    assert fails(AgentExecutionError, solo(worker, timeout=0.5).run).failure.kind == "timeout"
    assert sorted(cancelled) == [1, 2]


def test_each_call_has_its_own_timeout_whichever_began_first():
    cancelled = []

    def hanging(name, timeout):
        async def hang() -> str:
            try:
                await asyncio.Event().wait()
            finally:
                cancelled.append(name)

        return tool(hang, name=name, idempotent=True, timeout=timeout, recovery=Recovery(attempts=1))

    @tool(idempotent=True, timeout=0.2)  # which passes unheeded
    async def quick() -> str:
        return "ok"

    tools = [hanging("long", 0.6), hanging("short", 0.01), quick, hanging("middle", 0.3)]
    solo(worker := agent([call(each.name) for each in tools], "done", tools=tools)).run()
    assert cancelled == ["short", "middle", "long"]
    assert results(worker)[2] == "ok"


def test_a_repeat_in_another_delegate_gets_the_result_as_it_was_reviewed():
    pay = logged([], "pay", review=Review(when="after", only_if=lambda _: False))
    delegates = [agent(call("pay"), lambda r: r.messages[-1].text, role=role, tools=[pay]) for role in "AB"]
    solo(manager := manager_of(*delegates)).run()
    assert all(text.endswith("ok") for text in results(manager))


def test_a_reviewer_is_asked_about_each_delegates_call():
    log = []
    pay = logged(log, "pay", review=Review())
    manager = manager_of(*(agent(call("pay", item=r), "ok", role=r, tools=[pay]) for r in "AB"))
    options = {"reviewer": lambda asked: Decision.approve() if asked.arguments["item"] == "B" else None}
    assert (len(solo(manager, ensemble=options).run().pending_reviews), log) == (1, ["payB(", ")payB"])
