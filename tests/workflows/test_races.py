"""A replay gives each race the winner that it had, also where its losers take time to end."""

import asyncio
from contextlib import suppress

import pytest
from support.workflows import answer, asked, echo, payments

from dalsegno import Flow, TaskExecutionError, workflow


async def race(*steps):
    tasks = [asyncio.create_task(step) for step in steps]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    return next(task for task in tasks if task in done).result()


def winners(body):
    """Return what `body` gave in a run, and in its replay after a review."""
    found = []

    @workflow
    async def job(flow: Flow):
        found.append(await body(flow))
        await flow.review("Is that all?")

    job.run(run_id="r")
    assert answer(job).is_complete
    return found


def test_a_branch_that_waited_for_its_cancelled_side_effect_loses_again():
    (hold, _), (book, booked) = payments(seconds=0.3), payments(name="book")
    worker = echo(delays={"quick": 0.02, "rival": 0.1})

    async def body(flow):
        async def hold_then_book():
            await race(hold("seat"), flow.ask(worker, "quick"))
            return await book("seat")

        return await race(hold_then_book(), flow.ask(worker, "rival"))

    first, replayed = winners(body)

    assert (replayed, booked) == (first, ["seat"] * first.startswith("receipt"))


@pytest.mark.parametrize("delay", [0, 0.001, 0.002])
def test_results_that_come_almost_together_keep_their_order(delay):
    (pay, _), worker = payments(), echo(delays={"slow": 5, "b": delay})

    async def body(flow):
        return [
            await race(race(flow.ask(worker, "slow"), pay(str(n))), flow.ask(worker, "b")) for n in range(10)
        ]

    first, replayed = winners(body)

    assert replayed == first


async def in_two_tasks(step):
    await asyncio.create_task(step)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize(
    "join",
    [
        asyncio.create_task,
        asyncio.gather,
        lambda step: asyncio.gather(asyncio.gather(step)),
        lambda step: asyncio.create_task(in_two_tasks(step)),
    ],
    ids=["task", "gather", "gathers", "tasks"],
)
def test_an_error_that_a_timeout_overtook_on_its_way_up_loses_again(join, turns):
    (log, _), worker = payments(), echo(failing=["this"])

    async def body(flow):
        loop = asyncio.get_running_loop()

        def expire(turns_left):
            if turns_left:
                loop.call_soon(expire, turns_left - 1)
            else:
                with suppress(RuntimeError):  # its block has been left
                    timeout.reschedule(0)

        async def attempt():
            try:
                await flow.ask(worker, "this")
            except TaskExecutionError:
                if not endings:
                    expire(turns)
                raise

        try:
            async with asyncio.timeout(0.2 if endings else None) as timeout:
                await join(attempt())
        except (TimeoutError, TaskExecutionError) as error:
            endings.append(type(error).__name__)
        return await log(endings[-1])

    endings = []
    first, replayed = winners(body)

    assert (replayed, len(asked(worker))) == (first, 1)
    assert turns or endings[0] == "TimeoutError"
