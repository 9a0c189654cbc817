import asyncio
import json
import threading
import time
from contextlib import suppress
from urllib.error import HTTPError

import pytest
from pydantic import BaseModel
from support.pipelines import agent, fails, last_said, raising, solo
from support.processes import wait_until

from dalsegno import (
    Context,
    Ensemble,
    Failure,
    OutcomeUnknownError,
    OutputParsingError,
    RunMismatchError,
    Runs,
    Task,
    ToolExecutionError,
    ValidationError,
    tool,
)
from dalsegno.testing import call

BUSY = Failure("overloaded", "Busy.")


class Receipt(BaseModel):
    id: str


def http_error(status):
    return HTTPError("http://127.0.0.1/pay", status, "No", {}, None)


def test_only_the_model_call_after_a_payment_is_retried():
    pay, calls = raising()
    assert solo(agent(call("flaky"), *[BUSY] * 4, "Paid", tools=[pay])).run().raw == "Paid"
    assert len(calls) == 1


def test_the_intent_is_on_disk_before_the_tool_runs():
    assert solo(lambda ctx: Runs().events(ctx.run_id)[-1].type).run().raw == "call_started"


def test_a_tools_own_transient_failure_is_retried_with_the_same_key():
    seen = []

    def pay(ctx: Context):
        seen.append((ctx.attempt, ctx.idempotency_key))
        if ctx.attempt < 3:
            raise BUSY

    solo(pay).run()
    assert seen == [(n, seen[0][1]) for n in (1, 2, 3)]


def test_a_key_outlives_a_failure_but_not_a_success_or_its_run():
    keys = []

    @tool(idempotent=True, allow_repeats=True)
    def pay(ctx: Context):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            raise Failure("unavailable", "Down.")

    solo(agent(*[call("pay")] * 3, "ok", tools=[pay])).run(run_id="r")
    solo(agent(call("pay"), "ok", tools=[pay]), ensemble={"store": ":memory:"}).run(run_id="r")
    assert [keys.index(key) for key in keys] == [0, 0, 2, 3]


@pytest.mark.parametrize(
    "error",
    [
        TimeoutError(),
        ConnectionResetError(),
        http_error(503),
        KeyError("bug"),
        json.JSONDecodeError("Bad", "", 0),
        Failure("timeout", "Slow."),
    ],
    ids=repr,
)
def test_anything_else_stops_the_run_until_a_person_settles_it(error):
    spare, spare_calls = raising()
    pay, calls = raising(error, fallback=spare)
    ensemble = solo(agent(call("flaky", query="q"), "Paid", tools=[pay]), optional=True)
    first = fails(OutcomeUnknownError, ensemble.run, run_id="r")
    assert (first.tool_name, first.tool_input, first.output.needs_human_review) == (
        "flaky",
        {"query": "q"},
        True,
    )
    assert fails(OutcomeUnknownError, ensemble.resume, "r").problem == first.problem
    fails(RunMismatchError, ensemble.resume, "r", from_task="work", repeat_effects=True)
    assert (len(calls), spare_calls) == (1, [])
    assert (ensemble.resume("r", retry_unknown=True).raw, len(calls)) == ("Paid", 2)


def test_a_result_that_cannot_be_recorded_is_no_reason_to_run_it_again():
    assert "not valid as str" in str(fails(OutcomeUnknownError, solo(raising(then=object())[0]).run))


@pytest.mark.parametrize(
    ("how", "told", "tries"),
    [
        ({"done": True, "result": "R-1"}, "R-1", 1),
        ({"done": True}, "took effect", 1),
        ({"retry": True}, "ok", 2),
    ],
)
def test_settling(how, told, tries):
    pay, calls = raising(TimeoutError())
    worker = agent(call("flaky"), "Paid", tools=[pay])
    fails(OutcomeUnknownError, solo(worker).run, run_id="r")
    Runs().settle("r", **how)
    assert (solo(worker).resume("r").raw, len(calls)) == ("Paid", tries)
    assert told in last_said(worker)
    fails(RunMismatchError, Runs().settle, "r", **how)


def _pay() -> Receipt:
    raise TimeoutError


def test_a_settled_result_comes_back_typed_and_a_wrong_one_can_be_corrected():
    fails(OutcomeUnknownError, solo(_pay).run, run_id="r")
    fails(ValidationError, Runs().settle, "r")
    Runs().settle("r", done=True, result="R-1")
    assert "Settle the call again" in str(fails(OutputParsingError, solo(_pay).resume, "r"))
    Runs().settle("r", done=True, result='{"id": "R-1"}')
    assert solo(_pay).resume("r").parsed == Receipt(id="R-1")


def test_a_handler_settled_without_the_result_that_it_owes_is_labelled():
    fails(OutcomeUnknownError, solo(_pay).run, run_id="r")
    Runs().settle("r", done=True)
    output = solo(_pay).resume("r")
    assert (output.is_complete, output.parsed, output.degraded) == (True, None, True)


def test_an_answer_that_was_due_in_time_outlasts_a_stall_of_the_loop():
    @tool(timeout=0.05)
    async def pay() -> str:
        asyncio.get_running_loop().call_soon(time.sleep, 0.1)  # another run's tool, say
        await asyncio.sleep(0.001)
        return "paid"

    output = solo(pay).run()
    assert (output.raw, output.failures) == ("paid", [])


