"""Workers get their items in another order in a replay, so equal steps may get each other's results."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from support.workflows import answer

from dalsegno import Flow, SyncFlow, tool, workflow


@tool(idempotent=True)
def look_up(name: str) -> str:
    return name


def desk(spread, *, are_equal=False, has_keys=False):
    """Two workers each draw a ticket for a name. Return the workflow, and the names that they get."""
    names, numbers = ["ann", "bob"], count(1)

    @tool
    def draw_ticket() -> int:
        return 0 if are_equal else next(numbers)

    def serve(flow, worker):
        name = flow.call(look_up, names[worker])
        return name, flow.call(draw_ticket, key=name if has_keys else None)

    async def tasks(flow: Flow):
        async def work(worker):
            name = await flow.call(look_up, names[worker])
            return name, await flow.call(draw_ticket, key=name if has_keys else None)

        return [dict(await asyncio.gather(work(0), work(1))), await flow.review("Is that all?")][0]

    def pool(flow: SyncFlow):
        with ThreadPoolExecutor(2) as workers:
            return [dict(workers.map(serve, [flow] * 2, range(2))), flow.review("Is that all?")][0]

    def threads(flow: SyncFlow):
        tickets = {}
        for worker in range(2):
            thread = threading.Thread(target=lambda n: tickets.update([serve(flow, n)]), args=[worker])
            thread.start()
            thread.join()
        return [tickets, flow.review("Is that all?")][0]

    job = workflow({"tasks": tasks, "pool": pool, "threads": threads}[spread])
    job.run(run_id="r")
    return job, names


each_way = pytest.mark.parametrize("spread", ["tasks", "pool", "threads"])


@each_way
def test_workers_that_have_traded_their_items_degrade_the_run(spread):
    job, names = desk(spread)
    names.reverse()

    output = answer(job)

    assert (output.is_complete, output.degraded, len(output.effects)) == (True, True, 2)
    assert ["draw_ticket" in each.message and "key" in each.message for each in output.failures] == [True]
    assert job.resume("r").degraded


@each_way
@pytest.mark.parametrize("reason", ["are_equal", "has_keys"])
def test_they_do_not_if_no_result_can_be_wrong(spread, reason):
    job, names = desk(spread, **{reason: True})
    names.reverse()

    assert not answer(job).degraded


@pytest.mark.parametrize("spread", ["tasks", "pool"])
def test_nor_does_a_fan_out_whose_branches_keep_their_items(spread):
    job, _ = desk(spread)

    assert not answer(job).degraded
