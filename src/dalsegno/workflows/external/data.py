"""Turn a framework's objects into what the journal takes: a tool's result, and a request's key."""

from __future__ import annotations

import hashlib
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from dalsegno.journal.envelopes import enveloped
from dalsegno.models.surrogates import clean_data, clean_json
from dalsegno.spec.content import left_out
from dalsegno.spec.data import digest, exceeded_limit


def as_data(value: object) -> Any:
    """Return JSON data for any value. What pydantic can't convert becomes text."""
    try:
        return to_jsonable_python(value, bytes_mode="base64", inf_nan_mode="strings", fallback=str)
    except Exception:  # the tool has run, so a serializer's fault must not lose its result
        return str(value)


def storable(result: object, envelope: object = None) -> Any:
    """Return what to record of a call. A note replaces what is too large, and that degrades the run.

    Args:
        envelope: JSON data that the framework needs back beside the tool's own result.
    """
    if too_much := exceeded_limit([data := enveloped(result, envelope)], any_type=True):
        note = left_out("all of it", None, f"It {too_much}, which is too much to record.")
        return note if exceeded_limit([data := enveloped(note, envelope)]) else data
    return data


def key_data(value: object) -> Any:
    """Return JSON data for a request's options. An object that is no data counts by its class."""
    return to_jsonable_python(
        clean_data(value), bytes_mode="base64", inf_nan_mode="strings", fallback=_class_name
    )


def key_json(value: object) -> bytes:
    """Encode a part of a key in one pass of compiled code. A lone surrogate raises pydantic's error."""
    return to_json(value, bytes_mode="base64", fallback=_class_name)


def fingerprint(history: object) -> str:
    """Stand for a conversation in a key."""
    try:
        return hashlib.sha256(key_json(history)).hexdigest()
    except PydanticSerializationError:
        return digest(key_data(history))


class Fingerprint:
    """The `fingerprint` of a list that has no lone surrogates. As it grows, each item is hashed once."""

    def __init__(self, hash: Any = None) -> None:
        self._hash, self._separator = hash or hashlib.sha256(b"["), b"," if hash else b""

    def followed_by(self, item_json: bytes) -> Fingerprint:
        """Return that of the list with one more item."""
        longer = self._hash.copy()
        longer.update(self._separator + item_json)
        return Fingerprint(longer)

    def text(self) -> str:
        closed = self._hash.copy()
        closed.update(b"]")
        return str(closed.hexdigest())


def is_same_data(one: object, other: object) -> bool:
    """Compare JSON data. Unlike `==`, this tells 1 from `True` and 1.0. A store may reorder keys."""
    return repr(one) == repr(other) or digest(one) == digest(other)


def is_broken(arguments: object) -> bool:
    """Whether a call's arguments are text that is no JSON object. Servers reject a history that has such."""
    try:
        return isinstance(arguments, str) and not isinstance(from_json(clean_json(arguments)), dict)
    except ValueError:
        return True


def _class_name(value: object) -> str:
    return type(value).__name__
