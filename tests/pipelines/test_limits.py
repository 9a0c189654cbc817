"""Budgets and timeouts. Whatever hangs here hangs for good, so a limit that fails shows as a stuck test."""

import asyncio
import threading

import pytest
from support.pipelines import agent, fails, kinds, last_said, names, solo, step

from dalsegno import (
    AgentExecutionError,
    Budget,
    BudgetExceededError,
    Ensemble,
    Failure,
    OutcomeUnknownError,
    Task,
    TaskExecutionError,
    tool,
)
from dalsegno.models import Reply
from dalsegno.testing import ScriptedModel, call


def stuck():
    threading.Event().wait()


async def stuck_async(*_):
    await asyncio.Event().wait()


async def stubborn():
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.Event().wait()


def chain(worker, length, **options):
    return Ensemble([Task("Go", name=f"t{n}", agent=worker, optional=True) for n in range(length)], **options)


@pytest.mark.parametrize(
    "budget", [Budget(max_model_calls=2), Budget(max_tokens=200), Budget(max_cost=0.002)]
)
def test_a_budget_stops_the_run_and_holds_across_resumes(budget):
    worker = agent("1", "2", "3")
    error = fails(BudgetExceededError, chain(worker, 3, budget=budget).run)
    assert (names(error.completed_outputs), error.output.needs_human_review) == (["t0", "t1"], False)
    fails(BudgetExceededError, chain(worker, 3, budget=budget).resume, error.run_id)
    assert chain(worker, 3).resume(error.run_id).raw == "3"


def test_failed_attempts_and_parallel_branches_count():
    model = ScriptedModel(respond=lambda request: Failure("overloaded", "Busy."))
    ensemble = chain(agent(model=model), 8, workflow="parallel", budget=Budget(max_model_calls=3))
    assert fails(TaskExecutionError, ensemble.run).output.usage.model_calls == len(model.requests) == 3


def test_unreported_usage_is_unknown_and_a_token_budget_says_so():
    usage = chain(agent(Reply("1"), "2"), 2).run().usage
    assert (usage.model_calls, usage.input_tokens, usage.cost) == (2, None, None)
    error = fails(BudgetExceededError, chain(agent(Reply("1")), 1, budget=Budget(max_tokens=9999)).run)
    assert "can't be enforced" in str(error)


def test_a_deadline_ends_the_run_as_a_timeout_and_starts_afresh(clock):
    ensemble = Ensemble([step(name, lambda: clock.advance(40)) for name in "abc"], budget=Budget(deadline=60))
    output = ensemble.run()
    assert (output.exit_reason, names(output.completed_outputs)) == ("timeout", ["a", "b"])
    assert ensemble.resume(output.run_id).is_complete


def test_a_deadline_cuts_a_hung_model_short():
    ensemble = solo(agent(stuck_async), optional=True, ensemble={"budget": Budget(deadline=0.3)})
    assert ensemble.run().exit_reason == "timeout"


def test_a_task_timeout_cuts_a_hung_model_short():
    error = fails(AgentExecutionError, solo(agent(stuck_async), timeout=1).run)
    assert (kinds(error.output), error.output.exit_reason) == (["timeout"], "error")


def test_a_fallback_covers_a_task_timeout():
    output = solo(agent(stuck_async), timeout=1, fallback=lambda: "stock").run()
    assert (output.raw, output.degraded) == ("stock", True)


@pytest.mark.parametrize("function", [stuck, stuck_async, stubborn])
def test_a_hung_idempotent_tool_is_tried_twice_and_the_model_is_told(function):
    worker = agent(call("hang"), "ok", tools=[tool(function, name="hang", idempotent=True, timeout=0.05)])
    output = solo(worker).run()
    assert (kinds(output), output.degraded) == (["timeout", "timeout"], True)
    assert "timeout" in last_said(worker)


@pytest.mark.parametrize(
    "ensemble",
    [
        lambda: solo(tool(stuck, timeout=0.05), optional=True),
        lambda: solo(stuck, timeout=2, fallback=lambda: "stock"),
        lambda: solo(stuck_async, ensemble={"budget": Budget(deadline=2)}),
    ],
    ids=["tool", "task", "run"],
)
def test_any_timeout_inside_a_side_effect_leaves_its_outcome_unknown(ensemble):
    assert len(fails(OutcomeUnknownError, ensemble().run).output.unsettled_calls) == 1
