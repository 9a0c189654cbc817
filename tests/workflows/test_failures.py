"""Steps that fail, and functions that raise."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import SecretStr
from support.pipelines import fails, names, raising
from support.workflows import answer, asked, crash_once, crashed, echo, payments

from dalsegno import (
    AgentExecutionError,
    Context,
    Decision,
    Failure,
    Flow,
    ParallelExecutionError,
    Recovery,
    RunMismatchError,
    TaskExecutionError,
    ToolExecutionError,
    WorkflowError,
    tool,
    workflow,
)
from dalsegno.workflows import sequencer

NO = Failure("bad_request", "No.")


def test_a_failed_step_ends_the_run_and_a_resume_tries_it_afresh():
    worker, (flaky, calls) = echo(), raising(NO)

    @workflow
    async def job(flow: Flow):
        return [await flow.ask(worker, "one"), await flow.call(flaky)]

    error = fails(ToolExecutionError, job.run, run_id="r")
    assert (error.task_name, error.output.exit_reason, names(error.completed_outputs)) == (
        "flaky",
        "error",
        ["Echo"],
    )
    assert "job.resume('r')" in str(error)
    output = job.resume("r")

    assert (output.parsed, output.degraded, len(calls)) == (["one #1", "ok"], False, 2)


def test_a_caught_failure_degrades_the_run():
    worker = echo(failing=["one"])

    @workflow
    async def job(flow: Flow):
        try:
            return await flow.ask(worker, "one")
        except AgentExecutionError as error:
            return f"no answer: {error.failure.kind}"

    output = job.run(run_id="r")

    assert (output.raw, output.degraded, job.runs.get("r").degraded) == ("no answer: bad_request", True, True)
    assert [each.kind for each in output.failures] == ["bad_request"]


def fallback_then_review():
    (flaky, calls), (pay, paid), caught = raising(NO), payments(), []

    @workflow
    async def job(flow: Flow):
        try:
            result = await flow.call(flaky, "x")
        except ToolExecutionError as error:
            caught.append(
                (str(error), error.failure.kind, error.tool_name, error.tool_input, error.task_name)
            )
            result = await pay("plan B")
        return await flow.review("Fine?", result)

    job.run(run_id="r")
    return job, calls, paid, caught


def test_a_replay_raises_a_failure_again_if_a_step_followed_it():
    job, calls, paid, caught = fallback_then_review()

    output = answer(job)

    assert (output.raw, output.degraded, len(calls), paid) == ("receipt for plan B", True, 1, ["plan B"])
    assert caught[1] == caught[0]


def test_retry_failed_tries_it_again_and_the_effect_of_plan_b_still_counts():
    job, calls, paid, _ = fallback_then_review()
    (effect,) = job.runs.get("r").effects

    output = job.resume("r", retry_failed=True, waive=[effect.call_id])

    assert (output.pending_reviews[-1].output.raw, len(calls), paid) == ("ok", 2, ["plan B"])


def test_a_failure_that_no_step_followed_is_tried_afresh_though_it_was_caught():
    (flaky, _), crash = raising(NO), crash_once()

    @workflow
    async def job(flow: Flow):
        try:
            return await flow.call(flaky)
        except TaskExecutionError:
            crash()

    crashed(job)
    output = job.resume("r")

    assert (output.raw, output.degraded) == ("ok", False)


def test_an_error_that_a_cleanup_step_followed_says_how_to_try_again():
    (flaky, _), worker = raising(NO), echo()

    @workflow
    async def job(flow: Flow):
        try:
            return await flow.call(flaky)
        finally:
            await flow.ask(worker, "tidy up")

    error = fails(ToolExecutionError, job.run, run_id="r")

    assert ("retry_failed=True" in str(error), "--retry-failed" in error.output.next_step) == (True, True)
    assert str(fails(ToolExecutionError, job.resume, "r")) == str(error)
    output = job.resume("r", retry_failed=True)
    assert (output.raw, output.degraded, asked(worker)) == ("ok", False, ["tidy up"])


def test_a_later_step_of_another_branch_does_not_fix_a_failure():
    failing = ["bad"]
    worker = echo(delays={"slow": 0.05}, failing=failing)

    @workflow
    async def job(flow: Flow):
        async def other():
            await flow.ask(worker, "slow")
            return await flow.ask(worker, "later")

        both = await asyncio.gather(flow.ask(worker, "bad"), other(), return_exceptions=True)
        if isinstance(both[0], Exception):
            raise both[0]
        return both[0]

    fails(AgentExecutionError, job.run, run_id="r")
    failing.clear()
    output = job.resume("r")

    assert (output.raw, output.degraded, asked(worker)) == ("bad #4", False, ["bad", "slow", "later", "bad"])


def test_a_later_step_of_the_branch_that_awaited_it_does():
    failing = ["bad"]
    worker = echo(failing=failing)

    @workflow
    async def job(flow: Flow):
        both = await asyncio.gather(flow.ask(worker, "bad"), flow.ask(worker, "good"), return_exceptions=True)
        return await flow.review("Fine?", " ".join(each for each in both if isinstance(each, str)))

    job.run(run_id="r")
    failing.clear()
    output = answer(job)

    assert (output.raw, output.degraded, asked(worker)) == ("good #2", True, ["bad", "good"])


def test_retry_failed_does_not_add_plan_a_to_plan_b_and_can_be_taken_back():
    job, calls, paid, _ = fallback_then_review()

    assert "A plain resume keeps that failure" in str(
        fails(RunMismatchError, job.resume, "r", retry_failed=True)
    )
    job.resume("r")
    assert (answer(job).raw, len(calls), paid) == ("receipt for plan B", 1, ["plan B"])


@pytest.mark.parametrize("label_by", ["agent", "child"])
@pytest.mark.parametrize("is_reviewed", [False, True])
def test_a_retry_that_succeeded_is_taken_back_too_and_is_not_paid_for_again(label_by, is_reviewed):
    failing, (pay, paid) = ["label"], payments()
    writer = echo(failing=failing)
    child = workflow(lambda flow: flow.ask(writer, "label"), name="child")

    @workflow
    async def job(flow: Flow):
        try:
            label = await flow.ask(writer, "label") if label_by == "agent" else (await flow.run(child)).raw
            if is_reviewed:
                await flow.review("Ship it?")
            await pay(label)
        except TaskExecutionError:
            await pay("refund")
        await flow.review("Close it?")

    def retry(**options):
        output = job.resume("r", retry_failed=True, **options)
        for review in (each for each in output.pending_reviews if each.prompt == "Ship it?"):
            job.runs.decide(review.id, Decision.approve())
            job.resume("r")

    (refund,) = job.run(run_id="r").effects
    failing.clear()
    assert "A plain resume keeps that failure" in str(fails(RunMismatchError, retry))
    output = job.resume("r")
    assert (output.pending_reviews[0].prompt, output.degraded, paid) == ("Close it?", True, ["refund"])

    retry(waive=[refund.call_id])
    assert (paid, asked(writer)) == (["refund", "label #2"], ["label", "label"])


def test_so_is_one_that_changes_a_keyed_side_effect():
    failing, (pay, paid) = ["letter"], payments()
    writer = echo(failing=failing)

    @workflow
    async def job(flow: Flow):
        (letter,) = await asyncio.gather(flow.ask(writer, "letter"), return_exceptions=True)
        await flow.call(pay, letter if isinstance(letter, str) else "a form letter", key="mail")
        await flow.review("Close it?")

    job.run(run_id="r")
    failing.clear()

    assert "A plain resume keeps" in str(fails(RunMismatchError, job.resume, "r", retry_failed=True))
    job.resume("r")
    assert (answer(job).is_complete, paid) == (True, ["a form letter"])


def test_retry_failed_says_that_it_leaves_a_completed_run_as_it_is(caplog):
    writer = echo(failing=["one"])

    @workflow
    async def job(flow: Flow):
        await asyncio.gather(flow.ask(writer, "one"), return_exceptions=True)

    job.run(run_id="r")

    assert (job.resume("r", retry_failed=True).degraded, asked(writer)) == (True, ["one"])
    assert "none of its steps is tried again" in caplog.text


def booking(limit):
    """Bookings under a semaphore, of which the first two are refused until `refused` is cleared."""
    refused, booked, cancelled = {"a", "b"}, [], []

    @tool(undo=lambda result: cancelled.append(result))
    async def book(room: str) -> str:
        if room in refused:
            raise NO
        booked.append(room)
        return room

    @workflow
    async def job():
        slots = asyncio.Semaphore(limit)

        async def one(room):
            async with slots:
                return await book(room)

        rooms = await asyncio.gather(*map(one, "abcde"), return_exceptions=True)
        for error in (each for each in rooms if isinstance(each, Exception)):
            raise error
        return rooms

    fails(ToolExecutionError, job.run, run_id="r")
    return job, refused, booked, cancelled


@pytest.mark.parametrize("limit", [1, 2])
def test_a_failed_step_is_tried_afresh_though_it_holds_up_the_recorded_ones(limit, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 3600)
    job, refused, booked, _ = booking(limit)
    refused.clear()

    assert (job.resume("r").parsed, sorted(booked)) == (list("abcde"), list("abcde"))


def test_a_rollback_gets_past_a_failed_step_that_holds_a_semaphore(monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 3600)
    job, _, booked, cancelled = booking(1)

    assert (job.rollback("r").failures, cancelled, booked) == ([], list("edc"), list("cde"))


def test_a_failure_that_another_branch_made_up_for_is_raised_again():
    (flaky, calls), (pay, paid) = raising(NO), payments()

    @workflow
    async def job(flow: Flow):
        failures = asyncio.Queue()

        async def work():
            try:
                await flow.call(flaky)
            except ToolExecutionError:
                failures.put_nowait("card")
            await asyncio.Queue().get()

        worker = asyncio.create_task(work())
        receipt = await pay(f"invoice for the {await failures.get()}")
        worker.cancel()
        return await flow.review("Fine?", receipt)

    job.run(run_id="r")

    assert (answer(job).degraded, len(calls), paid) == (True, 1, ["invoice for the card"])


def test_a_retry_loop_replays_its_failures_and_then_its_result():
    (flaky, calls), crash = raising(NO, NO), crash_once()

    @workflow
    async def job(flow: Flow):
        for tries in range(1, 5):
            try:
                await flow.call(flaky)
            except TaskExecutionError:
                continue
            crash()
            return tries
        return None

    crashed(job)

    assert (job.resume("r").parsed, len(calls)) == (3, 3)


def test_steps_in_flight_finish_when_a_sibling_fails():
    failing = ["bad"]
    worker = echo(delays={"slow": 0.1}, failing=failing)

    @workflow
    async def job(flow: Flow):
        return await asyncio.gather(flow.ask(worker, "bad"), flow.ask(worker, "slow"))

    assert [each.raw for each in fails(AgentExecutionError, job.run, run_id="r").completed_outputs] == [
        "slow #2"
    ]
    failing.clear()

    assert job.resume("r").parsed == ["bad #3", "slow #2"]


def test_a_task_groups_failures_are_raised_as_the_steps_errors():
    worker = echo(failing=["a", "b"])

    @workflow
    async def job(flow: Flow, prompts: str):
        async def ask(prompt):
            try:
                await flow.ask(worker, prompt)
            except AgentExecutionError as error:
                errors.append(error)

        errors = []
        async with asyncio.TaskGroup() as group:
            for prompt in prompts:
                group.create_task(ask(prompt))
        raise ExceptionGroup("failed", errors)

    assert fails(AgentExecutionError, job.run, {"prompts": "a"}).failure.message == "No a."
    assert len(fails(ParallelExecutionError, job.run, {"prompts": "ab"}).errors) == 2


@pytest.mark.parametrize("fault", [lambda: {}["price"], lambda: sys.exit(2)])
@pytest.mark.parametrize("is_async", [True, False])
def test_the_functions_own_exception_ends_the_run_and_a_resume_goes_on(fault, is_async):
    (pay, paid), faults = payments(), [fault]

    def finish(receipt):
        while faults:
            faults.pop()()
        return receipt

    async def with_async(flow):
        return finish(await flow.call(pay, "rent"))

    job = workflow(with_async if is_async else lambda flow: finish(flow.call(pay, "rent")), name="job")
    error = fails(WorkflowError, job.run, run_id="r")

    assert (error.output.exit_reason, len(error.effects), error.failure.kind) == ("error", 1, "unexpected")
    assert "Workflow 'job' failed: it raised" in str(error)
    assert "test_failures.py, line" in job.runs.get("r").cause
    assert (job.resume("r").raw, paid) == ("receipt for rent", ["rent"])
    assert job.runs.stats().runs == 1


@pytest.mark.parametrize("source", ["argument", "secret type", "result", "child", "thread"])
def test_a_secret_that_a_step_has_seen_is_hidden_in_later_errors(source):
    secret = f"correct-horse-{source.replace(' ', '-')}"

    def log_in(password=None, credentials=None):
        return {"access_token": secret} if source == "result" else None

    def leak():
        raise ValueError(f"{secret} is wrong")

    @workflow
    def child(password: str): ...

    @workflow
    def job(flow):
        if source == "child":
            flow.run(child, {"password": secret})
        given = {"argument": {"password": secret}, "secret type": {"credentials": [SecretStr(secret)]}}
        flow.call(log_in, **given.get(source, {}), key="log in")
        with ThreadPoolExecutor() as pool:
            pool.submit(flow.call, leak).result() if source == "thread" else leak()

    error = fails(
        TaskExecutionError, job.run, run_id="r", deps={"token": secret} if source == "thread" else None
    )

    assert "[redacted] is wrong" in str(error)
    assert secret not in f"{error} {job.runs.get('r').cause} {job.runs.get('r').failures}"


def test_a_secret_in_the_functions_exception_is_redacted():
    @workflow
    def job():
        raise ValueError("Bad key sk-abcdefghijklmnopqrstuvwxyz123456")

    error = fails(WorkflowError, job.run, run_id="r")

    assert "abcdefghij" not in f"{error} {error.failure.to_dict()} {job.runs.events('r')}"
    assert (error.__cause__, error.__context__) == (None, None)


@pytest.mark.parametrize("is_answered", [True, False])
def test_retry_failed_does_not_ship_what_an_idempotent_tool_has_refunded_under_its_key(is_answered):
    failing, (pay, paid) = ["label"], payments()
    writer = echo(failing=failing)

    @tool(idempotent=True, recovery=Recovery(attempts=1))
    async def refund(ctx: Context) -> None:
        assert ctx.idempotency_key
        if not is_answered:
            raise TimeoutError

    @workflow
    async def job(flow: Flow):
        try:
            await pay(await flow.ask(writer, "label"))
        except TaskExecutionError:
            await asyncio.gather(refund(), return_exceptions=True)
        await flow.review("Close it?")

    job.run(run_id="r")
    failing.clear()

    for _ in range(2):
        assert "recorded: refund()" in str(fails(RunMismatchError, job.resume, "r", retry_failed=True))
    assert (len(job.resume("r").pending_reviews), paid) == (1, [])
