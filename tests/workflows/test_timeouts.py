"""A timeout of `asyncio.wait`, or around a shield, leaves the step running. A replay gets it again."""

import asyncio
import time
from contextlib import suppress

import anyio
import pytest
from support.pipelines import fails
from support.workflows import answer, asked, echo, payments

from dalsegno import Failure, Flow, TaskExecutionError, tool, workflow
from dalsegno.workflows import sequencer

pytestmark = pytest.mark.timeout(30)

SOON = 0.5


@pytest.fixture(autouse=True)
def short_timers(monkeypatch):
    """`SOON` takes 5 ms. A timeout that was really so short could pass before its timer was set."""
    call_at = asyncio.BaseEventLoop.call_at

    def call_sooner(loop, when, *args, **options):
        left = when - loop.time()
        return call_at(loop, when - left * 0.99 if 0.1 < left <= SOON else when, *args, **options)

    monkeypatch.setattr(asyncio.BaseEventLoop, "call_at", call_sooner)


class Slow:
    """A side effect that ends only once it has been let go."""

    def __init__(self, is_failing=False):
        self.is_failing, self.is_free, self.calls = is_failing, False, 0

        @tool
        async def slow() -> str:
            self.calls += 1
            while not self.is_free:
                await asyncio.sleep(0.002)
            if self.is_failing:
                raise Failure("bad_request", "No.")
            return "done"

        self.step = slow


async def with_wait_for(waited, seconds=SOON):
    return await asyncio.wait_for(waited, seconds)


async def with_timeout(waited, seconds=SOON):
    async with asyncio.timeout(seconds):
        return await waited


async def with_wait(task, seconds=SOON):
    done, _ = await asyncio.wait([task], timeout=seconds)
    if not done:
        raise TimeoutError


async def with_as_completed(task, seconds=SOON):
    await next(iter(asyncio.as_completed([task], timeout=seconds)))


async def with_shield(task, seconds=SOON):
    await with_timeout(asyncio.shield(task), seconds)


async def with_a_task_that_only_waits(task, seconds=SOON):
    await asyncio.create_task(asyncio.wait_for(asyncio.shield(task), seconds))


async def with_a_cancel_scope(task):
    with anyio.fail_after(0.1):  # it reads the clock again when its timer fires
        await asyncio.shield(task)


LIMITS = [with_wait, with_as_completed, with_shield, with_a_task_that_only_waits]


async def ending_of(waited):
    try:
        await waited
    except (TimeoutError, TaskExecutionError) as error:
        return type(error).__name__
    return "in time"


async def in_a_task(step):
    return await asyncio.create_task(step)


def paths(body):
    """Return what `body` gave in a run, and in two replays."""
    found, (log, _) = [], payments(name="log")

    @workflow
    async def job(flow: Flow):
        found.append(await body(flow))
        await log(str(found[-1]))
        await flow.review("Is that all?")
        await flow.review("Really?")

    job.run(run_id="r")
    answer(job)
    assert answer(job).is_complete
    return found


@pytest.mark.parametrize("is_failing", [False, True])
@pytest.mark.parametrize("limited", [with_wait_for, with_timeout])
@pytest.mark.parametrize(
    "join", [lambda step: step, asyncio.gather, in_a_task], ids=["step", "gather", "task"]
)
def test_a_step_that_ends_unheard_after_the_timeout_is_late_again(join, limited, is_failing):
    slow, shielded = Slow(is_failing), []

    async def body(flow):
        ended = asyncio.Event()

        async def attempt():
            try:
                await slow.step()
            finally:
                ended.set()

        shielded.append(asyncio.ensure_future(join(attempt())))
        ending = await ending_of(limited(asyncio.shield(shielded[-1])))
        slow.is_free = True
        await ended.wait()
        return ending

    assert (paths(body), slow.calls) == (["TimeoutError"] * 3, 1)
    assert [each.exception() is not None for each in shielded] == [is_failing] * 3


@pytest.mark.parametrize("is_failing", [False, True])
@pytest.mark.parametrize("is_under_way", [False, True])
@pytest.mark.parametrize("join", [lambda task: task, asyncio.gather], ids=["task", "gather"])
def test_a_task_that_is_awaited_after_the_timeout_gives_its_outcome_then(join, is_under_way, is_failing):
    slow, worker = Slow(is_failing), echo()

    async def body(flow):
        task = asyncio.create_task(slow.step())
        if is_under_way:
            await flow.ask(worker, "meanwhile")
        waited = join(task)
        first = await ending_of(with_wait_for(asyncio.shield(waited)))
        slow.is_free = True
        return first, await ending_of(waited)

    later = "ToolExecutionError" if is_failing else "in time"
    assert (paths(body), slow.calls) == ([("TimeoutError", later)] * 3, 1)


