"""Keep what a value's JSON does not show: the fields that a model has not set, and a time's zone."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo

from dalsegno.journal.events import Details, Place
from dalsegno.models.surrogates import clean_text
from dalsegno.spec.canonical import canonical
from dalsegno.spec.data import digest

DETAILS = "$details"  # among a workflow's stored inputs, those of the others
SCALARS = frozenset({str, int, float, bool, type(None)})


def members(value: Any) -> dict[Any, Any] | None:
    """Return what a record or a container holds, under names that stay the same when it is read back."""
    if isinstance(value, dict):
        return {_name(item[0]): item for item in value.items()}
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, set | frozenset):
        return {_name(each): each for each in value}
    if is_dataclass(type(value)):
        return {field.name: getattr(value, field.name, None) for field in fields(value)}
    if _is_model(value):
        stored = (name for name, field in type(value).model_fields.items() if not field.exclude)
        return {name: getattr(value, name, None) for name in stored}
    return None


def _name(key: object) -> str:
    data = key if type(key) is str else canonical(key, str)
    return digest(data) if isinstance(data, dict | list) else clean_text(str(data))


def _is_model(value: object) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__")


def details_of(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Yield each detail with its place. A zone that has no name to be stored under is `None`."""
    if isinstance(value, datetime | time) and (zone := value.tzinfo):
        if isinstance(zone, ZoneInfo) or zone.utcoffset(None) is None:
            yield place, getattr(zone, "key", None)
    elif _is_model(value) and (unset := type(value).model_fields.keys() - value.model_fields_set):
        yield place, sorted(unset)
    for name, each in (members(value) or {}).items():
        if type(each) not in SCALARS:
            yield from details_of(each, (*place, name))


def with_details(inputs: Mapping[str, Any], values: Mapping[str, Any]) -> dict[str, Any]:
    found = details_of({name: value for name, value in values.items() if name in inputs})
    details = [[[*place], each] for place, each in found]
    return {**inputs, DETAILS: details} if details else dict(inputs)


def without_details(inputs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in inputs.items() if name != DETAILS}


def restored(loaded: Any, details: Details) -> Any:
    """Put the details back into a value that has just been loaded. One that no longer fits is ignored."""
    if not details:
        return loaded
    on_the_way = dict.fromkeys(tuple(place[:n]) for place, _ in details for n in range(len(place)))
    return _restored(loaded, (), on_the_way | {tuple(place): each for place, each in details})


def _restored(value: Any, place: Place, details: dict[Place, Any]) -> Any:
    if place not in details:
        return value
    detail, old = details[place], members(value) or {}
    if isinstance(detail, str) and isinstance(value, datetime | time):
        return _in_zone(value, ZoneInfo(detail))
    if isinstance(detail, list) and _is_model(value):
        value.model_fields_set.difference_update(detail)
    new = {name: _restored(each, (*place, name), details) for name, each in old.items()}
    if all(new[name] is each for name, each in old.items()):
        return value
    if isinstance(value, tuple | frozenset):
        return getattr(value, "_make", type(value))(new.values())
    if isinstance(value, dict | set | list | deque):
        value.clear()
        (value.update if isinstance(value, dict | set) else value.extend)(new.values())
        return value
    for name, each in new.items():
        object.__setattr__(value, name, each)  # it may be frozen
    return value


def _in_zone(value: Any, zone: ZoneInfo) -> Any:
    """Keep the time on the clock if the zone allows it, since `astimezone` moves one that it skips."""
    folds = (value.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
    fitting = (each for each in folds if value.utcoffset() in (None, each.utcoffset()))
    return next(fitting, value.astimezone(zone) if isinstance(value, datetime) else value)
