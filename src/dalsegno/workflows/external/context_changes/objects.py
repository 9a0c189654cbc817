"""Tell data from clients, and read and write an object's members without running its code."""

from __future__ import annotations

import asyncio
import logging
import re
import sys
import threading
from collections import UserDict, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import is_dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum, auto
from fractions import Fraction
from functools import cached_property, lru_cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from types import FunctionType, MemberDescriptorType, MethodType, SimpleNamespace
from typing import Any, TypeVar
from uuid import UUID

from pydantic import AnyUrl, BaseModel

from dalsegno.files import File

JSON_SCALARS = frozenset({str, int, float, bool, type(None)})
_ADDRESSES = (IPv4Address, IPv4Network, IPv6Address, IPv6Network, AnyUrl, PurePath)
MADE_FROM_TEXT = (str, int, float, complex, Decimal, Fraction, UUID, *_ADDRESSES)
_SCALARS = (*MADE_FROM_TEXT, type(None), bytes, date, time, timedelta, Enum, File)
_CLIENT_METHODS = ("close", "aclose", "__enter__", "__aenter__", "__del__")
_LOCKS = (type(threading.Lock()), type(threading.RLock()), asyncio.Lock)
INERT = (*_LOCKS, FunctionType, MethodType, type, re.Pattern, logging.Logger)  # holding one makes no client
_IMMUTABLE_TYPE = 1 << 8  # the flag of a class that is written in C

Members = dict[Any, Any] | list[Any]
T = TypeVar("T")


def _per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    return lru_cache(maxsize=1024)(function)


class Form(Enum):
    SCALAR = auto()
    MAPPING = auto()
    LIST = auto()
    SET = auto()
    TUPLE = auto()  # or a frozenset
    RECORD = auto()  # a dataclass, a pydantic model or a namespace
    PLAIN = auto()  # any other object that is just its attributes
    OPAQUE = auto()


_FORMS: dict[Form, tuple[type, ...]] = {
    Form.SCALAR: _SCALARS,
    Form.MAPPING: (dict, UserDict),
    Form.LIST: (list, deque),
    Form.SET: (set,),
    Form.TUPLE: (tuple, frozenset),
    Form.RECORD: (BaseModel, SimpleNamespace),
}


@_per_class
def form_of(cls: Any) -> Form:
    for form, classes in _FORMS.items():
        if issubclass(cls, classes):
            return form
    if is_dataclass(cls):
        return Form.RECORD
    is_builtin = cls.__module__.partition(".")[0] in sys.stdlib_module_names or any(
        base.__flags__ & _IMMUTABLE_TYPE for base in cls.__mro__[:-1] if base.__module__ != "typing"
    )
    is_special = cls.__new__ is not object.__new__ or hasattr(cls, "get_secret_value")
    return Form.OPAQUE if is_builtin or is_special else Form.PLAIN


@_per_class
def is_closable(cls: type) -> bool:
    """A connection, a file or a lock is."""
    return any(callable(getattr(cls, name, None)) for name in _CLIENT_METHODS)


@_per_class
def may_be_client(cls: type) -> bool:
    """Whether its instances do things. Those that hold nothing but data count as data all the same."""
    members = (each for base in cls.__mro__[:-1] for each in vars(base).items())
    has_methods = any(type(member) is FunctionType and name[0] != "_" for name, member in members)
    return is_closable(cls) or (has_methods and form_of(cls) is Form.PLAIN)


def is_client(value: object) -> bool:
    """Whether it is a connection, or does its work with one."""
    held = attributes_of(value).values() if may_be_client(type(value)) else ()
    classes = (type(each) for each in held if not issubclass(type(each), INERT))
    return any(map(is_closable, (type(value), *classes)))


def members_of(value: Any, form: Form) -> Members:
    """Return a shallow copy. It is made in one go, since a tool in another thread may be at work."""
    if form is Form.MAPPING:
        return _entries_of(value)
    return list(value) if form in (Form.LIST, Form.SET, Form.TUPLE) else attributes_of(value)


def _entries_of(mapping: Any) -> dict[Any, Any]:
    with suppress(KeyError):
        return dict(mapping)
    entries = {}
    for key in list(mapping):
        with suppress(KeyError):  # a cache's entry has expired
            entries[key] = mapping[key]
    return entries


def attributes_of(value: Any) -> dict[str, Any]:
    slots, derived = _layout(type(value))
    found: dict[str, Any] = {}
    with suppress(AttributeError):
        found |= object.__getattribute__(value, "__dict__")
    for name in slots:
        with suppress(AttributeError):
            found[name] = object.__getattribute__(value, name)
    for name in ("__pydantic_extra__", "__pydantic_private__"):
        found |= found.get(name) or {}
    return {name: each for name, each in found.items() if not (name in derived or name.startswith("__"))}


def set_attribute(value: Any, name: str, member: object) -> None:
    if name in _layout(type(value))[0]:
        return object.__setattr__(value, name, member)
    _attribute_store(value, name)[name] = member
    if isinstance(value, BaseModel) and not name.startswith("_"):
        value.model_fields_set.add(name)
    return None


def delete_attribute(value: Any, name: str) -> None:
    if name in _layout(type(value))[0]:
        with suppress(AttributeError):
            object.__delattr__(value, name)
    else:
        _attribute_store(value, name).pop(name, None)


def _attribute_store(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, BaseModel) and name not in type(value).model_fields:
        is_private = name in value.__private_attributes__
        if (store := value.__pydantic_private__ if is_private else value.__pydantic_extra__) is not None:
            return store
    own: dict[str, Any] = vars(value)
    return own


@_per_class
def _layout(cls: type) -> tuple[tuple[str, ...], frozenset[str]]:
    """Return the names of the slots, and those of the cached properties, which make themselves again."""
    members = [each for base in cls.__mro__[:-1] for each in vars(base).items()]
    slots = tuple(name for name, member in members if type(member) is MemberDescriptorType)
    return slots, frozenset(name for name, member in members if isinstance(member, cached_property))
