"""Validate what lookups and parsers return, and keep only the known fields."""

from collections.abc import Mapping
from typing import Annotated, Any

import pydantic
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from dalsegno.failures import Failure, Kind, redact
from dalsegno.locate.gazetteer import City, Point, gazetteer, kilometres, name_key, same_city
from dalsegno.locate.parser import parse_query
from dalsegno.locate.state import one_line
from dalsegno.locate.text import phrase

MIN_CONFIDENCE = 0.5
_LONGEST_ADDRESS = 500
_IN_TOWN, _CITY_RADIUS, _FAR = 10, 50, 200  # kilometres from a city's centre


def _clean(text: str) -> str:
    if not (cleaned := redact(one_line(text))):
        raise ValueError("it is blank")
    return cleaned


def _blank_is_none(value: object) -> object:
    return None if isinstance(value, str) and not value.strip() else value


_Text = Annotated[str, AfterValidator(_clean)]
_OptionalText = Annotated[_Text | None, BeforeValidator(_blank_is_none)]


class _Result(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class _Precise(_Result):
    address: _Text
    confidence: float = Field(ge=0, le=1)
    city: _OptionalText = None
    latitude: float | None = Field(None, ge=-90, le=90)
    longitude: float | None = Field(None, ge=-180, le=180)


class _Area(_Result):
    city: _Text
    summary: _Text


class _Query(_Result):
    address: _OptionalText
    city: _OptionalText
    region: _OptionalText = None


def precise_result(value: object) -> dict[str, Any]:
    result = _checked(_Precise, _found(value, "address"))
    if result["confidence"] < MIN_CONFIDENCE:
        message = f"The best match has a confidence of {result['confidence']:g}, under {MIN_CONFIDENCE}."
        raise Failure(Kind.NOT_FOUND, message)
    return result


def area_result(value: object) -> dict[str, Any]:
    return _checked(_Area, _found(value, "city"))


def parser_result(value: object) -> dict[str, Any]:
    return _checked(_Query, value)


def _found(value: object, what: str) -> object:
    if value is None or (isinstance(value, Mapping | list | tuple | str) and not value):
        raise Failure(Kind.NOT_FOUND, f"Nothing was found for this {what}.")
    return value


def _checked(shape: type[_Result], value: object) -> dict[str, Any]:
    """The messages name fields and types but never values, which may hold anything."""
    if not isinstance(value, Mapping):
        raise Failure(Kind.MALFORMED_OUTPUT, f"The result is of type {type(value).__name__}, not a dict.")
    known = {name: value[name] for name in shape.model_fields if name in value}
    try:
        return shape.model_validate(known).model_dump(exclude_none=True)
    except pydantic.ValidationError as error:
        faults = "; ".join(f"{fault['loc'][0]}: {fault['msg']}" for fault in error.errors())
        raise Failure(Kind.MALFORMED_OUTPUT, f"The result is not valid ({faults}).") from None


def other_city(result: Mapping[str, Any], asked: str) -> str | None:
    """The city that a precise result is in, if that is not the `asked` one ("Paris" or "Paris, TX")."""
    name = asked.partition(",")[0]
    found: str | None = result.get("city")
    if found is None and f" {phrase(name)} " not in f" {phrase(result['address'])} ":
        found = parse_query(result["address"][:_LONGEST_ADDRESS])["city"] or _far_city(result, asked)
    if found and not _can_be(found, asked):
        return found
    wrong = _ruled_out_namesake(result, asked)
    return f"{wrong.name}, {wrong.region_name()}" if wrong else None


def _far_city(result: Mapping[str, Any], asked: str) -> str | None:
    """For a result that names no city: the one at its coordinates, if they are far from the asked one."""
    point, meant = _point(result), gazetteer().find(asked)
    if point is None or not meant or any(kilometres(city.point, point) <= _FAR for city in meant):
        return None
    return next((f"{city.name}, {city.region_name()}" for city in gazetteer().around(point, _IN_TOWN)), None)


def _point(result: Mapping[str, Any]) -> Point | None:
    return (result["latitude"], result["longitude"]) if {"latitude", "longitude"} <= result.keys() else None


def _can_be(found: str, asked: str) -> bool:
    if gazetteer().find(found) and gazetteer().find(asked):
        return not set(gazetteer().find(found)).isdisjoint(gazetteer().find(asked))
    if "," in found and "," in asked and gazetteer().find(asked):  # "Paris, Tennessee" for "Paris, Texas"
        return False
    return same_city(found.partition(",")[0], asked.partition(",")[0])


def _ruled_out_namesake(result: Mapping[str, Any], asked: str) -> City | None:
    """Find a city of the right name in the wrong region: Paris in France, when Texas was asked."""
    meant = gazetteer().find(asked)
    namesakes = gazetteer().called(name_key(asked.partition(",")[0]))
    if not meant or len(meant) == len(namesakes):
        return None
    if point := _point(result):
        nearest = min(namesakes, key=lambda city: kilometres(city.point, point))
        if kilometres(nearest.point, point) <= _CITY_RADIUS:
            return None if nearest in meant else nearest
    read = parse_query(result["address"][:_LONGEST_ADDRESS])
    stated = gazetteer().find(f"{read['city']}, {read['region']}") if read["region"] else []
    return stated[0] if stated and stated[0] in namesakes and set(meant).isdisjoint(stated) else None
