"""Steps that a function takes in a thread pool, or on an event loop of its own."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar

import pytest
from support.processes import wait_until
from support.workflows import answer, payments

from dalsegno import OutcomeUnknownError, Review, RunMismatchError, tool, workflow

pytestmark = pytest.mark.timeout(8)  # less than a stuck replay's patience

USERS = ["ann", "bob", "cy"]
user = ContextVar("user")


def by_map(serve):
    with ThreadPoolExecutor(3) as pool:
        return list(pool.map(serve, USERS))


def by_closures(serve):
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(lambda each=each: serve(each)) for each in USERS]
    return [job.result() for job in jobs]


def by_nested_pools(serve):
    with ThreadPoolExecutor(3) as outer, ThreadPoolExecutor(3) as inner:
        return list(outer.map(lambda each: inner.submit(lambda: serve(each)).result(), USERS))


async def in_executor(serve):
    loop = asyncio.get_running_loop()
    return await asyncio.gather(*(loop.run_in_executor(None, serve, each) for each in USERS))


def by_asyncio_run(serve):
    async def main():
        return await asyncio.gather(*(asyncio.to_thread(serve, each) for each in USERS))

    return asyncio.run(main())


def by_run_until_complete(serve):
    loop = asyncio.new_event_loop()
    try:
        tasks = [loop.create_task(asyncio.to_thread(serve, each)) for each in USERS]
        return loop.run_until_complete(asyncio.gather(*tasks))
    finally:
        loop.close()


async def pool_in_a_thread(serve):
    return await asyncio.to_thread(by_map, serve)


JOINED = [by_map, by_closures, by_nested_pools, by_asyncio_run, by_run_until_complete, pool_in_a_thread]
each_way = pytest.mark.parametrize("spread", [*JOINED, in_executor])


def spreading(spread, serve):
    def sync_job(flow):
        return [spread(serve), flow.review("Is that all?")][0]

    async def async_job(flow):
        return [await spread(serve), await flow.review("Is that all?")][0]

    return workflow(async_job if asyncio.iscoroutinefunction(spread) else sync_job, name="job")


class Desk:
    """Its users make equal calls, in the order of `queue`."""

    def __init__(self, fails_for=None):
        self.queue, self.cancelled, self.fails_for = [*USERS], [], fails_for

        @tool
        def cancel_plan() -> str:
            self.queue.remove(user.get())
            if user.get() == self.fails_for:
                raise TimeoutError("Billing did not answer.")
            self.cancelled.append(user.get())
            return f"cancelled {user.get()}"

        self.cancel_plan = cancel_plan

    def serve(self, name):
        user.set(name)
        wait_until(lambda: self.queue[:1] == [name] or name not in self.queue)
        return self.cancel_plan()


@each_way
def test_equal_steps_keep_their_own_results_in_whatever_order_they_come(spread):
    desk = Desk()
    desk.queue.reverse()
    job = spreading(spread, desk.serve)
    job.run(run_id="r")
    assert answer(job).parsed == [f"cancelled {each}" for each in USERS]
    assert desk.cancelled == USERS[::-1]


@each_way
def test_a_call_that_did_not_happen_is_made_for_its_own_user(spread):
    desk = Desk(fails_for="ann")
    desk.queue.reverse()
    job = spreading(spread, desk.serve)
    with pytest.raises(OutcomeUnknownError):
        job.run(run_id="r")
    desk.queue, desk.fails_for = ["ann"], None
    job.resume("r", retry_unknown=True)
    assert answer(job).parsed == [f"cancelled {each}" for each in USERS]
    assert desk.cancelled == ["cy", "bob", "ann"]


@pytest.mark.parametrize("spread", JOINED)
def test_changed_code_is_noticed_without_a_long_wait(spread):
    paid, edition = [], [1]
    pay = tool(lambda what: paid.append(what), name="pay")
    job = spreading(spread, lambda name: pay(f"{name} {edition}"))
    job.run(run_id="r")
    edition[0] = 2
    with pytest.raises(RunMismatchError):
        answer(job)
    assert len(paid) == 3


def test_a_job_that_waits_for_a_worker_keeps_its_recorded_step(monkeypatch):
    monkeypatch.setattr("dalsegno.workflows.sequencer.PATIENCE", 0.5)
    desk, workers = Desk(), [3]
    desk.queue = ["cy"]

    @workflow
    def job(flow):
        def serve(name):
            if name != "cy":
                wait_until(lambda: desk.cancelled)
                flow.review(f"May {name} go?")
                desk.queue.append(name)
            return desk.serve(name)

        with ThreadPoolExecutor(workers[0]) as pool:
            return list(pool.map(serve, ["ann", "cy"]))

    job.run(run_id="r")
    workers[0] = 1
    with pytest.raises(RunMismatchError):
        answer(job)
    assert desk.cancelled == ["cy"]


def test_workers_on_a_loop_of_the_functions_own_take_the_same_items_again():
    pay, paid = payments()

    @tool(idempotent=True)
    async def look_up(name: str) -> str:
        await asyncio.sleep(0.05 if name == "a" else 0)
        return name

    @workflow
    def job(flow):
        names, receipts = [*"abcd"], []

        async def work():
            while names:
                receipts.append(await pay(await look_up(names.pop(0))))

        async def main():
            await asyncio.gather(work(), work())

        asyncio.run(main())
        flow.review("Is that all?")
        return receipts

    job.run(run_id="r")
    assert answer(job).parsed == [f"receipt for {each}" for each in paid]
    assert sorted(paid) == [*"abcd"]


def test_a_race_of_jobs_goes_as_it_did():
    go, paid = threading.Event(), []
    pay = tool(lambda what: paid.append(what), name="pay")

    @tool(idempotent=True)
    def quote(name: str) -> str:
        assert name == "quick" or go.wait(5)
        return name

    @workflow
    def job(flow):
        with ThreadPoolExecutor(2) as pool:
            pay(next(as_completed([pool.submit(quote, "slow"), pool.submit(quote, "quick")])).result())
            go.set()
        flow.review("Is that all?")

    job.run(run_id="r")
    assert not answer(job).degraded
    assert paid == ["quick"]


def test_no_job_takes_a_stop_for_a_failure():
    failed, ended = [], threading.Event()
    pay = tool(lambda what: None, name="pay", review=Review("Pay?"))

    def serve(name):
        for _ in range(2):
            try:
                return pay(name)
            except Exception as error:
                failed.append(error)
        return None

    @workflow
    def job():
        try:
            with ThreadPoolExecutor(1) as pool:
                jobs = [pool.submit(serve, each) for each in USERS]
            return [each.result() for each in jobs]
        finally:
            ended.set()

    assert job.run().status == "waiting"
    assert ended.wait(5)
    assert failed == []


@pytest.mark.parametrize("has_steps", [True, False])
@pytest.mark.parametrize("is_queued", [True, False])
def test_a_job_that_outlives_the_function_degrades_the_run_if_it_could_take_a_step(has_steps, is_queued):
    go, pay = threading.Event(), tool(lambda: None, name="pay")

    def pay_later():
        go.wait(5)
        pay()

    @workflow
    def job():
        if is_queued:
            pool.submit(go.wait, 5)
        pool.submit(pay_later if has_steps else lambda: go.wait(5))

    with ThreadPoolExecutor(1) as pool:
        assert job.run().degraded == has_steps
        go.set()


def test_a_pool_outside_a_workflow_is_as_it_was():
    workflow(lambda: None, name="job").run()
    user.set("ann")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda function: user.get(function), function="nobody").result() == "nobody"
