"""What a `default_factory` makes for a workflow's input is the same in each replay."""

from dataclasses import dataclass, field
from uuid import UUID, uuid4

import pytest
from pydantic import BaseModel, Field
from support.workflows import crash_once, crashed, step_names

from dalsegno import workflow


@dataclass
class Line:
    id: UUID = field(default_factory=uuid4)


class Order(BaseModel):
    reference: UUID = Field(default_factory=uuid4, alias="ref")
    lines: list[Line] = Field(default_factory=list)


@pytest.mark.parametrize("is_child", [False, True])
def test_a_resume_gets_the_same_generated_defaults(is_child):
    paid, crash, inputs = [], crash_once(), {"order": {"lines": [{}]}}

    def pay(ids: list[UUID]) -> None:
        paid.append(ids)

    @workflow
    def shop(flow, order: Order, token: UUID = Field(default_factory=uuid4)) -> list[UUID]:  # noqa: B008
        flow.call(pay, ids := [order.reference, order.lines[0].id, token])
        crash()
        return ids

    @workflow
    async def parent(flow, order) -> list[UUID]:
        return (await flow.run(shop, {"order": order})).parsed

    pipeline = parent if is_child else shop
    crashed(pipeline, inputs)
    assert [pipeline.run(inputs, run_id="r").parsed] == paid
    assert set(pipeline.run(inputs).parsed).isdisjoint(paid[0])


def test_given_values_and_empty_defaults_take_no_step():
    @workflow
    def shop(order: Order) -> UUID:
        return order.reference

    reference = uuid4()
    assert shop.run({"order": {"ref": str(reference)}}, run_id="r").parsed == reference
    assert step_names(shop) == []
