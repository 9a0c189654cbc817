"""A shop's support agent. It looks orders up, and refunds them once a manager approves. app.py serves it.

The shop is a stand-in with one customer, and keeps its ledger in a file. With MODEL unset, so is the model.
"""

import fcntl
import json
import os
import re
from datetime import timedelta
from pathlib import Path

from dalsegno import Agent, Chat, Context, Done, Failure, NotDone, Review, tool
from dalsegno.testing import ScriptedModel, call, paced

ORDERS = {"A-1001": {"item": "kettle", "paid": 45.0}, "A-1002": {"item": "espresso machine", "paid": 480.0}}
LEDGER = Path(os.environ.get("BANK_LEDGER", ".dalsegno/support-ledger.jsonl"))
PACE = 0.08  # seconds between the stand-in's words


def receipts() -> list[dict]:
    return [json.loads(line) for line in LEDGER.read_text().splitlines()] if LEDGER.exists() else []


@tool(idempotent=True)
def find_order(order: str) -> dict:
    """Look up what was ordered, what was paid, and whether it has been refunded."""
    if order not in ORDERS:  # a real shop looks only among the orders of the customer who is signed in
        raise Failure("not_found", f"There is no order {order}.")
    return {"order": order, **ORDERS[order], "refunded": any(each["order"] == order for each in receipts())}


def find_refund(order: str, amount: float, ctx: Context) -> Done | NotDone:
    """Say whether a call of `refund` that left no result has paid. It has that call's idempotency key."""
    return next((Done(each) for each in receipts() if each["reference"] == ctx.idempotency_key), NotDone())


# The page never gets a manager's reason, but the model does, and its goal is all that keeps it quiet.
by_a_manager = Review("Refund {amount} for order {order}?", timeout=timedelta(days=1))


# This ledger shows a payment at once. For a real bank, set verify_after to the longest that can take.
@tool(review=by_a_manager, verify=find_refund, verify_after=1)
def refund(order: str, amount: float, ctx: Context) -> dict:
    """Pay the customer back. An order can be refunded once."""
    LEDGER.parent.mkdir(parents=True, exist_ok=True)
    with LEDGER.open("a") as ledger:
        fcntl.flock(ledger, fcntl.LOCK_EX)  # two conversations may ask for one order at the same time
        found = find_order(order)
        if found["refunded"]:  # dalsegno never repeats a call, but a later message can make a new one
            raise Failure("bad_request", f"Order {order} has already been refunded.")
        if not 0 < amount <= found["paid"]:  # a Failure is the tool's word that it has done nothing
            raise Failure("bad_request", f"A refund is more than 0, and at most {found['paid']:.2f}.")
        receipt = {"order": order, "amount": amount, "reference": ctx.idempotency_key}
        print(json.dumps(receipt), file=ledger)
    return receipt


def stand_in(request):
    """Does what a model would: looks up the last order that was named, and refunds it if asked to."""
    said, last = [each.text for each in request.messages if each.role == "user"], request.messages[-1]
    orders = re.findall(r"A-\d+", " ".join(said).upper())
    if not orders:
        return "Hello! I can look an order up, or refund it. Which one is it? Try A-1001 or A-1002."
    if last.role == "user":
        return call("find_order", order=orders[-1])
    if last.is_error:
        return f"I am sorry, I could not do that for order {orders[-1]}. Can I help with anything else?"
    results = re.findall(r"\{.*?\}", last.text)  # the result of an edited call follows a remark
    found = json.loads(results[-1]) if results else {}
    if "paid" not in found:
        return "Good news: your refund is approved and paid. It goes back to the card that you paid with."
    if found["refunded"]:
        return "Order {order}, the {item}, has already been refunded.".format(**found)
    if "refund" in said[-1].lower():
        return call("refund", order=found["order"], amount=found["paid"])
    return (
        "Order {order} is the {item}, and you paid {paid:.2f} for it. If anything is wrong with it, "
        "ask me for a refund, and I will pass your request to a manager straight away."
    ).format(**found)


agent = Agent(
    "Support agent of a kitchen shop",
    goal="Help the customer with their orders. Be brief, and never pass on what a reviewer has said.",
    model=os.environ.get("MODEL") or ScriptedModel(respond=lambda request: paced(stand_in(request), PACE)),
    tools=[find_order, refund],
)
chat = Chat(agent, name="support")
