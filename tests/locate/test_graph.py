"""The graph, with injected lookups."""

import asyncio
import json
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command, interrupt

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure
from dalsegno.locate import build_graph
from dalsegno.recovery import Recovery
from dalsegno.testing import FakeClock

QUESTION = "Find precise location details for 1600 Amphitheatre Parkway, Mountain View"
HIT = {"address": "1600 Amphitheatre Pkwy", "confidence": 0.9, "city": "Mountain View", "latitude": 37.4}
AREA = {"city": "Mountain View", "summary": "A city in California."}
SECRET = "sk-proj-0123456789abcdefghijklmnopqrstuvwxyz"
FIELDS = {
    *("input", "normalized_query", "address", "city", "primary_result", "fallback_result", "location_result"),
    *("primary_location_failed", "fallback_location_failed", "last_error", "tool_errors", "event_log"),
    *(
        "retry_count",
        "max_retries",
        "error_category",
        "recovery_action",
        "needs_human_review",
        "final_output",
    ),
}


class Lookup:
    """Returns or raises each step in turn, and repeats the last."""

    def __init__(self, *steps):
        self.steps, self.calls = steps, []

    def __call__(self, text):
        step = self.steps[min(len(self.calls), len(self.steps) - 1)]
        self.calls.append(text)
        if isinstance(step, Exception):
            raise step
        return step


@pytest.fixture(autouse=True)
def clock():
    with FakeClock() as clock:
        yield clock


def ask(precise=(HIT,), area=(AREA,), question=QUESTION, **request):
    graph = build_graph(precise_lookup=Lookup(*precise), area_lookup=Lookup(*area))
    return graph.invoke({"input": question, **request})


OK = ("ok", "primary", "return_primary", False)
DEGRADED = ("degraded", "fallback", "degrade", False)
FAIL = ("failed", None, "fail", True)
REVIEW = ("failed", None, "review", True)
RETRIED = "primary_failed retry_scheduled"
FELL_BACK = "primary_failed fallback_success"
ESCALATED = "escalated_for_review"

CASES = {
    "hit": (QUESTION, [HIT], AREA, OK, None, "primary_success"),
    "timeout, hit": (QUESTION, [TimeoutError(), HIT], AREA, OK, None, f"{RETRIED} primary_success"),
    "two timeouts": (QUESTION, [TimeoutError()], AREA, DEGRADED, "transient", f"{RETRIED} {FELL_BACK}"),
    "none": (QUESTION, [None], AREA, DEGRADED, "not_found", FELL_BACK),
    "empty": (QUESTION, [{}], AREA, DEGRADED, "not_found", FELL_BACK),
    "unsure": (QUESTION, [HIT | {"confidence": 0.49}], AREA, DEGRADED, "not_found", FELL_BACK),
    "malformed": (QUESTION, [{"where": "there"}], AREA, DEGRADED, "malformed_output", FELL_BACK),
    "down": (QUESTION, [Failure("unavailable", "down")], AREA, DEGRADED, "service_unavailable", FELL_BACK),
    "credentials": (QUESTION, [Failure("auth", "bad key")], AREA, DEGRADED, "service_unavailable", FELL_BACK),
    "no address": ("Where is Mountain View?", [HIT], AREA, DEGRADED, "invalid_input", FELL_BACK),
    "area fails": (QUESTION, [None], None, FAIL, "not_found", f"primary_failed fallback_failed {ESCALATED}"),
    "severe": (QUESTION, [KeyError("bug")], AREA, REVIEW, "severe", f"primary_failed {ESCALATED}"),
    "no city": ("Find 12 Elm Street", [None], AREA, REVIEW, "not_found", f"primary_failed {ESCALATED}"),
    "conflict": (
        QUESTION,
        [HIT | {"city": "Boston"}],
        AREA,
        REVIEW,
        "severe",
        f"primary_success {ESCALATED}",
    ),
    "blank": (" \n", [HIT], AREA, REVIEW, "invalid_input", f"request_rejected {ESCALATED}"),
}


