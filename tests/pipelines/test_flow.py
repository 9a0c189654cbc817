"""Which tasks run, what they are given, and what comes back."""

import asyncio
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from pydantic import BaseModel
from support.pipelines import agent, fails, kinds, last_said, names, raising, solo, step

from dalsegno import (
    Agent,
    AgentExecutionError,
    Context,
    Ensemble,
    ExitReason,
    Failure,
    GuardrailViolationError,
    OutcomeUnknownError,
    OutputParsingError,
    ParallelExecutionError,
    Runs,
    Task,
    TaskExecutionError,
    ToolExecutionError,
    tool,
)
from dalsegno.testing import ScriptedModel, call

QUOTA = Failure("quota", "Spent.")


class Tide(BaseModel):
    port: str
    day: date


def test_each_task_gets_the_previous_output_unless_it_names_its_context():
    worker = agent("ONE", "TWO", "THREE", "FOUR")
    first = Task("1", name="one", agent=worker)
    rest = [
        Task("2", agent=worker),
        Task("3", agent=worker, context=[first]),
        Task("4", agent=worker, context=[]),
    ]
    output = Ensemble([first, *rest]).run()
    prompts = [request.messages[0].text for request in worker.model.requests]
    assert ["ONE" in prompt for prompt in prompts] == [False, True, True, False]
    assert not any("TWO" in prompt or "THREE" in prompt for prompt in prompts)
    assert (output.raw, output.parsed, output.exit_reason) == ("FOUR", None, ExitReason.COMPLETED)
    assert names(output.completed_outputs) == ["one", "task_2", "task_3", "task_4"]
    assert output["one"].agent_role == "Analyst"
    assert (output.usage.model_calls, output.usage.input_tokens, output.usage.output_tokens) == (4, 400, 80)


def test_a_handler_gets_the_context_and_inputs_and_its_value_is_parsed():
    def find(ctx: Context, day: date, port: str = "Brest") -> Tide:
        assert (ctx.deps, ctx.run_id, ctx.attempt, ctx.outputs["a"].raw) == ("deps", "r", 1, "a")
        return Tide(port=port, day=day)

    output = Ensemble([step("a"), Task("Find", handler=find)]).run(
        {"day": "2026-01-02"}, run_id="r", deps="deps"
    )
    assert output.parsed == Tide(port="Brest", day=date(2026, 1, 2))
    assert json.loads(json.dumps(output.to_dict()))["parsed"] == {"port": "Brest", "day": "2026-01-02"}


def test_a_tool_may_be_a_method_and_hides_its_context_from_the_model():
    class Harbour:
        name = "Brest"

        @tool(idempotent=True)
        async def tide(self, ctx: Context, json: int, schema: str = "high") -> str:
            """The next tide."""
            return f"{self.name} {json} {schema} {ctx.deps}"

    worker = agent(call("tide", json="3"), "ok", tools=[Harbour().tide])
    solo(worker, ensemble={"deps": lambda: "made"}).run()
    (offered,) = worker.model.requests[0].tools
    assert (offered.description, list(offered.parameters["properties"])) == (
        "The next tide.",
        ["json", "schema"],
    )
    assert last_said(worker) == "Brest 3 high made"


def test_one_task_cannot_change_what_another_sees():
    def meddle(ctx):
        ctx.outputs["a"].parsed.append(2)
        ctx.inputs["list"].append(2)

    look = step("c", lambda ctx: [ctx.outputs["a"].parsed, ctx.inputs["list"]])
    assert Ensemble([step("a", lambda: (1,)), step("b", meddle), look]).run({"list": [1]}).parsed == [
        [1],
        [1],
    ]


def test_an_error_holds_the_partial_results_says_what_to_do_and_pickles():
    worker = agent("ONE", QUOTA)
    ensemble = Ensemble([Task("{x}", name=name, agent=worker) for name in ("one", "two", "three")])
    error = pickle.loads(pickle.dumps(fails(AgentExecutionError, ensemble.run, {"x": "Do it"}, run_id="r")))
    assert (error.task_name, error.task_description, error.agent_role, error.run_id) == (
        "two",
        "Do it",
        "Analyst",
        "r",
    )
    assert [output.raw for output in error.completed_outputs] == ["ONE"]
    assert (error.output.exit_reason, error.output.raw, error.output.needs_human_review) == (
        "error",
        None,
        True,
    )
    assert error.failure.kind == "quota"
    assert str(error).endswith("ensemble.resume('r').")
    assert Runs().get("r").to_dict() == error.output.to_dict()