@pytest.mark.parametrize("limited", [*LIMITS, with_a_cancel_scope])
@pytest.mark.parametrize("join", [lambda wait: wait, asyncio.create_task], ids=["parent", "sibling"])
def test_a_task_that_outlasts_any_kind_of_timeout_is_late_again(join, limited):
    slow = Slow()

    async def body(flow):
        task = asyncio.create_task(slow.step())
        ending = await ending_of(join(limited(task)))
        slow.is_free = True
        return ending, await task

    assert (paths(body), slow.calls) == ([("TimeoutError", "done")] * 3, 1)


def test_a_shield_that_is_put_around_a_member_of_a_gather_later_times_out_again():
    slow, worker = Slow(), echo()

    async def body(flow):
        tasks = [asyncio.create_task(step) for step in (slow.step(), flow.ask(worker, "beside"))]
        both = asyncio.gather(*tasks)
        await tasks[1]
        ending = await ending_of(with_shield(tasks[0]))
        slow.is_free = True
        await both
        return ending

    assert paths(body) == ["TimeoutError"] * 3


def test_only_the_steps_that_were_under_way_are_late_again():
    slow, worker = Slow(), echo()

    async def body(flow):
        async def work():
            done.append(await flow.ask(worker, "quick"))
            begun.set()
            done.append(await slow.step())

        done, begun = [], asyncio.Event()
        task = asyncio.create_task(work())
        await begun.wait()
        await asyncio.wait([task], timeout=SOON)
        in_time, slow.is_free = [*done], True
        await task
        return in_time

    assert paths(body) == [["quick #1"]] * 3


def test_a_deadline_that_another_task_has_moved_counts_for_the_task_that_it_ends():
    slow = Slow()

    async def body(flow):
        async def move(timeout):
            timeout.reschedule(asyncio.get_running_loop().time() + SOON)

        async def limited():
            async with asyncio.timeout(None) as timeout:
                await asyncio.gather(move(timeout), asyncio.shield(task))

        task = asyncio.create_task(slow.step())
        ending = await ending_of(limited())
        slow.is_free = True
        return ending, await task

    assert paths(body) == [("TimeoutError", "done")] * 3


@pytest.mark.parametrize("limited", LIMITS)
@pytest.mark.parametrize("is_due_in_the_step", [False, True])
def test_a_result_and_a_timer_that_come_together_keep_their_order(is_due_in_the_step, limited):
    endings = []

    def let_the_timer_fall_due():
        time.sleep(0 if endings else 0.01)

    @tool
    async def step() -> None:
        if is_due_in_the_step:
            let_the_timer_fall_due()

    async def attempt():
        await step()
        let_the_timer_fall_due()

    async def body(flow):
        task = asyncio.create_task(in_a_task(attempt()))
        ending = await ending_of(limited(task, 3600 if endings == ["in time"] else SOON))
        await task
        endings[:] = endings or [ending]
        return ending

    assert paths(body) == endings * 3


@pytest.mark.parametrize("guard", [asyncio.shield, lambda future: future], ids=["shielded", "bare"])
@pytest.mark.parametrize("failing", [[], ["this"]], ids=["result", "error"])
@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize(
    "join", [lambda step: step, asyncio.gather, in_a_task], ids=["step", "gather", "task"]
)
def test_an_outcome_that_the_timeout_overtook_on_its_way_up_loses_again(join, turns, failing, guard):
    worker, endings, joined = echo(failing=failing), [], []

    async def body(flow):
        def expire(turns_left):
            if turns_left:
                asyncio.get_running_loop().call_soon(expire, turns_left - 1)
            else:
                with suppress(RuntimeError):  # its block has been left
                    timeout.reschedule(0)

        async def attempt():
            try:
                await flow.ask(worker, "this")
            finally:
                if not endings:
                    expire(turns)

        async def limited():
            nonlocal timeout
            async with asyncio.timeout(SOON if endings == ["TimeoutError"] else None) as timeout:
                joined.append(asyncio.ensure_future(join(attempt())))
                await guard(joined[-1])

        timeout = None
        ending = await ending_of(limited())
        endings[:] = endings or [ending]
        return ending

    assert (paths(body), asked(worker)) == (endings * 3, ["this"])
    assert turns or endings == ["TimeoutError"]
    for each in joined:
        _ = each.cancelled() or each.exception()  # or asyncio logs it


@pytest.mark.parametrize("join", [asyncio.create_task, asyncio.gather], ids=["task", "gather"])
def test_a_replay_waits_for_each_timeout_however_long(join, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 0.02)
    slow, (remind, reminded) = Slow(), payments()

    async def body(flow):
        task, endings = join(slow.step()), []
        for number in "12":
            endings.append(await ending_of(with_timeout(asyncio.shield(task), 0.08)))
            await remind(number)
        slow.is_free = True
        return [*endings, await ending_of(task)]

    assert (paths(body), reminded) == ([["TimeoutError", "TimeoutError", "in time"]] * 3, ["1", "2"])


