import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date
from pathlib import Path
from uuid import uuid4

import pytest
from pydantic import BaseModel

from dalsegno import (
    Agent,
    Budget,
    Context,
    Decision,
    Ensemble,
    Failure,
    GuardrailViolationError,
    NotDone,
    Task,
    TaskExecutionError,
    ValidationError,
    tool,
    workflow,
)
from dalsegno.testing import ScriptedModel, drill, swap

pytestmark = pytest.mark.usefixtures("clock")

RESEARCH = Path(__file__).parents[2] / "examples" / "research"

called = []


class Receipt(BaseModel):
    amount: int


def echo(request):
    called.append("model")
    return request.messages[0].text.partition("\n")[0]


clerk = Agent("Clerk", model=ScriptedModel(respond=echo))


@tool(idempotent=True)
def look(n: int) -> int:
    called.append("look")
    return n


@tool
def pay(amount: int, reference: str = "") -> Receipt:
    called.append("pay")
    return Receipt(amount=amount)


def find_payment(ctx: Context):
    called.append("verify")
    return NotDone()


verified_pay = tool(pay, name="verified_pay", verify=find_payment)


def drilled(pipeline, *faults, **options):
    """Record a run and drill it, which must call nothing real."""
    assert pipeline.run().is_complete
    called.clear()
    report = drill(pipeline, faults=faults, **options)
    assert called == []
    return report


def verdicts(report):
    return {(trial.task, trial.fault): trial.verdict for trial in report.trials}


def test_children_at_any_depth_reviews_and_verify():
    def settle() -> Receipt:
        return pay(2)

    ledger = Ensemble(
        [Task("Note {n}", name="note", agent=clerk), Task("Settle", name="settle", handler=settle)],
        name="ledger",
        deps=lambda: called.append("deps"),
    )

    @workflow
    def child(flow, n: int) -> Receipt:
        return verified_pay(flow.run(ledger, {"n": n}).parsed.amount)

    def edit(request):
        called.append("reviewer")
        return Decision.edit("7")

    @workflow(reviewer=edit, listeners=[called.append], deps=lambda: called.append("deps"))
    async def parent(flow):
        paid = await flow.run(child, {"n": 1})
        edited = await flow.review("How many?", "none")
        return await flow.ask(clerk, str(int(edited) + paid.parsed.amount), output_type=int) + 1

    report = drilled(parent, "connection_lost", "crash")

    assert verdicts(report) == {
        ("child/ledger/note", "connection_lost"): "recovered",
        ("child/ledger/note", "crash"): "stops_resumably",
        ("child/ledger/settle", "connection_lost"): "needs_a_person",
        ("child/ledger/settle", "crash"): "needs_a_person",
        ("child/verified_pay", "connection_lost"): "recovered",
        ("child/verified_pay", "crash"): "stops_resumably",
        ("Clerk", "connection_lost"): "recovered",
        ("Clerk", "crash"): "stops_resumably",
        ("(end)", "crash"): "stops_resumably",
    }
    assert [each.partition(":")[0] for each in report.advice] == ["handler settle"]
    assert report.notes == ["Reviews were not asked for. They are taken to be approved in time."]


def test_every_fault_at_a_typed_side_effect_that_is_verified():
    report = drilled(workflow(lambda flow: verified_pay(1).amount, name="job"))

    assert (len(report.trials), report.worst) == (15, "stops_resumably")
    assert verdicts(report)["verified_pay", "malformed_output"] == "recovered"


def test_a_plain_def_with_threads_and_a_loop():
    @workflow
    def job(flow):
        with ThreadPoolExecutor() as threads:
            seen = list(threads.map(lambda n: flow.call(look, n), [1, 2]))
        return [verified_pay(amount).amount for amount in seen]

    report = drilled(job, "timeout", "crash")

    assert len(report.trials) == 9
    assert {(t.fault, t.verdict) for t in report.trials} == {
        ("timeout", "recovered"),
        ("crash", "stops_resumably"),
    }