def test_a_skipped_task_is_not_degraded_and_hands_on_its_input():
    worker = agent("ok")
    tasks = [step("a", lambda: "FACTS"), step("b", only_if=lambda ctx: False), Task("Write", agent=worker)]
    output = Ensemble(tasks).run()
    assert (output.is_complete, output.degraded, list(output.missing)) == (True, False, ["b"])
    assert "FACTS" in last_said(worker)
    assert "skipped" in str(fails(KeyError, output.__getitem__, "b"))


def test_a_skipped_final_task_gives_no_result():
    assert Ensemble([step("a"), step("b", only_if=lambda ctx: False)]).run().raw is None


def test_a_bug_in_only_if_is_never_covered():
    task = step("a", only_if=lambda ctx: int("x"), optional=True)
    assert fails(TaskExecutionError, Ensemble([task]).run).failure.kind == "unexpected"


def test_an_optional_task_may_fail_and_its_dependants_are_told_but_get_no_error_text():
    worker = agent(Failure("quota", "SECRET REASON"), "ok")
    output = Ensemble([Task("1", name="extra", agent=worker, optional=True), Task("2", agent=worker)]).run()
    assert (output.is_complete, output.degraded, output.needs_human_review, kinds(output)) == (
        True,
        True,
        False,
        ["quota"],
    )
    assert "'extra' is missing" in last_said(worker)
    assert "SECRET REASON" not in last_said(worker)


def test_a_task_fallback_gets_the_failure_and_is_labelled():
    def stock(ctx: Context, failure: Failure):
        return {"port": failure.kind, "day": "2026-01-01"}

    output = solo(agent(QUOTA), fallback=stock, output_type=Tide).run()
    assert output.parsed == Tide(port="quota", day=date(2026, 1, 1))
    assert (output.degraded, output["work"].degraded) == (True, True)
    assert output["work"].recovery_path == ["give_up:quota", "task_fallback:quota"]


def test_a_task_fallback_must_pass_the_type_and_the_guardrails():
    fails(OutputParsingError, solo(agent(QUOTA), fallback=lambda: "n/a", output_type=Tide).run)
    fails(
        GuardrailViolationError,
        solo(agent(QUOTA), fallback=lambda: "x", output_guardrails=[lambda o: "no"]).run,
    )


def test_a_failing_task_fallback_does_not_hide_the_first_error_and_a_resume_retries_the_task():
    ensemble = solo(agent(QUOTA, "real"), fallback=lambda: 1 / 0)
    error = fails(TaskExecutionError, ensemble.run)
    assert "Spent." in str(error)
    assert "ZeroDivisionError" in str(error)
    output = ensemble.resume(error.run_id)
    assert (output.raw, output.degraded) == ("real", False)


def test_nothing_covers_a_severe_failure():
    flaky, _ = raising(KeyError("bug"), idempotent=True)
    error = fails(ToolExecutionError, solo(flaky, fallback=lambda: "x", optional=True).run)
    assert (error.failure.kind, error.tool_name, error.output.needs_human_review) == (
        "unexpected",
        "flaky",
        True,
    )


def test_parallel_tasks_overlap_and_a_join_waits_for_them():
    both = threading.Barrier(2, timeout=60)
    join = step("join", lambda ctx: sorted(ctx.outputs), context=["a", "b"])
    output = Ensemble([join, step("a", both.wait), step("b", both.wait)], workflow="parallel").run()
    assert output["join"].parsed == ["a", "b"]
    assert names(output.completed_outputs) == ["join", "a", "b"]


def test_max_concurrency_bounds_the_tasks_at_work():
    working, most = set(), []

    async def work(ctx: Context):
        working.add(ctx.task_name)
        most.append(len(working))
        await asyncio.sleep(0.05)
        working.remove(ctx.task_name)

    Ensemble([step(f"t{n}", work) for n in range(6)], workflow="parallel", max_concurrency=2).run()
    assert max(most) <= 2
    assert len(most) == 6


@pytest.mark.parametrize(("keep_going", "kept"), [(False, ["slow"]), (True, ["slow", "after_slow"])])
def test_when_a_branch_fails_running_tasks_finish_and_a_resume_runs_only_the_rest(keep_going, kept):
    failed, ran = threading.Event(), []
    bad, _ = raising(QUOTA, idempotent=True)

    def slow():
        ran.append(failed.wait(60))
        threading.Event().wait(0.2)

    ensemble = Ensemble(
        [
            Task("bad", name="bad", handler=bad),
            step("slow", slow),
            step("after_bad", context=["bad"]),
            step("after_slow", context=["slow"]),
        ],
        workflow="parallel",
        keep_going=keep_going,
        listeners=[lambda event: event.type == "task_failed" and failed.set()],
    )

    async def run_and_count_tasks():
        with pytest.raises(ToolExecutionError) as caught:
            await ensemble.arun()
        return caught.value, len(asyncio.all_tasks())

    error, alive = asyncio.run(run_and_count_tasks())
    assert (names(error.completed_outputs), alive) == (kept, 1)
    assert len(ensemble.resume(error.run_id).completed_outputs) == 4
    assert ran == [True]


