"""A `Decimal` input keeps its scale, and the scale is no part of what identifies a run or a step."""

from decimal import Decimal

import pytest
from pydantic import BaseModel, Field
from support.workflows import crash_once, crashed

from dalsegno import RunMismatchError, SyncFlow, workflow


class Order(BaseModel):
    total: Decimal


@workflow
def bill(amount: Decimal) -> str:
    return str(amount)


@pytest.mark.parametrize("text", ["19.90", "100.00", "0.00", "100", "1.000000000000000001"])
def test_the_scale_reaches_the_function_and_its_child_also_on_a_resume(text):
    crash = crash_once()

    @workflow
    def shop(
        flow: SyncFlow,
        amount: Decimal,
        order: Order,
        tip: Decimal = Field(default_factory=lambda: Decimal(text)),  # noqa: B008
    ) -> list[str]:
        crash()
        return [str(amount), str(order.total), str(tip), flow.run(bill, {"amount": amount}).raw]

    crashed(shop, {"amount": Decimal(text), "order": Order(total=text)})
    assert shop.resume("r").parsed == [text] * 4


def test_an_items_run_id_ignores_the_scale():
    def mapped(text, **options):
        (output,) = bill.map([{"amount": Decimal(text)}], **options)
        return output.run_id, output.raw

    (plain_id,) = (output.run_id for output in bill.map([{"amount": "7.5"}]))
    assert mapped("7.50") == (plain_id, "7.5")
    assert mapped("19.90") == mapped("19.9") == mapped("19.900")
    assert mapped("19.90", key="amount") == ("bill-19.9", "19.90")


def test_another_amount_is_still_another_input():
    bill.run({"amount": Decimal("19.90")}, run_id="r")
    with pytest.raises(RunMismatchError):
        bill.run({"amount": Decimal("19.91")}, run_id="r")


def test_a_childs_step_is_found_whatever_the_scale():
    amounts, crash = [Decimal("19.9"), Decimal("19.90")], crash_once()

    @workflow
    def shop(flow: SyncFlow) -> str:
        billed = flow.run(bill, {"amount": amounts.pop(0)}).raw
        crash()
        return billed

    crashed(shop)
    assert shop.resume("r").raw == "19.9"
