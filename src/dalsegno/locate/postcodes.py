"""Postcodes: where one stands in a question, and which cities it rules out."""

import re

from dalsegno.locate.gazetteer import City
from dalsegno.locate.regions import ZIP_ZONES, regions
from dalsegno.locate.text import Token, as_typed

_BRITISH = r"[A-Z]{1,2}\d[A-Z\d]?(?: ?\d[A-Z]{2})?"
_CANADIAN = r"[A-Z]\d[A-Z] ?\d[A-Z]\d"
_DIGITS = r"\d{4,6}(?:-\d{3,4})?|\d{3}-\d{4}|\d{2}-\d{3}|\d{3} \d{2}"
_POSTCODE = re.compile(f"{_CANADIAN}|{_BRITISH}|{_DIGITS}", re.IGNORECASE)
_ZIP = re.compile(r"\d{5}(?:-\d{4})?")


def postcode_length(tokens: list[Token], start: int) -> int:
    """How many tokens from `start` on make a postcode: 0, 1 or 2."""
    for length in (2, 1):
        if start + length <= len(tokens) and is_postcode(as_typed(tokens[start : start + length])):
            return length
    return 0


def is_postcode(text: str) -> bool:
    return bool(_POSTCODE.fullmatch(text))


def narrow_by_postcode(cities: list[City], postcode: str) -> list[City]:
    """The cities that can have this postcode. Four digits may be a year, so they rule out none alone."""
    postcode = postcode.upper()
    if re.fullmatch(_CANADIAN, postcode):
        return [city for city in cities if city.country == "CA"]
    if re.fullmatch(_BRITISH, postcode):
        return [city for city in cities if city.country in ("GB", "IE", "IM", "JE", "GG")]
    fitting = [city for city in cities if _can_have(city, postcode)]
    return fitting if fitting or _ZIP.fullmatch(postcode) else cities


def _can_have(city: City, postcode: str) -> bool:
    if city.country == "US":
        return bool(_ZIP.fullmatch(postcode)) and city.state in ZIP_ZONES[int(postcode[0])].split()
    pattern = regions().postcode_patterns.get(city.country, "").strip()
    spellings = (postcode, re.sub(r"\D", "", postcode))
    return not pattern or any(re.match(pattern, spelling) for spelling in spellings)