def test_several_failed_branches_make_one_error_that_holds_each():
    tasks = [Task(n, name=n, agent=agent(Failure(n, "No."))) for n in ("quota", "auth")]
    error = fails(
        ParallelExecutionError, Ensemble([*tasks, step("ok")], workflow="parallel", keep_going=True).run
    )
    errors = pickle.loads(pickle.dumps(error)).errors
    assert [(each.task_name, names(each.completed_outputs)) for each in errors] == [
        ("quota", ["ok"]),
        ("auth", ["ok"]),
    ]
    assert "Task 'auth' failed" in str(error)


def test_an_unknown_outcome_outranks_another_branchs_error():
    tasks = [Task("a", name="a", agent=agent(QUOTA)), Task("b", handler=raising(TimeoutError())[0])]
    error = fails(OutcomeUnknownError, Ensemble(tasks, workflow="parallel", keep_going=True).run)
    assert "Task 'a' failed" in str(error)


def test_run_works_inside_a_running_loop_and_inside_a_tool():
    inner = Ensemble([step("inner")])

    async def outer():
        return inner.run().raw

    async def notebook():
        return solo(outer).run().raw

    assert asyncio.run(notebook()) == "inner"


def test_one_ensemble_serves_many_threads():
    echo = Agent("Echo", model=ScriptedModel(respond=lambda request: request.messages[0].text))
    ensemble = Ensemble([Task("{n}", agent=echo)], store=":memory:")
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda n: ensemble.run({"n": n}).raw, range(40))) == [str(n) for n in range(40)]
    assert len(ensemble.runs.list(exit_reason="completed")) == 40


def test_ctrl_c_passes_through_every_policy():
    flaky, calls = raising(KeyboardInterrupt(), idempotent=True, fallback=lambda: "no")
    ensemble = solo(flaky, optional=True)
    fails(KeyboardInterrupt, ensemble.run, run_id="r")
    assert (Runs().get("r").status, Runs().get("r").failures, len(calls)) == ("interrupted", [], 1)
    assert ensemble.resume("r").raw == "ok"


def test_text_that_is_not_valid_unicode_survives():
    worker = agent(call("flaky"), "caf\udce9", tools=[raising(then="na\udcefve", idempotent=True)[0]])
    ensemble = solo(worker)
    assert ensemble.run({"a": "\ud800"}, run_id="r").raw == ensemble.resume("r").raw == "caf\udce9"


def test_listeners_hear_every_event_and_no_content():
    heard = []
    flaky, _ = raising(then="PRIVATE result", idempotent=True)
    worker = agent(call("flaky", query="PRIVATE argument"), "PRIVATE answer", tools=[flaky])
    Ensemble([Task("PRIVATE {x}", agent=worker)], listeners=[heard.append]).run({"x": "PRIVATE"}, run_id="r")
    assert [event.type for event in heard] == [event.type for event in Runs().events("r")]
    assert "PRIVATE" not in repr(heard)
    assert repr(Runs().events("r")).count("PRIVATE answer") == 1


def test_a_listener_that_raises_never_masks_the_real_error():
    async def broken(event):
        raise RuntimeError("listener bug")

    error = fails(AgentExecutionError, solo(agent(QUOTA), ensemble={"listeners": [broken]}).run)
    assert kinds(error.output) == ["quota"]
    assert "listener bug" in error.output.side_errors[0].message


def test_a_listener_whose_own_request_times_out_still_hears_the_rest():
    heard = []

    def post(event):
        heard.append(event.type)
        raise TimeoutError("The metrics server is slow.")

    solo(lambda: "done", ensemble={"listeners": [post]}).run(run_id="r")
    assert heard == [event.type for event in Runs().events("r")]


def test_listeners_hear_nothing_of_a_run_that_another_owner_got_to_first():
    def let_another_run_it():
        solo(lambda: "theirs").run(run_id="r")

    heard = []
    late = solo(lambda: "ours", ensemble={"listeners": [heard.append], "deps": let_another_run_it})
    assert (late.run(run_id="r").raw, heard) == ("theirs", [])


def test_listeners_hear_of_a_cancel_from_elsewhere():
    async def wait_for_the_cancel():
        await asyncio.to_thread(Runs().cancel, "r")
        await asyncio.Event().wait()

    heard = []
    waiting = tool(wait_for_the_cancel, idempotent=True)
    assert (
        solo(waiting, ensemble={"listeners": [heard.append]}).run(run_id="r").exit_reason == "user_exit_early"
    )
    assert [event.type for event in heard[-2:]] == ["cancel_requested", "run_finished"]