def test_a_step_that_is_cancelled_after_a_second_timeout_waits_for_both():
    delays = {"slow": 30}
    worker = echo(delays=delays)

    async def body(flow):
        task = asyncio.create_task(flow.ask(worker, "slow"))
        endings = [await ending_of(with_timeout(asyncio.shield(task))), await ending_of(with_timeout(task))]
        delays.clear()
        return endings

    assert paths(body) == [["TimeoutError"] * 2] * 3


def test_a_shielded_child_is_late_again():
    slow = Slow()

    @workflow
    async def child():
        return await slow.step()

    async def body(flow):
        task = asyncio.create_task(flow.run(child))
        ending = await ending_of(with_timeout(asyncio.shield(task)))
        slow.is_free = True
        return ending, (await task).raw

    assert (paths(body), slow.calls) == ([("TimeoutError", "done")] * 3, 1)


def test_a_step_that_was_in_time_is_not_held_back():
    pay, paid = payments()

    async def body(flow):
        return await with_timeout(asyncio.shield(pay("rent")), 3600)

    assert (paths(body), paid) == (["receipt for rent"] * 3, ["rent"])


async def by_sleep(stop, seconds):
    await asyncio.sleep(seconds)


async def by_wait_for(stop, seconds):
    with suppress(TimeoutError):
        await asyncio.wait_for(stop.wait(), seconds)


@pytest.mark.parametrize("pause", [by_sleep, by_wait_for])
def test_a_replay_does_not_wait_for_a_heartbeat(pause):
    slow = Slow()

    async def body(flow):
        async def beat():
            while True:
                await pause(asyncio.Event(), 3600 if slow.is_free else 0.01)
                slow.is_free = slow.calls > 0

        heart = asyncio.create_task(beat())
        result = await in_a_task(slow.step())
        heart.cancel()
        return result

    assert paths(body) == ["done"] * 3


def test_a_replay_does_not_wait_for_the_sleeps_of_a_polling_loop():
    slow = Slow()

    async def body(flow):
        task = asyncio.create_task(slow.step())
        while not slow.calls:
            await asyncio.sleep(0.002)
        slow.is_free = True
        heart = asyncio.create_task(asyncio.sleep(3600))  # a replay that waited would not give up
        result = await task
        heart.cancel()
        return result

    assert paths(body) == ["done"] * 3


def test_a_replay_does_not_wait_for_a_timeout_that_the_code_has_lost():
    slow = Slow()

    async def body(flow):
        task = asyncio.create_task(slow.step())
        await asyncio.wait([task], timeout=None if slow.is_free else SOON)
        slow.is_free = True
        return await task

    assert paths(body) == ["done"] * 3


def test_a_late_result_is_late_again_when_failed_steps_are_retried():
    slow, (remind, reminded) = Slow(), payments()

    @workflow
    async def job(flow: Flow):
        task = asyncio.create_task(slow.step())
        ending = await ending_of(with_wait(task))
        slow.is_free = True
        await task
        await remind(ending)
        await flow.review("Is that all?")

    job.run(run_id="r")

    assert (job.resume("r", retry_failed=True).status, reminded) == ("waiting", ["TimeoutError"])


def test_a_late_error_that_is_still_waited_for_is_tried_afresh_though_another_branch_went_on():
    slow, (pay, paid) = Slow(is_failing=True), payments()

    @workflow
    async def job():
        async def attempt():
            try:
                return await slow.step()
            finally:
                ended.set()

        async def beside():
            await ended.wait()
            await pay("beside")

        ended = asyncio.Event()
        tasks = [asyncio.create_task(attempt()), asyncio.create_task(beside())]
        await asyncio.wait(tasks, timeout=SOON)
        slow.is_free = True
        await asyncio.wait(tasks)
        return tasks[0].result()

    fails(TaskExecutionError, job.run, run_id="r")
    slow.is_failing = False

    assert (job.resume("r").raw, paid) == ("done", ["beside"])


def test_a_late_error_that_ends_the_run_is_tried_afresh():
    slow, (remind, reminded) = Slow(is_failing=True), payments()

    @workflow
    async def job():
        task = asyncio.create_task(slow.step())
        await remind(await ending_of(with_timeout(asyncio.shield(task))))
        slow.is_free = True
        return await task

    fails(TaskExecutionError, job.run, run_id="r")
    slow.is_failing = False

    assert (job.resume("r").raw, reminded) == ("done", ["TimeoutError"])


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="It came with Python 3.12.")
@pytest.mark.parametrize("is_failing", [False, True])
def test_an_eager_task_is_late_again(is_failing):
    slow, found = Slow(is_failing), []

    @workflow
    async def job(flow: Flow):
        task = asyncio.create_task(slow.step())
        found.append(await ending_of(with_timeout(asyncio.shield(task))))
        slow.is_free = True
        found.append(await ending_of(task))
        await flow.review("Is that all?")

    async def on_this_loop(start):
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        return await start(run_id="r")

    asyncio.run(on_this_loop(job.arun))
    asyncio.run(on_this_loop(job.aresume))

    assert (found, slow.calls) == (["TimeoutError", "ToolExecutionError" if is_failing else "in time"] * 2, 1)
