"""The pipeline that the workers under test serve. Its inputs say how it behaves, and it notes each call.

A call whose name is in the input `hold` lasts until the file `go` exists. One whose name is in `poison`
kills its process, once the file `doomed-PID` exists.
"""

import os
import signal
import time
from pathlib import Path

from dalsegno import Agent, Context, Ensemble, Review, Task, tool
from dalsegno.testing import ScriptedModel


def note(run_id, name):
    with Path("ledger").open("a") as ledger:
        ledger.write(f"{run_id} {name} {os.getpid()}\n")


def work(ctx, name):
    note(ctx.run_id, name)
    if ctx.inputs.get("poison") == name:
        while not Path(f"doomed-{os.getpid()}").exists():
            time.sleep(0.02)
        os.kill(os.getpid(), signal.SIGKILL)
    while ctx.inputs.get("hold") == name and not Path("go").exists():
        time.sleep(0.02)
    time.sleep(float(ctx.inputs.get("pause", 0)))
    return name


def answer(request):
    note(request.messages[-1].text.split()[1], "plan")
    return "A plan."


def charge(ctx: Context) -> str:
    return work(ctx, "charge")


@tool(idempotent=True)
async def block(ctx: Context) -> str:
    return work(ctx, "block")  # on the event loop


@tool(idempotent=True)
def look(ctx: Context) -> str:
    return work(ctx, "look")


def ship(ctx: Context) -> str:
    return work(ctx, "ship")


def asked(name):
    return lambda ctx: ctx.inputs.get("extra") == name


planner = Agent(role="Planner", goal="Plan", model=ScriptedModel(respond=answer))

ensemble = Ensemble(
    [
        Task("Plan {order} now", name="plan", agent=planner),
        Task("Charge", name="charge", handler=charge),
        Task("Look", name="look", handler=look),
        Task("Block", name="block", handler=block, only_if=asked("block")),
        Task("Ask", name="ask", handler=lambda: "ok", only_if=asked("ask"), review=Review()),
        Task("Hurry", name="hurry", handler=lambda: "ok", only_if=asked("hurry"), review=Review(timeout=8)),
        Task("Ship", name="ship", handler=ship),
    ],
    name="chores",
)
