"""Reads a CSV file with OpenAddresses' columns, as people and spreadsheets save it."""

import csv
import re
import sys
import unicodedata
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from dalsegno.errors import ValidationError
from dalsegno.locate.text import phrase

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 30  # lines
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
# A spreadsheet's marks on a cell that should be plain text: ="00100", '00100, 5.0
_DRESSED_UP = re.compile(r"""="(.*)"|'(\d.*)|(\d+)[.,]0+""")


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
    try:
        with path.open(encoding=encoding, newline="") as file:
            yield from _rows(file, path)
    except OSError as error:
        raise ValidationError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ValidationError(
            f'{path} is not {encoding.removesuffix("-sig").upper()} text. Save it as "CSV UTF-8", '
            "or name its encoding with --encoding (cp1252, cp949, utf-16, ...)."
        ) from None


def _rows(file: TextIO, path: Path) -> Iterator[Row]:
    header_line, separator, header = _find_header(file, path)
    places = [header.index(column) if column in header else None for column in _HEADINGS]
    needed = max(place for place in places if place is not None) + 1
    reader = csv.reader(file, delimiter=separator, skipinitialspace=separator != "\t")
    line = header_line + 1
    try:
        for cells in reader:
            if any(
                "\n" in cells[place].strip() for place in places if place is not None and place < len(cells)
            ):
                raise ValueError("a value runs over several lines. Close its quotation marks")
            if any(cell.strip() for cell in cells[len(header) :]):
                raise ValueError(
                    f"it has {len(cells)} values under {len(header)} headings. "
                    f"Put quotation marks around values that hold {separator!r}"
                )
            cells += [""] * (needed - len(cells))
            if row := _row(*["" if place is None else _text(cells[place]) for place in places]):
                yield row
            line = header_line + reader.line_num + 1
    except UnicodeError:
        raise
    except (ValueError, csv.Error) as error:
        raise ValidationError(f"{path}, line {line}: {error}.") from None


def _find_header(file: TextIO, path: Path) -> tuple[int, str, list[str | None]]:
    """Read up to the line of headings: its number, its separator, and the column that each heading means."""
    closest: list[str | None] = []
    for number, line in enumerate(islice(file, _HEADER_WITHIN), start=1):
        for separator in _SEPARATORS:
            header = [_COLUMNS.get(phrase(cell)) for cell in line.split(separator)]
            if set(_REQUIRED) <= set(header):
                if twice := [column for column in _HEADINGS if header.count(column) > 1]:
                    raise ValidationError(f"{path}, line {number}: two columns mean {twice[0]}. Remove one.")
                return number, separator, header
            closest = max(closest, header, key=lambda each: len(set(each) & set(_REQUIRED)))
    missing = ", ".join(column for column in _REQUIRED if column not in closest)
    raise ValidationError(
        f"{path} has no line of headings with {missing}. It needs LON, LAT, NUMBER and STREET, and may have "
        "CITY, REGION and POSTCODE, with commas, semicolons or tabs between them."
    )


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
    if match := _DRESSED_UP.fullmatch(text):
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
