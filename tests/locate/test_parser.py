"""The default parser, the gazetteer behind it, and the parser that asks a model."""

import csv
import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dalsegno.failures import Failure
from dalsegno.locate import ModelParser, build_graph, describe_city, parse_query
from dalsegno.locate.gazetteer import gazetteer
from dalsegno.testing import ScriptedModel


def labelled_questions():
    for path in sorted(Path(__file__).with_name("questions").glob("*.tsv")):
        lines = [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
        yield from csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)


def label(question):
    parsed = parse_query(question)
    if parsed["city"] is None:
        return "-"
    city = gazetteer().find(f"{parsed['city']}, {parsed['region'] or ''}")[0]
    return f"{city.name}/{city.country}" + (f"/{city.state}" if city.country == "US" else "")


def test_it_finds_the_labelled_city_or_rightly_none():
    rows = list(labelled_questions())
    assert len(rows) >= 200
    assert {row["question"]: label(row["question"]) for row in rows} == {
        r["question"]: r["city"] for r in rows
    }


@pytest.mark.parametrize(
    ("question", "address"),
    [
        ("Can you tell me where 221B Baker Street in London is?", "221B Baker Street, London"),
        ("My hotel is at Damrak 1 in Amsterdam. Where exactly is that?", "Damrak 1, Amsterdam"),
        ("I'm in Boston, where is 10 Downing Street, London?", "10 Downing Street, London"),
        ("Find 290 Bremner Blvd, Toronto, ON M5V 3L9, please", "290 Bremner Blvd, Toronto, ON M5V 3L9"),
        ("Where is Mannerheimintie 20 A?", "Mannerheimintie 20 A"),
        ("Where is 1221 Avenue of the Americas?", "1221 Avenue of the Americas"),
        ("Where is Ateneum?", "Ateneum"),
        ("서울특별시 중구 세종대로 110의 위치를 알려주세요", "서울특별시 중구 세종대로 110"),
        ("Kaivokatu 2, Helsinki는 어디야?", "Kaivokatu 2, Helsinki"),
        ("Cambridge, MA 77 Massachusetts Ave", "Cambridge, MA 77 Massachusetts Ave"),
        ("London, 300 Dufferin Ave, ON N6A 4L9", "London, 300 Dufferin Ave, ON N6A 4L9"),
        ("Where is Paris, Texas?", None),
        ("TX, Paris", None),
        ("What time is it?", None),
    ],
)
def test_the_address_is_the_question_without_its_wording(question, address):
    assert parse_query(question)["address"] == address


def test_an_unlisted_british_county_rules_out_a_namesake_abroad():
    assert label("7 Church Lane, Melbourne, Derbyshire") == "-"
    assert label("1 High Street, Leicester, Leicestershire") == "Leicester/GB"


WORDS = "where is in the of a or new york paris TX st rue de 5 10117 , ? . ' 서울 경기도 에"


@settings(max_examples=500)
@given(st.lists(st.sampled_from(WORDS.split()) | st.text(max_size=3), max_size=10).map(" ".join))
def test_any_text_parses_and_a_city_found_is_one_that_can_be_described(question):
    parsed = parse_query(question)
    assert parsed["city"] is None or describe_city(f"{parsed['city']}, {parsed['region'] or ''}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("new york", "New York City (New York, United States)"),
        ("MÜNCHEN", "Munich (Bavaria, Germany)"),
        ("Sao Paulo", "São Paulo ("),
        ("Springfield, IL", "Springfield (Illinois, United States)"),
        ("London, Canada", "London (Ontario, Canada)"),
    ],
)
def test_a_city_is_found_by_any_of_its_names_and_narrowed_by_region(name, expected):
    summary = describe_city(name)["summary"]
    assert summary.startswith(expected)
    assert "GeoNames (CC BY 4.0)" in summary
    assert "ambiguous" not in summary


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Seoul", "서울(대한민국)"),  # GeoNames lists its old names too
        ("Tongyeong", "통영(경남, 대한민국)"),
        ("Istanbul", "이스탄불(튀르키예)"),
        ("Tokyo", "도쿄(일본)"),
        ("Beijing", "베이징(중국)"),
        ("Shenzhen", "선전시(중국)"),
        ("Los Angeles", "로스앤젤레스(캘리포니아, 미국)"),
        ("Hayang", "Hayang(경북, 대한민국)"),  # it has no Korean name there
    ],
)
def test_a_korean_summary_has_the_korean_name(name, expected):
    assert describe_city(name, language="ko")["summary"].startswith(expected)


def test_an_ambiguous_name_gives_the_largest_and_names_the_others():
    summary = describe_city("Springfield")["summary"]
    assert summary.startswith("Springfield (Missouri")
    assert "Springfield, Illinois" in summary


@pytest.mark.parametrize("name", ["", "Mountain", "THE", "Helsinki, Sweden", "Paris, Narnia"])
def test_nothing_is_found_for_a_part_of_a_name_or_the_wrong_region(name):
    assert describe_city(name) is None


def ask_model(question, step):
    graph = build_graph(
        parser=ModelParser(ScriptedModel(json.dumps(step) if isinstance(step, dict) else step))
    )
    state = graph.invoke({"input": question})
    return state["address"], state["city"], len(state["final_output"]["diagnostics"]["side_errors"])


def test_a_model_can_find_what_the_default_parser_misses():
    question = "the parcel goes to 10 broad street reading sometime soon"
    assert parse_query(question)["city"] is None
    reply = '```json\n{"street": "10 Broad Street", "city": "Reading"}\n```'
    assert ask_model(question, reply) == ("10 broad street, reading", "Reading", 0)


@pytest.mark.parametrize(
    "step",
    [
        {"street": "12 North London Road", "city": "Paris"},
        {"street": "12 North London Road", "city": "London"},
        {"street": "14 North London Road", "city": "Manchester"},
        {"street": "North London Road", "city": "Manchester"},
        {"street": "12 North London", "city": "Manchester"},
        {"street": None, "city": None},
        "It is in the north of England.",
        Failure("overloaded", "busy"),
    ],
)
def test_a_model_that_strays_from_the_question_is_passed_over(step):
    address = "12 North London Road, Manchester"
    assert ask_model(f"Where is {address}?", step) == (address, "Manchester", 1)


def test_a_model_cannot_drop_the_state():
    reply = {"street": "1 Main St", "city": "Paris"}
    assert ask_model("Find 1 Main St, Paris, TX", reply) == ("1 Main St, Paris, TX", "Paris", 0)
    assert ask_model("TX, Paris, 1 Main St", reply) == ("1 Main St, Paris, TX", "Paris", 0)
    assert ask_model("Find 1 Main St, Paris, Idaho", reply) == ("1 Main St, Paris, Idaho", None, 1)
