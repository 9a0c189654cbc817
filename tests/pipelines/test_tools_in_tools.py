"""A tool keeps its review, its undo and its protection from retries when other code calls it."""

from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial, wraps

import pytest
from support.pipelines import agent, fails, raising, solo
from support.workflows import Crash

from dalsegno import (
    Decision,
    Failure,
    GuardrailExecutionError,
    OutcomeUnknownError,
    Review,
    Runs,
    ToolExecutionError,
    ValidationError,
    WorkflowError,
    tool,
    workflow,
)
from dalsegno.testing import call

pytestmark = pytest.mark.usefixtures("clock")


def logged(function):
    @wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **kwargs)

    return wrapper


def refunding(paid):
    @tool(review=Review("Refund {order}?"), undo=lambda result: paid.remove(result))
    def refund(order: str, user: str = "ann") -> str:
        paid.append(order)
        return order

    return refund


def approve(output):
    (request,) = output.pending_reviews
    Runs().decide(request.id, Decision.approve())


WRAPS = pytest.mark.parametrize(
    "wrap", [lambda t: partial(t, user="bob"), logged, lambda t: partial(logged(t))]
)


def asking(worker, in_workflow):
    clerk = agent(call("refund", order="A"), "Done.", tools=[worker])
    return workflow(lambda flow: flow.ask(clerk, "Refund"), name="w") if in_workflow else solo(clerk)


@WRAPS
@pytest.mark.parametrize("in_workflow", [False, True])
def test_a_wrapper_that_would_hide_a_review_is_refused_before_anything_runs(wrap, in_workflow):
    paid = []
    with pytest.raises((ValidationError, WorkflowError), match="hides the review of refund"):
        asking(wrap(refunding(paid)), in_workflow).run()
    assert "hides the review" in str(fails(ValidationError, solo, wrap(refunding(paid))))
    assert paid == []


@WRAPS
@pytest.mark.parametrize("in_workflow", [False, True])
def test_a_wrapper_with_a_review_of_its_own_keeps_the_undo(wrap, in_workflow):
    paid = []
    pipeline = asking(tool(wrap(refunding(paid)), review=Review()), in_workflow)

    approve(pipeline.run(run_id="r"))
    assert paid == []
    assert (pipeline.resume("r").raw, paid) == ("Done.", ["A"])
    assert (pipeline.rollback("r").undone, paid) == (["refund"], [])


@pytest.mark.parametrize("reviewed", ["tool", "task"])
def test_a_reviewed_tool_is_called_inside_another_only_if_that_has_a_review(reviewed):
    paid = []
    refund = refunding(paid)

    def cancel() -> str:
        return refund("A")

    assert "Have a person approve each call of cancel" in str(fails(OutcomeUnknownError, solo(cancel).run))
    ensemble = solo(tool(cancel, review=Review())) if reviewed == "tool" else solo(cancel, review=Review())
    approve(ensemble.run(run_id="r"))
    assert paid == []
    assert (ensemble.resume("r").raw, paid) == ("A", ["A"])


@pytest.mark.parametrize("review", [Review(when="after"), Review(only_if=lambda request: False)])
def test_a_review_that_has_asked_nobody_yet_does_not_cover_it(review):
    paid = []
    refund = refunding(paid)
    fails(OutcomeUnknownError, solo(lambda: refund("A"), review=review).run)
    assert paid == []


def test_nor_does_a_later_review_cover_a_wrapped_tool_or_fallback():
    refund, after = refunding([]), Review(when="after")
    assert "hides the review" in str(
        fails(ValidationError, asking, tool(logged(refund), review=after), False)
    )
    first = tool(lambda order: order, name="refund", review=after, fallback=partial(refund, user="bob"))
    assert "its fallback has a review" in str(fails(ValidationError, asking, first, False))


def test_an_undo_may_call_a_reviewed_tool():
    paid = []
    refund = refunding(paid)
    ensemble = solo(tool(lambda: "A", name="charge", undo=lambda order: refund(order)))
    assert (ensemble.rollback(ensemble.run().run_id).undone, paid) == (["charge"], ["A"])


def calling(inner, fault, way):
    """An idempotent tool that calls `inner`, and then raises `fault` the first time."""
    faults = [fault] if fault else []

    def order() -> str:
        inner()
        return finish()

    async def order_on_loop() -> str:
        inner()
        return finish()

    async def order_awaiting() -> str:
        async def send() -> str:
            return inner.function()

        await tool(send, name=inner.name)()
        return finish()

    def finish():
        if faults:
            raise faults.pop()
        return "ordered"

    function = {"thread": order, "loop": order_on_loop, "await": order_awaiting}[way]
    return solo(tool(function, name="order", idempotent=True))


WAYS = pytest.mark.parametrize("way", ["thread", "loop", "await"])


@WAYS
@pytest.mark.parametrize("fault", [ConnectionResetError(), Crash()], ids=["failure", "crash"])
def test_an_idempotent_tool_is_not_repeated_after_it_has_called_a_side_effect(fault, way):
    email, sent = raising()
    ensemble = calling(email, fault, way)
    with pytest.raises((OutcomeUnknownError, Crash)):
        ensemble.run(run_id="r")
    fails(OutcomeUnknownError, ensemble.resume, "r")
    assert len(sent) == 1


@WAYS
def test_it_then_counts_as_a_side_effect(way):
    output = calling(raising()[0], None, way).run()
    assert [effect.tool_name for effect in output.effects] == ["order"]


@WAYS
def test_it_is_retried_if_the_inner_tool_has_refused(way):
    email, sent = raising(Failure("rate_limit", "Wait."))
    assert (calling(email, None, way).run().raw, len(sent)) == ("ordered", 2)
    email, _ = raising(Failure("bad_request", "No."))
    assert not fails(ToolExecutionError, calling(email, None, way).run).output.unsettled_calls


@pytest.mark.parametrize("in_workflow", [False, True])
def test_a_wrapped_side_effect_is_not_retried_as_an_idempotent_tools_fallback(in_workflow):
    send, sent = raising(ConnectionResetError())
    look, _ = raising(Failure("quota", "Spent."), idempotent=True, fallback=partial(send))
    pipeline = workflow(lambda flow: flow.call(look), name="w") if in_workflow else solo(look)
    fails(WorkflowError if in_workflow else OutcomeUnknownError, pipeline.run)
    assert len(sent) == (0 if in_workflow else 1)


def test_a_thread_that_holds_up_the_loop_does_not_wait_for_an_intent_for_ever():
    email, sent = raising()

    async def order() -> None:
        with ThreadPoolExecutor() as pool:
            pool.submit(copy_context().run, email).result()

    assert (len(solo(tool(order, idempotent=True)).run().effects), len(sent)) == (1, 1)


def test_a_guardrail_is_not_retried_after_it_has_called_a_side_effect():
    alert, alerts = raising()

    def check(output):
        alert()
        raise ConnectionResetError

    error = fails(GuardrailExecutionError, solo(agent("Hello."), output_guardrails=[check]).run)
    assert ("It had called flaky" in str(error), len(alerts)) == (True, 1)


def test_a_resume_does_not_blame_a_fallbacks_own_failure_on_its_task():
    ticket, _ = raising(TimeoutError())
    ensemble = solo(agent(Failure("quota", "Spent.")), fallback=ticket)
    assert "quota" in str(fails(OutcomeUnknownError, ensemble.run, run_id="r"))
    assert "failed too" not in str(fails(OutcomeUnknownError, ensemble.resume, "r"))
