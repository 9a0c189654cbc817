"""Steps that a function takes in a thread pool, or on an event loop of its own."""

import asyncio
import decimal
import queue
import threading
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, as_completed, wait
from contextlib import nullcontext, suppress
from contextvars import ContextVar

import anyio
import pytest
from support.processes import wait_until
from support.workflows import answer, payments

from dalsegno import (
    OutcomeUnknownError,
    Review,
    RunMismatchError,
    TaskExecutionError,
    WorkflowError,
    WorkflowUsageError,
    tool,
    workflow,
)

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


POOLS = [by_map, by_closures, by_nested_pools, in_executor, pool_in_a_thread]
each_way = pytest.mark.parametrize("spread", [*POOLS, by_asyncio_run, by_run_until_complete])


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


@each_way
def test_changed_code_is_noticed_without_a_long_wait(spread):
    (pay, paid), edition = counting(), [1]
    job = spreading(spread, lambda name: pay(f"{name} {edition}"))
    job.run(run_id="r")
    edition[0] = 2
    with pytest.raises(RunMismatchError):
        answer(job)
    assert len(paid) == 3


@pytest.mark.parametrize("is_equal", [False, True])
def test_jobs_whose_arguments_have_changed_keep_only_the_steps_that_are_surely_theirs(is_equal):
    (pay, paid), folders = counting(), iter(["first", "second"])

    @workflow
    def job(flow):
        with ThreadPoolExecutor(3) as pool:
            [*pool.map(lambda name, _: pay("all" if is_equal else name), USERS, [next(folders)] * 3)]
        flow.review("Is that all?")

    job.run(run_id="r")
    with pytest.raises(RunMismatchError, match="for another task or job") if is_equal else nullcontext():
        answer(job)
    assert len(paid) == 3


def test_a_job_that_waits_for_a_worker_keeps_its_recorded_step():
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
    assert (answer(job).parsed, desk.cancelled) == (["cancelled ann", "cancelled cy"], ["cy", "ann"])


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
    (pay, paid), go = counting(), threading.Event()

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


def counting():
    paid = []
    return tool(lambda what: paid.append(what), name="pay"), paid


@pytest.mark.parametrize("make_lock", [threading.Lock, threading.Semaphore])
def test_jobs_that_get_a_lock_in_another_order_do_not_stall_the_replay(make_lock):
    (pay, paid), lock, turns = counting(), make_lock(), USERS[::-1]

    def serve(name):
        wait_until(lambda: turns[0] == name)
        with lock:
            turns.pop(0)
            pay(name)

    job = spreading(by_map, serve)
    job.run(run_id="r")
    turns += USERS
    assert not answer(job).degraded
    assert paid == USERS[::-1]


def test_workers_that_take_other_items_from_a_queue_keep_the_items_results():
    (pay, paid), working = counting(), [0]

    @workflow
    def job(flow):
        names = queue.Queue()

        def work(number):
            while name := (names if number in working else idle).get():
                pay(name)
                names.task_done()

        idle = queue.Queue()
        with ThreadPoolExecutor(2) as pool:
            workers = pool.map(work, [0, 1])
            for name in USERS:
                names.put(name)
            names.join()
            names.put(None)
            idle.put(None)
        flow.review(f"Did {len([*workers])} workers do it all?")

    job.run(run_id="r")
    working[0] = 1
    assert not answer(job).degraded
    assert paid == USERS


@pytest.mark.parametrize("limit", ["workers", "semaphore"])
def test_items_that_failed_first_are_resumed_though_they_keep_the_later_ones_waiting(limit):
    (pay, paid), down = counting(), [True]

    @tool(idempotent=True)
    def look_up(number: int) -> int:
        return {}[number] if down and number < 2 else number

    def in_a_pool():
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(lambda each: pay(look_up(each)), each) for each in range(5)]
        return [each.result() for each in jobs]

    async def in_tasks(flow):
        async def serve(number):
            async with two:
                await flow.call(pay, await flow.call(look_up, number))

        two = asyncio.Semaphore(2)
        tasks = [asyncio.create_task(serve(each)) for each in range(5)]
        await asyncio.wait(tasks)
        return await asyncio.gather(*tasks)

    job = workflow(in_a_pool if limit == "workers" else in_tasks, name="job")
    with pytest.raises(TaskExecutionError):
        job.run(run_id="r")
    down.clear()
    assert not job.resume("r").degraded
    assert (sorted(paid[:3]), sorted(paid[3:])) == ([2, 3, 4], [0, 1])


def test_a_job_keeps_what_the_pools_initializer_has_set():
    @workflow
    def job(flow):
        with ThreadPoolExecutor(1, initializer=user.set, initargs=["ann"]) as pool:
            return pool.submit(flow.call, tool(lambda: user.get(), name="who")).result()

    assert job.run().raw == "ann"


def test_a_job_gets_none_of_the_functions_other_context_variables():
    def round_roughly():
        decimal.getcontext().prec = 2
        return anyio.run(asyncio.sleep, 0, user.get("nobody"))

    async def start(pool):
        user.set("ann")
        precision = decimal.getcontext().prec
        name = await asyncio.wrap_future(pool.submit(round_roughly))
        return [name, decimal.getcontext().prec == precision]

    @workflow
    def job():
        with ThreadPoolExecutor(1) as pool:
            return anyio.run(start, pool)

    assert job.run().parsed == ["nobody", True]


@pytest.mark.parametrize("has_a_loop", [False, True])
def test_an_async_function_that_blocks_on_its_jobs_is_refused(has_a_loop):
    (pay, paid), (apay, apaid) = counting(), payments()

    @workflow
    async def job():
        by_map((lambda name: asyncio.run(apay(name))) if has_a_loop else pay)

    with pytest.raises(WorkflowUsageError, match="blocked its event loop"):
        job.run()
    assert paid == apaid == []


