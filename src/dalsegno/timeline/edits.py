"""Turn what a person typed into an edit or a settled result: checked, and exact wherever it is untouched."""

from __future__ import annotations

import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.failures import REDACTED
from dalsegno.failures.restoration import UnrestorableError, restored
from dalsegno.formatting import plain
from dalsegno.journal.codec import as_indented_text
from dalsegno.spec.recorded_schemas import Schema
from dalsegno.spec.type_codecs import SchemaError, TypeCodec
from dalsegno.timeline.changes import Change, changes

NOTHING: Any = object()  # in place of JSON data, where `None` would be null

_DEEPEST_FIELD = 3


@dataclass(frozen=True)
class Field:
    """One input of a form. A list, or an object with no fixed keys, is one field that takes JSON."""

    path: tuple[str, ...]
    schema: Schema
    value: Any
    is_required: bool

    @property
    def name(self) -> str:
        return ".".join(self.path) or "value"

    @property
    def is_text(self) -> bool:
        return self.schema.without_null.type == "string" or (
            isinstance(self.value, str) and self.value != REDACTED
        )

    @property
    def choices(self) -> list[str]:
        schema = self.schema.without_null
        return [*map(_text, schema.keywords.get("enum", (True, False) if schema.type == "boolean" else ()))]

    @property
    def text(self) -> str:
        return _text(self.value)

    def read(self, typed: str) -> Any:
        if typed == plain(self.text) and self.value is not NOTHING:
            return self.value
        if not typed:
            if self.is_text and self.value is not NOTHING and self.schema.without_null is self.schema:
                return ""
            is_null = not any(self.schema.problems(None)) and (self.is_required or self.value is not NOTHING)
            return None if is_null else NOTHING
        text = unescaped(typed, self.text)
        return text if self.is_text else _data_in(text, self.name)


@dataclass(frozen=True)
class Editable:
    """What an edit replaces, as it was shown and as it is. A result that is to be settled replaces nothing.

    Its methods return the exact text to record, or raise `ValidationError`.
    """

    schema: Schema | None = None
    text: str = ""
    data: Any = NOTHING
    exact_text: str = field(default="", repr=False)
    exact_data: Any = field(default=NOTHING, repr=False)

    @cached_property
    def fields(self) -> list[Field]:
        """The inputs of a form, or none if it takes one box of text."""
        schema = self.schema and self.schema.without_null
        if not schema or not (schema.properties or schema.type in ("number", "integer", "boolean")):
            return []
        return [*_fields((), schema, self.data, is_required=True)]

    def from_text(self, typed: str) -> str:
        text: str = _with_secrets(unescaped(typed, self.text), self.text, self.exact_text)
        if self.schema:
            self._check(self.data_in(text))
        return text

    def from_fields(self, typed: Mapping[str, str]) -> str:
        """A field that `typed` leaves out keeps its value."""
        known = {each.name: each for each in self.fields}
        if unknown := typed.keys() - known.keys():
            choices = f"Choose from: {', '.join(known)}." if known else "Give the whole text."
            raise ValidationError(f"There is no field {min(unknown)[:60]!r}. {choices}")
        data = deepcopy(self.data) if isinstance(self.data, dict) else {}
        for name, each in known.items():
            data = _put(data, each.path, each.read(typed.get(name, plain(each.text))))
        data = _with_secrets(data, self.data, self.exact_data)
        self._check(data)
        return json.dumps(data, ensure_ascii=False)

    def data_in(self, text: str) -> Any:
        """Read an edit as the run will: JSON may have a code fence or prose around it."""
        if not self.schema or self.schema.without_null.type == "string":
            return text
        data = _data_in(text, "It")
        with suppress(SchemaError):
            return TypeCodec.of(Any).parse(data) if data == text and any(self.schema.problems(data)) else data
        return data

    def changes(self, text: str) -> list[Change]:
        if self.exact_data is NOTHING:
            return changes(self.exact_text, text)
        with suppress(ValidationError):
            return changes(self.exact_data, self.data_in(text))
        return changes(self.exact_text, text)

    def texts_in(self, data: Any) -> dict[str, str]:
        """What the fields would hold for other data."""
        return {each.name: each.text for each in Editable(self.schema, data=data).fields}

    def _check(self, data: Any) -> None:
        assert self.schema
        if problems := [*self.schema.problems(None if data is NOTHING else data)]:
            raise ValidationError(" ".join(problems[:10]))


