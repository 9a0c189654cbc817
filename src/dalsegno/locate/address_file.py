"""A precise lookup in a file of addresses."""

from collections.abc import Iterator
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure, Kind
from dalsegno.locate.address_csv import Row, read_rows
from dalsegno.locate.gazetteer import City, gazetteer, kilometres, name_key
from dalsegno.locate.korean import is_address_part
from dalsegno.locate.postcodes import is_postcode
from dalsegno.locate.regions import Region, regions
from dalsegno.locate.streets import address_words, street_key, without_unit
from dalsegno.locate.text import has_hangul, join, phrase

SAME_SITE = 0.3  # kilometres between two points of one address
_CITY_RADIUS = 60
_MOST_WORDS = 40
_LONGEST_NUMBER = 4  # words: "12 a-12 c"


class AddressFile:
    """Looks addresses up in a CSV file with the columns LON, LAT, NUMBER, STREET, CITY, REGION, POSTCODE.

    Nothing is guessed. The number and the street must be a row's, and so must every other word of the
    address: its city, region, country or postcode.

    The first four columns are required, and DISTRICT is used too. Matching ignores case, accents, usual
    abbreviations and apartment numbers. An address that fits rows more than 300 m apart is no match.

    The file may have commas, semicolons, tabs or bars, decimal commas, a BOM, title lines, empty rows,
    headings such as Longitude or ZIP, and postcodes that lost their zeros. A row with no number, street or
    coordinates, or at 0, 0, is left out. A bad coordinate, more values than headings, an unclosed quotation
    mark or another encoding than the one named is an error.

    Raises:
        ValidationError: If the file can't be read, or could be misread.
    """

    def __init__(self, path: str | PathLike[str], *, encoding: str = "utf-8") -> None:
        self._rows: dict[tuple[str, str], list[Row]] = {}
        # Streets and numbers repeat, so this saves both time and memory.
        street = lru_cache(100_000)(lambda text: street_key(address_words(text)))
        number = lru_cache(100_000)(lambda text: " ".join(address_words(text)))
        for row in read_rows(Path(path), encoding):
            self._rows.setdefault((street(row.street), number(row.number)), []).append(row)
        if not self._rows:
            raise ValidationError(f"{path} has no addresses. Add rows with LON, LAT, NUMBER and STREET.")

    def __call__(self, address: str) -> dict[str, Any] | None:
        parts = address_words(without_unit(address))
        if len(parts) > _MOST_WORDS:
            return None
        matches = [
            (row, city)
            for key, rest in _readings(parts)
            for row in self._rows.get(key, ())
            if (city := _city_if_fits(row, rest)) is not None
        ]
        if not matches:
            return None
        best, city = matches[0]
        if any(kilometres(_point(row), _point(best)) > SAME_SITE for row, _ in matches):
            places = sorted({f"{row.postcode} {row.city}".strip() or "?" for row, _ in matches})
            message = f"This address is in the file more than once ({'; '.join(places[:5])})."
            raise Failure(Kind.NOT_FOUND, f"{message} Add its city, region or postcode.")
        return {
            "address": _written(best, number_first=_has_number_first(best, parts)),
            "confidence": 1.0,
            "city": city or None,
            "latitude": best.latitude,
            "longitude": best.longitude,
        }


def _readings(parts: list[str]) -> Iterator[tuple[tuple[str, str], list[str]]]:
    """Each way to take a house number with a street after or before it, and the words that are left."""
    for start in (index for index, part in enumerate(parts) if any(map(str.isdigit, part))):
        for end in range(start + 1, min(start + _LONGEST_NUMBER, len(parts)) + 1):
            number = " ".join(parts[start:end])
            for last in range(end + 1, len(parts) + 1):
                yield (street_key(parts[end:last]), number), parts[:start] + parts[last:]
            for first in range(start):
                yield (street_key(parts[first:start]), number), parts[:first] + parts[end:]


def _city_if_fits(row: Row, rest: list[str]) -> str | None:
    """The row's city, or `None` unless all the words in `rest` are true of the row."""
    city, start = row.city, 0
    while start < len(rest):
        for end in range(len(rest), start, -1):
            if named := _city_named(row, rest[start:end]):
                city = named
                break
            if _is_postcode_of(row, rest[start:end]) or _is_region_of(row, rest[start:end]):
                break
        else:
            return None
        start = end
    return city


def _city_named(row: Row, parts: list[str]) -> str | None:
    key = name_key(" ".join(parts))
    if key == name_key(row.city) and not (has_hangul(key) and key.endswith("구")):
        return row.city
    called = [city for city in gazetteer().called(key) if _is_near(city, row)]
    # In Korea, CITY may hold a district and REGION the city.
    own = [row.city, row.region] if has_hangul(row.region) else [row.city]
    for name in own:
        if not set(called).isdisjoint(gazetteer().find(name)):
            return name
    if called and not row.city and called[0] == gazetteer().around(_point(row), _CITY_RADIUS)[0]:
        return called[0].name
    return None


def _is_postcode_of(row: Row, parts: list[str]) -> bool:
    given = "".join(parts)
    if not row.postcode:
        return len(given) >= 4 and (is_postcode(given) or is_postcode("-".join(parts)))
    own = "".join(address_words(row.postcode))
    if given.isdigit() and own.isdigit() and 9 in (len(given), len(own)):  # ZIP+4
        given, own = given[:5], own[:5]
    # Spreadsheets drop leading zeros. A short number is still a house number, not a postcode.
    return given == own or (len(given) >= 4 and given.lstrip("0") == own.lstrip("0"))


def _is_region_of(row: Row, parts: list[str]) -> bool:
    key = join(parts)
    if key in map(phrase, (row.region, row.district, row.city)):
        return True
    if len(parts) == 1 and is_address_part(key):  # a Korean district, if the file has none to check it by
        return not any(each.endswith(key[-1]) for each in (row.city, row.district)) and key[-1] not in "로길"
    if not (within := regions().called(key)):
        return False
    nearby = [city for city in gazetteer().find(row.city) if _is_near(city, row)]
    nearest = (nearby or gazetteer().around(_point(row), 5 * _CITY_RADIUS))[:1]
    own = {each for each in regions().called(phrase(row.region)) if each.state}
    if own := {each for each in own if not nearest or each.country == nearest[0].country}:
        return not within.isdisjoint(own | {Region(each.country) for each in own})
    return any(city.is_in(within) for city in nearest)


def _is_near(city: City, row: Row) -> bool:
    return kilometres(city.point, _point(row)) <= _CITY_RADIUS


def _point(row: Row) -> tuple[float, float]:
    return row.latitude, row.longitude


def _has_number_first(row: Row, parts: list[str]) -> bool:
    return parts[:1] == address_words(row.number)[:1]


def _written(row: Row, *, number_first: bool) -> str:
    """Format the address in the question's order: "5 Main St, Salem, OR" or "Kaivokatu 2, Helsinki"."""
    if has_hangul(row.street):
        return " ".join(
            dict.fromkeys(filter(None, (row.region, row.city, row.district, row.street, row.number)))
        )
    if number_first:
        lines = [f"{row.number} {row.street}", row.city, f"{row.region} {row.postcode}"]
    else:
        lines = [f"{row.street} {row.number}", f"{row.postcode} {row.city}", row.region]
    return ", ".join(filter(None, map(str.strip, lines)))
