import asyncio
import threading
import time
from datetime import timedelta

import pytest
from support.pipelines import agent, fails, last_said, names, raising, solo, step

from dalsegno import (
    Budget,
    Decision,
    Ensemble,
    Failure,
    OutputParsingError,
    Review,
    ReviewClosedError,
    ReviewTimeoutError,
    Runs,
    Task,
    TaskExecutionError,
    ValidationError,
    ask_human,
    tool,
)
from dalsegno.testing import call


def answering(*decisions):
    """Ensemble options with a reviewer who gives these decisions in turn, and the requests that they saw."""
    seen = []

    def reviewer(request):
        seen.append(request)
        return decisions[len(seen) - 1]

    return {"reviewer": reviewer}, seen


def decide(decision, **options):
    (request,) = Runs().pending()
    Runs().decide(request.id, decision, **options)
    return request


def refunds(*amounts, **review):
    paid = []

    def refund(amount: float) -> str:
        paid.append(amount)
        return f"Paid {amount}"

    steps = [call("refund", amount=amount) for amount in amounts]
    return agent(*steps, "Done", tools=[tool(refund, review=Review(**review))]), paid


def test_with_no_reviewer_the_run_parks_and_goes_on_the_next_day(clock):
    checked = []
    task = Task(
        "Write", name="write", agent=agent("Draft"), review=Review(), output_guardrails=[checked.append]
    )
    ensemble = Ensemble([task, step("send", context=[])])
    parked = ensemble.run(run_id="r")
    assert (parked.status, parked.exit_reason, parked.completed_outputs) == ("waiting", None, [])
    assert [output.raw for output in parked.pending_outputs] == ["Draft"]
    assert ensemble.resume("r").pending_reviews == parked.pending_reviews == Runs().pending()
    clock.advance(timedelta(days=1))
    request = decide(Decision.approve(), by="ops")
    decided = Runs().events("r")[-1]
    assert (request.output.raw, decided.data["by"], decided.at.timestamp()) == ("Draft", "ops", clock.now())
    assert "approve by ops" in str(fails(ReviewClosedError, Runs().decide, request.id, Decision.stop()))
    assert (ensemble.resume("r").is_complete, len(checked)) == (True, 1)


def test_a_handler_is_reviewed_before_it_runs():
    send, calls = raising()
    ensemble = solo(send, review=Review("Send {query}?"))
    ensemble.run({"query": "it"}, run_id="r")
    assert "can't take revise" in str(fails(ValidationError, decide, Decision.revise("Better")))
    request = decide(Decision.edit('{"query": "that"}'))
    assert (request.prompt, request.tool_name, request.arguments, calls) == (
        "Send it?",
        "flaky",
        {"query": "it"},
        [],
    )
    ensemble.resume("r")
    assert calls == ["that"]


def test_revising_twice_writes_one_row_and_each_round_is_its_own_request():
    write, rows = raising()
    worker = agent(call("flaky"), "v1", call("flaky", query=""), "v2", call("flaky"), "v3", tools=[write])
    options, seen = answering(Decision.revise("Shorter"), Decision.revise("Kinder"), Decision.approve())
    output = solo(worker, review=Review(), ensemble=options).run()
    assert (output.raw, output.degraded, len(rows), last_said(worker)) == ("v3", False, 1, "ok")
    assert [request.output.raw for request in seen] == ["v1", "v2", "v3"]
    assert len({request.id for request in seen}) == 3
    assert "Shorter" in last_said(worker, 2)


def test_endless_revising_is_bounded():
    worker = agent(*["Draft"] * 9, max_iterations=4)
    fails(
        TaskExecutionError,
        solo(worker, review=Review(), ensemble={"reviewer": lambda r: Decision.revise("No")}).run,
    )
    assert len(worker.model.requests) == 4


def test_an_edit_must_pass_the_type_and_the_guardrails():
    options, seen = answering(Decision.edit("many"), Decision.edit("13"), Decision.edit("7"))
    unlucky = [lambda output: "Unlucky" if output.parsed == 13 else None]
    output = solo(
        agent("1"), output_type=int, output_guardrails=unlucky, review=Review(), ensemble=options
    ).run()
    assert (output.parsed, output.degraded, seen[0].output.parsed) == (7, False, 1)
    assert "not valid as int" in seen[1].problem
    assert "Unlucky" in seen[2].problem


