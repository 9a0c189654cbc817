"""A failed side effect did nothing only if its tool says so."""

import asyncio
import sys
import threading
from urllib.error import HTTPError

import pytest
from langchain_core.tools import ToolException
from support.pipelines import agent, fails, last_said, raising, solo, throw, while_handling
from support.workflows import Crash

from dalsegno import (
    Failure,
    OutcomeUnknownError,
    Recovery,
    TaskExecutionError,
    ToolExecutionError,
    ValidationError,
    tool,
    workflow,
)
from dalsegno.testing import call


class CardDeclined(Exception):
    pass


def http_error(status):
    return HTTPError("http://127.0.0.1/pay", status, "No", {}, None)


def from_a_nested_run(rethrow):
    inner = solo(raising(Failure("bad_request", "No."))[0], ensemble={"store": ":memory:"})
    raise rethrow(fails(ToolExecutionError, inner.run))


UNDECLARED = {
    "a number that does not parse": lambda: int("1,030"),
    "a missing folder": lambda: throw(FileNotFoundError()),
    "a second request's 429": lambda: throw(http_error(429)),
    "a second connection": lambda: throw(ConnectionRefusedError()),
}
NEVER = {
    "a ladder's failure": lambda: Recovery(attempts=2).call(throw, Failure("rate_limit", "Wait.")),
    "a nested run's error": lambda: from_a_nested_run(lambda error: error),
    "a nested run's failure": lambda: from_a_nested_run(lambda error: error.failure),
    "its own word after a timeout": lambda: while_handling(TimeoutError(), Failure("overloaded", "Busy.")),
    "a listed type after a 502": lambda: while_handling(http_error(502), CardDeclined()),
    "a framework's word after a reset": lambda: while_handling(ConnectionResetError(), ToolException("No.")),
    "a redirect": lambda: throw(http_error(303)),
    "a 408": lambda: throw(http_error(408)),
    "a result that can't be stored": object,
    "sys.exit": lambda: sys.exit(0),
    "a cancellation": lambda: throw(asyncio.CancelledError()),
}


@pytest.mark.parametrize("fault", [*UNDECLARED, *NEVER])
def test_a_fault_after_the_effect_asks_a_person(fault):
    paid = []

    def pay():
        paid.append("card")
        return (UNDECLARED | NEVER)[fault]()

    refusals = [Exception] if fault in NEVER else []
    ensemble = solo(tool(pay, refusals=refusals, fallback=lambda: paid.append("cheque")), optional=True)
    errors = [fails(OutcomeUnknownError, ensemble.run, run_id="r") for _ in range(2)]
    assert paid == ["card"]
    assert all(cure in str(errors[0]) for cure in ("idempotent=True", "refusals=", "verify="))


@pytest.mark.parametrize(
    "error",
    [CardDeclined("No."), http_error(422), ToolException("No."), Failure("not_found", "No.")],
    ids=repr,
)
def test_a_declared_refusal_is_told_to_the_model(error):
    pay, calls = raising(error, refusals=[CardDeclined, HTTPError])
    worker = agent(call("flaky"), "Could not pay", tools=[pay])
    output = solo(worker).run()
    assert (output.degraded, output.effects, len(calls)) == (True, [], 1)
    assert last_said(worker).startswith("The call failed")


def test_a_declared_refusal_that_will_pass_is_retried():
    pay, calls = raising(http_error(429), ConnectionRefusedError(), refusals=[OSError])
    output = solo(pay).run()
    assert (output.degraded, len(output.effects), len(calls)) == (False, 1, 3)


@pytest.mark.parametrize(
    ("kind", "tries"), [("auth", 1), ("quota", 1), ("unavailable", 1), ("rate_limit", 6)]
)
def test_a_side_effect_that_is_out_of_service_stops_its_task_until_a_resume(kind, tries):
    pay, calls = raising(*[Failure(kind, "No.")] * tries)
    worker = agent(call("flaky"), "Paid", tools=[pay])
    error = fails(ToolExecutionError, solo(worker).run, run_id="r")
    assert (error.failure.kind, error.output.needs_human_review, len(worker.model.requests)) == (
        kind,
        True,
        1,
    )
    output = solo(worker).resume("r")
    assert (output.raw, output.degraded, output.needs_human_review, len(calls)) == (
        "Paid",
        False,
        False,
        tries + 1,
    )


