"""Replace lone surrogates with U+FFFD. UTF-8 can't hold them, so providers and pydantic refuse them."""

import re
from collections.abc import Iterable
from typing import Any

_NO_TEXT = frozenset({type(None), bool, int, float})
_SURROGATE_ESCAPE = re.compile(r"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f][0-9a-f]{2})", re.IGNORECASE)


def clean_text(text: str) -> str:
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clean_json(text: str) -> str:
    """Clean JSON text, in which a surrogate may also be written as an escape."""
    if "\\ud" in text or "\\uD" in text:
        text = _SURROGATE_ESCAPE.sub(lambda match: "\ufffd" if match[1] else match[0], text)
    return clean_text(text)


def clean_data(value: Any) -> Any:
    """Clean the strings and keys of plain containers."""
    kind = type(value)
    if kind is dict:
        return dict(zip(_each_cleaned(value), _each_cleaned(value.values()), strict=True))
    if kind in (list, tuple, set, frozenset):
        return kind(_each_cleaned(value))
    return clean_text(value) if kind is str else value


def _each_cleaned(items: Iterable[Any]) -> list[Any]:
    return [
        each if (kind := type(each)) in _NO_TEXT or (kind is str and each.isascii()) else clean_data(each)
        for each in items
    ]