def test_endless_bad_edits_are_bounded_and_covered_by_nothing():
    options = {"reviewer": lambda request: Decision.edit("many")}
    ensemble = solo(agent("1"), output_type=int, review=Review(), optional=True, ensemble=options)
    fails(OutputParsingError, ensemble.run)


def test_a_rejected_task_has_no_output_and_later_tasks_may_go_on_and_see_why():
    worker = agent("DRAFT", "ok")
    tasks = [
        Task("1", name="write", agent=worker, review=Review(on_reject="continue"), fallback=lambda: "x"),
        Task("2", agent=worker),
    ]
    output = Ensemble(tasks, reviewer=lambda request: Decision.reject("Too rude")).run()
    assert (output.is_complete, output.degraded, "write" in output, output.pending_outputs) == (
        True,
        True,
        False,
        [],
    )
    assert "Too rude" in last_said(worker)
    assert "DRAFT" not in last_said(worker)


def test_a_fallbacks_result_is_reviewed_too():
    output = solo(agent(Failure("quota", "Spent.")), fallback=lambda: "stock", review=Review()).run()
    (request,) = output.pending_reviews
    assert (request.output.raw, request.output.degraded) == ("stock", True)


@pytest.mark.parametrize("in_process", [True, False])
def test_a_stop_is_user_exit_early_and_a_resume_asks_again(in_process):
    options = answering(Decision.stop(), None)[0] if in_process else {}
    ensemble = Ensemble([step("a"), Task("b", name="b", agent=agent("Draft"), review=Review())], **options)
    output = ensemble.run(run_id="r")
    if not in_process:
        decide(Decision.stop())
        assert Runs().get("r").exit_reason == "user_exit_early"
        output = ensemble.resume("r")
    assert (output.exit_reason, output.needs_human_review) == ("user_exit_early", False)
    assert (names(output.completed_outputs), names(output.pending_outputs)) == (["a"], ["b"])
    assert ensemble.resume("r").pending_reviews[0].output.raw == "Draft"


def test_expiry_with_no_process_alive_is_a_timeout_and_never_an_approval(clock):
    worker, paid = refunds(500, timeout=60)
    (request,) = solo(worker).run(run_id="r").pending_reviews
    clock.advance(60)
    seen = Runs().get("r")
    assert (seen.status, seen.exit_reason, seen.needs_human_review) == ("finished", "timeout", True)
    assert (Runs().pending(), [run.run_id for run in Runs().list(exit_reason="timeout")]) == ([], ["r"])
    fails(ReviewClosedError, Runs().decide, request.id, Decision.approve())
    assert (solo(worker).resume("r").cause, Runs().get("r").exit_reason) == (seen.cause, "timeout")
    assert solo(worker).resume("r").pending_reviews[0].id != request.id
    assert paid == []


def test_a_reviewer_who_never_answers_is_a_timeout():
    options = {"reviewer": lambda request: threading.Event().wait()}
    assert solo(agent("Draft"), review=Review(timeout=0.1), ensemble=options).run().exit_reason == "timeout"


def test_a_reviewer_who_answers_too_late_is_refused(clock):
    worker, paid = refunds(500, timeout=60)
    output = solo(worker, ensemble={"reviewer": lambda r: clock.advance(61) or Decision.approve()}).run()
    assert (output.exit_reason, paid) == ("timeout", [])


def test_on_timeout_fail_raises(clock):
    ensemble = solo(agent("Draft"), review=Review(timeout=60, on_timeout="fail"), optional=True)
    ensemble.run(run_id="r")
    clock.advance(61)
    assert Runs().get("r").exit_reason == "error"
    assert fails(ReviewTimeoutError, ensemble.resume, "r").task_name == "work"


def test_on_timeout_continue_goes_on_and_asks_for_a_look(clock):
    ensemble = solo(agent("Draft"), review=Review(timeout=60, on_timeout="continue"))
    ensemble.run(run_id="r")
    clock.advance(61)
    output = ensemble.resume("r")
    assert (output.raw, output.needs_human_review, output["work"].recovery_path) == (
        "Draft",
        True,
        ["unreviewed"],
    )


