"""Resume a fan-out in which the items that hold the semaphore keep the recorded ones waiting."""

import asyncio
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from support.pipelines import fails
from support.workflows import answer, crash_once, crashed, echo, payments

from dalsegno import Failure, RunMismatchError, TaskExecutionError, tool, workflow

pytestmark = pytest.mark.timeout(8)  # less than a stuck replay's patience

ITEMS = list("abcde")


@pytest.fixture
def _impatient(monkeypatch):
    monkeypatch.setattr("dalsegno.workflows.sequencer.PATIENCE", 0.5)


async def gathered(serve, limit):
    slots = asyncio.Semaphore(limit)

    async def one(item):
        async with slots:
            return await serve(item)

    return await asyncio.gather(*map(one, ITEMS), return_exceptions=True)


async def started_by_one_task(serve, limit):
    slots, tasks = asyncio.Semaphore(limit), []
    for item in ITEMS:
        await slots.acquire()
        tasks.append(asyncio.create_task(serve(item)))
        tasks[-1].add_done_callback(lambda _: slots.release())
    return await asyncio.gather(*tasks, return_exceptions=True)


async def pooled(serve, limit):
    pool = ThreadPoolExecutor(limit)
    jobs = [pool.submit(lambda each: asyncio.run(serve(each)), item) for item in ITEMS]
    pool.shutdown(wait=False)
    return await asyncio.gather(*map(asyncio.wrap_future, jobs), return_exceptions=True)


def raise_any(results):
    for error in (each for each in results if isinstance(each, Exception)):
        raise error


@pytest.mark.parametrize("spread", [gathered, pooled])
def test_it_resumes_again_after_its_failed_items_have_got_further(spread):
    failing, (pay, paid) = ["a", "b"], payments()
    writer = echo(failing=failing)

    @workflow
    async def job(flow):
        async def serve(item):
            await flow.ask(writer, item)
            if item in "ab":
                await flow.review(f"Pay {item}?")
            await pay(item)

        raise_any(await spread(serve, 2))

    fails(TaskExecutionError, job.run, run_id="r")
    failing.clear()
    output = job.resume("r")
    while output.pending_reviews:
        output = answer(job)

    assert (output.is_complete, output.degraded, sorted(paid)) == (True, False, ITEMS)


@pytest.mark.parametrize("spread", [gathered, pooled])
@pytest.mark.parametrize("ends", ["parked", "failed"])
def test_retry_failed_finishes_the_items_that_the_function_went_on_without(spread, ends):
    failing, (pay, paid) = ["a", "b"], payments()
    writer = echo(failing=failing)

    @workflow
    async def job(flow):
        async def serve(item):
            await flow.ask(writer, item)
            await pay(item)

        results = await spread(serve, 2)
        await (flow.review("Close the batch?") if ends == "parked" else flow.ask(writer, "Sum up."))
        raise_any(results)

    with suppress(TaskExecutionError):
        job.run(run_id="r")
    failing.clear()

    assert not job.resume("r", retry_failed=True).degraded
    assert (sorted(paid[:3]), sorted(paid[3:])) == (list("cde"), list("ab"))


@pytest.mark.parametrize("spread", [gathered, started_by_one_task, pooled])
def test_the_limit_may_be_lowered(spread):
    (pay, paid), limit = payments(), [5]

    @workflow
    async def job(flow):
        async def serve(item):
            while item == "a" and len(paid) < 4:
                await asyncio.sleep(0.005)
            if item == "a":
                await flow.review("Pay a too?")
            await pay(item)

        raise_any(await spread(serve, limit[0]))

    job.run(run_id="r")
    limit[0] = 1

    assert (answer(job).degraded, sorted(paid)) == (False, ITEMS)


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("spread", [gathered, started_by_one_task])
@pytest.mark.parametrize("drifts", ["argument", "task"])
def test_a_random_argument_is_still_never_paid_twice(spread, drifts):
    (pay, paid), crash = payments(), crash_once()

    async def pay_under(reference):
        await pay(reference)

    async def pay_for(item):
        await pay_under(uuid.uuid4().hex)

    @workflow
    async def job():
        await spread(pay_for if drifts == "argument" else lambda _: pay_under(uuid.uuid4().hex), 2)
        crash()

    crashed(job)
    fails(RunMismatchError, job.resume, "r")
    assert len(paid) == 5


@pytest.mark.usefixtures("_impatient")
def test_nor_is_an_item_that_has_moved_to_the_place_of_a_failed_one():
    failing, (pay, paid), orders = ["a"], payments(), [{"id": each} for each in "ab"]
    writer = echo(failing=failing)

    @workflow
    async def job(flow):
        async def serve(order):
            async with slot:
                await pay(await flow.ask(writer, order["id"]))

        slot = asyncio.Semaphore(1)
        raise_any(await asyncio.gather(*map(serve, orders), return_exceptions=True))

    fails(TaskExecutionError, job.run, run_id="r")
    failing.clear()
    orders.reverse()

    fails(RunMismatchError, job.resume, "r")
    assert paid == ["b #2"]


