"""Reads a CSV file with OpenAddresses' columns, as people and spreadsheets save it."""

import re
import sys
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dalsegno.errors import ValidationError
from dalsegno.locate.text import phrase
from dalsegno.tables import Table, open_text

_REQUIRED = ("LON", "LAT", "NUMBER", "STREET")
_HEADINGS = {
    "LON": ("lon", "lng", "long", "longitude"),
    "LAT": ("lat", "latitude"),
    "NUMBER": ("number", "house number", "housenumber"),
    "STREET": ("street", "street name"),
    "CITY": ("city", "town"),
    "DISTRICT": ("district",),
    "REGION": ("region", "state", "province"),
    "POSTCODE": ("postcode", "post code", "postal code", "zip", "zip code"),
}
_COLUMNS = {heading: column for column, headings in _HEADINGS.items() for heading in headings}
_EMPTY = frozenset(("", "-", "n/a", "na", "#n/a", "nan", "null", "none"))
_DECIMAL = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?")
# A spreadsheet's marks on a cell that should be plain text: '00100, 5.0
_SPREADSHEET_MARKS = re.compile(r"'(\d.*)|(\d+)[.,]0+")


class Row(NamedTuple):
    number: str
    street: str
    city: str
    district: str
    region: str
    postcode: str
    latitude: float
    longitude: float


def read_rows(path: Path, encoding: str) -> Iterator[Row]:
    """The file's addresses. Rows with no number, no street or no coordinates are left out.

    Raises:
        ValidationError: With the line, the value and the fix, for whatever could be misread.
    """
    with open_text(path, encoding) as file:
        table = Table(file, path, lambda cells: len(set(_REQUIRED) & {*_columns(cells)}), strict=False)
        places = _places(table, path)
        for line, cells in table.rows():
            values = ["" if place is None else cells[place] for place in places]
            try:
                if any("\n" in value.strip() for value in values):
                    raise ValueError("a value runs over several lines. Close its quotation marks")
                if row := _row(*map(_text, values)):
                    yield row
            except ValueError as error:
                raise table.problem(line, error) from None


def _columns(headings: list[str]) -> list[str | None]:
    return [_COLUMNS.get(phrase(heading)) for heading in headings]


def _places(table: Table, path: Path) -> list[int | None]:
    """Where each of the columns is in a row."""
    columns = _columns(table.headings)
    if missing := ", ".join(column for column in _REQUIRED if column not in columns):
        raise ValidationError(
            f"{path} has no line of headings with {missing}. It needs LON, LAT, NUMBER and STREET, and may "
            "have CITY, REGION and POSTCODE, with commas, semicolons or tabs between them."
        )
    if twice := [column for column in _HEADINGS if columns.count(column) > 1]:
        raise table.problem(table.line, f"two columns mean {twice[0]}. Remove one")
    return [columns.index(column) if column in columns else None for column in _HEADINGS]


def _row(
    lon: str, lat: str, number: str, street: str, city: str, district: str, region: str, postcode: str
) -> Row | None:
    is_heading = _COLUMNS.get(lon.lower()) == "LON"  # joined files repeat theirs
    if is_heading or not (number and street and (lon or lat)):
        return None
    if street.isdigit() and lat.isdigit() and lon.lstrip("+-").isdigit():
        raise ValueError("decimal commas have split LON and LAT. Put quotation marks around them")
    point = _degrees("LAT", lat, 90), _degrees("LON", lon, 180)
    names = map(sys.intern, (number, street, city, district, region, postcode))
    return Row._make((*names, *point)) if any(point) else None  # 0, 0 is what a failed geocoder writes


def _text(cell: str) -> str:
    text = " ".join(cell.split())
    if match := _SPREADSHEET_MARKS.fullmatch(text):
        text = match[match.lastindex or 0]
    return "" if text.lower() in _EMPTY else text


def _degrees(column: str, text: str, limit: int) -> float:
    plain = unicodedata.normalize("NFKC", text).replace(",", ".").replace("−", "-").removesuffix("°")
    if not _DECIMAL.fullmatch(plain):
        shown = repr(text[:40]) if text else "missing"
        raise ValueError(f"{column} is {shown}. Give decimal degrees, such as 60.1695 or 60,1695")
    if abs(degrees := float(plain)) > limit:
        raise ValueError(
            f"{column} is {text[:40]}, outside -{limit} to {limit}. Give WGS 84 degrees, and check that "
            "LON and LAT are not swapped"
        )
    return degrees
