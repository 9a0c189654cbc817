"""Tells from a name, or from the look of a value, whether the value is a secret."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

_SECRET_NAME = re.compile(
    r"(password|passwd|passphrase|secret|token|apikey|credential|(^|_)(key|auth|authorization|cookie|pass|pat)"
    r"|_pwd|secrets|passwords|credentials|cookies|api_keys|(^|api_|access_|auth_)tokens|key_base)"
    r"(_value|_\d+)?$"
)
_HARMLESS_NAME = re.compile(
    r"(cache|foreign|idempotency|object|partition|primary|public|row|s3|sort)_key$"
    r"|(^|_)(page|next|continuation|pagination|cursor|sync|idempotency|request|bos|eos|pad|stop|max|per)_?token$"
    r"|^_*(no|is|has|use|ask|skip|with|requires?|needs?)_"
)
_KINDS_OF_KEY = "api|access|secret|private|account|subscription|signing|encryption|license|master|auth"
# A `key` is as often a row's or a file's, and `tokens` are as often a model's.
_AMBIGUOUS_NAME = re.compile(rf"(?!.*(?:{_KINDS_OF_KEY})_key)(.*_)?(key|pat)(_value|_\d+)?|tokens")

_LONG_RUN = re.compile(r"[A-Za-z0-9]{12,}")
_READABLE = re.compile(r"(?:[A-Z]?[a-z]{2,19}+(?:[A-Z][a-z]{1,19}+)*+[A-Z]{0,3}+|[A-Z]{1,19}+)\d{0,4}|\d+")


@lru_cache(maxsize=2_048)
def is_secret_name(name: str) -> bool:
    """Whether a setting of this name, such as an environment variable, holds a secret."""
    name = _snake_case(name)
    return bool(_SECRET_NAME.search(name)) and not _HARMLESS_NAME.search(name)


def is_secret_field(name: str, value: object) -> bool:
    """Whether this field is a secret. Under an ambiguous name, the value has to look like one."""
    is_named = is_secret_name(name)
    if not (is_named or name.lower() == "pwd"):
        return False
    if value is None or isinstance(value, bool) or value in ("", [], {}):
        return False
    if not is_named:
        return not str(value).startswith("/")
    if not _AMBIGUOUS_NAME.fullmatch(_snake_case(name)):
        return True
    return isinstance(value, str) and looks_secret(value)


def field_name(fields: Mapping[Any, Any], key: object) -> object:
    """The name that a field goes by. In `{"name": "DB_PASSWORD", "value": ...}` it is the one beside it."""
    if key not in ("value", "Value"):
        return key
    return fields.get("name") or fields.get("key") or fields.get("Name") or fields.get("Key") or key


def is_header_pair(items: Sequence[Any]) -> bool:
    """Whether a list is the name of a header that may hold a secret, and its value."""
    is_pair = len(items) == 2 and isinstance(items[0], str)
    return is_pair and items[0].lower().endswith(("authorization", "cookie", "-key", "-token"))


def looks_secret(text: str) -> bool:
    return looks_random(text) or _looks_like_a_password(text)


def random_runs(text: str) -> list[str]:
    """The long runs of letters and digits in the text that are not words or numbers."""
    return [run for run in _LONG_RUN.findall(text) if not _READABLE.fullmatch(run)]


def looks_random(text: str) -> bool:
    return bool(random_runs(text))


def is_word(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z][a-z]{0,14}", text))


def _looks_like_a_password(text: str) -> bool:
    is_mixed = all(re.search(kind, text) for kind in ("[a-z]", "[A-Z]", r"\d"))
    return is_mixed and bool(re.fullmatch(r"[^\s/.]{12,}", text))


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[ .-]", "_", name[-80:]).lower()
