"""A tool's `verify` function settles an unknown outcome without a person."""

import asyncio
import threading

import pytest
from pydantic import BaseModel
from support.pipelines import agent, fails, last_said, solo
from support.processes import wait_until

from dalsegno import (
    Context,
    Done,
    Ensemble,
    Failure,
    NotDone,
    OutcomeUnknownError,
    Recovery,
    Runs,
    Task,
    ToolExecutionError,
    ValidationError,
    tool,
)
from dalsegno.testing import call


class Receipt(BaseModel):
    order: str


class Bank:
    """Each attempt follows the next step of its script: "lost before", "lost after" or "paid"."""

    def __init__(self, *script):
        self.script, self.paid, self.attempts, self.checks = list(script), [], 0, 0

    def pay(self, order: str) -> Receipt:
        self.attempts += 1
        step = self.script.pop(0) if self.script else "paid"
        if step != "lost before":
            self.paid.append(order)
        if step != "paid":
            raise ConnectionResetError
        return Receipt(order=order)

    def look_up(self, order: str) -> Done | NotDone:
        self.checks += 1
        return Done(Receipt(order=order)) if order in self.paid else NotDone()

    def tool(self, **options):
        return tool(self.pay, **{"verify": self.look_up, **options})


ORDER = {"order": "A"}


def test_done_counts_at_once_and_gives_the_typed_result(clock):
    bank = Bank("lost after")
    output = solo(bank.tool()).run(ORDER)
    assert (output.parsed, output.degraded, output.needs_human_review) == (Receipt(order="A"), False, False)
    assert (bank.paid, clock.sleeps, [each.result for each in output.effects]) == (["A"], [], [ORDER])


def test_not_done_counts_after_the_wait_and_the_call_is_made_again(clock):
    bank = Bank("lost before")
    worker = agent(call("pay", order="A"), "Paid", tools=[bank.tool()])
    assert not solo(worker).run().degraded
    assert (bank.paid, bank.checks, clock.sleeps, last_said(worker)) == (["A"], 2, [30], '{"order": "A"}')


def test_an_effect_that_is_slow_to_show_is_not_made_again(clock):
    bank, shows_at = Bank("lost after"), clock.now() + 50
    slow = bank.tool(
        verify=lambda order: bank.look_up(order) if clock.now() > shows_at else NotDone(), verify_after=60
    )
    assert (solo(slow).run(ORDER).is_complete, bank.attempts) == (True, 1)


def test_verified_attempts_stay_within_the_policy_and_a_resume_renews_them():
    bank = Bank(*["lost before"] * 4)
    worker = agent(call("pay", order="A"), "Paid", tools=[bank.tool(recovery=Recovery(attempts=3))])
    error = fails(ToolExecutionError, solo(worker).run, run_id="r")
    assert (bank.attempts, error.output.unsettled_calls, error.output.needs_human_review) == (3, [], True)
    assert (solo(worker).resume("r").raw, bank.paid) == ("Paid", ["A"])


def test_the_fallback_follows_when_no_attempt_took_effect():
    bank, other = Bank(*["lost before"] * 6), Bank("lost after")
    output = solo(bank.tool(fallback=other.tool(name="other"))).run(ORDER)
    assert (output.degraded, bank.paid, other.paid) == (True, [], ["A"])


def _down(order):
    raise Failure("overloaded", "Busy.")


@pytest.mark.parametrize(
    "verify", [lambda order: None, lambda order: False, lambda order: NotDone, lambda order: Done(7), _down]
)
def test_any_other_answer_asks_a_person(verify):
    bank = Bank("lost before")
    error = fails(OutcomeUnknownError, solo(bank.tool(verify=verify)).run, ORDER, run_id="r")
    assert "verify function failed" in str(error)
    assert (bank.attempts, error.output.needs_human_review) == (1, True)
    assert (solo(bank.tool()).resume("r").is_complete, bank.paid) == (True, ["A"])


def test_done_without_the_result_that_a_handler_owes_is_labelled():
    output = solo(Bank("lost after").tool(verify=lambda order: Done())).run(ORDER)
    assert (output.is_complete, output.degraded) == (True, True)