@pytest.mark.parametrize("door", ["invoke", "ainvoke"])
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_each_case_ends_as_documented(case, checkpointed, door):
    question, precise, area, ending, category, path = CASES[case]
    saver = InMemorySaver() if checkpointed else None
    graph = build_graph(precise_lookup=Lookup(*precise), area_lookup=Lookup(area), checkpointer=saver)
    arguments = {"input": question}, {"configurable": {"thread_id": "1"}}
    state = graph.invoke(*arguments) if door == "invoke" else asyncio.run(graph.ainvoke(*arguments))

    out = state["final_output"]
    assert (
        out["status"],
        out["result_source"],
        state["recovery_action"],
        out["needs_human_review"],
    ) == ending
    assert out["recovery_path"] == path.split()
    assert state["error_category"] == category
    assert out["result"] == {"ok": HIT, "degraded": AREA, "failed": None}[out["status"]]
    assert ("not a precise location" in out["message"]) == (out["status"] == "degraded")
    assert set(state) >= FIELDS


def test_with_nothing_set_up_it_tells_of_the_city_and_how_to_do_better():
    state = build_graph().invoke({"input": QUESTION})
    assert (state["address"], state["city"]) == ("1600 Amphitheatre Parkway, Mountain View", "Mountain View")
    assert state["final_output"]["status"] == "degraded"
    assert "America/Los_Angeles" in state["final_output"]["message"]
    assert state["last_error"]["category"] == "service_unavailable"
    assert "--addresses" in state["last_error"]["message"]


@pytest.mark.parametrize("retries", [0, 1, 10])
def test_a_transient_fault_is_retried_max_retries_times(retries, clock):
    precise = Lookup(ConnectionError())
    state = build_graph(precise_lookup=precise).invoke({"input": QUESTION, "max_retries": retries})
    assert (state["retry_count"], len(precise.calls), len(clock.sleeps)) == (retries, retries + 1, retries)
    assert state["final_output"]["status"] == "degraded"


@pytest.mark.parametrize(("hint", "sleeps"), [(7, [7]), (3600, [])])
def test_a_servers_hint_is_obeyed_or_ends_the_retrying(hint, sleeps, clock):
    ask([Failure("rate_limit", "slow down", retry_after=hint)])
    assert clock.sleeps == sleeps


def test_a_users_classifier_decides_about_their_exception():
    recovery = Recovery(classifiers=[lambda error: Failure("overloaded", "busy")])
    graph = build_graph(precise_lookup=Lookup(KeyError(), HIT), recovery=recovery)
    assert graph.invoke({"input": QUESTION})["final_output"]["status"] == "ok"


@pytest.mark.parametrize(
    ("request_", "remedy"),
    [
        ({}, "Give an address"),
        ({"input": "\u200b\x00"}, "Give an address"),
        ({"input": 42}, "as a string"),
        ({"input": b"Paris"}, "as a string"),
        ({"input": "x" * 2001}, "2,000 characters"),
        *[({"input": QUESTION, "max_retries": bad}, "0 to 10") for bad in (-1, 11, "2", 1.5, True)],
    ],
)
def test_a_refused_request_calls_nothing_and_says_how_to_mend_it(request_, remedy):
    lookup = Lookup(HIT)
    state = build_graph(precise_lookup=lookup, area_lookup=lookup, parser=lookup).invoke(request_)
    assert remedy in state["final_output"]["message"]
    assert state["final_output"]["recovery_path"] == ["request_rejected", "escalated_for_review"]
    assert lookup.calls == []
    assert json.loads(json.dumps(state)) == state


@pytest.mark.parametrize(
    "value",
    [
        "1600 Amphitheatre",
        [HIT],
        False,
        HIT | {"address": " "},
        HIT | {"city": 5},
        HIT | {"latitude": 91},
        HIT | {"longitude": float("inf")},
        *[HIT | {"confidence": bad} for bad in (1.1, -1, "0.9", True, None, float("nan"))],
    ],
)
def test_another_shape_is_malformed_output(value):
    [error] = ask([value])["tool_errors"]
    assert (error["operation"], error["category"]) == ("precise_location_lookup", "malformed_output")
    assert error["retryable"] is False


