"""The address file. Its rows here are made up, with coordinates somewhere in the right town."""

from pathlib import Path

import pytest

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure
from dalsegno.locate import AddressFile, build_graph

HEADER = "LON,LAT,NUMBER,STREET,CITY,REGION,POSTCODE\n"
ROWS = """\
-89.65,39.8,100,North Main Street,Springfield,IL,62701
-72.59,42.1,100,North Main Street,Springfield,MA,01103
-72.59,42.11,7,St. James Avenue,Springfield,MA,01103
-71.19,44.47,12,Elm Street,Berlin,NH,03570
11.57,48.13,8a,Musterstraße,München,,80331
24.94,60.17,5,Esimerkkikatu,,,
126.97,37.56,110,보기대로,중구,서울특별시,04524
"""
FILE = HEADER + ROWS


@pytest.fixture
def load(tmp_path):
    def load(text, written_as="utf-8", **options):
        (tmp_path / "addresses.csv").write_bytes(text.encode(written_as))
        return AddressFile(tmp_path / "addresses.csv", **options)

    return load


@pytest.mark.parametrize(
    ("address", "longitude"),
    [
        ("100 North Main Street, Springfield, IL", -89.65),
        ("100 n main st springfield massachusetts usa", -72.59),
        ("100 N. Main St., Apt 4, Springfield 62701-1234", -89.65),
        ("7 Saint James Ave", -72.59),
        ("12 Elm St, Berlin, New Hampshire", -71.19),
        ("Musterstr. 8 A, 80331 Munich, Germany", 11.57),
        ("Esimerkkikatu 5, 00100 Helsinki", 24.94),
        ("서울 중구 보기대로110", 126.97),
    ],
)
def test_an_address_is_found_however_it_is_written(load, address, longitude):
    out = build_graph(precise_lookup=load(FILE)).invoke({"input": address})["final_output"]
    assert (out["status"], out["result"].get("longitude")) == ("ok", longitude)


@pytest.mark.parametrize(
    "address",
    [
        "10 North Main Street, Springfield, IL",
        "100A North Main Street, Springfield, IL",
        "98-100 North Main Street, Springfield, IL",
        "100 South Main Street, Springfield, IL",
        "100 Main Street, Springfield, IL",
        "100 North Main Street, Chicago, IL",
        "100 North Main Street, Springfield, MO",
        "100 North Main Street, Springfield, IL 01103",
        "7 St James Avenue, West Springfield",
        "7 St James Avenue, Smallville",
        "12 Elm Street, Berlin, Germany",
        "12 Elm Street, Berlin, DE",
        "Musterstraße 8, München",
        "Esimerkkikatu 5, Espoo",
        "Esimerkkikatu 5, Helsinki, Sweden",
        "부산 중구 보기대로 110",
        "서울 강남구 보기대로 110",
    ],
)
def test_a_near_miss_is_no_match(load, address):
    assert load(FILE)(address) is None


def test_an_address_in_two_places_asks_which(load):
    with pytest.raises(Failure, match=r"01103 Springfield; 62701 Springfield.*Add its city"):
        load(FILE)("100 North Main Street, Springfield")


SAVED_AS = {
    "byte order mark": "\ufeff" + FILE,
    "CRLF": FILE.replace("\n", "\r\n"),
    "lower-case headings": HEADER.lower() + ROWS,
    "other headings": "Longitude,Latitude,House number,Street,Town,State,ZIP\n" + ROWS,
    "semicolons and decimal commas": FILE.replace(",", ";").replace(".", ","),
    "tabs": FILE.replace(",", "\t"),
    "spaces and quotes": "".join('"' + line.replace(",", '", "') + '"\n' for line in FILE.splitlines()),
    "empty rows": "\n" + FILE.replace("\n", "\n\n,,,,,,\n"),
    "title": 'Our "main" sites, 2026\nsep=,\n' + FILE,
    "unfinished rows": FILE + ",,9,Elm Street,Berlin\n-71.19,44.47,,Elm Street\n",
    "a row that was never geocoded": FILE + "0,0,100,North Main Street,Springfield,IL,62701\n",
    "joined files": FILE + FILE,
    "numbers as floats": FILE.replace(",100,", ",100.0,").replace("62701", "62701.0"),
    "postcode as a formula": FILE.replace("62701", '="62701"'),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_the_answer_is_the_same_however_the_file_was_saved(load, form):
    assert load(SAVED_AS[form])("100 N Main St, Springfield, IL") == {
        "address": "100 North Main Street, Springfield, IL 62701",
        "confidence": 1.0,
        "city": "Springfield",
        "latitude": 39.8,
        "longitude": -89.65,
    }


def test_letter_case_and_lost_zeros_do_not_matter(load):
    lookup = load(FILE.upper().replace("01103", "1103"))
    assert lookup("100 North Main Street, Springfield 01103")["latitude"] == 42.1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no line of headings"),
        (FILE.replace("STREET", "WAY"), "no line of headings with STREET"),
        (FILE.replace("REGION", "TOWN"), "two columns mean CITY"),
        (HEADER, "has no addresses"),
        (FILE.replace("39.8", "north"), "line 2: LAT is 'north'"),
        (FILE.replace("39.8", ""), "line 2: LAT is missing"),
        (FILE.replace("126.97,37.56", "37.56,126.97"), "line 8: LAT is 126.97.*swapped"),
        (FILE.replace("-89.65,39.8", "-89,65,39,8"), "line 2: it has 9 values under 7 headings"),
        (HEADER + "-89,65,39,8,100,North Main Street,Springfield,,", "line 2: decimal commas"),
        (FILE.replace("Elm", '"Elm'), "line 5: .*quotation marks"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_cause(load, text, cause):
    with pytest.raises(ValidationError, match=cause):
        load(text)


def test_another_encoding_has_to_be_named(load):
    with pytest.raises(ValidationError, match=r"not UTF-8 text.*--encoding"):
        load(FILE, "utf-16")
    assert load(FILE, "utf-16", encoding="utf-16")("Musterstraße 8a")["city"] == "München"


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(ValidationError, match=r"Can't read .*nothing\.csv"):
        AddressFile(tmp_path / "nothing.csv")


def test_every_address_of_the_example_file_is_found_as_itself():
    path = Path(__file__).parents[2] / "examples" / "addresses.csv"
    graph = build_graph(precise_lookup=AddressFile(path))
    for line in path.read_text(encoding="utf-8").splitlines()[1:]:
        longitude, _, number, street, city, *_ = line.split(",")
        out = graph.invoke({"input": f"Where is {street} {number}, {city}?"})["final_output"]
        assert (out["status"], out["result"].get("longitude")) == ("ok", float(longitude))
