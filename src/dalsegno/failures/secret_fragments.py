"""Finds what is left of a known secret after something has cut it, as pydantic does in `'sk-ab...xyz'`."""

import re
from collections.abc import Iterable, Iterator

from dalsegno.failures.secret_names import is_word, random_runs

TextRange = tuple[int, int]

MIN_FRAGMENT = 12  # a fragment this long counts wherever it stands
_AT_A_CUT = 4  # the start or the end of a secret counts from this length, beside an ellipsis
_SAMPLE = 6
_STRIDE = MIN_FRAGMENT - _SAMPLE + 1  # samples this far apart miss no fragment

_ELLIPSIS = re.compile(r"\.{3,}|…|\*{3,}")
_MOSTLY_PUBLIC = re.compile(r"[/~.{]|%[27]|-----|\w+(?:://|%3A)|arn:")  # a path, a document or an address


class Fragments:
    """An index of some secrets. A search takes time linear in the text, however many they are."""

    def __init__(self, secrets: Iterable[str]) -> None:
        parts = [
            part
            for secret in secrets
            for part in (random_runs(secret) if _MOSTLY_PUBLIC.match(secret) else [secret])
        ]
        self._samples = {piece for part in parts for piece in _pieces(part, _SAMPLE)}
        self._long = {piece for part in parts for piece in _pieces(part, MIN_FRAGMENT)}
        self._heads = {part[:size] for part in parts for size in range(_AT_A_CUT, MIN_FRAGMENT)}
        self._tails = {part[-size:] for part in parts for size in range(_AT_A_CUT, MIN_FRAGMENT)}

    def anywhere(self, text: str) -> list[TextRange]:
        """Find the long fragments. A plain word is skipped, since it reveals nothing about a secret."""
        if not self._long:
            return []
        samples = self._samples
        spans = [
            (start, start + MIN_FRAGMENT)
            for sample in range(0, len(text), _STRIDE)
            if text[sample : sample + _SAMPLE] in samples
            for start in range(max(0, sample - _STRIDE + 1), sample + 1)
            if text[start : start + MIN_FRAGMENT] in self._long
        ]
        return [(start, end) for start, end in merged(spans) if not is_word(text[start:end].strip(" -_"))]

    def at_cuts(self, text: str) -> list[TextRange]:
        """The short starts and ends of secrets that touch an ellipsis. "Testing..." is no such start."""
        found: list[TextRange] = []
        has_cuts = self._heads and ("..." in text or "…" in text or "***" in text)
        for cut in _ELLIPSIS.finditer(text) if has_cuts else ():
            start, end = cut.span()
            is_inside_a_value = bool(text[start - 1 : start].strip() and text[end : end + 1].strip())
            for size in range(_AT_A_CUT, MIN_FRAGMENT):
                head, tail = text[max(0, start - size) : start], text[end : end + size]
                if head in self._heads and (is_inside_a_value or not is_word(head)):
                    found.append((start - len(head), start))
                if tail in self._tails and (is_inside_a_value or not is_word(tail)):
                    found.append((end, end + len(tail)))
        return found


def merged(spans: Iterable[TextRange]) -> list[TextRange]:
    """The spans in order, with those that touch joined."""
    joined: list[TextRange] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _pieces(text: str, size: int) -> Iterator[str]:
    return (text[start : start + size] for start in range(len(text) - size + 1))
