"""The default parser: from a question to the address and the city in it, with no model."""

import unicodedata
from itertools import groupby
from typing import TypedDict

from dalsegno.locate import korean
from dalsegno.locate import vocabulary as v
from dalsegno.locate.gazetteer import City, gazetteer
from dalsegno.locate.mentions import Evidence, Mention, find_city, is_address
from dalsegno.locate.regions import Region, regions
from dalsegno.locate.text import Token, as_typed, has_digit, has_hangul, tokenize


class ParsedQuery(TypedDict):
    """What a question asks about.

    Attributes:
        address: The place without the question's wording, city included. `None` if it names only a city.
        city: The gazetteer's name for the city.
        region: Which of the cities with that name is meant, as far as the question tells.
    """

    address: str | None
    city: str | None
    region: str | None


def parse_query(question: str) -> ParsedQuery:
    """Read an English or Korean question. A city that is in doubt is left out.

    Each name is judged by where it stands, and by the regions and postcodes around it, in any order. So "12
    London Road, Manchester" is in Manchester, and "Cambridge 02139" in Massachusetts. "Salem or Portland"
    gives no city, and nor does "Berlin, New Hampshire", which is too small to be known. No typo is corrected,
    and any place name is taken for a city of that name: "Atlantis" is in South Africa.
    """
    if not has_hangul(question):
        return _parse_english(question)
    words, asks_for_place = korean.strip_wording(unicodedata.normalize("NFC", question))
    place = " ".join(words).strip(", ")
    if found := korean.find_korean_city(words, asks_for_place=asks_for_place):
        cities, has_more = found
        return parsed(place if has_more else None, cities)
    foreign = " ".join(word for word in words if not has_hangul(word))
    if any(map(str.isalpha, foreign)) and (answer := _parse_english(foreign))["city"]:
        return answer
    is_place = asks_for_place or has_digit(place)
    return parsed(place if is_place and place else None, [])


def parsed(address: str | None, cities: list[City]) -> ParsedQuery:
    if not cities:
        return {"address": address, "city": None, "region": None}
    return {"address": address, "city": cities[0].name, "region": _region_of(cities)}


def _region_of(cities: list[City]) -> str | None:
    """Return the region that tells these cities from others of their name, without picking one."""
    best = cities[0]
    namesakes = gazetteer().find(best.name)
    if namesakes[0] == best and set(namesakes) <= set(cities):
        return None
    if len(cities) > 1:
        country = regions().names(Region(best.country))[0]
        for region in (country, ""):
            found = gazetteer().find(f"{best.name}, {region}")
            if found[:1] == [best] and set(cities) & set(namesakes) <= set(found):
                return region or None
    return best.region_name()


def _parse_english(question: str) -> ParsedQuery:
    tokens = tokenize(question)
    mention = find_city(tokens)
    place = [tokens[i] for i in (*range(mention.start, mention.end), *mention.apart)] if mention else []
    clauses = _clauses(tokens, mention)
    if mention or any(map(is_address, clauses)):
        clauses = [clause for clause in clauses if _holds(clause, place) or not _is_remark(clause)]
    clauses = [kept for clause in clauses if (kept := _trim(clause, place))]
    # Of several sentences, those with the address or the city count.
    anchors = {clause[0].sentence for clause in clauses if is_address(clause) or _holds(clause, place)}
    clauses = [clause for clause in clauses if not anchors or clause[0].sentence in anchors]

    rest = [token for clause in clauses for token in clause if not _holds(place, [token])]
    is_asked_for = any(token.word in _LOCATING for token in tokens)
    is_place = is_address(rest) or is_asked_for or mention or all(t.text[0].isupper() for t in rest)
    address = ", ".join(map(as_typed, clauses)) if rest and is_place else None
    return parsed(address, mention.cities if mention else [])


_LOCATING = {"where", "wheres", "find", "locate", "location", "address", "coordinates", "directions", "get"}
_SPEAKERS = {"i", "im", "ive", "my", "we", "our", "its"}
_AFTERTHOUGHTS = v.FOLLOWERS - {"at", "on", "near", "in", "where", "is"}
_LEADS_TO_ADDRESS = {
    "at",
    "to",
    "for",
    "is",
    "of",
    "on",
    "find",
    "locate",
    "near",
    "about",
    "address",
    "where",
}


def _clauses(tokens: list[Token], mention: Mention | None) -> list[list[Token]]:
    """The clauses, with a cut before "in Paris" and after it."""

    def part(index: int) -> tuple[int, bool, bool]:
        if mention is None or mention.evidence is Evidence.PASSING:
            return tokens[index].clause, False, False
        has_in = mention.start > 0 and tokens[mention.start - 1].word == "in"
        has_tail = mention.end < len(tokens) and tokens[mention.end].word in v.FOLLOWERS
        return tokens[index].clause, has_in and index >= mention.start - 1, has_tail and index >= mention.end

    return [[tokens[index] for index in group] for _, group in groupby(range(len(tokens)), part)]


def _trim(clause: list[Token], place: list[Token]) -> list[Token]:
    """A clause without the wording at its ends."""
    number = next((index for index, token in enumerate(clause) if has_digit(token.word)), 0)
    leads = [index for index in range(number) if _leads_to_address(clause, index)]
    if leads and not _holds(place, [clause[leads[-1]]]):  # "ON M5V 3L9"
        clause = clause[leads[-1] + 1 :]
    while clause and clause[0].word in v.OPENING and not _holds(place, clause[:1]):
        if len(clause) > 1 and clause[0].text.istitle() and clause[1].word in v.STREET_SUFFIXES:
            break  # Help Street
        clause = clause[1:]
    while clause and clause[-1].word in v.CLOSING and not _holds(place, clause[-1:]):
        if len(clause) > 1 and clause[-1].word == "a" and clause[-2].word not in v.CLOSING:
            break  # house 5 A, Avenue A
        clause = clause[:-1]
    return clause


def _leads_to_address(clause: list[Token], index: int) -> bool:
    word = clause[index].word
    if word == "of":  # "the location of", but not "Avenue of the Americas"
        return index > 0 and clause[index - 1].word in v.OPENING
    return word in _LEADS_TO_ADDRESS and not (index and clause[index].text.istitle())


def _is_remark(clause: list[Token]) -> bool:
    """As "I'm new here" and "for 2 nights" are."""
    first = clause[0]
    if first.word in _SPEAKERS:
        return not is_address(clause) and not any(token.word in _LOCATING for token in clause)
    return first.word in _AFTERTHOUGHTS and not first.gap.strip() and first.text.islower() and bool(first.gap)


def _holds(tokens: list[Token], any_of: list[Token]) -> bool:
    return any(token is other for token in tokens for other in any_of)
