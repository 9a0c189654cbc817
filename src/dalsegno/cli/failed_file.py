"""Write a batch's failed items to a file that `--each` can read, and that leads to the same runs."""

import csv
import json
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, TextIO

from dalsegno.cli.item_files import TABLE_SUFFIXES, Layout
from dalsegno.errors import ValidationError


class FailedFile:
    """Takes each failed item as it ends. The file is CSV or a JSON array if its name says so."""

    def __init__(self, file: TextIO, path: Path, layout: Layout | None) -> None:
        self.path, self.count = path, 0
        self._file, self._copies = file, Counter[str]()
        self._is_array = path.suffix.lower() == ".json"
        self._write: Callable[[Any], object] | None = None
        if layout and is_table(path):
            self._write = csv.writer(file, delimiter=layout.separator).writerow
            self._write(layout.headings)
        if self._is_array:
            file.write("[")

    def add(self, entry: Any, inputs: dict[str, Any], first_id: str, occurrence: int) -> None:
        """Equal items are told apart by their order, so the third of them needs two before it."""
        while self._copies[first_id] < occurrence:
            if self._write:
                self._write(entry)
            else:
                comma = "," if self._is_array and self._copies else ""
                self._file.write(f"{comma}{json.dumps(inputs)}\n")
            self._copies[first_id] += 1
        self.count += 1
        self._file.flush()

    @property
    def next_path(self) -> Path:
        """An unused name, for the items of this file that fail again."""
        paths = (self.path.with_stem(f"{self.path.stem}-{n}") for n in count(2))
        return next(path for path in paths if not path.exists())

    def finish(self) -> None:
        if self._is_array:
            self._file.write("]\n")


def is_table(path: Path) -> bool:
    return path.suffix.lower() in TABLE_SUFFIXES


@contextmanager
def writing_failed(path: Path, source: Path, layout: Layout | None, encoding: str) -> Iterator[FailedFile]:
    if is_table(path) and not layout:
        raise ValidationError(f"--failed names a CSV file, but {source} is JSON. End its name with .jsonl.")
    try:
        if path.exists() and path.samefile(source):
            raise ValidationError(f"--failed would overwrite the items in {source}. Name another file.")
        file = path.open("w", encoding=encoding, newline="")
    except OSError as error:
        raise ValidationError(f"Can't write {path}: {error.strerror}. Check the path.") from None
    with file:
        failed = FailedFile(file, path, layout)
        try:
            yield failed
        finally:
            failed.finish()
