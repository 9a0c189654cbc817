"""Write LangChain's objects as JSON data that a person can read, and build them again."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import reduce
from typing import Any
from uuid import UUID
from weakref import WeakValueDictionary

from langchain_core.messages import BaseMessage
from langgraph.types import Send
from pydantic import BaseModel, TypeAdapter

from dalsegno.workflows.external import as_data

_TYPE = "$type"
_COLLECTIONS = {each.__name__: each for each in (tuple, set, frozenset)}
_SCALARS = {each.__name__: each for each in (bytes, date, datetime, time, timedelta, Decimal, UUID)}
_packed_classes: WeakValueDictionary[str, type] = WeakValueDictionary()  # a local class has no other address


def pack(value: Any, history: Sequence[BaseMessage] = ()) -> Any:
    """A message of `history` is stored as its distance from the end, since a replay has its own."""
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if isinstance(value, list):
        return [pack(each, history) for each in value]
    if isinstance(value, dict):
        if _TYPE not in value and all(isinstance(key, str) for key in value):
            return {key: pack(each, history) for key, each in value.items()}
        return {_TYPE: "dict", "value": pack([*map(list, value.items())], history)}
    if isinstance(value, BaseMessage):
        for distance, each in enumerate(reversed(history)):
            if each.id == value.id and each == value:
                return {_TYPE: "history", "value": distance}
    if kind in _COLLECTIONS.values():
        return {_TYPE: kind.__name__, "value": pack([*value], history)}
    if kind in _SCALARS.values():
        return {_TYPE: kind.__name__, "value": as_data(value)}
    if (parts := _parts(value)) is None:
        return as_data(value)
    _packed_classes[name := f"{kind.__module__}:{kind.__qualname__}"] = kind
    return {_TYPE: name, "value": pack(parts, history)}


def _parts(value: Any) -> dict[str, Any] | None:
    if isinstance(value, BaseModel):
        return dict(value)
    if isinstance(value, Enum):
        return {"value": value.value}
    if isinstance(value, Send):
        return {"node": value.node, "arg": value.arg}
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    return None


def unpack(data: Any, history: Sequence[object] = ()) -> Any:
    """A stored name imports nothing, and selects only a class of data. Any other stays a dict."""
    if isinstance(data, list):
        return [unpack(each, history) for each in data]
    if not isinstance(data, dict):
        return data
    if _TYPE not in data:
        return {key: unpack(each, history) for key, each in data.items()}
    name, value = data[_TYPE], unpack(data["value"], history)
    if name == "history":
        return history[max(len(history) - 1 - value, 0)]
    if name == "dict":
        return dict(value)
    if name in _COLLECTIONS:
        return _COLLECTIONS[name](value)
    if name in _SCALARS:
        return TypeAdapter(_SCALARS[name], config={"val_json_bytes": "base64"}).validate_json(f'"{value}"')
    kind = _find_class(name)
    if issubclass(kind, BaseModel):
        return kind.model_construct(**value)
    return kind(**value) if issubclass(kind, Enum | Send) or dataclasses.is_dataclass(kind) else value


def _find_class(name: str) -> Any:
    module, _, path = name.partition(":")
    found = _packed_classes.get(name) or reduce(
        lambda outer, part: getattr(outer, part, None), path.split("."), sys.modules.get(module)
    )
    return found if isinstance(found, type) else dict
