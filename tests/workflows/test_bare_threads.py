"""A `threading.Thread` that a workflow's function starts is no part of the journal."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest
from support.processes import wait_until
from support.workflows import answer

from dalsegno import Ensemble, Task, ValidationError, WorkflowUsageError, tool, workflow


@pytest.fixture
def paid():
    return []


@pytest.fixture
def pay(paid):
    @tool
    def pay(amount: int) -> int:
        paid.append(amount)
        return amount

    return pay


def in_a_thread(function):
    """Return the function's result, or its refusal."""
    outcomes = []

    class Own(threading.Thread):
        def run(self):
            try:
                outcomes.append(function())
            except ValidationError as error:
                outcomes.append(str(error))

    (thread := Own()).start()
    thread.join()
    return outcomes[0]


def in_a_threads_thread(function):
    return in_a_thread(lambda: in_a_thread(function))


@pytest.mark.parametrize("start", [in_a_thread, in_a_threads_thread])
def test_a_side_effect_is_refused_with_the_cure(start, pay, paid):
    output = workflow(lambda: start(lambda: pay(5)), name="job").run()

    assert "threading.Thread" in output.raw
    assert "flow.call(pay, ...)" in output.raw
    assert (output.degraded, paid) == (True, [])


def test_so_is_one_in_multiprocessings_pool_of_threads(pay, paid):
    @workflow
    def job():
        with ThreadPool(2) as pool:
            return pool.map(pay, [1, 2])

    with pytest.raises(WorkflowUsageError, match="Use a ThreadPoolExecutor"):
        job.run()
    assert paid == []


def test_so_is_another_run(pay, paid):
    billing = Ensemble([Task("Pay", handler=pay)], name="billing")
    output = workflow(lambda: in_a_thread(lambda: billing.run({"amount": 5})), name="job").run()

    assert "flow.run(billing, inputs)" in output.raw
    assert (output.degraded, paid) == (True, [])


def test_the_cure_makes_it_a_step(pay, paid):
    @workflow
    def job(flow):
        return [in_a_thread(lambda: flow.call(pay, 5)), flow.review("Is that all?")][0]

    job.run(run_id="r")
    assert (answer(job).parsed, paid) == (5, [5])


def test_an_error_tracker_may_wrap_the_threads_run_too(pay, paid):
    class Tracked(threading.Thread):
        def _bootstrap(self):  # as Sentry does, in a wrapper of `start` that is older than dalsegno's
            run = self.run.__func__
            self.run = lambda: run(self)
            super()._bootstrap()

    @workflow
    def job(flow):
        (thread := Tracked(target=flow.call, args=[pay, 5])).start()
        thread.join()

    assert (job.run().degraded, paid) == (False, [5])


def test_a_lookup_is_a_plain_call():
    look_up = tool(lambda: "found", name="look_up", idempotent=True)
    output = workflow(lambda: in_a_thread(look_up), name="job").run()

    assert (output.raw, output.degraded) == ("found", False)


def test_a_steps_own_thread_is_part_of_that_step(pay, paid):
    def pay_in_a_thread() -> int:
        return in_a_thread(lambda: pay(5))

    output = workflow(lambda flow: flow.call(pay_in_a_thread), name="job").run()

    assert (output.parsed, output.degraded, paid) == (5, False, [5])


def test_a_thread_that_outlives_the_function_is_like_any_other_and_keeps_none_of_it(pay, paid):
    class Deps:
        pass

    has_ended, deps = threading.Event(), Deps()
    thread = threading.Thread(target=lambda: has_ended.wait() and pay(5), daemon=True)
    assert not workflow(lambda: thread.start(), name="job").run(deps=deps).degraded
    kept = weakref.ref(deps)
    del deps

    wait_until(lambda: (gc.collect(), kept())[1] is None)
    has_ended.set()
    thread.join()
    assert paid == [5]


def test_a_shared_pools_thread_serves_other_code_meanwhile(pay, paid):
    has_begun, may_end = threading.Event(), threading.Event()

    @workflow
    def job():
        shared.submit(has_begun.set).result()  # which starts the pool's thread
        may_end.wait()

    with ThreadPoolExecutor(1) as shared, ThreadPoolExecutor(1) as runner:
        run = runner.submit(job.run)
        has_begun.wait()
        outside = shared.submit(pay, 5)
        outside.add_done_callback(lambda _: may_end.set())

    assert (outside.result(), run.result().degraded, paid) == (5, False, [5])
