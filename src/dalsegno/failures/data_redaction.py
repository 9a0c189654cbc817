"""Takes secrets out of JSON-like data, and keeps its structure."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from dalsegno.failures.json_text import json_in
from dalsegno.failures.redaction import REDACTED, blanked, current_redactor
from dalsegno.failures.secret_names import field_name, is_header_pair, is_secret_field
from dalsegno.failures.secret_options import secret_options
from dalsegno.failures.secrets import field_secrets, hiding_fields


def redact_data(value: Any) -> Any:
    """A copy of a tool's arguments or result, or of other JSON-like data, that is safe to show.

    Each string goes through `redact`, and the whole value under a name such as `password` is replaced,
    also where the data repeats it. A string that is a JSON object or array is redacted as one.
    """
    with hiding_fields(value):
        return _copy(value, _Cleaned(current_redactor().text).__getitem__, by_name=True)


def redact_each(values: Iterable[Any]) -> list[Any]:
    """Return `redact_data` of each value. Those with no secret field of their own share the work."""
    clean = _Cleaned(current_redactor().text).__getitem__
    return [redact_data(each) if field_secrets(each) else _copy(each, clean, by_name=True) for each in values]


def redact_output(value: Any) -> Any:
    """A copy of what a run produced, text or JSON-like data, without what is certainly a secret.

    That is a known value, an unmistakable key, a private key or a URL's password. Nothing is removed for
    the word beside it or the name above it, since a wrong guess would be a wrong result.
    """
    return _copy(value, _Cleaned(current_redactor().output).__getitem__, by_name=False)


class _Cleaned(dict[str, str]):
    """Cleans each text once, since the rows of a table repeat their keys."""

    def __init__(self, clean: Callable[[str], str]) -> None:
        self._clean = clean

    def __missing__(self, text: str) -> str:
        self[text] = self._clean(text)
        return self[text]


def _copy(value: Any, clean: Callable[[str], str], *, by_name: bool) -> Any:
    if type(value) in (int, float, bool):
        return value
    if isinstance(value, str):
        if by_name and (data := json_in(value)) is not None:
            with suppress(RecursionError):  # then it is redacted as text
                hidden = _copy(data, clean, by_name=True)
                return value if hidden == data else json.dumps(hidden, ensure_ascii=False)
        cleaned = clean(value)
        return value if cleaned == value else cleaned  # a member of a string enum stays one
    if isinstance(value, (list, tuple)):
        items = _without_secret_items(value) if by_name else value
        copied = [_copy(item, clean, by_name=by_name) for item in items]
        return copied if isinstance(value, list) else tuple(copied)
    return _copy_fields(value, clean, by_name=by_name) if isinstance(value, (dict, Mapping)) else value


def _copy_fields(fields: Mapping[Any, Any], clean: Callable[[str], str], *, by_name: bool) -> dict[Any, Any]:
    """Keys that would come out alike are numbered, so that no entry is lost."""
    copied: dict[Any, Any] = {}
    for key, member in fields.items():
        shown = clean(key) if isinstance(key, str) else key
        is_secret = by_name and _is_secret(field_name(fields, key), member)
        copied[f"{shown} {len(copied) + 1}" if shown in copied else shown] = (
            REDACTED if is_secret else _copy(member, clean, by_name=by_name)
        )
    return copied


def _without_secret_items(items: Sequence[Any]) -> Sequence[Any]:
    """A list of strings may be a header and its value, or a command line."""
    if not items or not all(isinstance(item, str) and "\0" not in item for item in items):
        return items
    if is_header_pair(items):
        return [items[0], REDACTED] if is_secret_field(*items) else items
    command = "\0" + "\0".join(items)
    return blanked(command, secret_options(command)).split("\0")[1:]


def _is_secret(name: object, value: object) -> bool:
    return isinstance(name, str) and is_secret_field(name, value)