@pytest.mark.parametrize("takes_context", [False, True])
def test_an_identical_earlier_call_can_be_told_apart_only_by_its_key(takes_context):
    keys = []

    def pay(order: str, ctx: Context) -> None:
        if keys and ctx.attempt == 1:
            raise TimeoutError
        keys.append(ctx.idempotency_key)

    def by_key(ctx: Context):
        return Done() if ctx.idempotency_key in keys else NotDone()

    twice = tool(pay, verify=by_key if takes_context else lambda order: Done())
    ensemble = Ensemble([Task("First", handler=twice), Task("Second", handler=twice)])
    if takes_context:
        assert (ensemble.run(ORDER).is_complete, len(set(keys))) == (True, 2)
    else:
        assert "identical call" in str(fails(OutcomeUnknownError, ensemble.run, ORDER))


@pytest.mark.parametrize("is_async", [False, True])
def test_not_done_never_counts_while_the_attempt_may_be_running(is_async):
    bank, release = Bank(), threading.Event()

    def pay(order: str) -> Receipt:
        release.wait(60)
        return bank.pay(order)

    async def pay_in_a_thread(order: str) -> Receipt:
        (receipt,) = await asyncio.gather(asyncio.to_thread(pay, order))
        return receipt

    ensemble = solo(tool(pay_in_a_thread if is_async else pay, timeout=0.2, verify=bank.look_up))
    for _ in range(2):  # the second time, it is an earlier owner's attempt
        assert "still be running" in str(fails(OutcomeUnknownError, ensemble.run, ORDER, run_id="r"))
    release.set()
    wait_until(lambda: bank.paid)
    assert (ensemble.resume("r").is_complete, bank.paid) == (True, ["A"])


def test_an_async_attempt_that_was_cancelled_has_ended():
    bank, hangs = Bank(), [True]

    async def pay(order: str) -> Receipt:
        if hangs and hangs.pop():
            await asyncio.Event().wait()
        return bank.pay(order)

    assert (solo(tool(pay, timeout=0.2, verify=bank.look_up)).run(ORDER).is_complete, bank.paid) == (
        True,
        ["A"],
    )


def test_a_run_that_was_interrupted_inside_the_call_wakes_nobody_and_repeats_it_exactly():
    paid = []

    def pipeline(default, then):
        def pay(amount: int = default) -> None:
            then(amount)

        return solo(
            agent(call("pay") if default == 10 else "Paid", tools=[tool(pay, verify=lambda: NotDone())])
        )

    def interrupt(amount):
        raise KeyboardInterrupt

    fails(KeyboardInterrupt, pipeline(10, interrupt).run, run_id="r")
    assert (Runs().get("r").needs_human_review, Runs().list(need="settling")) == (False, [])
    assert (pipeline(1000, paid.append).resume("r").raw, paid) == ("Paid", [10])


def test_verify_must_take_the_tools_arguments():
    assert "its verify takes" in str(
        fails(ValidationError, solo, Bank().tool(verify=lambda order, day: Done()))
    )


def test_each_attempt_and_check_gets_the_arguments_as_they_were_recorded():
    seen, errors = [], [TimeoutError(), Failure("rate_limit", "Wait.")]

    def pay(order: dict) -> None:
        seen.append(order.pop("id"))
        if errors:
            raise errors.pop()

    solo(tool(pay, verify=lambda order: seen.append(order.pop("id")) or NotDone())).run({"order": {"id": 7}})
    assert seen == [7] * 5


def test_a_call_that_looks_the_same_to_verify_is_not_taken_for_this_one():
    def pay(amount: int, note: str) -> None:
        if note == "second":
            raise TimeoutError

    steps = [call("pay", amount=5, note=note) for note in ("first", "second")]
    fails(OutcomeUnknownError, solo(agent(*steps, tools=[tool(pay, verify=lambda amount: Done())])).run)


def test_the_wait_is_off_the_tasks_clock():
    bank = Bank("lost before")
    assert (solo(bank.tool(), timeout=20).run(ORDER).is_complete, bank.paid) == (True, ["A"])


def test_a_task_that_times_out_inside_the_call_has_it_verified_and_does_not_fall_back():
    bank = Bank()

    async def pay(order: str) -> Receipt:
        bank.pay(order)
        await asyncio.Event().wait()

    ensemble = solo(tool(pay, verify=bank.look_up), timeout=0.5, fallback=lambda: bank.pay("invoice"))
    assert fails(ToolExecutionError, ensemble.run, ORDER, run_id="r").output.unsettled_calls == []
    assert (ensemble.resume("r").parsed, bank.paid) == (Receipt(order="A"), ["A"])