@pytest.mark.parametrize("refusals", [True, CardDeclined, [CardDeclined()], ["CardDeclined"]], ids=repr)
def test_refusals_are_a_list_of_types(refusals):
    assert "refusals" in str(fails(ValidationError, tool, print, refusals=refusals))


async def _awaits_a_cancelled_task():
    inner = asyncio.ensure_future(asyncio.Event().wait())
    inner.cancel()
    await inner


@pytest.mark.parametrize("function", [lambda: sys.exit(3), _awaits_a_cancelled_task])
def test_an_exit_or_a_cancellation_inside_a_lookup_is_its_bug(function):
    error = fails(ToolExecutionError, solo(tool(function, idempotent=True)).run)
    assert (error.failure.kind, error.output.exit_reason) == ("unexpected", "error")


@pytest.mark.parametrize("how", ["sync", "to_thread", "async", "the task's timeout"])
def test_a_timeout_says_when_the_function_may_still_be_running(how):
    release = threading.Event()

    async def hang():
        await asyncio.Event().wait()

    async def hang_in_a_thread():
        await asyncio.to_thread(release.wait)

    function = {"async": hang, "to_thread": hang_in_a_thread}.get(how, lambda: release.wait())
    limit = {"timeout": 0.2}
    handler = tool(function, idempotent=True, **{} if how == "the task's timeout" else limit)
    options = limit if how == "the task's timeout" else {}
    error = fails(TaskExecutionError, solo(handler, ensemble={"recovery": Recovery.none()}, **options).run)
    release.set()
    assert ("may still be running" in str(error)) == (how != "async")


INNER_CALLS = {
    "a sync tool": lambda pay: pay(),
    "an async tool": lambda pay: asyncio.run(tool(as_async(pay.function))()),
    "a nested run": lambda pay: solo(pay, ensemble={"store": ":memory:"}).run(),
}


def as_async(function):
    async def flaky():
        return function()

    return flaky


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("inner_call", INNER_CALLS.values(), ids=INNER_CALLS)
def test_a_refusal_after_another_tools_side_effect_is_unknown(inner_call):
    pay, paid = raising()

    def order():
        inner_call(pay)
        raise Failure("rate_limit", "The warehouse is busy.")

    @workflow
    def shop(flow):
        flow.call(order)

    for runs, pipeline in enumerate([solo(order), shop], 1):
        assert "refused after it had called flaky" in str(fails(OutcomeUnknownError, pipeline.run))
        assert len(paid) == runs


@pytest.mark.usefixtures("clock")
def test_a_refusal_after_a_lookup_or_another_tools_refusal_is_retried():
    look_up, (pay, tries) = raising(idempotent=True)[0], raising(Failure("rate_limit", "Later."))

    def order():
        return look_up() + pay()

    assert (solo(order).run().raw, len(tries)) == ("okok", 2)


def ordering(inner, *faults, takes_context=False, **run_options):
    """An idempotent tool that runs `inner`, and then raises the next of the faults."""
    faults = list(faults)

    def order():
        inner.run(**run_options)
        return throw(faults.pop(0)) if faults else "ordered"

    return tool((lambda ctx: order()) if takes_context else order, name="order", idempotent=True)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("takes_context", [False, True])
@pytest.mark.parametrize("fault", [ConnectionResetError(), Crash()], ids=["failure", "crash"])
def test_an_idempotent_tool_is_not_repeated_after_a_nested_runs_side_effect(fault, takes_context):
    pay, paid = raising()
    outer = solo(ordering(solo(pay), fault, takes_context=takes_context))
    with pytest.raises((OutcomeUnknownError, Crash)):
        outer.run(run_id="r")
    fails(OutcomeUnknownError, lambda: outer.resume("r"))
    outer.runs.settle("r", done=True, result="ordered")
    assert (outer.resume("r").raw, len(paid)) == ("ordered", 1)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("run_id", ["inner", None])
def test_an_idempotent_tool_is_retried_if_its_nested_run_has_a_fixed_id_or_only_reads(run_id):
    step, calls = raising(idempotent=not run_id)
    assert solo(ordering(solo(step), ConnectionResetError(), run_id=run_id)).run().raw == "ordered"
    assert len(calls) == (1 if run_id else 2)


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("takes_context", [False, True])
def test_a_nested_runs_refusal_leaves_nothing_to_settle(takes_context):
    inner = solo(raising(Failure("bad_request", "No."))[0])
    outer = solo(ordering(inner, takes_context=takes_context))
    assert not fails(ToolExecutionError, outer.run).output.unsettled_calls