def test_the_result_of_an_async_tool_that_outlasts_its_cancel_settles_the_call():
    @tool(timeout=0.05)
    async def pay() -> Receipt:
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()
        return Receipt(id="late")

    with suppress(OutcomeUnknownError):  # unless the result is on record by then
        solo(pay).run(run_id="r")
    wait_until(lambda: any(event.type == "call_finished" for event in Runs().events("r")))
    assert solo(pay).resume("r").parsed == Receipt(id="late")


@pytest.mark.parametrize("told_to_retry", [False, True])
def test_a_late_result_is_journaled_and_settles_the_call(told_to_retry):
    go, calls = threading.Event(), []

    @tool(timeout=0.05)
    def pay() -> Receipt:
        calls.append(go.wait(60))
        return Receipt(id="late")

    fails(OutcomeUnknownError, solo(pay).run, run_id="r")
    if told_to_retry:
        Runs().settle("r", retry=True)
    go.set()
    wait_until(lambda: any(event.type == "call_finished" for event in Runs().events("r")))
    assert Runs().get("r").status == "waiting"
    assert (solo(pay).resume("r").parsed, calls) == (Receipt(id="late"), [True])


def trip(undone, *, hotel_undo_errors=(), car=Failure("not_found", "No cars.")):  # noqa: B008
    errors = list(hotel_undo_errors)

    def cancel(receipt: Receipt, ctx: Context):
        undone.append((receipt, ctx.deps))
        if receipt.id == "hotel" and errors:
            raise errors.pop()

    def booking(name, **options):
        def book() -> Receipt:
            return Receipt(id=name)

        return tool(book, name=name, **options)

    clerk = agent(
        call("hotel"),
        call("email"),
        "ok",
        role="Clerk",
        tools=[booking("hotel", undo=cancel), booking("email")],
    )
    planner = agent(call("delegate_to_clerk", task="Book"), "ok", delegates=[clerk])
    tasks = [Task("Fly", handler=booking("flight", undo=cancel)), Task("Stay", agent=planner)]
    ensemble = Ensemble([*tasks, Task("Drive", handler=raising(car)[0])])
    fails(ToolExecutionError, ensemble.run, run_id="r")
    return ensemble


def test_a_rollback_undoes_newest_first_once_each_and_the_run_is_over():
    undone = []
    ensemble = trip(undone)
    result = ensemble.rollback("r", deps="deps")
    assert (result.undone, result.without_undo, result.is_complete) == (["hotel", "flight"], ["email"], True)
    assert ensemble.rollback("r") == result
    assert undone == [(Receipt(id="hotel"), "deps"), (Receipt(id="flight"), "deps")]
    assert Runs().get("r").rolled_back
    assert "rolled back" in str(fails(RunMismatchError, ensemble.resume, "r"))


@pytest.mark.parametrize("error", [Failure("unavailable", "Closed."), RuntimeError("Closed.")], ids=repr)
def test_a_failed_undo_is_reported_the_rest_still_run_and_only_a_refused_one_is_repeated(error):
    undone = []
    ensemble = trip(undone, hotel_undo_errors=[error])
    result = ensemble.rollback("r")
    assert (result.undone, [failure.source for failure in result.failures]) == (["flight"], ["hotel"])
    assert "Closed." in Runs().get("r").cause
    if not isinstance(error, Failure):
        assert (ensemble.rollback("r").is_complete, len(undone)) == (False, 2)
        Runs().settle("r", retry=True)
    assert ensemble.rollback("r").is_complete
    assert [receipt.id for receipt, _ in undone] == ["hotel", "flight", "hotel"]


def test_a_rollback_is_refused_while_a_call_is_unsettled_or_an_undo_is_out_of_reach():
    undone = []
    ensemble = trip(undone, car=TimeoutError())
    assert "ensemble.rollback('r')" in str(fails(OutcomeUnknownError, ensemble.rollback, "r"))
    Runs().settle("r", retry=True)
    fails(RunMismatchError, Ensemble(ensemble.tasks[:1]).rollback, "r")
    assert undone == []


def test_an_idempotent_call_with_an_undo_is_repeated_freely_but_never_passed_over_by_a_rollback():
    undone = []
    errors = [TimeoutError(), Failure("unavailable", "Down.")]
    pay, calls = raising(*errors * 2, idempotent=True, undo=lambda receipt: undone.append(receipt))
    assert not isinstance(fails(ToolExecutionError, solo(pay).run, run_id="r"), OutcomeUnknownError)
    fails(ToolExecutionError, solo(pay).resume, "r")
    fails(RunMismatchError, solo(pay).resume, "r", from_task="work")
    assert len(fails(OutcomeUnknownError, solo(pay).rollback, "r").output.unsettled_calls) == 1
    Runs().settle("r", done=True, result="R-1")
    assert (solo(pay).rollback("r").undone, undone, len(calls)) == (["flaky"], ["R-1"], 4)


@pytest.mark.parametrize("error", [ValueError("No."), Failure("malformed_output", "Junk.")], ids=repr)
def test_an_idempotent_call_that_was_refused_leaves_nothing_in_doubt(error):
    pay, _ = raising(error, idempotent=True, refusals=[ValueError], undo=lambda receipt: None)
    fails(ToolExecutionError, solo(pay).run, run_id="r")
    assert solo(pay).rollback("r").undone == []
