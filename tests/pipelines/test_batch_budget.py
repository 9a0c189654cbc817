import pytest
from support.pipelines import agent, fails

from dalsegno import Budget, BudgetExceededError, Ensemble, Failure, Runs, Task
from dalsegno.testing import ScriptedModel

ITEMS = [{"n": n} for n in range(20)]


def asking(times=1, name="pipeline"):
    model = ScriptedModel(respond=lambda request: "ok")
    return Ensemble([Task("{n}", agent=agent(model=model)) for _ in range(times)], name=name), model


@pytest.mark.parametrize(
    ("budget", "most"),
    [(Budget(max_model_calls=5), 5), (Budget(max_tokens=600), 12), (Budget(max_cost=0.005), 12)],
)
def test_a_named_batchs_budget_holds_across_calls_and_stores_only_what_it_reached(budget, most):
    ensemble, model = asking()
    first = list(ensemble.map(ITEMS, batch="jan", budget=budget))
    made = len(model.requests)
    assert 5 <= made <= most
    assert Runs().stats().by_exit_reason == {"completed": made} == {"completed": len(Runs().list())}
    assert {(each.status, each.exit_reason, len(each.failures)) for each in first[made:]} == {
        ("waiting", None, 0)
    }
    again = list(ensemble.map(ITEMS[::-1], batch="jan", budget=budget))
    assert [each.raw for each in again[::-1]] == [each.raw for each in first]
    assert len(model.requests) == made


def test_other_batches_and_pipelines_do_not_count():
    for name, batch in ("a", "jan"), ("a", "feb"), ("b", "jan"):
        outputs = asking(name=name)[0].map(ITEMS, batch=batch, budget=Budget(max_model_calls=2))
        assert sum(each.is_complete for each in outputs) == 2


def test_an_item_that_was_cut_off_goes_on_under_a_higher_budget():
    ensemble, model = asking(times=2)

    def endings(cost):
        outputs = ensemble.map(ITEMS[:3], batch="jan", budget=Budget(max_cost=cost), concurrency=1)
        return [each.exit_reason for each in outputs], len(model.requests)

    assert endings(0.003) == endings(0.003) == (["completed", "error", None], 3)
    assert endings(0.006) == (["completed"] * 3, 6)


def test_items_past_the_deadline_are_not_stored(clock):
    model = ScriptedModel(respond=lambda request: clock.advance(4) or "ok")
    ensemble = Ensemble([Task("{n}", agent=agent(model=model))])
    outputs = list(ensemble.map(ITEMS, budget=Budget(deadline=10), concurrency=1))
    assert len(Runs().list()) == 3
    assert {each.cause for each in outputs[3:]} == {"Not started: the budget's deadline has passed."}


def after_an_outage(cost):
    """A capped batch whose six items have all failed at their second request, and cost $0.001 each."""
    first = agent(model=ScriptedModel(respond=lambda request: "ok"))
    second = agent(model=ScriptedModel(*[Failure("bad_request", "No.")] * 6, respond=lambda request: "ok"))
    ensemble = Ensemble([Task("{n}", agent=first), Task("{n}", agent=second)])
    list(ensemble.map(ITEMS[:6], batch="jan", budget=Budget(max_cost=cost)))
    return ensemble


def test_every_resume_keeps_to_its_batchs_cap():
    ensemble = after_an_outage(0.008)

    outputs = ensemble.resume_all(concurrency=1)

    assert [each.is_complete for each in outputs] == [True] * 2 + [False] * 4
    assert "Raise the batch's budget" in outputs[-1].next_step
    assert "bad_request" in Runs().get(outputs[-1].run_id).cause
    assert "Map the batch with a higher budget" in str(
        fails(BudgetExceededError, ensemble.resume, outputs[-1].run_id)
    )
    assert Runs().stats().usage.cost == pytest.approx(0.008)
    assert all(each.is_complete for each in ensemble.map(ITEMS[:6], batch="jan"))


def test_two_callers_of_one_batch_share_its_budget():
    (ensemble, model), budget = asking(), Budget(max_cost=0.01)
    callers = [ensemble.map(ITEMS[n::2], batch="jan", budget=budget, concurrency=1) for n in range(2)]

    assert len(list(zip(*callers, strict=True))) == 10
    assert 10 <= len(model.requests) <= 11
