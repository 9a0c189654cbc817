"""Write a value as JSON data that keeps its classes, and build it again.

A scalar of JSON's stands for itself. Anything else is `{"$type": class, "$data": ...}`, or `{"$held": path}`
for an object that the context already held, or `{"$same": id}` for one that was written with that `$id`.
"""

import math
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from copy import deepcopy
from dataclasses import MISSING, fields
from datetime import date, time
from functools import cache
from types import SimpleNamespace
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel
from pydantic_core import PydanticUndefined

from dalsegno.files import File
from dalsegno.files.references import file_from, reference_to
from dalsegno.models.surrogates import clean_data, clean_text
from dalsegno.spec.type_codecs import SchemaError, TypeCodec
from dalsegno.workflows.external.context_changes.losses import PRIVATE, SECRET, Loss, not_data
from dalsegno.workflows.external.context_changes.objects import (
    ABSENT,
    Form,
    form_of,
    is_foreign,
    is_record,
    set_member,
)
from dalsegno.workflows.external.context_changes.snapshot import Node, Snapshot, is_secret

_COLLECTIONS = (list, tuple, set, frozenset, dict, OrderedDict, Counter, SimpleNamespace)
_FACTORIES = {cls.__name__: cls for cls in (*_COLLECTIONS, int, float, str)}  # of a `defaultdict`


class Encoder:
    """Writes the values of one change. It raises `Loss` for one that could not be built again."""

    def __init__(self, before: Snapshot, after: Snapshot, path_to: Callable[[Node], list[Any]]) -> None:
        self._before, self._after, self._path_to = before, after, path_to
        self._written: dict[int, dict[str, Any]] = {}

    def encode(self, value: Any) -> Any:
        cls, form = type(value), self._after.form(value)
        if value is None or cls in (int, bool) or (cls is float and math.isfinite(value)):
            return value
        if cls is str and value == clean_text(value):
            return value
        data: dict[str, Any] = {"$type": f"{cls.__module__}:{cls.__qualname__}"}
        if form is Form.SCALAR:
            return reference_to(value) if isinstance(value, File) else data | _scalar(value)
        if not isinstance(value, tuple) and id(value) in self._before.copies:
            return {"$held": self._path_to(self._before.node(value))}
        if id(value) in self._written:
            return {"$same": self._written[id(value)].setdefault("$id", id(value))}
        if cls is defaultdict and value.default_factory in _FACTORIES.values():
            data["$factory"] = value.default_factory.__name__
        elif cls is deque:
            data["$maxlen"] = value.maxlen
        elif not _is_data(cls, form):
            raise Loss(*SECRET) if hasattr(cls, "get_secret_value") else not_data(cls)
        members = self._after.members(value)
        if form in (Form.LIST, Form.SET):
            data["$data"] = [*map(self.encode, members)]
        else:
            data["$data"] = self._pairs(value, members)
        if isinstance(value, BaseModel):
            data["$set"] = sorted(value.model_fields_set)
        if not isinstance(value, tuple):
            self._written[id(value)] = data
        return data

    def _pairs(self, owner: object, members: dict[Any, Any]) -> Any:
        pairs = []
        is_own = type(owner) is SimpleNamespace or not is_foreign(type(owner), self._after.home)
        for key, value in members.items():
            if is_secret(key, value):
                raise Loss(*SECRET)
            if not self._after.is_private(owner, key):
                pairs.append([self.encode(key), self.encode(value)])
            elif is_own and self._after.digest(value) != self._after.digest(_default(type(owner), key)):
                raise Loss(*PRIVATE)
        return dict(pairs) if all(type(key) is str for key, _ in pairs) else pairs


def _scalar(value: Any) -> dict[str, Any]:
    if type(value) is bytes:
        return {"$data": value.decode("latin-1")}  # so that a secret in it is found
    if isinstance(value, date | time):
        zone = getattr(value, "tzinfo", None)
        return {"$data": value.isoformat()} | ({"$zone": zone.key} if isinstance(zone, ZoneInfo) else {})
    with suppress(SchemaError, TypeError):
        data = (codec := TypeCodec.of(type(value))).dump(value)
        if repr(codec.load(clean_data(data))) == repr(value):
            return {"$data": data}
    raise not_data(type(value))


