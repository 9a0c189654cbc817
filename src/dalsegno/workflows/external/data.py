"""Turn a framework's objects into what the journal takes: a tool's result, and a request's key."""

from __future__ import annotations

import hashlib
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json, to_jsonable_python

from dalsegno.journal.envelopes import enveloped
from dalsegno.models.sdk_clients import copy_with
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


def fingerprint(history: object) -> str:
    """Stand for a conversation in a key. It is taken at each turn, so it makes one pass in compiled code."""
    try:
        text = to_json(history, bytes_mode="base64", fallback=_class_name)
    except PydanticSerializationError:  # a lone surrogate
        return digest(key_data(history))
    return hashlib.sha256(text).hexdigest()


class Fingerprint:
    """The `fingerprint` of a list that only grows, and has no lone surrogates. Each item is hashed once."""

    def __init__(self) -> None:
        self._hash, self._separator = hashlib.sha256(b"["), b""

    def add(self, item: object) -> None:
        self._hash.update(self._separator + to_json(item, bytes_mode="base64", fallback=_class_name))
        self._separator = b","

    def followed_by(self, encoded: bytes) -> Fingerprint:
        """Return a new one, for the list with one more item that `to_json` has encoded."""
        longer = copy_with(self, _hash=self._hash.copy(), _separator=b",")
        longer._hash.update(self._separator + encoded)
        return longer

    def text(self) -> str:
        closed = self._hash.copy()
        closed.update(b"]")
        return closed.hexdigest()


def is_broken(arguments: object) -> bool:
    """Whether a call's arguments are text that is no JSON object. Servers reject a history that has such."""
    try:
        return isinstance(arguments, str) and not isinstance(from_json(clean_json(arguments)), dict)
    except ValueError:
        return True


def _class_name(value: object) -> str:
    return type(value).__name__
