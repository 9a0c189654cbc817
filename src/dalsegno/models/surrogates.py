"""Replace lone surrogates with U+FFFD. UTF-8 can't hold them, so providers and pydantic refuse them."""

import re
from typing import Any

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
    if type(value) is str:
        return clean_text(value)
    if type(value) is dict:
        return {clean_data(key): clean_data(item) for key, item in value.items()}
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map(clean_data, value))
    return value
