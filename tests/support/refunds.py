"""A clerk that asks for one refund after another, for the tests of deciding."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from dalsegno import Agent, Ensemble, Review, Task, tool
from dalsegno.testing import ScriptedModel, call


class Receipt(BaseModel):
    id: str
    amount: float = Field(gt=0)
    bank: Literal["north", "south"] = "north"


def refunds(paid, *amounts, store=None, timeouts=0, **options):
    """Each payment is appended to `paid`. The first `timeouts` of them then time out."""

    @tool(idempotent=True)
    def find_order(order: str) -> dict:
        """Look an order up."""
        return {"item": "espresso machine", "paid": 480.0, "note": "Arrived with a cracked tank."}

    @tool(review=Review("Refund {amount} for order {order}?", timeout=3600))
    def refund(order: str, amount: Annotated[float, Field(gt=0)], note: str | None = None) -> Receipt:
        """Pay the customer back."""
        paid.append(amount)
        if len(paid) <= timeouts:
            raise TimeoutError("The bank did not answer.")
        return Receipt(id="r1", amount=amount)

    def respond(request):
        calls = [
            call("find_order", order="A-1002"),
            *(call("refund", order="A-1002", amount=n) for n in amounts),
        ]
        return [*calls, "Done."][sum(message.role == "tool" for message in request.messages)]

    clerk = Agent("Clerk", model=ScriptedModel(respond=respond), tools=[find_order, refund])
    task = Task("Settle the complaint about order A-1002.", name="refund", agent=clerk)
    return Ensemble(name="refunds", tasks=[task], store=store, **options)