class Decoder:
    """Builds the values of one change. No constructor or validator of a record runs a second time."""

    def __init__(self, home: str, find_held: Callable[[list[Any]], object]) -> None:
        self._home, self._find_held, self._find_class = home, find_held, cache(_find_class)
        self._built: dict[int | None, object] = {}

    def decode(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if "$held" in data:
            return self._find_held(data["$held"])
        if "$type" not in data:
            return self._built[data["$same"]] if "$same" in data else file_from(data)
        cls, inner = self._find_class(data["$type"]), data["$data"]
        if issubclass(cls, date | time):
            value: Any = cls.fromisoformat(inner)
            return value.astimezone(ZoneInfo(data["$zone"])) if "$zone" in data else value
        if (form := form_of(cls, self._home)) is Form.SCALAR:
            return inner.encode("latin-1") if cls is bytes else TypeCodec.of(cls).load(inner)
        if not (cls in (defaultdict, deque) or _is_data(cls, form)):
            raise not_data(cls)
        if cls is deque:
            value = deque(map(self.decode, inner), data["$maxlen"])
        elif form in (Form.LIST, Form.SET):
            value = (cls if cls in _COLLECTIONS else cls._make)(map(self.decode, inner))
        else:
            pairs = inner.items() if isinstance(inner, dict) else inner
            value = _built(cls, form, {self.decode(key): self.decode(each) for key, each in pairs})
        if isinstance(value, BaseModel):
            value.model_fields_set.intersection_update(data["$set"])
        elif cls is defaultdict:
            value.default_factory = _FACTORIES[data["$factory"]]
        self._built[data.get("$id")] = value
        return value


def _is_data(cls: type, form: Form) -> bool:
    is_named_tuple = issubclass(cls, tuple) and hasattr(cls, "_make")
    return cls in _COLLECTIONS or is_named_tuple or (form is Form.OBJECT and is_record(cls))


def _built(cls: Any, form: Form, members: dict[Any, Any]) -> Any:
    """A private field gets its default, and so does one that the class has gained since."""
    value = cls.__new__(cls)
    members |= {name: _default(cls, name) for name in _fields(cls) if name not in members}
    for name in [name for name, each in members.items() if each is ABSENT]:
        if not name.startswith("_") and getattr(_fields(cls)[name], "init", None) is not False:
            raise Loss(f"its {cls.__name__} was recorded without {name!r}", "Give that a default")
        del members[name]
    if isinstance(value, BaseModel):
        private = {name: members.pop(name) for name in cls.__private_attributes__ if name in members}
        value.__setstate__(
            {
                "__dict__": {name: members.pop(name) for name in cls.model_fields},
                "__pydantic_fields_set__": set(cls.model_fields),
                "__pydantic_extra__": {} if cls.model_config.get("extra") == "allow" else None,
                "__pydantic_private__": private if cls.__pydantic_post_init__ else None,
            }
        )
    for name, each in members.items():
        set_member(value, form, name, each)
    return value


def _fields(cls: Any) -> dict[str, Any]:
    if issubclass(cls, BaseModel):
        return {**cls.model_fields, **cls.__private_attributes__}
    return {each.name: each for each in fields(cls)} if is_record(cls) else {}


def _default(cls: type, name: str) -> object:
    field = _fields(cls).get(name)
    if callable(factory := getattr(field, "default_factory", None)):
        return factory()
    default = getattr(field, "default", MISSING)
    return ABSENT if default is MISSING or default is PydanticUndefined else deepcopy(default)


def _find_class(name: str) -> Any:
    """A stored name imports nothing. A class in a function or a script is the latest one with that name."""
    module, _, path = name.partition(":")
    if isinstance(found := getattr(sys.modules.get(module), "__dict__", {}).get(path), type):
        return found
    loaded: list[type] = [object]
    for cls in loaded:  # which grows meanwhile
        subclasses: list[type] = type.__subclasses__(cls)
        loaded += (each for each in subclasses if each.__base__ is cls)
    named = [cls for cls in loaded if cls.__qualname__ == path]
    moved = [cls for cls in named if "__main__" in (module, cls.__module__)]
    if same := [cls for cls in named if cls.__module__ == module] or moved * (len(moved) == 1):
        return same[-1]
    raise Loss(f"its class {path} is unknown here", "Define it at the top of a module, and import that")
