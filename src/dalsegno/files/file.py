"""An image or a PDF."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from functools import partial
from pathlib import Path
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.validation import Validator

MAX_FILE_SIZE = 32 * 2**20  # bytes

# How each type's bytes begin. A PDF may have some junk before its header.
_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "application/pdf": re.compile(rb".{0,1024}?%PDF-\d", re.DOTALL),
}

# True inside a tool, which may well remove its temporary file before it returns.
keeps_bytes: ContextVar[bool] = ContextVar("dalsegno_keeps_bytes", default=False)


class FileChangedError(ValidationError):
    """A file at a path is no longer what `File` read."""


class File:
    """An image (PNG, JPEG, GIF or WebP) or a PDF of at most 32 MiB, given by its path or by its bytes.

    A file at a path is not held in memory. It is read again when a run stores it, and must not have changed.

    Args:
        media_type: Needed only if the bytes do not show it.
        name: What the model and the timeline call it. By default the last part of the path.

    Raises:
        ValidationError: The file can't be read, is empty, is too large or is of another type.
    """

    name: str
    media_type: str
    size: int
    sha256: str
    _read: Callable[[], bytes]

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        data: bytes | None = None,
        media_type: str | None = None,
        name: str | None = None,
    ) -> None:
        with Validator("File") as problems:
            if (path is None) == (data is None):
                problems.add("give either a path or data=.")
            problems.expect(isinstance(path, str | os.PathLike | None), "path", path, "a path, or use data=")
            problems.expect(isinstance(data, bytes | bytearray | memoryview | None), "data", data, "bytes")
            problems.instance("media_type", media_type, str, 'text such as "image/png"')
            problems.text("name", name, optional=True)
        source = None if path is None else Path(path).absolute()
        content = _read_path(source) if source else bytes(data or b"")
        name = name or (source.name if source else None)
        self.media_type = _checked_type(content, media_type, f"The file {name!r}" if name else "The file")
        self.name = name or f"file.{self.media_type.partition('/')[2]}"
        self.size, self.sha256 = len(content), hashlib.sha256(content).hexdigest()
        is_lazy = source and not keeps_bytes.get()
        self._read = partial(_read_again, source, self.sha256) if source and is_lazy else lambda: content

    @classmethod
    def from_reference(cls, reference: dict[str, Any], read: Callable[[], bytes]) -> File:
        """Build a file that has been checked before, from its `reference` and a way to get its bytes."""
        file = cls.__new__(cls)
        file.sha256, file.name, file.media_type, file.size = (reference[key] for key in REFERENCE_KEYS)
        file._read = read
        return file

    @property
    def reference(self) -> dict[str, Any]:
        """The JSON data that stands for this file in a journal."""
        return dict(zip(REFERENCE_KEYS, (self.sha256, self.name, self.media_type, self.size), strict=True))

    @property
    def data(self) -> bytes:
        """The file's bytes. This may read the disk or the store."""
        return self._read()

    @property
    def is_image(self) -> bool:
        """Whether this is an image and not a PDF."""
        return self.media_type.startswith("image/")

    def loaded(self) -> File:
        """Return an equal file that has its bytes in memory."""
        file, content = copy(self), self.data
        file._read = lambda: content
        return file

    @classmethod
    def __get_pydantic_core_schema__(cls, source: object, handler: object) -> Any:
        from pydantic_core import core_schema

        from dalsegno.files.references import file_from, reference_to

        serialization = core_schema.plain_serializer_function_ser_schema(reference_to, when_used="json")
        return core_schema.no_info_plain_validator_function(file_from, serialization=serialization)

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: object, handler: object) -> dict[str, Any]:
        return {"type": "object", "required": [*REFERENCE_KEYS]}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and self.reference == other.reference

    def __hash__(self) -> int:
        return hash(self.sha256)

    def __repr__(self) -> str:
        return f"<File {self.name!r}, {self.media_type}, {self.size:,} bytes, sha256 {self.sha256[:12]}>"

    def __copy__(self) -> File:
        return File.from_reference(self.reference, self._read)

    def __deepcopy__(self, memo: object) -> File:
        return self

    def __reduce__(self) -> tuple[Callable[[], File], tuple[()]]:
        return partial(File, data=self.data, media_type=self.media_type, name=self.name), ()


WRITTEN_FILE = re.compile(r"<File .{1,300}? bytes, sha256 ([0-9a-f]{12})>")  # as an f-string shows one
REFERENCE_KEYS = ("$file", "name", "media_type", "size")


def _read_path(path: Path) -> bytes:
    try:
        with path.open("rb") as stream:
            return stream.read(MAX_FILE_SIZE + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValidationError(f"The file {str(path)[:300]!r} can't be read: {reason}.") from None


def _read_again(path: Path, sha256: str) -> bytes:
    with suppress(ValidationError):
        if hashlib.sha256(content := _read_path(path)).hexdigest() == sha256:
            return content
    raise FileChangedError(
        f"The file {str(path)!r} was changed or removed after File() read it. Keep it in place, or give "
        "File its bytes with data=."
    )


def _checked_type(content: bytes, declared: str | None, subject: str) -> str:
    """Return the type that the bytes show, since providers refuse a wrong label, or else the declared one."""
    if not content:
        raise ValidationError(f"{subject} is empty.")
    if len(content) > MAX_FILE_SIZE:
        raise ValidationError(
            f"{subject} is over the limit of {MAX_FILE_SIZE // 2**20} MiB. Make it smaller."
        )
    shown = (media_type for media_type, signature in _SIGNATURES.items() if signature.match(content))
    media_type = next(shown, declared)
    if media_type not in _SIGNATURES:
        what = f"of the type {declared[:80]!r}" if declared else "of an unknown type"
        raise ValidationError(
            f"{subject} is {what}. Convert it to PNG, JPEG, GIF, WebP or PDF, or put its text in the prompt."
        )
    return media_type
