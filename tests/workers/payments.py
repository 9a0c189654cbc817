"""A payment with a `verify` function, in workers that die at random inside and around it."""

import os
import random
import signal
import time
from collections import Counter
from pathlib import Path

from dalsegno import Agent, Done, Ensemble, NotDone, Task, tool
from dalsegno.testing import ScriptedModel, call

RISK = 0.03  # of a kill at each point


def point(name):
    time.sleep(random.random() / 100)  # so that another run's kill can come here too
    if random.random() < RISK:
        append("kills", name)
        os.kill(os.getpid(), signal.SIGKILL)


def append(file, line):
    with Path(file).open("a") as lines:
        lines.write(f"{line}\n")


def tally(path):
    return Counter(path.read_text().split() if path.exists() else ())


def look_up(order: str) -> Done | NotDone:
    point("verifying")
    return Done(f"receipt-{order}") if order in tally(Path("ledger")) else NotDone()


@tool(verify=look_up, verify_after=0.2)
def pay(order: str) -> str:
    point("before")
    append("ledger", order)
    point("after")
    return f"receipt-{order}"


def answer(request):
    point("model")
    first, last = request.messages[0], request.messages[-1]
    return call("pay", order=first.text.split()[1]) if last is first else last.text


clerk = Agent("Clerk", model=ScriptedModel(respond=answer), tools=[pay])
ensemble = Ensemble([Task("Pay {order}", name="pay", agent=clerk)], name="payments")