def test_waiting_for_a_person_counts_against_no_timeout(clock):
    options = {"reviewer": lambda r: clock.advance(999) or Decision.approve(), "budget": Budget(deadline=60)}
    assert solo(refunds(500)[0], timeout=60, ensemble=options).run().is_complete


def test_only_if_sees_the_request_and_a_bug_in_it_asks():
    worker, paid = refunds(50, 0, only_if=lambda request: 200 / request.arguments["amount"] < 1)
    output = solo(worker).run()
    assert (paid, output.pending_reviews[0].arguments, len(output.side_errors)) == ([50], {"amount": 0}, 1)


@pytest.mark.parametrize(
    ("decision", "amounts", "told", "degraded"),
    [
        (Decision.approve(), [500], "Paid 500.0", False),
        (Decision.edit('{"amount": 200}'), [200], 'changed the arguments to {"amount": 200.0}', False),
        (Decision.revise("Offer half"), [], "Offer half", False),
        (Decision.reject("Too much"), [], "Too much", True),
    ],
)
def test_each_decision_about_a_tool_call(decision, amounts, told, degraded):
    worker, paid = refunds(500)
    output = solo(worker, fallback=lambda: "x", ensemble={"reviewer": lambda request: decision}).run()
    assert (output.raw, paid, output.degraded, output.failures) == ("Done", amounts, degraded, [])
    assert told in last_said(worker)


def test_an_approval_holds_through_retries():
    pay, calls = raising(Failure("overloaded", "Busy."), review=Review())
    options, seen = answering(Decision.approve())
    solo(agent(call("flaky"), "ok", tools=[pay]), ensemble=options).run()
    assert (len(calls), len(seen)) == (2, 1)


def test_a_tools_result_can_be_held_for_review():
    worker, paid = refunds(5, when="after")
    solo(worker).run(run_id="r")
    assert decide(Decision.reject()).output.raw == "Paid 5.0"
    solo(worker).resume("r")
    assert (paid, "Paid" in last_said(worker)) == ([5], False)


def test_each_of_two_parallel_decisions_reaches_its_own_call():
    (a, paid_a), (b, paid_b) = refunds(1), refunds(2)
    tasks = [Task("a", name="a", agent=a), Task("b", name="b", agent=b), step("c")]
    ensemble = Ensemble(tasks, workflow="parallel", max_concurrency=1)
    parked = ensemble.run(run_id="r")
    for request in parked.pending_reviews:
        Runs().decide(request.id, Decision.approve() if request.task_name == "a" else Decision.reject())
    assert (names(parked.completed_outputs), ensemble.resume("r").is_complete) == (["c"], True)
    assert (paid_a, paid_b) == ([1], [])


def test_a_stop_outranks_a_timeout_and_both_outrank_waiting(clock):
    tasks = [
        step(name, review=Review(timeout=timeout)) for name, timeout in (("a", None), ("b", 60), ("c", None))
    ]
    ensemble = Ensemble(tasks, workflow="parallel")
    for run_id, ending in (("stopped", "user_exit_early"), ("expired", "timeout")):
        first = next(each for each in ensemble.run(run_id=run_id).pending_reviews if each.task_name == "a")
        if run_id == "stopped":
            Runs().decide(first.id, Decision.stop())
        clock.advance(61)
        assert Runs().get(run_id).exit_reason == ensemble.resume(run_id).exit_reason == ending


@pytest.mark.parametrize("reviewer", [lambda request: True, lambda request: 1 / 0])
def test_a_broken_reviewer_approves_nothing(reviewer):
    output = solo(agent("Draft"), review=Review(), ensemble={"reviewer": reviewer}).run()
    assert (output.status, output.side_errors[0].source) == ("waiting", "reviewer")


def test_a_decision_from_elsewhere_ends_the_wait_for_the_reviewer():
    async def absent(request):
        await asyncio.to_thread(Runs().decide, request.id, Decision.edit("From the inbox"))
        await asyncio.Event().wait()

    assert solo(agent("Draft"), review=Review(), ensemble={"reviewer": absent}).run().raw == "From the inbox"


