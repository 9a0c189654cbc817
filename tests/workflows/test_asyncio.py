"""What a replay reads of asyncio's private state, and what it leaves of the caller's event loop."""

import asyncio

import pytest
from support.pipelines import fails
from support.workflows import crash_once, crashed, payments

from dalsegno import RunMismatchError, workflow
from dalsegno.workflows import sequencer, task_waits


def test_asyncio_still_has_the_private_attributes_that_a_replay_reads():
    async def fail():
        raise ValueError

    async def main():
        sleeper, failed = asyncio.create_task(asyncio.sleep(0.01)), asyncio.create_task(fail())
        gathering = asyncio.gather(sleeper)
        waiter = asyncio.create_task(asyncio.wait_for(gathering, None))
        await asyncio.sleep(0)
        assert (task_waits.future_awaited(waiter), task_waits.gathered_by(gathering)) == (
            gathering,
            [sleeper],
        )
        assert not task_waits.has_been_awaited(failed)
        assert task_waits.error_of(failed) is failed.exception()
        assert task_waits.has_been_awaited(failed)
        assert len(task_waits.timer_contexts(asyncio.get_running_loop())) == 1
        await waiter

    asyncio.run(main())


async def by_gather(step):
    await asyncio.gather(step)


async def by_task(step):
    await asyncio.create_task(step)


async def by_wait(step):
    await asyncio.wait([asyncio.create_task(step)])


async def by_as_completed(step):
    for each in asyncio.as_completed([step]):
        await each


async def by_group(step):
    async with asyncio.TaskGroup() as group:
        group.create_task(step)


@pytest.mark.timeout(30)
@pytest.mark.parametrize("join", [by_gather, by_task, by_wait, by_as_completed, by_group])
def test_a_replay_sees_at_once_that_every_branch_is_blocked(join, monkeypatch):
    monkeypatch.setattr(sequencer, "PATIENCE", 3600)
    (pay, paid), crash, items = payments(), crash_once(), iter("ab")

    @workflow
    async def drifting():
        await join(pay(next(items)))
        crash()

    crashed(drifting)
    fails(RunMismatchError, drifting.resume, "r")

    assert paid == ["a"]


def test_the_loops_own_task_factory_still_makes_the_tasks_and_is_put_back():
    (pay, _), made = payments(), []

    def factory(loop, coroutine, **options):
        made.append(coroutine.__name__)
        return asyncio.Task(coroutine, loop=loop, **options)

    async def branch(what):
        return await pay(what)

    @workflow
    async def both(prefix: str):
        return await asyncio.gather(branch(f"{prefix}a"), branch(f"{prefix}b"))

    async def main():
        asyncio.get_running_loop().set_task_factory(factory)
        outputs = await asyncio.gather(both.arun({"prefix": "1"}), both.arun({"prefix": "2"}))
        assert asyncio.get_running_loop().get_task_factory() is factory
        return [receipt[-2:] for each in outputs for receipt in each.parsed]

    assert (asyncio.run(main()), made.count("branch")) == (["1a", "1b", "2a", "2b"], 4)


@pytest.mark.skipif(not hasattr(asyncio, "eager_task_factory"), reason="It came with Python 3.12.")
def test_eager_tasks_are_branches_too():
    (pay, paid), crash = payments(), crash_once()

    @workflow
    async def both():
        receipts = await asyncio.gather(pay("a"), pay("a"))
        crash()
        return receipts

    async def resume():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        return await both.aresume("r")

    crashed(both)

    assert (asyncio.run(resume()).parsed, paid) == (["receipt for a"] * 2, ["a", "a"])
