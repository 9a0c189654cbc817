"""Normalise the many ways to write a street address."""

import re

from dalsegno.locate.text import has_digit, words
from dalsegno.locate.vocabulary import UNITS

_SHORT = dict(
    pair.split(":")
    for pair in """
    street:st saint:st road:rd avenue:ave av:ave boulevard:blvd drive:dr lane:ln parkway:pkwy pky:pkwy
    highway:hwy court:ct place:pl square:sq terrace:ter circle:cir crescent:cres trail:trl alley:aly plaza:plz
    freeway:fwy expressway:expy turnpike:tpke mount:mt fort:ft north:n south:s east:e west:w northeast:ne
    northwest:nw southeast:se southwest:sw first:1st second:2nd third:3rd fourth:4th fifth:5th sixth:6th
    seventh:7th eighth:8th ninth:9th tenth:10th""".split()  # noqa: SIM905
)
_UNIT_MARK = rf"\b(?:{'|'.join(sorted(UNITS - {'fl'}))})\b\.? ?#?|(?<=\w)[ ,]+# ?"
_UNIT = re.compile(
    rf"(?:{_UNIT_MARK})(?:\d[\w-]*|[a-z]\d*)\b|\b\d+(?:st|nd|rd|th) floor\b|\d+[층호]\b", re.IGNORECASE
)
_NUMBER_WITH_LETTER = re.compile(r"(\d+)([a-z])")
_HANGUL_BEFORE_NUMBER = re.compile(r"(?<=[로길])(?=\d)")


def address_words(text: str) -> list[str]:
    """Folded words, with "5A" as "5 a" and "세종대로110" as two."""
    parts: list[str] = []
    for word in words(text if text.isascii() else _HANGUL_BEFORE_NUMBER.sub(" ", text)):
        match = _NUMBER_WITH_LETTER.fullmatch(word)
        parts += match.groups() if match else [word]
    return parts


def street_key(parts: list[str]) -> str:
    """The same for "North Main Street" and "N Main St", and for "Haupt-Straße" and "Hauptstr."."""
    return "".join([_SHORT.get(part, part) for part in parts]).replace("strasse", "str")


def without_unit(address: str) -> str:
    """Drop the apartment number, since an apartment has its building's coordinates."""
    shorter = _UNIT.sub(" ", address)
    return shorter if has_digit(shorter) else address  # in "Main Street #5", that is the house
