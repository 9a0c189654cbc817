import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import pytest
from support.model_calls import SEARCH, ask, failure_of, request

from dalsegno.failures import Failure
from dalsegno.models import Reply
from dalsegno.outputs import Usage
from dalsegno.testing import (
    FakeClock,
    ScriptedModel,
    call,
    dropped,
    http,
    overloaded,
    paced,
    sse,
    stalled,
    truncated,
    unfinished,
)


def test_steps_are_played_in_order_and_requests_are_kept():
    model = ScriptedModel("One", "Two", "Three")
    assert [ask(model, text).text for text in "ab"] == ["One", "Two"]
    assert [request.messages[0].text for request in model.requests] == ["a", "b"]
    assert model.unused == ["Three"]


def test_usage_is_fixed_unless_a_reply_gives_its_own():
    model = ScriptedModel("Hi", Reply("Hi"))
    assert [ask(model).usage, ask(model).usage] == [Usage(1, 100, 20, 0.001), Usage(1, None, None, None)]
    assert model.has_price


def test_every_call_gets_its_own_id():
    step = call("search", query="tides")
    model = ScriptedModel(step, [step, step])
    assert len({made.id for _ in range(2) for made in ask(model).tool_calls}) == 3


def test_a_call_takes_any_argument_name_or_raw_text():
    arguments = json.loads(call("book", tool="saw", raw=True, day=date(2027, 1, 2)).arguments)
    assert arguments == {"tool": "saw", "raw": True, "day": "2027-01-02"}
    assert call("book", '{"day": ').arguments == '{"day": '
    with pytest.raises(TypeError, match="either"):
        call("book", "{}", day=1)


def test_failing_steps_fail():
    model = ScriptedModel(Failure("quota", "Spent"), TimeoutError(), http(429, b"Slow down"), truncated("Ha"))
    failures = [failure_of(model) for _ in range(4)]
    assert [failure.kind for failure in failures] == ["quota", "timeout", "rate_limit", "truncated"]
    assert failures[-1].partial_text == "Ha"


def test_functions_see_the_request_and_respond_follows_the_steps():
    async def shout(request):
        return request.messages[-1].text.upper()

    model = ScriptedModel(shout, lambda request: shout, respond=lambda request: request.system)
    assert [ask(model, text).text for text in "abcd"] == ["A", "B", "Be brief.", "Be brief."]


def test_a_request_too_many_says_what_was_asked():
    with pytest.raises(AssertionError, match=r"request 1\..*'Why tides\?'.*search"):
        ask(ScriptedModel(), "Why tides?", tools=(SEARCH,))


@pytest.mark.parametrize("step", [None, 3, {"a": 1}, ["One", "Two"], []])
def test_what_is_not_a_step_is_refused(step):
    with pytest.raises(TypeError, match="not a step"):
        ScriptedModel(step)
    with pytest.raises(TypeError, match="not a step"):
        ask(ScriptedModel(respond=lambda request: step))


def test_threads_get_each_step_once():
    model = ScriptedModel(*map(str, range(200)))
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(lambda _: int(ask(model).text), range(200))) == list(range(200))


def test_a_stream_comes_word_by_word_at_its_pace():
    seen = []
    with FakeClock(start=0) as clock:
        model = ScriptedModel(paced(lambda request: "High tide  is ", 2))
        reply = asyncio.run(model.stream(request(), lambda piece: seen.append((clock.now(), piece))))
    assert seen == [(0, "High"), (2, " tide"), (4, "  is"), (6, " ")]
    assert reply.text == "High tide  is "


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (dropped, "connection_lost"),
        (stalled, "timeout"),
        (unfinished, "connection_lost"),
        (overloaded, "overloaded"),
    ],
)
def test_a_reply_breaks_after_its_text(fault, kind):
    model, seen = ScriptedModel(paced(fault("High tide"), 1), fault(call("search"))), []
    with FakeClock() as clock:
        with pytest.raises(Failure) as streamed:
            asyncio.run(model.stream(request(), seen.append))
        assert clock.sleeps == ([1, model.timeout] if fault is stalled else [1])
        assert (seen, streamed.value.kind, failure_of(model).kind) == (["High", " tide"], kind, kind)


def test_a_subclass_that_answers_in_its_own_way_does_so_in_a_stream_too():
    class Loud(ScriptedModel):
        async def complete(self, request):
            return Reply((await super().complete(request)).text.upper())

    seen = []
    assert (asyncio.run(Loud("a b").stream(request(), seen.append)).text, seen) == ("A B", [])


def test_a_step_that_makes_no_sense_says_why():
    with pytest.raises(TypeError, match="needs a ScriptedServer"):
        ask(ScriptedModel(sse("data: [DONE]\n\n")))
    with pytest.raises(TypeError, match="can't be given a break"):
        ask(ScriptedModel(dropped(http(200))))
    with pytest.raises(ValueError, match="zero or more"):
        paced("Hi", -1)