@pytest.mark.usefixtures("_impatient")
@pytest.mark.parametrize("waits_for", ["the items", "an event"])
def test_nothing_is_shipped_that_another_task_has_refunded(waits_for):
    failing, (pay, paid) = ["a"], payments()
    writer = echo(failing=failing)

    @workflow
    async def job(flow):
        has_failed = asyncio.Event()

        async def ship(item):
            try:
                await flow.ask(writer, item)
            except TaskExecutionError:
                has_failed.set()
            else:
                await pay(f"ship {item}")

        async def refund():
            await has_failed.wait()
            await pay("refund a")

        if waits_for == "an event":
            await asyncio.gather(gathered(ship, 1), refund())
        else:
            await started_by_one_task(ship, 1)
            await asyncio.gather(refund())
        await flow.review("Close the batch?")

    job.run(run_id="r")
    failing.clear()

    fails(RunMismatchError, job.resume, "r", retry_failed=True)
    job.resume("r")
    assert answer(job).is_complete
    assert sorted(paid) == ["refund a", "ship b", "ship c", "ship d", "ship e"]


@pytest.mark.usefixtures("_impatient")
def test_an_effect_that_the_items_share_is_not_made_again_for_the_one_that_failed():
    failing, (pay, paid) = ["a"], payments()
    writer = echo(failing=failing)

    @workflow
    async def job(flow):
        account = []

        async def serve(item):
            await flow.ask(writer, item)
            account[:] = account or [await pay("open the account")]

        raise_any(await gathered(serve, 1))

    fails(TaskExecutionError, job.run, run_id="r")
    failing.clear()

    fails(RunMismatchError, job.resume, "r")
    assert paid == ["open the account"]


@pytest.mark.parametrize("loser", ["had asked", "had not started"])
def test_the_loser_of_a_race_does_not_go_ahead_while_other_code_has_the_winners_permit(loser, monkeypatch):
    monkeypatch.setattr("dalsegno.workflows.sequencer.POLL_EVERY", 0)  # so that it looks before the cancel
    (pay, paid), writer, is_busy = payments(), echo(delays=(delays := {"slow": 60})), []

    @workflow
    async def job(flow):
        limits = {"fast": asyncio.Semaphore(not is_busy), "slow": asyncio.Semaphore(1)}
        if is_busy:
            threading.Timer(
                0.6, asyncio.get_running_loop().call_soon_threadsafe, [limits["fast"].release]
            ).start()
        elif loser == "had not started":
            await limits["slow"].acquire()

        async def book(vendor):
            async with limits[vendor]:
                await flow.ask(writer, vendor)
                await pay(vendor)

        tasks = [asyncio.create_task(book(each)) for each in ("slow", "fast")]
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[1]:
            task.cancel()
        await flow.review("Is that all?")

    job.run(run_id="r")
    delays.clear()
    is_busy.append(True)

    assert (answer(job).is_complete, paid) == (True, ["fast"])


def test_as_completed_starts_its_coroutines_in_the_order_given():
    booked, cancelled = [], []

    @tool(undo=lambda result: cancelled.append(result))
    async def book(room: dict[str, int]) -> int:
        if len(booked) == 7:
            raise Failure("quota", "No credit.")
        booked.append(room["number"])
        return room["number"]

    @workflow
    async def job():
        async def one(room):
            async with slot:
                await book(room)

        slot = asyncio.Semaphore(1)
        for booking in asyncio.as_completed([one({"number": n}) for n in range(30)]):
            await booking

    fails(TaskExecutionError, job.run, run_id="r")

    assert (job.rollback("r").failures, booked, cancelled) == ([], [*range(7)], [*reversed(range(7))])


def test_a_task_group_does_not_wait_for_the_cancels_of_a_failure_that_is_retried():
    failing, delays, (pay, paid) = ["a"], {"b": 60}, payments()
    writer = echo(failing=failing, delays=delays)

    @workflow
    async def job(flow):
        async def serve(item):
            async with slots:
                try:
                    await flow.ask(writer, item)
                finally:
                    await flow.ask(writer, "Note that.") if item == "b" else None
                await pay(item)

        slots = asyncio.Semaphore(2)
        async with asyncio.TaskGroup() as group:
            for item in "bacde":
                group.create_task(serve(item))

    fails(TaskExecutionError, job.run, run_id="r")
    failing.clear()
    delays.clear()

    assert (job.resume("r").is_complete, sorted(paid)) == (True, ITEMS)
