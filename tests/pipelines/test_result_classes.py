"""A result comes back from the journal as the class that was returned, or is refused."""

from dataclasses import dataclass
from typing import Generic, Literal, TypeVar

import pytest
from pydantic import BaseModel, Field
from support.pipelines import fails

from dalsegno import Ensemble, Task, ToolExecutionError, tool

T = TypeVar("T")


class Approved(BaseModel):
    order: str


class Declined(BaseModel):
    order: str


class Disputed(Approved):
    reason: str


class Tagged(BaseModel):
    kind: Literal["tagged"] = "tagged"
    order: str


class Box(BaseModel, Generic[T]):
    item: T


@dataclass
class Receipt:
    outcome: Approved | Declined


def returning(annotation, value):
    def look_up() -> annotation:
        return value

    return Ensemble([Task("Look it up", handler=tool(look_up, idempotent=True))])


@pytest.mark.parametrize(
    ("annotation", "value", "returned"),
    [
        (Approved | Declined, Declined(order="1"), "Declined"),
        (Approved, Disputed(order="1", reason="fraud"), "Disputed"),
        (dict[str, list[Approved | Declined]], {"a": [Approved(order="1"), Declined(order="2")]}, "Declined"),
        (Receipt, Receipt(Declined(order="1")), "Declined"),
        (Box[Approved | Declined], Box(item=Declined(order="1")), "Declined"),
    ],
)
def test_a_result_that_would_change_its_class_is_refused(annotation, value, returned):
    error = fails(ToolExecutionError, returning(annotation, value).run)

    assert f"its {returned} would be read back as Approved" in str(error)


@pytest.mark.parametrize(
    ("annotation", "value", "parsed"),
    [
        (Approved | Tagged, Tagged(order="1"), Tagged(order="1")),
        (Approved | Disputed, Disputed(order="1", reason="fraud"), Disputed(order="1", reason="fraud")),
        (Box[int], Box(item=1), Box[int](item=1)),
        (dict, {"a": Declined(order="1")}, {"a": {"order": "1"}}),
    ],
)
def test_one_that_its_type_tells_apart_is_kept(annotation, value, parsed):
    assert returning(annotation, value).run().parsed == parsed


class Node(BaseModel):
    children: list["Node"] = []
    parent: "Node | None" = Field(default=None, exclude=True)


def test_a_field_that_is_excluded_may_refer_back():
    root = Node()
    root.children.append(Node(parent=root))

    assert returning(Node, root).run().parsed == Node(children=[Node()])