def _fields(path: tuple[str, ...], schema: Schema, value: Any, *, is_required: bool) -> Iterator[Field]:
    properties = schema.properties
    is_present = isinstance(value, dict) or (value is NOTHING and is_required)
    if not (properties and is_present) or len(path) == _DEEPEST_FIELD or "." in "".join(properties):
        yield Field(path, schema, value, is_required)
        return
    for name, each in properties.items():
        inner = NOTHING if value is NOTHING else value.get(name, NOTHING)
        yield from _fields((*path, name), each, inner, is_required=name in schema.required)


def _put(data: Any, path: tuple[str, ...], value: Any) -> Any:
    if not path:
        return value
    data[path[0]] = _put(data.get(path[0], {}), path[1:], value)
    return {name: each for name, each in data.items() if each is not NOTHING}


def _text(value: Any) -> str:
    if value is NOTHING or value is None:
        return ""
    return as_indented_text(value)


def _data_in(text: str, subject: str) -> Any:
    """Read JSON. Anything that does not begin like a list or an object may also be plain text."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if text.lstrip().startswith(("{", "[")) and text != REDACTED:
            raise ValidationError(
                f"{subject} is not valid JSON: look at line {error.lineno}, column {error.colno}."
            ) from None
        return text
    except (RecursionError, ValueError):
        raise ValidationError(f"{subject} is nested too deeply, or has too long a number.") from None


def _with_secrets(edited: Any, shown: Any, exact: Any) -> Any:
    try:
        return restored(edited, shown, exact)
    except UnrestorableError:
        raise ValidationError(
            f"The edit has a {REDACTED} that can't be matched to one hidden value, so it was not recorded. "
            "Leave it where it was, after the same name or words, or write the real value in its place."
        ) from None


def unescaped(typed: str, original: str) -> str:
    """Undo `plain` in an edit of `original`: put back the characters that it spelled out, and line ends."""
    if (shown := plain(original)) == original:
        return typed
    if typed == shown:
        return original
    unsafe = {each for each in set(original.replace("\r\n", "\n")) if plain(each) != each}
    spellings = {*map(plain, unsafe), *unsafe}
    token = re.compile("|".join([r"\r?\n", *map(re.escape, spellings)]))

    untouched: defaultdict[str, deque[str]] = defaultdict(deque)
    for line in _lines(original):
        untouched[plain(line)].append(line)
    lines = [(line, untouched[line].popleft() if untouched[line] else None) for line in _lines(typed)]
    replaced = "".join(line for same in untouched.values() for line in same)
    written = token.findall("".join(line for line, kept in lines if kept is None))

    def sources(spelling: str) -> Iterator[str]:
        """What each use of a spelling in the changed lines stands for. The original may have it both ways."""
        found = [each for each in token.findall(replaced) if plain(each) == spelling]
        if len(found) == written.count(spelling):
            return iter(found)
        kinds = set(found) or {each for each in token.findall(original) if plain(each) == spelling}
        if len(kinds) > 1 and spelling != "\n":
            raise ValidationError(
                f"The text has {spelling} both as a character and spelled out, and the edit does not show "
                "which is which. Keep each of them, or remove them all."
            )
        return iter([kinds.pop() if len(kinds) == 1 else spelling] * written.count(spelling))

    meant = {spelling: sources(spelling) for spelling in set(written)}
    return "".join(kept or token.sub(lambda match: next(meant[match[0]]), line) for line, kept in lines)


def _lines(text: str) -> list[str]:
    return re.findall(r".*\n|.+", text)