def test_an_agent_can_ask_a_question():
    worker = agent(call("ask_human", question="Which {port}?"), "ok", tools=[ask_human])
    solo(worker).run({"port": "x"}, run_id="r")
    assert decide(Decision.edit("Brest")).prompt == "Which {port}?"
    assert (solo(worker).resume("r").degraded, last_said(worker)) == (False, "Brest")


def test_cancelling_a_parked_run_closes_its_review_and_leaves_it_resumable():
    ensemble = solo(agent("Draft"), review=Review())
    (request,) = ensemble.run(run_id="r").pending_reviews
    assert Runs().cancel("r", by="ops").cause == "Cancelled by ops."
    fails(ReviewClosedError, Runs().decide, request.id, Decision.approve())
    assert ensemble.resume("r").status == "waiting"


def test_cancelling_a_live_run_cuts_a_model_call_short():
    async def hang(request):
        await asyncio.to_thread(Runs().cancel, "r")
        await asyncio.Event().wait()

    ensemble = solo(agent(hang, "ok"))
    output = ensemble.run(run_id="r")
    assert (output.exit_reason, output.failures) == ("user_exit_early", [])
    assert ensemble.resume("r").raw == "ok"


def test_cancelling_a_live_run_lets_its_side_effect_finish_and_starts_no_other():
    def pay():
        Runs().cancel("r")
        time.sleep(1.5)

    send, calls = raising()
    output = solo(agent([call("pay"), call("flaky")], tools=[pay, send])).run(run_id="r")
    assert (output.exit_reason, output.unsettled_calls, calls) == ("user_exit_early", [], [])


@pytest.mark.parametrize(
    ("on_timeout", "ending"), [("exit", "timeout"), ("fail", "error"), ("continue", "completed")]
)
def test_a_gate_that_expires_while_a_sibling_works_is_heeded_at_once(on_timeout, ending, clock):
    def outlast():
        while not Runs().pending():
            time.sleep(0.01)
        clock.advance(61)
        while not any(event.type == "review_expired" for event in Runs().events(Runs().list()[0].run_id)):
            time.sleep(0.01)
        time.sleep(0.5)

    gated = step("a", review=Review(when="after", timeout=60, on_timeout=on_timeout))
    ensemble = Ensemble([gated, step("b", outlast), step("c", context=["b"])], workflow="parallel")
    output = fails(ReviewTimeoutError, ensemble.run).output if on_timeout == "fail" else ensemble.run()
    assert (output.exit_reason, "c" in output) == (ending, ending == "completed")
    assert Runs().events(output.run_id)[-1].type == "run_finished"


def test_revising_a_tools_result_does_not_repeat_its_effect_and_the_result_is_reviewed_again():
    worker, paid = refunds(5, 5, when="after")
    options, seen = answering(Decision.revise("Again"), Decision.approve())
    solo(worker, ensemble=options).run()
    assert (paid, [request.output.raw for request in seen], last_said(worker)) == (
        [5],
        ["Paid 5.0"] * 2,
        "Paid 5.0",
    )


@pytest.mark.parametrize(("again", "edits"), [("a", []), ("b", []), ("c", [Decision.edit('{"query": "b"}')])])
def test_an_edited_call_is_not_repeated_after_a_revise(again, edits):
    pay, calls = raising(review=Review())
    worker = agent(call("flaky", query="a"), "v1", call("flaky", query=again), "v2", tools=[pay])
    options, _ = answering(
        Decision.edit('{"query": "b"}'), Decision.revise("Kinder"), *edits, Decision.approve()
    )
    assert (solo(worker, review=Review(), ensemble=options).run().raw, calls) == ("v2", ["b"])


def test_a_request_stands_when_its_review_is_taken_out_of_the_code():
    send, calls = raising()
    solo(send, review=Review()).run(run_id="r")
    assert solo(send).resume("r").status == "waiting"
    decide(Decision.reject("No"))
    assert (solo(send).resume("r").degraded, calls) == (True, [])
