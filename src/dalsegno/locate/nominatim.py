"""A precise lookup on a Nominatim server, through geopy."""

import re
from collections.abc import Mapping
from itertools import combinations
from typing import Any
from urllib.parse import urlsplit

import pydantic
from geopy import geocoders
from geopy.adapters import URLLibAdapter

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure, Kind
from dalsegno.locate import public_server
from dalsegno.locate.address_file import SAME_SITE
from dalsegno.locate.gazetteer import kilometres, same_city
from dalsegno.locate.parser import parse_query
from dalsegno.locate.postcodes import is_postcode
from dalsegno.locate.streets import address_words, street_key, without_unit
from dalsegno.locate.text import has_digit, phrase

_BUILDING = 30  # the `place_rank` of a house or a single named place
_SETTLEMENTS = ("city", "town", "village", "municipality", "borough", "city_district", "suburb", "hamlet")


class _Hit(pydantic.BaseModel):
    lat: float
    lon: float
    display_name: str
    place_rank: int = 0
    address: dict[str, str] = {}
    namedetails: dict[str, str] | None = None


class Nominatim:
    """Looks addresses up on the Nominatim server at `url`.

    There is no default: the public server may be used only by its users' own choice, and on its terms
    (https://operations.osmfoundation.org/policies/nominatim/). Its results are cached on disk, and
    requests to it are a second apart.

    The cache lasts a week, in `dalsegno/nominatim.db` under `$XDG_CACHE_HOME` or `~/.cache`. All processes
    that share it take turns. Any other server is neither paced nor cached. A message that shows the data
    credits OpenStreetMap.

    Nominatim answers a house number that doesn't exist with the street. So a hit counts only if it has the
    number and the street that were asked for or, when no number was, if it is a single place of that name.

    Args:
        user_agent: Names your application to the server. The public server needs it.
        timeout: Seconds to wait for the server.
    """

    credit = "Data © OpenStreetMap contributors (ODbL, openstreetmap.org/copyright)."

    def __init__(self, url: str, *, user_agent: str | None = None, timeout: float = 10) -> None:
        match = re.fullmatch(r"(https?)://([^\s/@?#]+(?:/[^\s?#]*)?)", url)
        if match is None:
            raise ValidationError(
                "The Nominatim URL is not valid. Give one such as http://localhost:8080, with no password "
                "and no query."
            )
        is_public = (urlsplit(url).hostname or "").rstrip(".") in public_server.HOSTS
        if user_agent is not None and not re.fullmatch(r"[!-~][ -~]*", user_agent):
            raise ValidationError("The user agent is not valid. Give one line of ASCII text.")
        if is_public and user_agent is None:
            raise ValidationError(
                "The public Nominatim server must be told which application is asking. Give user_agent "
                '(--user-agent), as in "acme-deliveries (ops@example.com)".'
            )
        # geopy's other adapter retries on its own.
        self._geocode = geocoders.Nominatim(
            scheme=match[1],
            domain=match[2].rstrip("/").removesuffix("/search"),
            user_agent=user_agent or "dalsegno-locate",
            timeout=timeout,
            adapter_factory=URLLibAdapter,
        ).geocode
        self._fetch = public_server.PublicServer(self._request, timeout) if is_public else self._request

    def __call__(self, address: str) -> dict[str, Any] | None:
        address = without_unit(address)
        hits = self._search(address)
        houses = [hit for hit in hits if _is_house(hit, address)]
        exact = self._on_street(houses, address) or [hit for hit in hits if _is_named(hit, address)]
        if not exact:
            if hits:
                raise Failure(
                    Kind.NOT_FOUND, "The server knows the street or the area, but not this address."
                )
            return None
        best = exact[0]
        if any(kilometres((hit.lat, hit.lon), (best.lat, best.lon)) > SAME_SITE for hit in exact):
            raise Failure(
                Kind.NOT_FOUND, "Several places have this address. Add its city, state or postcode."
            )
        return {
            "address": best.display_name,
            "confidence": 1.0 if best in houses else 0.8,
            "city": _city(best.address, parse_query(address)["city"]),
            "latitude": best.lat,
            "longitude": best.lon,
        }

    def _on_street(self, houses: list[_Hit], address: str) -> list[_Hit]:
        """The houses whose street the address names. A name in another language takes a second request."""
        named = [hit for hit in houses if _names_street(address, hit.address.get("road"))]
        if named or not houses:
            return named
        road = houses[0].address["road"]
        streets = self._search(f"{road}, {_city(houses[0].address, None) or ''}")
        all_names = [list((street.namedetails or {}).values()) for street in streets]
        is_named = any(_names_street(address, name) for names in all_names if road in names for name in names)
        return [hit for hit in houses if is_named and hit.address["road"] == road]

    def _search(self, address: str) -> list[_Hit]:
        return [_Hit.model_validate(hit) for hit in self._fetch(address)]

    def _request(self, address: str) -> list[Any]:
        try:
            found = self._geocode(address, exactly_one=False, limit=10, addressdetails=True, namedetails=True)
            return [_Hit.model_validate(location.raw).model_dump() for location in found or ()]
        except (AttributeError, TypeError, ValueError):  # geopy takes any JSON for a list of places
            raise Failure(Kind.MALFORMED_OUTPUT, "The reply is not Nominatim's. Check the URL.") from None