def test_a_crash_in_one_branch_catches_a_side_effect_in_another():
    @workflow
    async def job(flow):
        await asyncio.gather(flow.call(pay, 1), flow.call(look, 1))

    report = drilled(job, "crash")

    assert verdicts(report)["look", "crash"] == "needs_a_person"
    assert [each.partition(":")[0] for each in report.advice] == ["tool pay"]
    assert "in parallel" in report.notes[0]


def test_what_the_function_does_with_a_failure_decides_the_verdict():
    @workflow
    async def job(flow):
        try:
            n = await flow.call(look, 1)
        except TaskExecutionError:
            n = 0
        try:
            await flow.ask(clerk, f"Note {n}", name="note")
        except TaskExecutionError:
            await flow.call(pay, 1)
        return (await flow.ask(clerk, "Sum up", name="sum", optional=True)).upper()

    report = drilled(job, "outage")

    assert [(trial.task, trial.verdict, trial.assumed) for trial in report.trials] == [
        (
            "look",
            "degraded",
            ["A step whose prompt or arguments change after the fault returns what it did in the run."],
        ),
        ("note", "degraded", ["The step 'pay' has no recording. It works, and so does all that follows it."]),
        ("sum", "needs_a_person", []),
    ]
    assert "the workflow's function fails too" in report.advice[0]
    assert "AttributeError at test_drill_workflows.py" in report.advice[0]


def test_a_step_that_failed_in_the_run_fails_in_the_same_way_and_degrades_no_verdict():
    broken = Agent("Broken", model=ScriptedModel(respond=lambda _: Failure("auth", "No.")))
    child = Ensemble(
        [Task("One", name="one", agent=clerk), Task("Two", name="two", agent=broken)], name="child"
    )

    @workflow
    async def job(flow):
        try:
            await flow.ask(clerk, "Hello", input_guardrails=[lambda _: "Rude."])
        except GuardrailViolationError:
            assert await flow.ask(broken, "Try", optional=True) is None
            await flow.call(look, 1)
        with pytest.raises(TaskExecutionError):
            await flow.run(child)

    report = drilled(job, "rate_limit", "crash")

    assert {trial.task for trial in report.trials} == {"look", "child/one", "(end)"}
    assert {trial.verdict for trial in report.trials} == {"recovered", "stops_resumably"}
    assert report.notes[:3] == [
        "Step 'Clerk' was not drilled: it failed in the run, and fails in every trial.",
        "Step 'Broken' was not drilled: it gave no result in the run.",
        "Task 'child/two' was not drilled: it failed in the run, and fails in every trial.",
    ]


def test_the_functions_own_sleeps_and_timeouts_take_no_time():
    pause = {"seconds": 0}

    @workflow
    async def job(flow):
        await asyncio.sleep(pause["seconds"])
        try:
            return await asyncio.wait_for(flow.call(look, 1), 60)
        except TimeoutError:
            raise RuntimeError("Too slow.") from None

    job.run()
    pause["seconds"] = 3600
    report = drill(job, faults=["rate_limit", "timeout"])

    assert [trial.stopped_by for trial in report.trials] == [None, "WorkflowError"]


def test_a_step_that_was_cancelled_in_the_run_is_cancelled_again():
    slow = Agent("Slow", model=ScriptedModel(respond=lambda _: asyncio.Event().wait()))

    @workflow
    async def job(flow):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(flow.ask(slow, "Think"), 0.2)
        await flow.call(look, 1)

    report = drilled(job, "rate_limit", "crash")

    assert [trial.verdict for trial in report.trials] == ["recovered", "stops_resumably", "stops_resumably"]
    assert report.notes == ["Step 'Slow' was not drilled: the workflow cancelled it in the run."]


@pytest.mark.parametrize("in_a_child", [False, True])
def test_a_random_argument_of_a_side_effect_is_reported_with_its_cure(in_a_child):
    @workflow
    def job(flow):
        verified_pay(1, reference=uuid4().hex)

    @workflow
    def parent(flow):
        flow.run(job)

    report = drilled(parent if in_a_child else job, "crash")

    assert report.trials[0].verdict == "needs_a_person"
    (advice,) = report.advice
    problem, recorded, new, cure = advice.splitlines()
    assert "it does not replay" in problem
    assert recorded.startswith("  recorded: verified_pay(amount=1, reference=")
    assert new.startswith("  new:      verified_pay(amount=1, reference=")
    assert "flow.now()" in cure


