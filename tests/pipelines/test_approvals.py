"""An approval covers the exact call, and a rejection stops what depends on it."""

from uuid import uuid4

import pytest
from pydantic import BaseModel, Field
from support.pipelines import agent, fails, names, raising, solo, step

from dalsegno import Decision, Ensemble, Review, ReviewClosedError, Runs, Task, tool
from dalsegno.testing import call


def refunding(paid, default, *, by_a_model, review=Review()):  # noqa: B008
    @tool(review=review)
    def refund(amount: int = default) -> None:
        paid.append(amount)

    script = [call("refund")] if default == 10 else ["Done"]
    return solo(agent(*script, tools=[refund]) if by_a_model else refund)


@pytest.mark.parametrize("by_a_model", [False, True])
@pytest.mark.parametrize("review", [Review(), None])
def test_a_call_that_has_changed_since_its_approval_is_asked_about_again(by_a_model, review):
    paid = []
    (first,) = refunding(paid, 10, by_a_model=by_a_model).run(run_id="r").pending_reviews
    Runs().decide(first.id, Decision.approve())
    changed = refunding(paid, 1000, by_a_model=by_a_model, review=review)
    (second,) = changed.resume("r").pending_reviews
    assert (first.arguments, second.arguments, paid) == ({"amount": 10}, {"amount": 1000}, [])
    Runs().decide(second.id, Decision.approve())
    assert (changed.resume("r").effects[0].arguments, paid) == ({"amount": 1000}, [1000])


def test_an_open_request_about_a_call_that_has_changed_is_closed():
    (first,) = refunding([], 10, by_a_model=False).run(run_id="r").pending_reviews
    (second,) = refunding([], 1000, by_a_model=False).resume("r").pending_reviews
    fails(ReviewClosedError, Runs().decide, first.id, Decision.approve())
    assert Runs().pending() == [second]


class Payment(BaseModel):
    amount: int
    reference: str = Field(default_factory=lambda: uuid4().hex)


def test_a_default_that_is_made_anew_each_time_is_used_as_approved_and_hides_no_repeat():
    shown, paid = [], []

    @tool(review=Review())
    def pay(payment: Payment) -> None:
        paid.append(payment.model_dump())

    def reviewer(request):
        shown.append(request.arguments["payment"])
        return Decision.approve()

    twice = [call("pay", payment={"amount": 5})] * 2
    solo(agent(*twice, "Done", tools=[pay]), ensemble={"reviewer": reviewer}).run()
    assert (len(paid), paid) == (1, shown)


def test_a_rejection_ends_a_sequence_with_the_reason_until_the_task_is_redone():
    pay, calls = raising()
    decisions = [Decision.approve(), Decision.reject("It is fraud.")]
    tasks = [
        Task("Is it due?", name="check", agent=agent("Yes", "Yes, really"), review=Review()),
        Task("Pay", name="pay", handler=pay, context=[]),
    ]
    ensemble = Ensemble(tasks, reviewer=lambda _: decisions.pop())
    for _ in range(2):
        output = ensemble.run(run_id="r")
        assert (output.exit_reason, output.needs_human_review, calls) == ("user_exit_early", False, [])
        assert "It is fraud. Not run: pay." in output.cause
    assert (ensemble.resume("r", from_task="check").is_complete, len(calls)) == (True, 1)


def test_in_parallel_a_rejection_stops_only_its_dependants():
    tasks = [step("a", review=Review()), step("b", context=["a"]), step("c", context=["b"]), step("d")]
    output = Ensemble(
        tasks, workflow="parallel", max_concurrency=1, reviewer=lambda _: Decision.reject()
    ).run()
    assert (output.exit_reason, names(output.completed_outputs)) == ("user_exit_early", ["d"])


def test_a_rejection_that_leaves_nothing_unrun_completes_degraded():
    output = Ensemble([step("a"), step("b", review=Review())], reviewer=lambda _: Decision.reject()).run()
    assert (output.is_complete, output.degraded, output.raw) == (True, True, None)
