"""`flow.run`, and rollback."""

import asyncio
import uuid

import pytest
from support.pipelines import fails, names, raising
from support.workflows import answer, asked, crash_once, crashed, echo, payments

from dalsegno import (
    Budget,
    BudgetExceededError,
    Ensemble,
    Failure,
    Flow,
    Review,
    RunMismatchError,
    Task,
    ToolExecutionError,
    ValidationError,
    tool,
    workflow,
)

KINDS = ["ensemble", "workflow"]


def child_of(kind, worker, pay, **options):
    """It asks about its input `what`, and pays for it."""

    async def body(flow: Flow, what: str) -> str:
        await flow.ask(worker, f"About {what}", name="note")
        return await flow.call(pay, what, key="pay")

    tasks = [Task("About {what}", name="note", agent=worker), Task("Pay", name="pay", handler=pay)]
    return (
        workflow(body, name="bill", **options)
        if kind == "workflow"
        else Ensemble(tasks, name="bill", **options)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_childs_usage_and_effects_count_in_its_parent(kind):
    worker, (pay, paid), crash, seen = echo(), payments(), crash_once(), []
    child = child_of(kind, worker, pay)

    @workflow
    async def parent(flow: Flow):
        seen.append(await asyncio.gather(*(flow.run(child, {"what": what}) for what in ("rent", "gas"))))
        crash()
        return [each.raw for each in seen[-1]]

    crashed(parent)
    output = parent.resume("r")

    assert (output.parsed, sorted(paid)) == (["receipt for rent", "receipt for gas"], ["gas", "rent"])
    assert (output.usage.model_calls, len(output.effects), len(parent.runs.list())) == (2, 2, 1)
    rent = seen[0][0]
    assert (rent.usage.model_calls, len(rent.effects), names(rent.completed_outputs)) == (
        1,
        1,
        ["note", "pay"],
    )
    assert seen[1] == seen[0]


@pytest.mark.parametrize("kind", KINDS)
def test_children_stay_within_their_parents_budget(kind):
    worker = echo()
    child = child_of(kind, worker, payments()[0])

    @workflow(budget=Budget(max_model_calls=8))
    async def parent(flow: Flow):
        await asyncio.gather(*(flow.run(child, {"what": str(n)}) for n in range(13)), return_exceptions=True)

    fails(BudgetExceededError, parent.run)

    assert len(asked(worker)) == 8


def test_a_childs_own_budget_holds_too():
    worker = echo()

    @workflow(budget=Budget(max_model_calls=2))
    async def child(flow: Flow):
        for prompt in "abc":
            await flow.ask(worker, prompt)

    fails(BudgetExceededError, workflow(lambda flow: flow.run(child), name="parent").run)

    assert asked(worker) == ["a", "b"]


@pytest.mark.parametrize("kind", KINDS)
def test_a_degraded_child_degrades_its_parent(kind):
    def cash(what: str, amount: int = 1) -> str:
        return "paid in cash"

    @tool(fallback=cash)
    def pay(what: str, amount: int = 1) -> str:
        raise Failure("unavailable", "No card.")

    child = child_of(kind, echo(), pay)

    @workflow
    async def parent(flow: Flow):
        return (await flow.run(child, {"what": "rent"})).degraded

    output = parent.run()

    assert (output.parsed, output.degraded) == (True, True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_childs_review_parks_its_parent(kind):
    worker, (pay, paid) = echo(), payments(review=Review())
    child = child_of(kind, worker, pay)
    parent = workflow(lambda flow: flow.run(child, {"what": "rent"}).raw, name="parent")

    assert [each.task_name for each in parent.run(run_id="r").pending_reviews] == ["bill/pay"]
    assert (answer(parent).raw, paid, asked(worker)) == ("receipt for rent", ["rent"], ["About rent"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_childs_failure_is_raised_in_its_parent_and_a_resume_goes_on_inside_it(kind):
    worker, errors = echo(), [Failure("bad_request", "No.")]

    def pay(what: str) -> str:
        if errors:
            raise errors.pop()
        return "paid"

    child = child_of(kind, worker, pay)
    parent = workflow(lambda flow: flow.run(child, {"what": "rent"}).raw, name="parent")

    assert fails(ToolExecutionError, parent.run, run_id="r").task_name == "bill/pay"
    output = parent.resume("r")
    assert (output.raw, output.degraded, asked(worker)) == ("paid", False, ["About rent"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_child_with_other_inputs_does_not_pay_again(kind):
    (pay, paid), crash = payments(), crash_once()
    child = child_of(kind, echo(), pay)

    @workflow
    async def parent(flow: Flow):
        await flow.run(child, {"what": str(uuid.uuid4())})
        crash()

    crashed(parent)
    fails(RunMismatchError, parent.resume, "r")

    assert len(paid) == 1


def test_a_workflow_may_run_itself():
    @workflow
    async def factorial(flow: Flow, n: int) -> int:
        return n * (await flow.run(factorial, {"n": n - 1})).parsed if n else 1

    assert factorial.run({"n": 5}).parsed == 120


def refundable():
    refunds = []

    def refund(result: str):
        refunds.append(result.removeprefix("receipt for "))

    return *payments(undo=refund), refunds


@pytest.mark.parametrize("kind", KINDS)
def test_a_rollback_undoes_each_effect_newest_first_and_starts_nothing(kind):
    (pay, paid, refunds), worker, (flaky, calls) = (
        refundable(),
        echo(),
        raising(Failure("bad_request", "No.")),
    )
    child = child_of(kind, worker, pay)

    @workflow
    async def parent(flow: Flow):
        await pay("rent")
        await flow.run(child, {"what": "gas"})
        await pay("water")
        await flow.call(flaky)
        await pay("never")

    fails(ToolExecutionError, parent.run, run_id="r")
    rollback = parent.rollback("r")

    assert (refunds, rollback.failures) == (["water", "gas", "rent"], [])
    assert (paid, len(calls), len(asked(worker))) == (["rent", "gas", "water"], 1, 1)
    parent.rollback("r")
    assert len(refunds) == 3
    assert "rolled back" in str(fails(RunMismatchError, parent.resume, "r"))


def test_an_effect_that_a_rollback_does_not_reach_is_a_failure():
    pay, paid, refunds = refundable()

    @workflow
    async def careless():
        await pay("rent")
        await pay(str(uuid.uuid4()))

    careless.run(run_id="r")
    rollback = careless.rollback("r")

    assert (len(paid), refunds, len(rollback.failures)) == (2, ["rent"], 1)
    assert "pay#2" in str(rollback.failures[0])


def test_a_workflow_that_runs_itself_without_end_is_stopped():
    @workflow
    async def deeper(flow: Flow):
        await flow.run(deeper)

    assert "50 deep" in str(fails(ValidationError, deeper.run))
