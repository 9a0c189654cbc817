"""Any function on the ladder."""

import asyncio
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from langgraph.errors import GraphInterrupt
from support.pipelines import fails, raising

from dalsegno import Failure, Kind, Recovery
from dalsegno.testing import FakeClock

pytestmark = pytest.mark.usefixtures("clock")


def test_a_transient_fault_is_retried():
    flaky, calls = raising(TimeoutError(), ConnectionResetError())
    outcome = Recovery().call(flaky, "q")
    assert (outcome.value, outcome.degraded, calls) == ("ok", False, ["q"] * 3)
    assert outcome.recovery_path == ["retry:timeout", "retry:connection_lost"]


def test_sync_and_async_fallbacks_get_the_same_arguments():
    async def cached(query):
        return f"cached {query}"

    down, _ = raising(*[Failure("unavailable", "Down.")] * 2)
    outcome = asyncio.run(Recovery().acall(down, "q", fallbacks=[down, lambda query: cached(query)]))
    assert (outcome.value, outcome.degraded, len(outcome.failures)) == ("cached q", True, 2)


@pytest.mark.parametrize(
    "validate",
    [
        lambda v: v == 2,
        lambda v: None if v == 2 else "Odd.",
        lambda v: 1 / (v - 1),
        lambda v: asyncio.sleep(0, v == 2),
    ],
)
def test_a_value_that_does_not_validate_is_malformed(validate):
    outcome = Recovery().call(iter([1, 2]).__next__, validate=validate)
    assert (outcome.value, outcome.failures[0].kind) == (2, "malformed_output")


def test_when_nothing_helps_the_last_failure_is_raised_with_no_secret_behind_it():
    def spare():
        raise PermissionError("password=hunter2hunter2")

    failure = fails(Failure, Recovery().call, raising(Failure("quota", "Spent."))[0], fallbacks=[spare])
    assert (failure.kind, failure.source, failure.__context__, failure.__cause__) == (
        "auth",
        "spare",
        None,
        None,
    )
    assert failure.__notes__ == ["Before that: flaky: quota: Spent."]
    assert "hunter2" not in str(failure.to_dict())


def test_a_hung_function_times_out():
    assert fails(Failure, Recovery().call, threading.Event().wait, timeout=0.05).kind == "timeout"


def test_langgraphs_pause_passes_through():
    flaky, calls = raising(GraphInterrupt())
    fails(GraphInterrupt, Recovery().call, flaky, fallbacks=[flaky])
    assert len(calls) == 1


def test_the_backoff_for_attempt_ten_thousand_is_the_cap():
    assert 15 <= Recovery(attempts=10**6).delay(Failure("overloaded", "Busy."), 10_000) <= 30


_faults = st.builds(Failure, st.sampled_from(Kind), st.just("No."), retry_after=st.none() | st.floats(0, 200))


@given(st.lists(_faults, max_size=20), st.integers(1, 8), st.floats(0, 150))
def test_any_faults_stay_within_the_attempts_and_the_wait(faults, attempts, max_wait):
    flaky, calls = raising(*faults)
    with FakeClock() as clock:
        try:
            failures = Recovery(attempts=attempts, max_wait=max_wait).call(flaky).failures
        except Failure:
            failures = faults[: len(calls) - 1]
    assert len(calls) <= attempts
    assert sum(clock.sleeps) <= max_wait + 1e-9
    assert all(failure.retryable for failure in failures)
    assert sum(clock.sleeps) >= sum(failure.retry_after or 0 for failure in failures) - 1e-9
