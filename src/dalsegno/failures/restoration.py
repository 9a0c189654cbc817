"""Puts secrets back into text or data that a person edited while they were redacted."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from dalsegno.failures.json_text import json_in
from dalsegno.failures.redaction import REDACTED

_CONTEXT_WORDS = 3


class UnrestorableError(Exception):
    """A `[redacted]` in an edit can't be traced to exactly one hidden value."""


def restored(edited: Any, shown: Any, original: Any) -> Any:
    """`edited`, with each `[redacted]` replaced by the part of `original` that it stood for in `shown`.

    Raises:
        UnrestorableError: One was added or moved, or could stand for several values.
    """
    if not _has_marker(edited):
        return edited
    if edited == shown:
        return original
    match edited, shown, original:
        case str(), str(), str() if None not in (data := [*map(json_in, (edited, shown, original))]):
            return json.dumps(restored(*data), ensure_ascii=False)
        case str(), str(), str():
            return _restored_text(edited, shown, original)
        case dict(), dict(), dict():
            return _restored_fields(edited, shown, original)
        case list(), list(), list():
            return _restored_items(edited, shown, original)
    raise UnrestorableError


def _has_marker(value: Any) -> bool:
    return REDACTED in repr(value)


def _restored_fields(edited: dict[str, Any], shown: dict[str, Any], original: dict[str, Any]) -> Any:
    real_names = dict(zip(shown, original, strict=True))
    fields = {}
    for name, value in edited.items():
        if name in real_names:
            fields[real_names[name]] = restored(value, shown[name], original[real_names[name]])
        elif _has_marker({name: value}):
            raise UnrestorableError
        else:
            fields[name] = value
    return fields


def _restored_items(edited: list[Any], shown: list[Any], original: list[Any]) -> list[Any]:
    """An unchanged item may have moved. A changed one is recognised if it is the only one."""
    before, after = _marked_items(shown), _marked_items(edited)
    sources: dict[int, int] = {}
    for look in before.keys() & after.keys():
        if len(before[look]) != len(after[look]):
            raise UnrestorableError
        sources |= dict(zip(after.pop(look), before.pop(look), strict=True))
    changed, unused = ([n for places in rest.values() for n in places] for rest in (after, before))
    if changed:
        if len(changed) != 1 or len(unused) != 1:
            raise UnrestorableError
        sources[changed[0]] = unused[0]
    return [
        restored(item, shown[sources[n]], original[sources[n]]) if n in sources else item
        for n, item in enumerate(edited)
    ]


def _marked_items(items: list[Any]) -> dict[str, list[int]]:
    """Group the positions of redacted items by their text. A bare marker includes the item before it."""
    places: dict[str, list[int]] = {}
    for n, item in enumerate(items):
        if _has_marker(item):
            places.setdefault(repr(items[max(0, n - 1) : n + 1] if item == REDACTED else item), []).append(n)
    return places


@dataclass(frozen=True)
class _Context:
    """The words on either side of a marker, on its line and nearest first."""

    before: tuple[str, ...]
    after: tuple[str, ...]

    def touches(self, other: "_Context") -> bool:
        return self.before[:1] == other.before[:1] or (bool(self.after) and self.after[:1] == other.after[:1])


def _restored_text(edited: str, shown: str, original: str) -> str:
    visible, parts = shown.split(REDACTED), edited.split(REDACTED)
    if len(parts) > len(visible):
        raise UnrestorableError
    hidden = [*zip(_contexts(visible), _hidden_values(visible, original), strict=True)]
    values = [_value_at(context, hidden) for context in _contexts(parts)]
    return "".join(part + value for part, value in zip(parts, [*values, ""], strict=True))


def _value_at(context: _Context, hidden: Sequence[tuple[_Context, str]]) -> str:
    """Among several secrets, the words before one must be unchanged. A lone one needs only one neighbour."""
    is_alone = len({value for _, value in hidden}) == 1
    for candidates in (
        {value for known, value in hidden if known == context},
        {value for known, value in hidden if known.before == context.before},
        {value for known, value in hidden if is_alone and known.touches(context)},
    ):
        if len(candidates) == 1:
            return candidates.pop()
    raise UnrestorableError


def _contexts(parts: Sequence[str]) -> list[_Context]:
    def words(text: str) -> list[str]:
        return re.findall(r"\w+", text.lower())

    return [
        _Context(
            tuple(words(left.rpartition("\n")[2])[::-1][:_CONTEXT_WORDS]),
            tuple(words(right.partition("\n")[0])[:_CONTEXT_WORDS]),
        )
        for left, right in pairwise(parts)
    ]


def _hidden_values(visible: Sequence[str], original: str) -> list[str]:
    """Return the text between the visible parts. Reading from either end must give the same answer."""
    forwards = _between(visible, original)
    backwards = _between([part[::-1] for part in visible[::-1]], original[::-1])
    if forwards != [value[::-1] for value in backwards[::-1]]:
        raise UnrestorableError
    return forwards


def _between(parts: Sequence[str], text: str) -> list[str]:
    if not (text.startswith(parts[0]) and text.endswith(parts[-1])):
        raise UnrestorableError
    values, position, end = [], len(parts[0]), len(text) - len(parts[-1])
    for part in parts[1:-1]:
        if (found := text.find(part, position + 1, end)) < 0:
            raise UnrestorableError
        values.append(text[position:found])
        position = found + len(part)
    return [*values, text[position:end]]
