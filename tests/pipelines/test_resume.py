from dataclasses import replace
from datetime import date

import pytest
from pydantic import BaseModel
from support.pipelines import agent, fails, last_said, raising, solo, step

from dalsegno import (
    AgentExecutionError,
    Ensemble,
    Failure,
    MaxIterationsExceededError,
    RunMismatchError,
    RunNotFoundError,
    Task,
    ValidationError,
    tool,
)
from dalsegno.testing import call

QUOTA = Failure("quota", "Spent.")


class Receipt(BaseModel):
    day: date


def stopped_at_two(*tasks):
    """Run "r", with `tasks` finished and the task "two" failed after one tool call."""
    flaky, calls = raising(idempotent=True)
    worker = agent(call("flaky"), QUOTA, "TWO", tools=[flaky])
    two = Task("Write", name="two", agent=worker)
    fails(AgentExecutionError, Ensemble([*tasks, two]).run, {"n": 1}, run_id="r")
    return two, calls


def test_a_resume_goes_on_from_the_middle_of_an_agents_loop():
    one = Task("Research", name="one", agent=agent("ONE"))
    two, calls = stopped_at_two(one)
    output = Ensemble([one, two]).resume("r")
    failed, resumed = two.agent.model.requests[1:]
    assert (resumed, len(calls)) == (failed, 1)
    assert (output.raw, output.usage.model_calls, output.degraded, output.needs_human_review) == (
        "TWO",
        4,
        False,
        False,
    )


def test_a_completed_run_returns_its_result_with_its_types():
    def pay() -> list[Receipt]:
        return [Receipt(day=date(2026, 1, 1))]

    ensemble = solo(pay)
    first = ensemble.run(run_id="r")
    events = ensemble.runs.events("r")
    assert ensemble.resume("r") == ensemble.run(run_id="r") == first
    assert (first.parsed, ensemble.runs.events("r")) == (pay(), events)


def test_other_inputs_another_pipeline_or_an_unknown_run_are_refused():
    two, _ = stopped_at_two()
    assert "other inputs" in str(fails(RunMismatchError, Ensemble([two]).run, {"n": True}, run_id="r"))
    assert "belongs to" in str(fails(RunMismatchError, Ensemble([two], name="other").resume, "r"))
    fails(RunNotFoundError, Ensemble([two]).resume, "nope")
    fails(ValidationError, Ensemble([two]).resume, "r", from_task="nope")


def test_loop_allowances_start_afresh():
    flaky, _ = raising(idempotent=True)
    ensemble = solo(agent(*[call("flaky")] * 7, "ok", tools=[flaky]))
    assert ensemble.resume(fails(MaxIterationsExceededError, ensemble.run).run_id).raw == "ok"


def test_the_answers_of_only_if_and_input_guardrails_are_not_asked_for_again():
    asked = []
    worker = agent(QUOTA, "ok")
    yes = Task(
        "b", agent=worker, only_if=lambda c: asked.append("b") or True, input_guardrails=[asked.append]
    )
    ensemble = Ensemble([step("a", only_if=lambda ctx: asked.append("a")), yes])
    ensemble.resume(fails(AgentExecutionError, ensemble.run).run_id)
    assert len(asked) == 3


def test_models_and_unstarted_tasks_may_change():
    two, calls = stopped_at_two()
    mended = replace(two, agent=agent("MENDED", goal="Do better", tools=two.agent.tools))
    output = Ensemble([mended, step("three")]).resume("r")
    assert (output["two"].raw, output.raw, len(calls)) == ("MENDED", "three", 1)


def test_an_unfinished_task_whose_prompt_changed_starts_over():
    two, _ = stopped_at_two()
    Ensemble([replace(two, description="Write less")]).resume("r")
    assert [message.text for message in two.agent.model.requests[-1].messages] == ["Write less"]


def test_unless_it_has_had_a_side_effect():
    flaky, calls = raising()
    task = Task("Pay", name="pay", agent=agent(call("flaky"), QUOTA, tools=[flaky]))
    fails(AgentExecutionError, Ensemble([task]).run, run_id="r")
    for changed in (replace(task, description="Pay now"), replace(task, name="renamed")):
        assert "side effect of 'flaky'" in str(fails(RunMismatchError, Ensemble([changed]).resume, "r"))
    assert len(calls) == 1


def test_starting_over_keeps_the_idempotency_keys():
    keys = []

    @tool(idempotent=True)
    def pay(ctx):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise Failure("bad_request", "Not yet.")

    task = Task("Pay", agent=agent(call("pay"), QUOTA, call("pay"), "ok", tools=[pay]))
    fails(AgentExecutionError, Ensemble([task]).run, run_id="r")
    Ensemble([replace(task, description="Pay now")]).resume("r")
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize("change", [{"description": "Other"}, {"expected_output": "Less"}, {"context": []}])
def test_a_finished_task_that_changed_is_named(change):
    zero, one = step("zero"), step("one")
    two, _ = stopped_at_two(zero, one)
    changed = Ensemble([zero, replace(one, **change), two])
    assert "Task 'one'" in str(fails(RunMismatchError, changed.resume, "r"))
    assert changed.runs.get("r").exit_reason == "error"
    assert changed.resume("r", from_task="one").is_complete


def test_a_stored_result_whose_class_changed_is_an_error_that_names_the_task_and_the_type():
    class Invoice(BaseModel):
        total: float

    one = Task("Read", name="one", agent=agent('{"day": "2026-01-01"}'), output_type=Receipt)
    two, _ = stopped_at_two(one)
    error = fails(RunMismatchError, Ensemble([replace(one, output_type=Invoice), two]).resume, "r")
    assert "task 'one' does not fit Invoice" in str(error)


def test_from_task_redoes_a_task_and_its_dependants_with_new_keys():
    def keyed(name, **options):
        return step(name, lambda ctx: ctx.idempotency_key, **options)

    ensemble = Ensemble([keyed("a"), keyed("b"), keyed("c", context=["b"])], workflow="parallel")
    before, after = ensemble.run(run_id="r"), ensemble.resume("r", from_task="b", repeat_effects=True)
    assert [before[name].raw == after[name].raw for name in "abc"] == [True, False, False]


def test_from_task_refuses_to_cross_a_side_effect_unless_told():
    flaky, calls = raising()
    worker = agent("first", "second")
    ensemble = Ensemble([Task("Write", name="write", agent=worker), Task("Send", handler=flaky)])
    ensemble.run(run_id="r")
    assert "repeat_effects" in str(fails(RunMismatchError, ensemble.resume, "r", from_task="write"))
    assert ensemble.resume("r", from_task="write", repeat_effects=True)["write"].raw == "second"
    assert (len(calls), last_said(worker)) == (2, "Write")


def test_from_task_replaces_a_degraded_result():
    ensemble = solo(agent(QUOTA, "real"), fallback=lambda: "stock")
    assert ensemble.run(run_id="r").degraded
    output = ensemble.resume("r", from_task="work")
    assert (output.raw, output.degraded) == ("real", False)


def test_a_task_added_to_a_completed_run_is_neither_passed_over_nor_run_unasked():
    Ensemble([step("a")]).run(run_id="r")
    longer = Ensemble([step("a"), step("b")])
    assert "from_task='b'" in str(fails(RunMismatchError, longer.resume, "r"))
    assert longer.resume("r", from_task="b").raw == "b"