def test_a_value_that_has_changed_only_since_the_run_is_reported_whatever_the_faults():
    today = [date(2030, 1, 1)]

    @workflow
    def job(flow):
        verified_pay(1, reference=str(today[0]))

    job.run()
    today[0] = date(2030, 1, 2)

    assert "2030-01-01" in drill(job, faults=["quota"]).advice[0]
    assert verdicts(drill(job, faults=["crash"]))["(end)", "crash"] == "needs_a_person"


def test_the_cure_works():
    @tool(idempotent=True)
    def new_id() -> str:
        return uuid4().hex

    @workflow
    def job(flow):
        verified_pay(1, reference=f"{new_id()} {flow.now()} {flow.run_id}")

    report = drilled(job, "crash")

    assert (report.worst, report.advice, report.notes) == ("stops_resumably", [], [])


def test_a_prompt_that_differs_at_each_resume_is_noted():
    @workflow
    async def job(flow):
        await asyncio.gather(flow.ask(clerk, uuid4().hex))
        await flow.call(look, 1)

    report = drilled(job, "crash")

    assert (report.worst, report.assumed) == ("stops_resumably", [])
    assert report.notes[0].startswith("The prompt or the arguments of 'Clerk' differ")


def test_a_step_that_the_run_did_not_have_is_refused_unrun():
    workflow(lambda flow: look(1), name="job").run()
    called.clear()
    with pytest.raises(ValidationError, match=r"takes the step 'pay'.*drill a newer run"):
        drill(workflow(lambda flow: pay(look(1)), name="job"))
    assert called == []


def test_deps_are_made_only_on_request():
    @workflow(deps=lambda: {"n": 1})
    def job(flow):
        return look(flow.deps["n"])

    job.run()

    with pytest.raises(ValidationError, match=r"(?s)even with no fault.*TypeError.*--real-deps"):
        drill(job)
    assert drill(job, faults=["rate_limit"], deps={"n": 1}).worst == "recovered"
    assert drill(job, faults=["rate_limit"], real_deps=True).worst == "recovered"


def test_the_policies_are_the_present_ones_and_a_real_model_needs_no_key(dalsegno_sandbox):
    @workflow(agents=[clerk])
    def job(flow):
        flow.ask("Clerk", "Hello")

    job.run()
    real = swap(job, models={"Clerk": ["openai:any", "anthropic:spare"]})

    assert drill(job, faults=["quota"]).worst == "stops_resumably"
    assert drill(real, faults=["quota"]).worst == "degraded"
    assert drill(replace(real, budget=Budget(max_model_calls=1)), faults=["quota"]).worst == "needs_a_person"


def test_a_long_loop_is_sampled():
    report = drilled(workflow(lambda flow: [look(n) for n in range(15)], name="job"), "rate_limit")

    assert [trial.task for trial in report.trials] == ["look", "look#8", "look#15"]
    assert "3 of its 15 steps were drilled" in report.notes[0]


def test_the_command_finds_that_the_research_example_needs_no_person_and_publishes_nothing(tmp_path):
    archive = tmp_path / "articles.jsonl"

    def dalsegno(*arguments):
        command, variables = [sys.executable, "-m", "dalsegno", *arguments], {"PRESS_ARCHIVE": str(archive)}
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)

    target = str(RESEARCH / "pipeline.py")
    dalsegno("run", target, "-i", "topic=tides", "--run-id", "tides")
    dalsegno("review", "tides", "--approve")
    assert dalsegno("resume", target, "tides").returncode == 0

    done = dalsegno("drill", target, "--json", "--fault", "crash", "--fail-on", "needs_a_person")

    report = json.loads(done.stdout)
    assert (done.returncode, report["steps"], len(report["trials"])) == (0, 9, 10)
    assert len(archive.read_text().splitlines()) == 1
