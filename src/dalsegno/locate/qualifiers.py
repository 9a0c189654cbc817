"""The states, countries and postcodes in a question, which tell a city from its namesakes.

They follow the city ("Cambridge, MA 77 Massachusetts Ave"), or stand apart from it: before it ("USA, MA,
Cambridge") or after the street ("Cambridge, 77 Massachusetts Ave, MA 02139").
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from dalsegno.locate import vocabulary as v
from dalsegno.locate.gazetteer import METROPOLIS, City, gazetteer
from dalsegno.locate.postcodes import is_postcode, narrow_by_postcode, postcode_length
from dalsegno.locate.question import Question
from dalsegno.locate.regions import Region, regions
from dalsegno.locate.text import as_typed, has_digit

_LONGEST_CODE = 3  # letters
_WORDS = v.OPENING | v.FOLLOWERS


@dataclass(frozen=True)
class Qualified:
    """What a name can mean, where the qualifiers right after it end, and the tokens of those apart."""

    cities: list[City]
    end: int
    apart: tuple[int, ...] = ()


class Qualifiers(Question):
    def qualify(self, start: int, name_end: int) -> Qualified:
        """Narrow the name at `start` by the regions and postcodes that go with it."""
        cities, end = self._follow(name_end, gazetteer().called(self.key(start, name_end)))
        apart: list[int] = []
        for run in self._runs_apart(start, end, cities):
            for first, last in run:
                cities = self._narrow_apart(cities, first, last)
                apart += range(first, last)
        if end == name_end:
            cities = self._narrow_by_context(start, end, cities)
        return Qualified(cities, end, tuple(apart))

    def _follow(self, name_end: int, cities: list[City]) -> tuple[list[City], int]:
        end = name_end
        while end < len(self.tokens):
            if length := postcode_length(self.tokens, end):
                fitting = narrow_by_postcode(cities, as_typed(self.tokens[end : end + length]))
                if self.is_house_number(end) and not (fitting and len(self.tokens[end].word) == 5):
                    break
                # When the state agrees with the city, it is the postcode that is mistyped.
                cities = fitting if fitting or end == name_end else cities
                end += length
            elif found := self._region_after(end, cities):
                end, within = found
                cities = [city for city in cities if city.is_in(within)]
            else:
                break
        return cities, end

    def _region_after(self, index: int, cities: list[City]) -> tuple[int, frozenset[Region]] | None:
        """The region at `index`, or after an "in" or "in the" there."""
        for skip in (2, 1, 0):
            start = index + skip
            if self.key(index, start) != ("", "in", "in the")[skip] or start >= len(self.tokens):
                continue
            if (end := self.longest(start, regions().called)) is None:
                continue
            within = regions().called(self.key(start, end))
            fits = any(city.is_in(within) for city in cities)
            if self._is_region(start, end, fits=fits):
                return end, within
        return None

    def _is_region(self, start: int, end: int, *, fits: bool) -> bool:
        """Whether a region's name is meant as one: "or", "in" and "Georgia Avenue" mostly are not."""
        token, after = self.tokens[start], self.beside(end - 1, 1)
        if after in v.STREET_SUFFIXES or (self.longest(start, gazetteer().called) or 0) > end:
            return False
        if token.sentence != self.tokens[start - 1].sentence:
            return False
        if len(self.key(start, end)) > _LONGEST_CODE:
            return True
        is_last = not after or postcode_length(self.tokens, end) or regions().called(after)
        is_word = token.word in _WORDS
        if self.is_in_capitals(start):
            return bool(fits or is_last or not is_word or self.begins_street(end))
        could_be_code = len(token.word) == 2 and not self.has_case and not self.beside(start, -1)
        if is_word:
            is_before_street = fits and could_be_code and self.begins_street(end)
            return bool(is_before_street or (is_last and (fits or could_be_code)))
        is_before_street = self.is_house_number(end) or (fits and self.begins_street(end))
        return bool(is_last or after in v.FOLLOWERS or is_before_street)

    def _runs_apart(self, start: int, end: int, cities: list[City]) -> Iterator[list[tuple[int, int]]]:
        """Runs of qualifiers in the name's sentence that reach the name or the end of their clause."""
        index = 0
        while index < len(self.tokens):
            before, run = self.beside(index, -1), []
            is_near = self.tokens[index].sentence == self.tokens[start].sentence
            if is_near and (not before or before in v.VERBS or before in v.STREET_SUFFIXES):
                while not start <= index < end and (last := self._qualifier_at(index, cities)):
                    run.append((index, last))
                    index = last
                    if not self.beside(last - 1, 1):
                        break
            if not run:
                index += 1
            elif index == start or not self.beside(index - 1, 1):
                yield run

    def _qualifier_at(self, index: int, cities: list[City]) -> int | None:
        """Where the region or the postcode at `index` ends. Four digits may be a house or a year."""
        token = self.tokens[index]
        if length := postcode_length(self.tokens, index):
            return index + length if length > 1 or len(token.word) > 4 else None
        if (end := self.longest(index, regions().called)) is None:
            return None
        key = self.key(index, end)
        fits = any(city.is_in(regions().called(key)) for city in cities)
        if len(key) > _LONGEST_CODE:  # "Victoria" may be a city or a station
            is_city = self.longest(index, gazetteer().called)
            return end if fits or not (is_city or self.beside(index, -1)) else None
        if key in v.DIRECTIONS | v.STREET_SUFFIXES and self.beside(index, -1):  # "Main St NE"
            return None
        is_code = self.is_in_capitals(index)
        if key in _WORDS:
            return end if fits and (is_code or (index and not self.beside(index, -1))) else None
        return end if fits or is_code or (len(key) == 2 and not self.beside(index, -1)) else None

    def _narrow_apart(self, cities: list[City], start: int, end: int) -> list[City]:
        if within := regions().called(self.key(start, end)):
            return [city for city in cities if city.is_in(within)]
        return narrow_by_postcode(cities, as_typed(self.tokens[start:end])) or cities

    def _narrow_by_context(self, start: int, end: int, cities: list[City]) -> list[City]:
        """For a name with no region or postcode right after it."""
        cities = [city for city in cities if all(map(city.is_in, self._lone_regions))]
        if is_postcode(before := self.beside(start, -1)):  # "46001 Valencia": Americans rarely write it so
            cities = narrow_by_postcode([city for city in cities if city.country != "US"], before) or cities
        is_ambiguous = len(cities) > 1 and cities[0].population < METROPOLIS
        if is_ambiguous and self._is_unknown_region(end):
            return []
        is_british = self.key(end, end + 1).endswith("shire")  # "Melbourne, Derbyshire"
        return [city for city in cities if city.country == "GB" or not is_british]

    @cached_property
    def _lone_regions(self) -> list[frozenset[Region]]:
        """The regions in the wording, as in "In Texas, where is Paris?" and "Paris, the one in Texas"."""
        found = []
        for start in range(len(self.tokens)):
            end = self.longest(start, regions().called)
            if end is None or len(self.key(start, end)) <= _LONGEST_CODE:
                continue
            after = self.beside(end - 1, 1)
            is_alone = self.beside(start, -1) in ("", "in") and (not after or after in v.FOLLOWERS)
            if is_alone and not self.longest(start, gazetteer().called):
                found.append(regions().called(self.key(start, end)))
        return found

    def _is_unknown_region(self, index: int) -> bool:
        """Whether a name follows that could be a region which we don't know: "Richmond, Tasman"."""
        if index == len(self.tokens) or self.tokens[index].gap.strip() != ",":
            return False
        clause = self.rest_of_clause(index)
        is_other = any(has_digit(word) or word in v.NOT_A_TOWN for word in clause)
        return len(clause) <= 2 and not is_other and not self.longest(index, gazetteer().called)