@pytest.mark.parametrize("way", ["result", "wait", "as_completed", "polling"])
def test_so_is_one_that_blocks_in_another_task(way, monkeypatch):
    monkeypatch.setattr("dalsegno.workflows.blocked_loop.MAX_BLOCKED", 0.2 if way == "polling" else 60)
    pay, paid = counting()

    async def block(future):
        ways = {
            "result": future.exception,
            "wait": lambda: wait([future]),
            "as_completed": lambda: next(as_completed([future])),
            "polling": lambda: wait_until(future.done),
        }
        go.set()
        ways[way]()
        future.result()

    @workflow
    async def job():
        await asyncio.gather(block(pool.submit(lambda: go.wait(5) and pay("a"))))

    go = threading.Event()
    with ThreadPoolExecutor(1) as pool, pytest.raises(WorkflowUsageError, match="blocked its event loop"):
        job.run()
    assert paid == []


def test_blocking_on_a_job_that_takes_no_step_holds_up_no_other():
    pay, paid = counting()

    @workflow
    async def job():
        with ThreadPoolExecutor(2) as pool:
            paying = asyncio.get_running_loop().run_in_executor(pool, pay, "a")
            pool.submit(threading.Event().wait, 0.3).result()
            await paying

    assert not job.run().degraded
    assert paid == ["a"]


def test_the_errors_that_map_drops_after_its_first_do_not_degrade_the_run():
    (pay, _), together = counting(), threading.Barrier(3)

    @workflow
    def job():
        with suppress(KeyError):
            by_map(lambda name: pay({}[together.wait(5)]))

    assert not job.run().degraded


@pytest.mark.parametrize("stops", [False, True])
def test_an_error_or_a_stop_may_leave_a_pools_with_block_on_the_event_loop(stops):
    begun, go = threading.Event(), threading.Event()
    pay = tool(lambda: None, name="pay", review=Review("Pay?"))
    look_up = tool(lambda: begun.set() or stops or go.wait(5), name="look_up", idempotent=True)

    def serve(name):
        if name == "ann":
            begun.wait(5)
            return pay() if stops else {}[name]
        return look_up(), pay()

    @workflow
    async def job():
        loop = asyncio.get_running_loop()
        with ThreadPoolExecutor(2) as pool:
            try:
                await asyncio.gather(*(loop.run_in_executor(pool, serve, each) for each in ("ann", "bob")))
            finally:
                go.set()

    if stops:
        assert job.run().status == "waiting"
    else:
        with pytest.raises(WorkflowError, match="KeyError"):
            job.run()


@pytest.mark.parametrize("is_late", [False, True])
def test_a_retry_after_a_jobs_timeout_does_not_repeat_its_side_effect(is_late):
    paid, begun, go = [], threading.Event(), threading.Event()
    pay = tool(lambda: paid.append(5) or begun.set() or is_late or go.wait(5), name="pay")

    def first_try():
        assert not is_late or go.wait(5)
        pay()

    @workflow
    def job():
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(first_try)
            assert is_late or begun.wait(5)
            try:
                first.result(timeout=0)
            except TimeoutError:
                pool.submit(pay).result()
            finally:
                go.set()

    if is_late:
        assert job.run().degraded
    else:
        with pytest.raises(WorkflowUsageError, match="stopped waiting"):
            job.run()
    assert paid == [5]


def test_a_job_that_is_polled_until_it_ends_was_not_left():
    (pay, paid), go = counting(), threading.Event()

    @workflow
    def job():
        with ThreadPoolExecutor(2) as pool:
            jobs = [pool.submit(lambda: go.wait(5) and pay("a")) for _ in range(2)]
            with suppress(TimeoutError):
                jobs[0].result(timeout=0)
            go.set()
            for each in jobs:
                each.result()
        pay("a")

    assert not job.run().degraded
    assert paid == ["a"] * 3


def test_a_retry_after_a_timeout_on_a_loop_of_the_functions_own_is_refused():
    paid, timeouts = [], []

    @tool
    async def pay() -> None:
        paid.append(5)
        loop, timeout = timeouts[0]
        loop.call_soon_threadsafe(timeout.reschedule, 0)
        while len(timeouts) < 2:
            await asyncio.sleep(0.002)

    async def main():
        for _ in range(2):
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as timeout:
                    timeouts.append((asyncio.get_running_loop(), timeout))
                    await pay()

    with pytest.raises(WorkflowUsageError, match="stopped waiting"):
        workflow(lambda: asyncio.run(main()), name="job").run()
    assert paid == [5]


@pytest.mark.parametrize("is_read", [False, True])
def test_a_job_that_crashes_unread_degrades_the_run(is_read):
    pay, _ = counting()

    @workflow
    def job():
        with ThreadPoolExecutor(1) as pool:
            crashing = pool.submit(lambda: pay({}["ann"]))
        assert not is_read or crashing.exception()

    assert ("'<lambda>' raised KeyError" in str(job.run().failures)) != is_read


def test_the_loser_of_a_race_of_lookups_does_not_degrade_the_run():
    begun, go = threading.Event(), threading.Event()

    @tool(idempotent=True)
    def quote(name: str) -> bool:
        return begun.wait(5) if name == "quick" else begun.set() or go.wait(0.3)

    @workflow
    def job(flow):
        wait([pool.submit(flow.call, quote, each) for each in ("slow", "quick")], return_when=FIRST_COMPLETED)

    with ThreadPoolExecutor(2) as pool:
        assert not job.run().degraded
        go.set()


def test_a_pool_outside_a_workflow_is_as_it_was():
    workflow(lambda: None, name="job").run()
    user.set("ann")
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda function: user.get(function), function="nobody").result() == "nobody"
