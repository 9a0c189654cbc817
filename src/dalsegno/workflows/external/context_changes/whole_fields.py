"""Restore a change from a journal that has each changed field's whole value, as JSON without its classes."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import suppress
from typing import Any, get_type_hints

from dalsegno.spec.type_codecs import TypeCodec

_ITEMS = "[items]"  # the one field of a context that is a list


def assign(context: Any, name: str, data: Any) -> None:
    if name == _ITEMS:
        context[:] = data
        return
    is_mapping = isinstance(context, MutableMapping)
    with suppress(Exception):  # a field with no type, or with one that its value does not fit
        if not is_mapping:
            data = TypeCodec(get_type_hints(type(context))[name]).load(data)
    held: Any = context.get(name) if is_mapping else getattr(context, name, None)
    if type(held) is type(data) is list:  # the caller may hold it too
        held[:] = data
    elif type(held) is type(data) and type(held) in (dict, set):
        held.clear()
        held.update(data)
    elif is_mapping:
        context[name] = data
    else:
        object.__setattr__(context, name, data)
