"""A question's tokens, and the ways to look around one of them."""

import re
from collections.abc import Callable

from dalsegno.locate import vocabulary as v
from dalsegno.locate.gazetteer import gazetteer
from dalsegno.locate.text import Token, has_digit, join

_LONGEST_NAME = 6  # words
_HOUSE_NUMBER = re.compile(r"\d{1,5}[a-z]?")


class Question:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.has_case = len({token.text[0].isupper() for token in tokens if token.text.isalpha()}) == 2
        self.is_shouted = all(token.text.upper() == token.text for token in tokens)

    def key(self, start: int, end: int) -> str:
        key = join([token.word for token in self.tokens[start:end]])
        is_possessive = key and self.tokens[min(end, len(self.tokens)) - 1].text.endswith(("'s", "’s"))
        return key[:-1] if is_possessive and not gazetteer().called(key) else key

    def beside(self, index: int, step: int) -> str:
        """The word `step` places from a token, or "" if that is outside its clause."""
        other = index + step
        is_near = 0 <= other < len(self.tokens) and self.tokens[other].clause == self.tokens[index].clause
        return self.tokens[other].word if is_near else ""

    def longest(self, start: int, is_name: Callable[[str], object]) -> int | None:
        """Where the longest name that begins at `start` ends."""
        for end in range(min(start + _LONGEST_NAME, len(self.tokens)), start, -1):
            if self.beside(start, end - 1 - start) and is_name(self.key(start, end)):
                return end
        return None

    def is_in_capitals(self, index: int) -> bool:
        """Whether a word is written as a code is, in a question that is not all capitals."""
        return self.tokens[index].text.isupper() and not self.is_shouted

    def rest_of_clause(self, start: int) -> list[str]:
        """The words from `start` to the end of that token's clause."""
        return [token.word for token in self.tokens[start:] if token.clause == self.tokens[start].clause]

    def is_house_number(self, index: int) -> bool:
        """True of the 77 in "77 Massachusetts Ave", but not of the 02139 in "02139 Main Street 5"."""
        number, *street = self.rest_of_clause(index) or [""]
        has_street = not (v.STREET_SUFFIXES | v.STREET_PREFIXES).isdisjoint(street)
        return bool(_HOUSE_NUMBER.fullmatch(number)) and has_street and not any(map(str.isdigit, street))

    def begins_street(self, index: int) -> bool:
        """True of "77 Massachusetts Ave", "1 Broadway" and "Calle Colón 5"."""
        words = self.rest_of_clause(index)
        return len(words) > 1 and any(map(has_digit, words)) and words[0] not in v.FOLLOWERS
