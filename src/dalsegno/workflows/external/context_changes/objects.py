"""Tell what form an object has, and read and write its members without running its code."""

import hashlib
import pickle
import sys
from collections import OrderedDict, deque
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from enum import Enum
from functools import cached_property, lru_cache
from io import BytesIO, StringIO
from ipaddress import IPv4Address, IPv6Address
from numbers import Number
from pathlib import PurePath
from types import MemberDescriptorType, SimpleNamespace
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel

from dalsegno.files import File

JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
ABSENT = ...  # the value of a member that is not there
_STORES = ("__dict__", "__pydantic_extra__", "__pydantic_private__")
_NAMES = (UUID, PurePath, AnyUrl, IPv4Address, IPv6Address)

# An object is a dataclass, a pydantic model, a namespace or of a class of the application's. All else that
# is Python's or an installed package's is foreign.
Form = Enum("Form", "SCALAR MAPPING LIST SET OBJECT FOREIGN")
KEYED = (Form.MAPPING, Form.OBJECT)
_FORMS: dict[Form, tuple[type, ...]] = {
    Form.SCALAR: (str, bytes, Number, type(None), date, time, timedelta, Enum, File, *_NAMES),
    Form.MAPPING: (dict,),
    Form.LIST: (list, deque, tuple),
    Form.SET: (set, frozenset),
}


@lru_cache(maxsize=1024)
def form_of(cls: Any, home: str) -> Form:
    """`home` is the workflow's package, which is the application's even if it is installed."""
    for form, classes in _FORMS.items():
        if issubclass(cls, classes):
            return form
    if is_record(cls) or cls is SimpleNamespace:
        return Form.FOREIGN if is_foreign(cls, home) and _is_resource(cls) else Form.OBJECT
    return Form.FOREIGN if any(is_foreign(each, home) for each in cls.__mro__[:-1] or [cls]) else Form.OBJECT


def is_foreign(cls: type, home: str) -> bool:
    if (package := str(cls.__module__).partition(".")[0]) in (home, "abc", "collections", "typing"):
        return False
    origin = getattr(sys.modules.get(package), "__dict__", {}).get("__spec__")
    return package == "dalsegno" or package in sys.stdlib_module_names or "-packages" in str(origin)


def is_record(cls: type) -> bool:
    return is_dataclass(cls) or issubclass(cls, BaseModel)


def is_closable(cls: type) -> bool:
    return hasattr(cls, "close") or hasattr(cls, "aclose")


def _is_resource(cls: type) -> bool:
    return is_closable(cls) or hasattr(cls, "__exit__") or hasattr(cls, "__aexit__")


def is_frozen(cls: Any) -> bool:
    if issubclass(cls, BaseModel):
        return bool(cls.model_config.get("frozen")) and not cls.__private_attributes__
    options = getattr(cls, "__dataclass_params__", None)
    return issubclass(cls, tuple | frozenset) or bool(options and options.frozen)


def members_of(values: list[Any], form: Form) -> list[Any]:
    """Copy the members of objects of one class, each in one go, since another thread may be at work."""
    cls: Any = type(values[0])
    if form is Form.FOREIGN:
        return [*map(_fingerprint, values)]
    if form is Form.LIST or cls is dict:
        return [*map(list if form is Form.LIST else dict.copy, values)]
    if form is Form.MAPPING:
        return [dict(list(_base(each).items(each))) for each in values]
    if form is Form.SET:
        return [dict.fromkeys(each, True) for each in values]
    slots, derived = _layout(cls)
    if slots or derived or not cls.__dictoffset__:
        return [_attributes(each, slots, derived) for each in values]
    return [vars(each).copy() for each in values]


def _attributes(value: object, slots: tuple[str, ...], derived: frozenset[str]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name in ("__dict__", *slots):
        with suppress(AttributeError):
            member = object.__getattribute__(value, name)
            found |= (member or {}) if name in _STORES else {name: member}
    return {name: each for name, each in found.items() if name not in derived}


@lru_cache(maxsize=1024)
def _layout(cls: Any) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the names of the slots, and those of the cached properties, which make themselves again."""
    members = [each for base in cls.__mro__[:-1] for each in vars(base).items()]
    slots = tuple(
        name for name, member in members if type(member) is MemberDescriptorType and name[:2] != "__"
    )
    if issubclass(cls, BaseModel) and (
        cls.__private_attributes__ or cls.model_config.get("extra") == "allow"
    ):
        slots += _STORES[1:]
    return slots, frozenset(name for name, member in members if isinstance(member, cached_property))


def set_member(owner: Any, form: Form, key: Any, value: object) -> None:
    """Setting `ABSENT` deletes the member."""
    if isinstance(owner, BaseModel):
        owner.model_fields_set.add(key)
        owner, form = vars(owner) if key in vars(owner) else owner.model_extra, Form.MAPPING
    if form is Form.SET:
        (owner.discard if value is ABSENT else owner.add)(key)
    elif form is Form.OBJECT:
        object.__delattr__(owner, key) if value is ABSENT else object.__setattr__(owner, key, value)
    else:
        _base(owner).__delitem__(owner, key) if value is ABSENT else _base(owner).__setitem__(
            owner, key, value
        )


def _base(mapping: object) -> Any:
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _fingerprint(value: object) -> bytes | None:
    """Hash a foreign object's state. A resource, a function and what refuses to be pickled have none."""
    state = hashlib.sha1(usedforsecurity=False)
    if isinstance(value, StringIO | BytesIO) or not (_is_resource(type(value)) or callable(value)):
        with suppress(Exception):
            pickle.dump(value, SimpleNamespace(write=state.update), protocol=5)
            return state.digest()
    return None
