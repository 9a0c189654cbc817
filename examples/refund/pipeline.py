"""Refund an order. Anything over 200 waits for a manager, whose answer may come from any process.

    export BANK_TOKEN=any-token
    dalsegno run examples/refund/pipeline.py -i order=A-1002 --run-id refund-A-1002   # parks: exit 5
    python examples/refund/manager.py
    dalsegno resume examples/refund/pipeline.py refund-A-1002
    dalsegno rollback examples/refund/pipeline.py refund-A-1002

A process that is killed inside the payment resumes to exactly one payment, because `verify=` looks it up in
the bank's ledger. KILL_AT is before-transfer or after-transfer:

    KILL_AT=after-transfer dalsegno run examples/refund/pipeline.py -i order=A-1001 --run-id refund-A-1001
    dalsegno resume examples/refund/pipeline.py refund-A-1001

Name each run after its order, as here: a second run with that id is a resume, and pays nothing.
The bank is a stand-in that keeps its ledger in a file. With MODEL unset, so is the model.
"""

import json
import os
import re
import secrets
import signal
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from pydantic import BaseModel, Field

from dalsegno import Agent, Context, Done, Ensemble, Failure, NotDone, Review, Task, tool
from dalsegno.testing import ScriptedModel, call

ORDERS = {"A-1001": {"item": "kettle", "paid": 45.0}, "A-1002": {"item": "espresso machine", "paid": 480.0}}


class Receipt(BaseModel):
    id: str
    order: str
    amount: float
    reference: str | None = None


class Outcome(BaseModel):
    """All that the writer learns. It has no room for a manager's reason, which the clerk is told."""

    is_paid: bool
    order: str | None = Field(default=None, pattern="^[A-Z]-[0-9]+$")
    amount: float | None = None
    receipt: str | None = Field(default=None, pattern="^[0-9a-f]{8}$")


@dataclass
class Bank:
    """Lives in `deps`, so its token is never stored."""

    token: str
    ledger: Path

    def transfer(self, order: str, amount: float, *, reference: str) -> Receipt:
        """Move the money. Like many banks, it records the reference and does not reject a second use."""
        if not self.token:
            raise Failure("auth", "The bank wants a token. Set BANK_TOKEN.")
        receipt = Receipt(id=secrets.token_hex(4), order=order, amount=amount, reference=reference)
        self.ledger.parent.mkdir(exist_ok=True)
        die_if_asked("before-transfer")
        with self.ledger.open("a") as file:
            print(receipt.model_dump_json(), file=file)
        die_if_asked("after-transfer")
        return receipt

    def find(self, reference: str) -> Receipt | None:
        lines = self.ledger.read_text().splitlines() if self.ledger.exists() else []
        receipts = map(Receipt.model_validate_json, lines)
        return next((receipt for receipt in receipts if receipt.reference == reference), None)


def die_if_asked(moment: str) -> None:
    if os.environ.get("KILL_AT") == moment:
        os.kill(os.getpid(), signal.SIGKILL)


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


def find_refund(order: str, amount: float, ctx: Context) -> Done | NotDone:
    """Say whether a call of `refund` that left no result has paid. It has that call's idempotency key."""
    receipt = ctx.deps.find(ctx.idempotency_key)
    return Done(receipt) if receipt else NotDone()


def take_back(receipt: Receipt, ctx: Context) -> None:
    ctx.deps.transfer(receipt.order, -receipt.amount, reference=ctx.idempotency_key)


over_200 = Review(
    "Refund {amount} for order {order}?",
    only_if=lambda request: request.arguments["amount"] > 200,
    timeout=timedelta(days=1),
)


# This ledger shows a transfer at once. For a real bank, set verify_after to the longest that can take.
@tool(review=over_200, undo=take_back, verify=find_refund, verify_after=1)
def refund(order: str, amount: float, ctx: Context) -> Receipt:
    """Pay the customer back."""
    paid = find_order(order)["paid"]
    if not 0 < amount <= paid:  # a Failure is the tool's word that it has done nothing
        raise Failure("bad_request", f"A refund is more than 0, and at most the {paid:.2f} that was paid.")
    return ctx.deps.transfer(order, amount, reference=ctx.idempotency_key)


def stand_in(request):
    """Does what a model would: looks the order up, refunds it, and says how that went."""
    first, last = request.messages[0], request.messages[-1]
    if not request.tools:
        return f"Dear customer, here is the news about your refund. {news(first.text)}"
    if last is first:
        return call("find_order", order=first.text.split()[2])
    if last.is_error:
        return json.dumps({"is_paid": False})
    results = re.findall(r"\{.*?\}", last.text)  # the result of an edited or repeated call follows a remark
    found = json.loads(results[-1]) if results else {}
    if "paid" in found:
        return call("refund", order=found["order"], amount=found["paid"])
    if {"id", "order", "amount"} <= found.keys():
        return json.dumps(
            {"is_paid": True, "order": found["order"], "amount": found["amount"], "receipt": found["id"]}
        )
    return json.dumps({"is_paid": True})  # a person settled the call, and gave no result


def news(prompt: str) -> str:
    outcome = Outcome.model_validate_json(re.findall(r"\{.*?\}", prompt)[-1])
    if not outcome.is_paid:
        return "No refund was made."
    if outcome.amount is None:
        return "We have paid the refund, but have no receipt for it."
    return (
        f"We have paid back {outcome.amount:.2f} for order {outcome.order}, under receipt {outcome.receipt}."
    )


model = os.environ.get("MODEL") or ScriptedModel(respond=stand_in, name="stand-in")
clerk = Agent("Refund clerk", goal="Refund exactly what was paid", model=model, tools=[find_order, refund])
writer = Agent("Support writer", model=model)

ensemble = Ensemble(
    name="refund",
    tasks=[
        Task("Refund order {order} in full.", name="refund", agent=clerk, output_type=Outcome),
        Task("Tell the customer, in two sentences.", name="reply", agent=writer),
    ],
    deps=connect,
)
