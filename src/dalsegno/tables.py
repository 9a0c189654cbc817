"""Read a CSV file as people and spreadsheets save it. The address file and a batch's items are such files."""

import codecs
import csv
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from dalsegno.errors import ValidationError

_SEPARATORS = ",;\t|"
_HEADINGS_WITHIN = 30  # lines
_DECLARATION = re.compile(r'"?sep=.\W*')  # a line that tells Excel the separator
_FORMULA = re.compile(r'="([^"]*)"')  # how exports keep a spreadsheet from dropping zeros


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[TextIO]:
    """Open a user's file. Where it can't be read or decoded, the block raises a `ValidationError`."""
    try:
        "".encode(encoding)
    except (LookupError, ValueError):
        raise ValidationError(f"{encoding!r} is not an encoding. Give one such as cp1252.") from None
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    try:
        with path.open(encoding=codec) as file:
            yield file
    except OSError as error:
        raise ValidationError(f"Can't read {path}: {error.strerror}. Check the path.") from None
    except UnicodeError:
        raise ValidationError(
            f'{path} is not {encoding.upper()} text. Save it as UTF-8 (in Excel, "CSV UTF-8"), '
            "or name its encoding with --encoding (cp1252, cp949, utf-16, ...)."
        ) from None


class Table:
    """The headings and the rows of a CSV file, which is read once and never held whole.

    Args:
        score: How many of the expected columns a line's cells name. The headings are the line and the
            separator that score best, so a title above them is passed over.
        strict: Refuse stray quotation marks. Only that shows an unclosed one, where a cell may span lines.
    """

    def __init__(
        self, lines: Iterable[str], path: Path, score: Callable[[list[str]], int], *, strict: bool
    ) -> None:
        rest = iter(lines)
        first = [*islice(rest, _HEADINGS_WITHIN)]
        self._path, self._strict = path, strict
        self.line, self.separator, self.headings = _find_headings(first, score)
        self._lines = chain(first[self.line :], rest)

    def problem(self, line: int, text: object) -> ValidationError:
        return ValidationError(f"{self._path}, line {line}: {text}.")

    def rows(self) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's first line and a cell for each heading. Skip empty rows and repeated headings."""
        reader = csv.reader(self._lines, delimiter=self.separator, skipinitialspace=True, strict=self._strict)
        width, line = len(self.headings), self.line + 1
        try:
            for row in reader:
                cells = [*map(_text, row), *[""] * (width - len(row))]
                if any(cells[width:]):
                    raise self.problem(
                        line,
                        f"it has {len(cells)} values under {width} headings. "
                        f"Put quotation marks around values that hold {self.separator!r}",
                    )
                if any(cells) and [cells[0].removeprefix("\ufeff"), *cells[1:width]] != self.headings:
                    yield line, cells[:width]
                line = self.line + reader.line_num + 1
        except csv.Error as error:
            advice = "Close its quotation marks, and double those that are inside a value"
            raise self.problem(line, f"it is not CSV ({error}). {advice}") from None


def _find_headings(lines: list[str], score: Callable[[list[str]], int]) -> tuple[int, str, list[str]]:
    """Return the line's number, its separator and its cells. With no score anywhere, it is the first line."""
    readings = [
        (number, separator, cells)
        for number, line in enumerate(lines, start=1)
        for separator in _SEPARATORS
        if line.strip(f'{_SEPARATORS} "\n') and not _DECLARATION.fullmatch(line)
        if (cells := _cells(line, separator))
    ]
    scored = [each for each in readings if score(each[2])] or [r for r in readings if r[0] == readings[0][0]]
    return max(scored, key=lambda each: (score(each[2]), len(each[2])), default=(0, ",", []))


def _cells(line: str, separator: str) -> list[str]:
    """Split a line that may be the headings, and drop the empty cells at its end."""
    line = line[: csv.field_size_limit()]
    cells = [
        _text(cell).strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    ]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _text(cell: str) -> str:
    text = cell if "\n" in cell else cell.strip()
    return found[1] if text.startswith("=") and (found := _FORMULA.fullmatch(text)) else text
