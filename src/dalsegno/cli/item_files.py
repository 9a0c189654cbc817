"""Read the items of a batch from JSON Lines, a JSON array or CSV, one at a time."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from dalsegno.cli.cells import Cells
from dalsegno.engine.program import Program
from dalsegno.errors import ValidationError
from dalsegno.spec.data import MAX_TEXT
from dalsegno.tables import Table

TABLE_SUFFIXES = (".csv", ".tsv")

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_CHUNK = 65_536  # characters
_SPACE = re.compile(r"\s*")
_TOO_MUCH = "a number is too long, or it is nested too deep"


@dataclass(frozen=True)
class Layout:
    """How a CSV file was written."""

    headings: list[str]
    separator: str


class ItemFile:
    """A file of items, whose first character shows its format. It is read once, so it may be a pipe.

    Attributes:
        layout: `None` unless it is CSV.
    """

    def __init__(self, file: TextIO, path: Path, program: Program, key: str | None) -> None:
        self.layout: Layout | None = None
        self._file, self._path = file, path
        start = _opening(file)
        suffix, first = path.suffix.lower(), start.strip()[:1]
        if first and (suffix in TABLE_SUFFIXES or not (first in "[{" or suffix in _JSON_SUFFIXES)):
            self._entries = self._open_table(start, program, [*program.input_names, *filter(None, [key])])
        elif first == "[" or start.strip() == "{":
            self._entries = _JsonValues(file, path, start).entries()
        else:
            self._entries = ((n, line) for n, line in enumerate(self._lines(start), 1) if line.strip())

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        """Yield each item's line number, and its entry: JSON text, or a row's cells."""
        return self._entries

    def inputs(self, entry: Any) -> dict[str, Any]:
        """Read an entry. Raises a `ValidationError` that is about this item alone."""
        if not self.layout:
            return _parsed(entry)
        return self._cells.inputs({name: cell for name, cell in zip(self._names, entry, strict=True) if name})

    def _lines(self, start: str) -> Iterator[str]:
        start += "" if start.endswith("\n") else self._file.readline(MAX_TEXT)
        rest = iter(lambda: self._file.readline(MAX_TEXT + 1), "")
        for number, line in enumerate(chain(re.findall(r".*\n|.+", start), rest), 1):
            if len(line) > MAX_TEXT:
                raise ValidationError(
                    f"{self._path}, line {number}: over {MAX_TEXT:,} characters. Split it up."
                )
            if "\0" in line:
                raise ValidationError(f"{self._path} is not text. Save it as CSV or JSON, in UTF-8.")
            yield line

    def _open_table(self, start: str, program: Program, wanted: Collection[str]) -> Iterator[tuple[int, Any]]:
        csv.field_size_limit(MAX_TEXT)
        known = {_folded(name): name for name in wanted}
        table = Table(
            self._lines(start), self._path, lambda cells: len(known.keys() & map(_folded, cells)), strict=True
        )
        self._names = [each if each in wanted else known.get(_folded(each), each) for each in table.headings]
        if twice := next((name for name in self._names if name and self._names.count(name) > 1), None):
            raise table.problem(table.line, f"two columns mean {twice!r}. Remove or rename one")
        self.layout, self._cells = Layout(table.headings, table.separator), Cells(program, table.separator)
        return table.rows()


def _opening(file: TextIO) -> str:
    """Read up to the end of the first line that is not blank, or a part of it."""
    lines = [file.readline(_CHUNK)]
    while lines[-1].isspace() and len(lines) < _CHUNK:
        lines.append(file.readline(_CHUNK))
    return "".join(lines)


def _folded(heading: str) -> str:
    """One spelling for "Order ID", "order-id" and "order_id"."""
    return re.sub(r"[\s_-]+", "", heading.casefold())


def _parsed(text: str) -> dict[str, Any]:
    try:
        item = json.loads(text.strip().removeprefix("\ufeff"))  # joined files repeat theirs
    except json.JSONDecodeError as error:
        fault = f"not JSON ({error.msg} at column {error.colno})"
    except (ValueError, RecursionError):
        fault = _TOO_MUCH
    else:
        if isinstance(item, dict):
            return item
        fault = "not a JSON object"
    raise ValidationError(f"{fault}. Give each item as one JSON object of inputs.")


class _JsonValues:
    """Splits a JSON array, or objects that span lines as `jq` prints them, without holding the file."""

    def __init__(self, file: TextIO, path: Path, start: str) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = start, 0, 1

    def entries(self) -> Iterator[tuple[int, str]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise self._problem("a comma or the closing ] is missing")

    def _peek(self) -> str:
        """Pass over white space, and return the next character, or nothing at the end."""
        while True:
            self._move_to(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        is_next = self._peek() == mark
        self._at += is_next
        return is_next

    def _value(self) -> tuple[int, str]:
        self._peek()
        while True:
            try:
                _, end = json.JSONDecoder().raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                if "\n" in self._text[error.pos :] or not self._read_more():  # no token spans lines
                    self._move_to(error.pos)
                    raise self._problem(f"not JSON ({error.msg})") from None
            except (ValueError, RecursionError):
                raise self._problem(_TOO_MUCH) from None
            else:
                entry = self._line, self._text[self._at : end]
                self._move_to(end)
                return entry

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MAX_TEXT:
            raise self._problem(f"an item is not JSON, or has over {MAX_TEXT:,} characters")
        if more := self._file.read(max(_CHUNK, held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._at, position)
        self._at = position

    def _problem(self, text: str) -> ValidationError:
        return ValidationError(f"{self._path}, line {self._line}: {text}. Correct the file.")
