"""Name a city and its region in the language of the answer."""

import re
import unicodedata
from difflib import SequenceMatcher

from dalsegno.locate.gazetteer import City, gazetteer, name_key
from dalsegno.locate.text import has_hangul


def city_name(city: City, language: str) -> str:
    """GeoNames does not say which Korean name is today's, so take the one that sounds most like its own."""
    if language != "ko" or not city.korean_names:
        return city.name
    name = max(
        city.korean_names,
        key=lambda name: (SequenceMatcher(None, _romanised(name_key(name)), city.key).ratio(), -len(name)),
    )
    return re.sub(" 시$", "시", name)


def full_name(city: City, language: str) -> str:
    return f"{city_name(city, language)}, {city.region_name(korean=language == 'ko')}"


def translated(place: str, language: str, *, meant: str = "") -> str:
    """Say "Seoul" or "Paris, Texas" in `language`, if the gazetteer can. `meant` picks among namesakes."""
    if language != "ko" or has_hangul(place) or not (cities := gazetteer().find(place)):
        return place
    city = next((each for each in gazetteer().find(meant) if each in cities), cities[0])
    return full_name(city, language) if "," in place else city_name(city, language)


def _romanised(name: str) -> str:
    """Unicode's name for a syllable spells it: 서 is HANGUL SYLLABLE SEO."""
    return "".join(unicodedata.name(each).split()[-1] if has_hangul(each) else each for each in name).lower()
