"""Postcodes: where one stands in a question, and which cities it rules out."""

import re

from dalsegno.locate.gazetteer import City
from dalsegno.locate.regions import regions
from dalsegno.locate.text import Token, as_typed

_BRITISH = r"[A-Z]{1,2}\d[A-Z\d]?(?: ?\d[A-Z]{2})?"
_CANADIAN = r"[A-Z]\d[A-Z] ?\d[A-Z]\d"
_DIGITS = r"\d{4,6}(?:-\d{3,4})?|\d{3}-\d{4}|\d{2}-\d{3}|\d{3} \d{2}"
_POSTCODE = re.compile(f"{_CANADIAN}|{_BRITISH}|{_DIGITS}", re.IGNORECASE)
_ZIP = re.compile(r"\d{5}(?:-\d{4})?")

# Where each US state's range of ZIP codes begins.
_ZIP_RANGES = re.findall(
    r"(\d+) (\w+)",
    """000 NY 010 MA 028 RI 030 NH 039 ME 050 VT 055 MA 056 VT 060 CT 070 NJ 100 NY 150 PA 197 DE 200 DC
    201 VA 202 DC 206 MD 220 VA 247 WV 270 NC 290 SC 300 GA 320 FL 350 AL 370 TN 386 MS 398 GA 400 KY 430 OH
    460 IN 480 MI 500 IA 530 WI 550 MN 570 SD 580 ND 590 MT 600 IL 630 MO 660 KS 680 NE 700 LA 716 AR 730 OK
    733 TX 734 OK 750 TX 800 CO 820 WY 832 ID 840 UT 850 AZ 870 NM 885 TX 889 NV 900 CA 967 HI 970 OR
    980 WA 995 AK""",
)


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
        states = [state for first, state in _ZIP_RANGES if first <= postcode]
        return bool(_ZIP.fullmatch(postcode)) and city.state == states[-1]
    pattern = regions().postcode_patterns.get(city.country, "").strip()
    spellings = (postcode, re.sub(r"\D", "", postcode))
    return not pattern or any(re.match(pattern, spelling) for spelling in spellings)
