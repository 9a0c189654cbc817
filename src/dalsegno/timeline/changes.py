"""What an edit has changed: the before and after that the pages and the command show."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from dalsegno.failures import redact_data, redact_output
from dalsegno.journal.codec import as_text

_ABSENT = "(not set)"


@dataclass(frozen=True)
class Change:
    """One field or passage, without its secrets."""

    place: str
    before: str
    after: str

    def __str__(self) -> str:
        return f"{self.place} from {self.before} to {self.after}"


def changes(before: Any, after: Any) -> list[Change]:
    """Compare two texts by their lines, or two JSON values by their fields."""
    if isinstance(before, str) and isinstance(after, str):
        return [*_in_text(redact_output(before).splitlines(), redact_output(after).splitlines())]
    return [*_in_data("", before, after, redact_data(before), redact_data(after))]


def _in_text(before: list[str], after: list[str]) -> Iterator[Change]:
    for verb, start, end, new_start, new_end in SequenceMatcher(None, before, after).get_opcodes():
        if verb != "equal":
            old, new = "\n".join(before[start:end]), "\n".join(after[new_start:new_end])
            yield Change(f"line {new_start + 1}", old or "(nothing)", new or "(nothing)")


def _in_data(place: str, before: Any, after: Any, shown_before: Any, shown_after: Any) -> Iterator[Change]:
    """The exact values say what differs, so that a changed secret is listed too."""
    sides = before, after, shown_before, shown_after
    if all(isinstance(side, dict) for side in sides) and {*before, *after} == {*shown_before, *shown_after}:
        for name in before | after:
            inner = f"{place}.{name}" if place else name
            yield from _in_data(inner, *(side.get(name, _ABSENT) for side in sides))
    elif before != after:
        yield Change(place or "the value", as_text(shown_before), as_text(shown_after))