@pytest.mark.parametrize(
    ("question", "found", "status"),
    [
        ("Marienplatz 8, München", {"city": "Munich"}, "ok"),
        ("Marienplatz 8, Munich", {"city": "MÜNCHEN"}, "ok"),
        ("서울특별시 중구 세종대로 110", {"city": "Seoul"}, "ok"),
        ("1 Wall St, NYC", {"city": "New York, NY"}, "ok"),
        ("1 Main St, Paris, TX", {"city": "Paris", "latitude": 33.66, "longitude": -95.55}, "ok"),
        ("1 Main St, Paris, TX", {"city": "Paris", "latitude": 48.85, "longitude": 2.35}, "failed"),
        ("1 Main St, Paris, TX", {"city": "Paris, France"}, "failed"),
        ("1 Main St, Paris, TX", {"city": "Paris, Tennessee"}, "failed"),
        ("1 Main St, Springfield, IL", {"address": "1 Main St, Springfield, MA"}, "failed"),
        ("1 Main St, Mountain View", {"address": "1 Main St, Boston"}, "failed"),
        ("1 Main St, Mountain View", {"city": "Palo Alto"}, "failed"),
        ("1 Main St, Mountain View", {"latitude": 48.85, "longitude": 2.35}, "failed"),
        ("1 Main St, Mountain View", {"latitude": 37.42, "longitude": -122.08}, "ok"),
        ("1 Main St, Lancaster", {"city": "Lincoln"}, "failed"),
        ("1 Main St, New York", {"city": "York"}, "failed"),
    ],
)
def test_another_city_is_a_conflict_but_another_name_is_not(question, found, status):
    state = ask([{"address": "somewhere", "confidence": 1} | found], question=question)
    assert state["final_output"]["status"] == status


def test_the_area_lookup_is_told_which_namesake_is_meant():
    area = Lookup(AREA)
    graph = build_graph(area_lookup=area)
    graph.invoke({"input": "1 Main St, Mountain View, CA"})
    graph.invoke({"input": "1 Main St, Springfield, IL"})
    assert area.calls == ["Mountain View", "Springfield, Illinois, United States"]


@pytest.mark.parametrize(
    "step",
    [
        RuntimeError(f"key {SECRET} was refused"),
        ConnectionError(f"GET https://geo.example/?api_key={SECRET}"),
        HIT | {"debug": {"token": SECRET}},
        HIT | {"address": f"1 Main St {SECRET}"},
        HIT | {"confidence": SECRET},
        {SECRET: 1},
        AREA | {"summary": f"Bearer {SECRET}", "raw": SECRET},
    ],
)
def test_no_secret_reaches_the_state_or_the_sink(step):
    events = []
    graph = build_graph(precise_lookup=Lookup(step), area_lookup=Lookup(step), event_sink=events.append)
    assert SECRET not in json.dumps([graph.invoke({"input": QUESTION}), events])


def test_the_sink_gets_every_entry():
    events = []
    state = build_graph(event_sink=events.append).invoke({"input": QUESTION})
    assert events == state["event_log"] != []


def test_a_failing_sink_is_a_side_error():
    graph = build_graph(precise_lookup=Lookup(None), event_sink=Lookup(OSError("disk full")))
    state = graph.invoke({"input": QUESTION})
    assert state["final_output"]["recovery_path"] == ["primary_failed", "fallback_success"]
    assert state["last_error"]["operation"] == "precise_location_lookup"
    assert "disk full" in state["final_output"]["diagnostics"]["side_errors"][0]["message"]


@pytest.fixture
def hang():
    released = threading.Event()
    yield lambda _: released.wait()
    released.set()


def test_a_hung_lookup_times_out(hang):
    state = build_graph(precise_lookup=hang, timeout=0.05).invoke({"input": QUESTION})
    assert [error["category"] for error in state["tool_errors"]] == ["transient", "transient"]
    assert state["final_output"]["status"] == "degraded"


def test_a_hung_sink_costs_one_timeout(hang):
    out = build_graph(event_sink=hang, timeout=0.05).invoke({"input": QUESTION})["final_output"]
    assert (out["status"], len(out["diagnostics"]["side_errors"])) == ("degraded", 1)


def test_a_lookup_may_be_async():
    async def lookup(address):
        return HIT

    assert build_graph(precise_lookup=lookup).invoke({"input": QUESTION})["location_result"] == HIT


def test_a_second_question_on_a_thread_starts_clean():
    thread = {"configurable": {"thread_id": "1"}}
    graph = build_graph(precise_lookup=Lookup(*[TimeoutError()] * 4, HIT), checkpointer=InMemorySaver())
    first = graph.invoke({"input": "Find 12 Elm Street", "max_retries": 3, "language": "ko"}, thread)
    assert first["needs_human_review"]
    assert graph.invoke({"input": QUESTION}, thread) == ask()
    assert graph.invoke({}, thread)["final_output"]["recovery_path"][0] == "request_rejected"


