"""Refund an order. Anything over 200 waits for a manager, whose answer may come from any process.

    export BANK_TOKEN=any-token
    dalsegno run examples/refund/pipeline.py -i order=A-1002 --run-id refund-A-1002   # parks: exit 5
    python examples/refund/manager.py
    dalsegno resume examples/refund/pipeline.py refund-A-1002
    dalsegno rollback examples/refund/pipeline.py refund-A-1002

The bank is a stand-in that keeps its ledger in a file. With MODEL unset, so is the model.
"""

import json
import os
import secrets
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel

from dalsegno import Agent, Context, Ensemble, Failure, Review, Task, tool
from dalsegno.testing import ScriptedModel, call

ORDERS = {"A-1001": {"item": "kettle", "paid": 45.0}, "A-1002": {"item": "espresso machine", "paid": 480.0}}


class Receipt(BaseModel):
    id: str
    order: str
    amount: float


@dataclass
class Bank:
    """Lives in `deps`, so its token is never stored."""

    token: str
    ledger: Path

    def transfer(self, order: str, amount: float) -> Receipt:
        if not self.token:
            raise Failure("auth", "The bank wants a token. Set BANK_TOKEN.")
        receipt = Receipt(id=secrets.token_hex(4), order=order, amount=amount)
        self.ledger.parent.mkdir(exist_ok=True)
        with self.ledger.open("a") as file:
            print(receipt.model_dump_json(), file=file)
        return receipt


def connect() -> Bank:
    return Bank(
        os.environ.get("BANK_TOKEN", ""), Path(os.environ.get("BANK_LEDGER", ".dalsegno/ledger.jsonl"))
    )


@tool(idempotent=True)
def find_order(order: str) -> dict[str, str | float]:
    """Look up what was ordered, and what was paid."""
    if order not in ORDERS:
        raise Failure("not_found", f"There is no order {order}.")
    return {"order": order, **ORDERS[order]}


def take_back(receipt: Receipt, ctx: Context) -> None:
    ctx.deps.transfer(receipt.order, -receipt.amount)


over_200 = Review(
    "Refund {amount} for order {order}?",
    only_if=lambda request: request.arguments["amount"] > 200,
    timeout=timedelta(days=1),
)


@tool(review=over_200, undo=take_back)
def refund(order: str, amount: float, ctx: Context) -> Receipt:
    """Pay the customer back."""
    return ctx.deps.transfer(order, amount)


def stand_in(request):
    """Does what a model would: looks the order up, refunds it, and says how that went."""
    first, last = request.messages[0], request.messages[-1]
    if not request.tools:
        return f"Dear customer, here is the news about your refund. {first.text.splitlines()[-1]}"
    if last is first:
        return call("find_order", order=first.text.split()[2])
    if last.is_error:
        return f"No refund was made. {last.text}"
    found = json.loads(last.text)
    if "paid" in found:
        return call("refund", order=found["order"], amount=found["paid"])
    return "We have paid back {amount:.2f} for order {order}, under receipt {id}.".format(**found)


model = os.environ.get("MODEL") or ScriptedModel(respond=stand_in, name="stand-in")
clerk = Agent("Refund clerk", goal="Refund exactly what was paid", model=model, tools=[find_order, refund])
writer = Agent("Support writer", model=model)

ensemble = Ensemble(
    name="refund",
    tasks=[
        Task("Refund order {order} in full.", name="refund", agent=clerk),
        Task("Tell the customer, in two sentences.", name="reply", agent=writer),
    ],
    deps=connect,
)
