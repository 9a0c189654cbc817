"""Timeouts of the function's own that leave a step running, as that of `asyncio.wait` does."""

import asyncio
from contextlib import suppress

import pytest
from support.workflows import answer, payments

from dalsegno import Flow, RunMismatchError, tool, workflow

pytestmark = pytest.mark.timeout(30)


def slow_lookup():
    """Return a tool, and the list that lets it end once it holds something."""
    go = []

    @tool(idempotent=True)
    async def look_up() -> str:
        while not go:
            await asyncio.sleep(0.002)
        return "found"

    return look_up, go


async def by_wait(task):
    await asyncio.wait([task], timeout=0.05)


async def by_as_completed(task):
    with suppress(TimeoutError):
        await next(iter(asyncio.as_completed([task], timeout=0.05)))


async def by_shield(task):
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.shield(task), 0.05)


@pytest.mark.parametrize("wait", [by_wait, by_as_completed, by_shield])
def test_a_replay_that_gets_the_late_result_in_time_does_not_pay_on_both_paths(wait):
    (look_up, go), (pay, paid) = slow_lookup(), payments()

    @workflow
    async def job(flow: Flow):
        task = asyncio.create_task(look_up())
        await wait(task)
        route = "usual" if task.done() else "fallback"
        go.append(True)
        await task
        await pay(route)
        await flow.review("Is that all?")

    job.run(run_id="r")
    with pytest.raises(RunMismatchError, match="fallback"):
        answer(job)
    assert paid == ["fallback"]


@pytest.mark.parametrize("wait", [by_wait, by_as_completed, by_shield])
def test_a_timeout_that_a_step_reports_is_replayed(wait):
    (look_up, go), (pay, paid), routes = slow_lookup(), payments(), []

    @tool(idempotent=True)
    def recorded(is_done: bool) -> bool:
        return is_done

    @workflow
    async def job(flow: Flow):
        task = asyncio.create_task(look_up())
        await wait(task)
        routes.append("usual" if await flow.call(recorded, task.done(), key="in time") else "fallback")
        go.append(True)
        await task
        await pay(routes[-1])
        await flow.review("Is that all?")

    job.run(run_id="r")
    assert answer(job).is_complete
    assert (routes, paid) == (["fallback"] * 2, ["fallback"])


def test_a_loop_that_reports_progress_leaves_the_timeouts_below_it_as_they_were():
    (look_up, _), (pay, paid) = slow_lookup(), payments()

    async def handle(item):
        with suppress(TimeoutError):
            await asyncio.wait_for(look_up(), 0.05)
        await pay(item)

    @workflow
    async def job(flow: Flow):
        pending = {asyncio.create_task(handle(item)) for item in "ab"}
        while pending:
            _, pending = await asyncio.wait(pending, timeout=0.01)
        await flow.review("Is that all?")

    job.run(run_id="r")
    assert answer(job).is_complete
    assert sorted(paid) == ["a", "b"]
