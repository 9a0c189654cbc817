"""Functions as people really write them."""

from __future__ import annotations

import functools
import math
import threading
from dataclasses import dataclass
from unittest.mock import Mock

import pytest
from pydantic import BaseModel, Field, SecretStr
from support.pipelines import agent, fails, last_said, raising, solo

from dalsegno import Failure, OutputParsingError, ValidationError, tool, workflow
from dalsegno.testing import call


def test_defaults_that_bind_a_variable_are_the_functions_own():
    log, lock = [], threading.Lock()

    def note(text: str, /, sink: list = log, guard=lock, times: int = Field(2, gt=0)):
        sink.append(text * times)

    worker = agent(call("note", text="a"), "ok", tools=[note])
    solo(worker).run()
    solo(lambda ctx, name="mine", log=log, lock=lock: log.append(name)).run({"name": "Bob"})
    assert log == ["aa", "mine"]
    assert list(worker.model.requests[0].tools[0].parameters["properties"]) == ["text", "sink", "times"]


@pytest.mark.parametrize(
    "fallback",
    [lambda q="": q, lambda *args: args[0], lambda **kwargs: kwargs["query"], lambda ctx, query: query],
)
def test_a_fallback_gets_the_arguments_whatever_it_calls_them(fallback):
    flaky, _ = raising(Failure("unavailable", "Down."), fallback=fallback)
    worker = agent(call("flaky", query="tides"), "ok", tools=[flaky])
    solo(worker).run()
    assert last_said(worker) == "tides"


def test_an_undo_gets_the_result_and_may_return_anything():
    undo = Mock()
    ensemble = solo(tool(Mock(return_value="R-1"), undo=undo))
    assert ensemble.rollback(ensemble.run().run_id).is_complete
    undo.assert_called_once_with("R-1")


@dataclass
class Line:
    amount: int


@dataclass
class Order:
    lines: list[Line]


class Login(BaseModel):
    password: SecretStr


def test_postponed_annotations_are_read_through_a_wrapper():
    def logged(function):
        return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))

    @logged
    def echo(order: Order) -> Order:
        return order

    data = '{"lines": [{"amount": 1}]}'
    assert solo(echo).run({"order": {"lines": [{"amount": "1"}]}}).parsed == Order([Line(1)])
    assert solo(agent(f"[{data}]"), output_type=list[Order]).run().parsed == [Order([Line(1)])]


def test_a_postponed_annotation_of_a_local_type_is_refused_by_name():
    @dataclass
    class Item:
        amount: int

    @dataclass
    class Basket:
        items: list[Item]

    def weigh(item: Item) -> int:
        return item.amount

    def nested(basket):
        pass

    nested.__annotations__ = {"basket": Basket}
    for define in (
        lambda: solo(weigh),
        lambda: solo(agent("ok", tools=[weigh])),
        lambda: solo(agent("ok", tools=[nested])),
        lambda: solo(agent("ok"), output_type=Basket),
        lambda: workflow(weigh),
    ):
        with pytest.raises(ValidationError, match=r"'Item' is not defined.*at module level"):
            define()


def test_a_type_that_is_out_of_reach_is_refused_before_anything_runs():
    def handler() -> Missing:  # noqa: F821
        pass

    assert "module level" in str(fails(ValidationError, solo, handler))


def test_the_round_trip_changes_no_value_in_silence():
    def log_in() -> Login:
        pass

    assert "belong in deps" in str(fails(ValidationError, solo, log_in))
    ensemble = solo(lambda: {"ratio": math.inf})
    assert ensemble.resume(ensemble.run().run_id).parsed == {"ratio": math.inf}


def test_a_refused_result_of_a_side_effect_names_the_way_out():
    error = fails(OutputParsingError, solo(lambda: "oops", output_type=int).run)
    assert "from_task='work' and repeat_effects=True" in str(error)
    assert (
        solo(lambda: 3, output_type=int).resume(error.run_id, from_task="work", repeat_effects=True).parsed
        == 3
    )
