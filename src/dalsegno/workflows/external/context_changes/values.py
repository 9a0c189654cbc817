"""Write a value as JSON data that keeps its classes, and build it again.

A scalar of JSON's stands for itself. Anything else is `{"$type": class, "$data": ...}`, or `{"$held": n}` for
an object that the context already held, or `{"$same": id}` for one that has been written with that `$id`.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from enum import Enum
from typing import Any
from zoneinfo import ZoneInfo

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from dalsegno.failures.secret_names import is_secret_field
from dalsegno.files import File
from dalsegno.files.references import file_from, reference_to
from dalsegno.models.surrogates import clean_text
from dalsegno.workflows.external.context_changes.classes import name_of
from dalsegno.workflows.external.context_changes.losses import SECRET, Loss
from dalsegno.workflows.external.context_changes.objects import (
    MADE_FROM_TEXT,
    Form,
    attributes_of,
    form_of,
    is_client,
    set_attribute,
)
from dalsegno.workflows.external.context_changes.snapshot import Node, Snapshot

_COLLECTIONS = (list, deque, set, frozenset, tuple, dict, OrderedDict, Counter, defaultdict)
_FACTORIES = {each.__name__: each for each in (list, set, dict, int, float, str)}
_AS_DATA = "Keep it there as data, such as a dataclass, or have the tool return it"


class Encoder:
    """Writes the values of one call's edits. It raises `Loss` for one that could not be built again.

    Attributes:
        held: The objects that `$held` counts.
    """

    def __init__(self, before: Snapshot, after: Snapshot | None = None) -> None:
        self._before, self._after = before, after or before
        self._written: dict[int, dict[str, Any]] = {}
        self.held: list[Node] = []

    def encode(self, value: Any) -> Any:
        cls = type(value)
        if (form := form_of(cls)) is Form.SCALAR:
            return self._scalar(value)
        if form is not Form.TUPLE and (node := self._before.nodes.get(id(value))):
            self.held.append(node)
            return {"$held": len(self.held) - 1}
        if written := self._written.get(id(value)):
            return {"$same": written.setdefault("$id", list(self._written).index(id(value)))}
        if hasattr(cls, "get_secret_value"):
            raise Loss(*SECRET)
        is_object = form in (Form.RECORD, Form.PLAIN) and not is_client(value)
        if not (is_object or cls in _COLLECTIONS or _is_named_tuple(cls)):
            raise Loss(f"its {cls.__name__} is not data", _AS_DATA)
        data = {"$type": name_of(cls), **self._options(value)}
        if form is not Form.TUPLE:
            self._written[id(value)] = data
        data["$data"] = self._members(self._after.members(value, form))
        return data

    def _members(self, members: Any) -> Any:
        if isinstance(members, list):
            return [self.encode(each) for each in members]
        if all(type(key) is str and key == clean_text(key) for key in members):
            return {key: self.encode(each) for key, each in members.items()}
        pairs = [[self.encode(key), self.encode(each)] for key, each in members.items()]
        if any(type(key) is str and is_secret_field(key, each) for key, each in pairs):
            raise Loss(*SECRET)
        return pairs

    def _options(self, value: Any) -> dict[str, Any]:
        if isinstance(value, BaseModel):
            unset = sorted(type(value).model_fields.keys() - value.model_fields_set)
            return {"$unset": unset} if unset else {}
        if isinstance(value, defaultdict) and (factory := value.default_factory):
            if factory not in _FACTORIES.values():
                raise Loss("its defaultdict has a function of its own", _AS_DATA)
            return {"$default": factory.__name__}
        return {"$maxlen": value.maxlen} if isinstance(value, deque) else {}

    def _scalar(self, value: Any) -> Any:
        cls = type(value)
        if value is None or cls in (int, bool) or (cls is float and math.isfinite(value)):
            return value
        if cls is str:
            is_clean = value == clean_text(value)
            return value if is_clean else {"$type": "str", "$data": value.encode("unicode_escape").decode()}
        if isinstance(value, File):
            return reference_to(value)
        if isinstance(value, Enum):
            data = self.encode(value.value)
        elif isinstance(value, timedelta):
            data = [value.days, value.seconds, value.microseconds]
        elif isinstance(value, bytes):
            data = value.decode("latin-1")  # so that a secret in it is found
        else:
            data = value.isoformat() if isinstance(value, date | time) else str(value)
        zone = value.tzinfo if isinstance(value, datetime) else None
        options = {"$zone": zone.key} if isinstance(zone, ZoneInfo) and zone.key else {}
        return {"$type": name_of(cls), "$data": data, **options}


class Decoder:
    """Builds the values of one call's edits. No constructor or validator of a record runs a second time.

    Attributes:
        held: The objects that `$held` counts.
    """

    def __init__(self, find_class: Callable[[str], Any]) -> None:
        self._find_class = find_class
        self._built: dict[int | None, object] = {}
        self.held: Sequence[object] = ()

    def decode(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if "$held" in data:
            return self.held[data["$held"]]
        if "$same" in data:
            return self._built[data["$same"]]
        if "$type" not in data:
            return file_from(data)
        cls, inner = self._find_class(data["$type"]), data["$data"]
        if (form := form_of(cls)) is Form.SCALAR:
            return self._scalar(cls, inner, data.get("$zone"))
        if form is Form.TUPLE:
            items = [*map(self.decode, inner)]
            return cls(*items) if _is_named_tuple(cls) else cls(items)
        self._built[data.get("$id")] = value = _empty(cls, data)  # which its members may refer to
        if form in (Form.LIST, Form.SET):
            (value.extend if form is Form.LIST else value.update)([*map(self.decode, inner)])
        elif form is Form.MAPPING:
            for key, each in inner.items() if isinstance(inner, dict) else inner:
                key = self.decode(key)
                value[key] = self.decode(each)
        else:
            for name, each in inner.items():
                set_attribute(value, name, self.decode(each))
            _complete(value, data.get("$unset", ()))
        return value

    def _scalar(self, cls: Any, data: Any, zone: str | None) -> Any:
        if issubclass(cls, Enum):
            return cls(self.decode(data))
        if cls is str:
            return data.encode().decode("unicode_escape")
        if issubclass(cls, MADE_FROM_TEXT):
            return cls(data)
        if issubclass(cls, bytes):
            return cls(data, "latin-1")
        if issubclass(cls, timedelta):
            return cls(*data)
        value = cls.fromisoformat(data)
        return value.astimezone(ZoneInfo(zone)) if zone else value


def _is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _empty(cls: Any, data: dict[str, Any]) -> Any:
    if cls is deque:
        return deque(maxlen=data["$maxlen"])
    if cls is defaultdict:
        return defaultdict(_FACTORIES.get(data.get("$default", "")))
    if cls in _COLLECTIONS:
        return cls()
    if form_of(cls) not in (Form.RECORD, Form.PLAIN):
        raise TypeError(f"{cls.__name__} is not data")
    value = cls.__new__(cls)
    if isinstance(value, BaseModel):
        state: dict[str, Any] = {"__dict__": {}, "__pydantic_fields_set__": set()}
        state["__pydantic_extra__"] = {} if cls.model_config.get("extra") == "allow" else None
        state["__pydantic_private__"] = {} if cls.__pydantic_post_init__ else None
        value.__setstate__(state)
    return value


def _complete(value: Any, unset: Sequence[str]) -> None:
    """Give a field that the class has gained since then its default, and raise if it has none."""
    held = attributes_of(value)
    if isinstance(value, BaseModel):
        gained = {name: field for name, field in type(value).model_fields.items() if name not in held}
    else:
        declared: Any = fields(value) if is_dataclass(value) else ()
        new = (each for each in declared if each.init and each.name not in held)
        gained = {each.name: FieldInfo.from_annotated_attribute(object, each) for each in new}
    for name, field in gained.items():
        if field.is_required():
            raise Loss(f"its {type(value).__name__} was recorded without {name!r}", "Give that a default")
        set_attribute(value, name, field.get_default(call_default_factory=True, validated_data=held))
    if isinstance(value, BaseModel):
        value.model_fields_set.difference_update(unset, gained)
