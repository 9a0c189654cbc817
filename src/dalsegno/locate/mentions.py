"""Finds the city that an English question or an address is about.

Thousands of words are the name of some city, so a name alone proves little. Each one is judged by where it
stands, and by the states, countries and postcodes beside it. In doubt there is no city.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum

from dalsegno.locate import vocabulary as v
from dalsegno.locate.gazetteer import City, gazetteer, kilometres, resembles
from dalsegno.locate.qualifiers import Qualifiers
from dalsegno.locate.regions import Region, regions
from dalsegno.locate.text import Token, has_digit

_WELL_KNOWN = 100_000  # people
_FAMOUS = 400_000
_SUBURB = 20  # kilometres
_PROVINCE = 200
_WORDING = v.OPENING | v.FOLLOWERS | v.DIRECTIONS
_YEAR = re.compile(r"(?:19|20)\d\d")
_HOUSE_NUMBER = re.compile(r"\d{1,4}[a-z]?")


class Evidence(IntEnum):
    """How strongly its position says that a name is the city asked for."""

    NONE = 0
    PASSING = 1  # "Tokyo Tower", "from Tokyo"
    SUBJECT = 2  # "about Tokyo"
    SETTING = 3  # "in Tokyo"
    QUALIFIED = 4  # "Tokyo, Japan"
    ADDRESS = 5  # "1 Main Street, Tokyo"


@dataclass(frozen=True)
class Mention:
    """A city's name at `tokens[start:name_end]`, and its regions and postcode up to `end`.

    `cities` is what it can mean, likeliest first: empty if the words beside it rule out all of them.
    `apart` has the indexes of its regions and postcode that stand elsewhere.
    """

    start: int
    name_end: int
    end: int
    cities: list[City]
    apart: tuple[int, ...] = ()
    evidence: Evidence = Evidence.NONE


def find_city(tokens: list[Token], *, named: str | None = None) -> Mention | None:
    """The one city that the tokens are about.

    Args:
        named: The key of a name that is already known to be meant as the city.
    """
    question = _Question(tokens)
    mentions = list(question.mentions())
    if named is not None:
        return next((m for m in mentions if question.key(m.start, m.name_end) == named and m.cities), None)
    mentions = question.merge_neighbours([mention for mention in mentions if mention.evidence])
    strongest = max((mention.evidence for mention in mentions), default=None)
    best = [mention for mention in mentions if mention.evidence is strongest]
    if not best or not all(m.cities and m.cities[0] == best[0].cities[0] for m in best):
        return None
    return best[-1]


def is_address(tokens: list[Token]) -> bool:
    """Whether the tokens have a name with a number or a street word."""
    marks = [has_digit(token.word) or token.word in _STREET_WORDS for token in tokens]
    return any(marks) and any(not t.word.isdigit() and t.word not in v.OPENING for t in tokens)


_STREET_WORDS = v.STREET_SUFFIXES - {"place", "way", "close", "walk", "drive", "ring"} | v.STREET_PREFIXES


class _Question(Qualifiers):
    def mentions(self) -> Iterator[Mention]:
        start = 0
        while start < len(self.tokens):
            end, region_end = self.longest(start, gazetteer().called), self.longest(start, regions().called)
            if end is None or (region_end or 0) > end:  # New Mexico is not Mexico City
                start = region_end or start + 1
            elif self.is_in_another_name(start, end):
                start += 1
            else:
                qualified = self.qualify(start, end)
                mention = Mention(start, end, qualified.end, qualified.cities, qualified.apart)
                evidence = self.weigh(mention)
                yield replace(mention, evidence=evidence)
                start = mention.end if evidence else end

    def is_in_another_name(self, start: int, end: int) -> bool:
        """Whether the name is a part of a street's or of another town's."""
        before, after = self.beside(start, -1), self.beside(end - 1, 1)
        if after in v.STREET_SUFFIXES and not (after == "ct" and self.is_state_code(start, end)):
            return True
        if self.tokens[end - 1].word == "square":  # GeoNames lists Times Square as a town
            return True
        if before in v.TOWN_PREFIXES or after == "county" or before in ("county", "co"):
            return True
        back = 1
        while self.beside(start, -back) in v.PARTICLES:
            back += 1
        head, before_head = self.beside(start, -back), self.beside(start, -back - 1)
        if head in v.STREET_PREFIXES:
            return True
        # "Avenue de Paris" and "12 Boulevard Victoria", but not "Fifth Avenue New York"
        if head in v.STREET_SUFFIXES and (
            back > 1 or before_head in {"", *v.OPENING} or before_head.isdigit()
        ):
            return head != "broadway"
        return self.follows_house_number(start)

    def is_state_code(self, start: int, end: int) -> bool:
        return any(city.state.lower() == self.tokens[end].word for city in self.cities_at(start, end))

    def cities_at(self, start: int, end: int) -> list[City]:
        return gazetteer().called(self.key(start, end))

    def follows_house_number(self, start: int) -> bool:
        """True of "500 W Madison", but not of "Damrak 1 Amsterdam" or "Bahnhofstrasse 1, 8001 Zürich"."""
        back = 2 if self.beside(start, -1) in v.DIRECTIONS else 1
        number, before = self.beside(start, -back), self.beside(start, -back - 1)
        if not _HOUSE_NUMBER.fullmatch(number) or (before and before not in v.OPENING):
            return False
        return not is_address(self.tokens[: start - back])

    def weigh(self, mention: Mention) -> Evidence:
        """Score the position. The likelier a name is to mean something else, the more evidence it needs."""
        evidence = self.position(mention)
        start, end = mention.start, mention.name_end
        key, cities = self.key(start, end), self.cities_at(start, end)
        if self.is_meant_as_region(mention):
            return Evidence.NONE
        is_dated = _YEAR.fullmatch(self.key(end, mention.end))  # "March 2026"
        is_qualified = mention.end > end and bool(mention.cities) and not is_dated
        if key in _WORDING or has_digit(key) or (len(key) < 3 and key.isascii()):
            return evidence if is_qualified and self.is_capitalised(start) else Evidence.NONE
        if (evidence is Evidence.ADDRESS and self.stands_apart(start)) or is_qualified:
            return evidence
        if key in v.ORDINARY_WORDS or _is_nickname(key, cities[0]):
            is_plain = cities[0].key == key and cities[0].population >= _WELL_KNOWN / 2
            is_name = self.is_capitalised(start) or evidence is Evidence.ADDRESS
            return evidence if is_plain and is_name and evidence > Evidence.PASSING else Evidence.NONE
        is_obscure = cities[0].population < _WELL_KNOWN
        if is_obscure and cities[0].key != key and not self.is_capitalised(start) and key.isascii():
            return evidence if evidence > Evidence.SUBJECT else Evidence.NONE
        return Evidence.NONE if is_obscure and evidence is Evidence.PASSING else evidence

    def position(self, mention: Mention) -> Evidence:
        start = mention.start
        before, after = self.beside(start, -1), self.beside(mention.end - 1, 1)
        is_qualified = mention.end > mention.name_end
        is_district = len(after) == 1 and len(before) >= 4 and before.isdigit()  # "1550 København V"
        has_ended = not after or after in v.FOLLOWERS or self.is_house_number(mention.end)
        if not (has_ended or is_qualified or is_district):
            if not self.begins_local_name(mention):
                return Evidence.NONE
            return Evidence.SETTING if before == "in" else Evidence.PASSING
        ends_street = has_digit(before) or before in v.STREET_SUFFIXES | v.DIRECTIONS or len(before) == 1
        if (before in ("", "in") or (ends_street and before != "a")) and self.has_address_before(start):
            return Evidence.ADDRESS
        if is_qualified:
            return Evidence.QUALIFIED
        if before == "in" or (not before and start > 0):
            return Evidence.SETTING
        if not before or before in v.VENUES or before in (v.PREPOSITIONS | v.VERBS) - {"from"}:
            return Evidence.SUBJECT
        return Evidence.NONE if self.is_surname(start) else Evidence.PASSING

    def begins_local_name(self, mention: Mention) -> bool:
        """As in "Tokyo Tower" and "Helsinki Kaivokatu 2". This counts only for a famous city."""
        rest = [self.beside(mention.end - 1, step) for step in (1, 2, 3)]
        best, *others = self.cities_at(mention.start, mention.end)
        is_famous = best.population >= max([_FAMOUS, *(3 * city.population for city in others)])
        has_number = not has_digit(rest[0]) and _HOUSE_NUMBER.fullmatch(rest[1]) and not rest[2]
        is_local = has_number or not v.LANDMARKS.isdisjoint(rest)
        return bool(is_famous and is_local and v.STREET_SUFFIXES.isdisjoint(rest))

    def has_address_before(self, start: int) -> bool:
        return is_address([t for t in self.tokens[:start] if t.sentence == self.tokens[start].sentence])

    def is_surname(self, start: int) -> bool:
        """As in "Jack London", "Mr Lincoln" and "my phoenix"."""
        before = self.beside(start, -1)
        if before in ("a", "an", "my", "your", "his", "her", "our", "mr", "mrs", "ms"):
            return True
        is_name = before not in v.OPENING | v.DIRECTIONS and self.is_capitalised(start - 1)
        return is_name and start > 1 and self.beside(start, -2) in v.VERBS | {"was", "about", "by"}

    def is_meant_as_region(self, mention: Mention) -> bool:
        """Thus "Florida" is not the town in Cuba, and "Woodstock, New York" is not New York City."""
        start, key = mention.start, self.key(mention.start, mention.name_end)
        within = regions().called(key)
        if not within:
            return False
        city = self.cities_at(start, mention.name_end)[0]
        is_qualified = mention.end > mention.name_end
        if len(key) <= 3:  # Usa is a town in Japan
            return not (is_qualified and mention.cities) and (
                key == "usa" or self.tokens[start].text.isupper()
            )
        if any(region.state is None and regions().names(region)[0].lower() == key for region in within):
            return not (city.key == key and (city.is_in(within) or (is_qualified and mention.cities)))
        if is_qualified and not any(map(_same_country(within), self.qualifiers(mention))):
            return False
        if city.population < _FAMOUS or not resembles(key, city):
            return not (is_qualified and mention.cities)
        return self.follows_town(start)

    def qualifiers(self, mention: Mention) -> frozenset[Region]:
        key = self.key(mention.name_end, mention.end)
        return regions().called(key) or (regions().called("us") if key.isdigit() else frozenset())

    def follows_town(self, start: int) -> bool:
        """Whether the clause before could be the name of a town that is too small for the gazetteer."""
        if start == 0 or self.beside(start, -1):
            return False
        clause = [token.word for token in self.tokens if token.clause == self.tokens[start - 1].clause]
        name = [word for word in clause if word not in v.OPENING]
        return bool(name) and not any(has_digit(word) or word in v.NOT_A_TOWN for word in name)

    def is_capitalised(self, index: int) -> bool:
        is_alone = len(self.tokens) == 1
        return self.tokens[index].text[0].isupper() and (is_alone or bool(index and not self.is_shouted))

    def stands_apart(self, start: int) -> bool:
        before = self.beside(start, -1)
        return not before or has_digit(before)

    def merge_neighbours(self, mentions: list[Mention]) -> list[Mention]:
        """Reads "Soho, London" as London, "Marbella, Málaga" as Marbella and "Lyon or Nice" as a tie."""
        merged: list[Mention] = []
        for mention in mentions:
            inner = merged[-1] if merged else None
            if inner and self.key(inner.end, mention.start) in ("and", "or"):
                mention = replace(mention, evidence=inner.evidence)
            if inner is None or inner.end != mention.start or not mention.cities:
                merged.append(mention)
                continue
            outer = mention.cities[0]
            near = [city for city in inner.cities if kilometres(city.point, outer.point) <= _PROVINCE]
            is_own_town = near and kilometres(near[0].point, outer.point) > _SUBURB
            chosen = replace(inner, cities=near, end=mention.end) if is_own_town else mention
            merged[-1] = replace(chosen, evidence=max(inner.evidence, mention.evidence))
        return merged


def _same_country(within: frozenset[Region]) -> Callable[[Region], bool]:
    return lambda other: other.state is None and any(other.country == region.country for region in within)


def _is_nickname(key: str, city: City) -> bool:
    """GeoNames' alternate names include "Old Town" and "The Hub"."""
    return " " in key and not resembles(key, city) and not v.NOT_A_TOWN.isdisjoint(key.split())