def test_an_interrupt_in_a_lookup_passes_through():
    thread = {"configurable": {"thread_id": "1"}}
    graph = build_graph(precise_lookup=interrupt, checkpointer=InMemorySaver())
    assert "__interrupt__" in graph.invoke({"input": QUESTION}, thread)
    assert graph.invoke(Command(resume=HIT), thread)["final_output"]["status"] == "ok"


@pytest.mark.parametrize("answer", [RuntimeError("bug"), None, {"town": "Boston"}])
def test_the_default_parser_stands_in_for_one_that_fails(answer):
    state = build_graph(parser=Lookup(answer)).invoke({"input": QUESTION})
    assert state["city"] == "Mountain View"
    assert state["final_output"]["diagnostics"]["side_errors"][0]["operation"] == "parser"


@pytest.mark.parametrize(
    ("question", "language", "expected"),
    [
        ("서울특별시 중구 세종대로 110 위치 알려줘", None, "정확한 위치가 아니라"),
        ("서울특별시 중구 세종대로 110 위치 알려줘", "en", "not a precise location"),
        (QUESTION, "ko-KR", "시간대는 America/Los_Angeles"),
    ],
)
def test_the_message_is_in_the_questions_language_unless_told(question, language, expected):
    assert (
        expected in build_graph().invoke({"input": question, "language": language})["final_output"]["message"]
    )


@pytest.mark.parametrize(
    ("question", "lookups", "expected"),
    [
        ("서울특별시 중구 세종대로 110", {}, "서울에 대한 일반 정보입니다. 서울(대한민국)의 인구"),
        ("광주 위치 알려줘", {}, "적어 주세요: 광주, 경기, 대한민국."),
        ("서울 세종대로 110", {"area_lookup": lambda _: None}, "서울에 대한 일반 정보도"),
        (
            "서울 세종대로 110",
            {"precise_lookup": lambda _: {"address": "A house", "confidence": 1.0, "city": "Busan"}},
            "질문하신 도시는 서울인데, 정밀 조회 결과는 부산에",
        ),
    ],
)
def test_a_korean_message_names_cities_in_korean(question, lookups, expected):
    state = build_graph(**lookups).invoke({"input": question})
    assert expected in state["final_output"]["message"]
    assert state["city"] in ("Seoul", "Gwangju")


def test_bad_arguments_are_refused_when_the_graph_is_built():
    with pytest.raises(ValidationError, match=r"(?s)precise_lookup.*timeout"):
        build_graph(precise_lookup="addresses.csv", timeout=0)


JUNK = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=5) | st.binary(max_size=2)
STEPS = st.one_of(
    st.sampled_from(
        [HIT, AREA, TimeoutError(), ConnectionError(), ValueError(), KeyError(), StopIteration()]
    ),
    st.builds(Failure, st.sampled_from(["rate_limit", "truncated", "quota", "severe"]), st.text(max_size=5)),
    st.builds(lambda key, value: HIT | AREA | {key: value}, st.sampled_from([*HIT, *AREA]), JUNK),
    JUNK,
)


@settings(max_examples=150)
@given(
    timeouts=st.integers(0, 12),
    precise=st.lists(STEPS, min_size=1, max_size=4),
    area=STEPS,
    sink=st.lists(STEPS, min_size=1, max_size=3),
    retries=st.integers(0, 10),
    question=st.sampled_from([QUESTION, "Where is Oslo?", "12 Elm Street"]) | JUNK,
)
def test_no_behaviour_of_a_lookup_breaks_the_graph(timeouts, precise, area, sink, retries, question):
    lookup = Lookup(*[TimeoutError()] * timeouts, *precise)
    graph = build_graph(precise_lookup=lookup, area_lookup=Lookup(area), event_sink=Lookup(*sink))
    state = graph.invoke({"input": question, "max_retries": retries})
    assert set(state) >= FIELDS
    assert json.loads(json.dumps(state, allow_nan=False)) == state
    assert len(lookup.calls) <= state["retry_count"] + 1 <= retries + 1
    assert state["needs_human_review"] == (state["final_output"]["status"] == "failed")
