"""A run's JSON data holds a small reference in place of each file, and the store holds the bytes.

Only a reference to a file that the run was given counts. Other data of the same shape is just data.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial
from typing import Any

from dalsegno.context_vars import Setting
from dalsegno.files.file import REFERENCE_KEYS, File

_HASH = re.compile(r'"\$file":"([0-9a-f]{64})"')


def _unavailable(sha256: str) -> bytes:
    raise LookupError(f"The bytes of the file {sha256} are in the store.")


class FileTable:
    """The files that one run's references can stand for.

    Args:
        stored: The hashes of those in the run's journal. It may grow.
        read: Gets a stored file's bytes by its hash.
    """

    def __init__(self, stored: Collection[str] = (), read: Callable[[str], bytes] = _unavailable) -> None:
        self.new: dict[str, File] = {}  # by hash, until an event that refers to them is stored
        self._stored, self._read = stored, read

    def add(self, file: File) -> dict[str, Any]:
        if file.sha256 not in self._stored:
            self.new[file.sha256] = file
        return file.reference

    def find(self, data: object) -> File | None:
        """Return the file, if `data` is a reference to one."""
        if not (isinstance(data, dict) and len(data) == len(REFERENCE_KEYS)):
            return None
        if [type(data.get(key)) for key in REFERENCE_KEYS] != [str, str, str, int]:
            return None
        if new := self.new.get(data["$file"]):
            return File.from_reference(data, lambda: new.data)
        return self.from_store(data) if data["$file"] in self._stored else None

    def from_store(self, reference: dict[str, Any]) -> File:
        return File.from_reference(reference, partial(self._read, reference["$file"]))

    def with_files(self, data: Any, convert: Callable[[File], Any] = lambda file: file) -> Any:
        """Return the data with a `File`, or what `convert` makes of it, in place of each reference."""
        if not (self._stored or self.new):
            return data
        if file := self.find(data):
            return convert(file)
        if type(data) is dict:
            return {key: self.with_files(each, convert) for key, each in data.items()}
        return [self.with_files(each, convert) for each in data] if type(data) is list else data

    def files_in(self, data: Any) -> list[File]:
        found: list[File] = []
        self.with_files(data, found.append)
        return found

    def with_labels(self, data: Any) -> Any:
        """Return the data as a model reads it, with each file's name in place of its reference."""
        return self.with_files(data, lambda file: f"[attached: {file.name}]")

    def text_for_model(self, data: Any) -> str:
        """Format JSON data as text. A list of texts and files, as from an MCP tool, reads as lines."""
        labelled = self.with_labels(data)
        if isinstance(labelled, list) and labelled != data and all(isinstance(x, str) for x in labelled):
            return "\n".join(labelled)
        return labelled if isinstance(labelled, str) else json.dumps(labelled, ensure_ascii=False)

    def new_in(self, text: str) -> list[File]:
        """Return the files still to be stored that this JSON text refers to."""
        return [self.new[sha256] for sha256 in _HASH.findall(text) if sha256 in self.new] if self.new else []

    def release_stored(self) -> None:
        for sha256 in list(self.new):
            if sha256 in self._stored:
                self.new.pop(sha256, None)


_current: ContextVar[FileTable] = ContextVar("dalsegno_files")


def current_files() -> FileTable:
    """Return the table of the run that the caller works for. Outside a run it is a new, empty one."""
    return _current.get(None) or FileTable()


def using_files(table: FileTable) -> AbstractContextManager[FileTable]:
    return Setting(_current, table)


def reference_to(value: object) -> dict[str, Any]:
    """Serialise a `File`. As pydantic's fallback, it refuses any other value."""
    if not isinstance(value, File):
        raise TypeError(f"Unable to serialize unknown type: {type(value)}")
    return current_files().add(value)


def file_from(value: object) -> File:
    """Validate a `File` for pydantic."""
    if isinstance(value, File):
        return value
    if file := current_files().find(value):
        return file
    raise ValueError("it should be a dalsegno.File")
