"""The chores as a workflow."""

import asyncio

from workers.chores import charge, look, planner, ship

from dalsegno import Flow, workflow


@workflow(name="chores")
async def ensemble(flow: Flow, order: str, hold: str = "", extra: str = "") -> str:
    await flow.ask(planner, f"Plan {order} now")
    await flow.call(charge)
    await asyncio.gather(flow.call(look))
    if extra == "ask":
        await flow.review("Ship it?")
    return await flow.call(ship)