def _is_house(hit: _Hit, address: str) -> bool:
    """Nominatim answers a number that doesn't exist with the street, so the number has to be checked."""
    asked = address_words(_without_postcode(address, hit.address.get("postcode", "")))
    for word in address_words(hit.address.get("road", "")):  # the 66 of Route 66
        if word in asked:
            asked[asked.index(word)] = "road"
    numbers = re.split("[;,]", hit.address.get("house_number", ""))
    return any(_is_only_number(address_words(number), asked) for number in numbers)


def _names_street(address: str, street: str | None) -> bool:
    if street is None:  # some villages number their houses without streets
        return True
    asked, key = address_words(address), street_key(address_words(street))
    return any(street_key(asked[start:end]) == key for start, end in combinations(range(len(asked) + 1), 2))


def _is_only_number(number: list[str], asked: list[str]) -> bool:
    for start in range(len(asked) if number else 0):
        end = start + len(number)
        if asked[start:end] == number:
            has_letter = end < len(asked) and re.fullmatch("[a-z]", asked[end]) and asked[end] not in "nsew"
            return not has_letter and not any(map(str.isdigit, asked[:start] + asked[end:]))
    return False


def _without_postcode(address: str, postcode: str) -> str:
    """Drops the hit's own postcode, and any other that comes after the house number."""
    if postcode:
        address = re.sub(rf"(?<!^)\b{re.escape(postcode)}\b(?:-\d{{4}})?", " ", address, flags=re.IGNORECASE)
    first, *others = address.split(",")
    if not has_digit(first):
        return address
    return " ".join([first, *(word for part in others for word in part.split() if not is_postcode(word))])


def _is_named(hit: _Hit, address: str) -> bool:
    """Whether the address has no house number, and begins with the name of this one place: "Ateneum"."""
    name = phrase(address.partition(",")[0])
    names = map(phrase, (hit.namedetails or {}).values())
    city = phrase(_city(hit.address, None) or "")
    is_called = any(name in (each, f"{each} {city}", f"{city} {each}") for each in names)
    has_number = has_digit(_without_postcode(address, hit.address.get("postcode", "")).partition(",")[2])
    return hit.place_rank == _BUILDING and is_called and not has_number


def _city(parts: Mapping[str, str], asked: str | None) -> str | None:
    """Of the settlements that hold a place (Brooklyn, New York), the one that was asked for."""
    names = [parts[level] for level in _SETTLEMENTS if level in parts]
    return next((name for name in names if asked and same_city(name, asked)), names[0] if names else None)
