"""Make a conversation fit for a provider that may not have written it.

Each repair depends only on the messages up to it, so a longer history starts as the shorter one did.
Prompt caches and signed thinking rely on that.
"""

import hashlib
import json
import re
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any, NoReturn

from dalsegno.models.base import Message, ToolCall
from dalsegno.models.surrogates import clean_json

BLANK = "(empty)"
OWN_IDS = "own_ids"  # in `provider_data`: the calls go back with the ids that the model gave them
PLAIN_ID = re.compile(r"[a-zA-Z0-9_-]{1,40}")
MISTRAL_ID = re.compile(r"[a-zA-Z0-9]{9}")

_ANY_ID = re.compile(r".+")
_NOT_IN_A_NAME = re.compile(r"[^a-zA-Z0-9_-]")


class HistoryNormalizer:
    """Gives one history no blank text, no two user turns in a row and only well-formed calls.

    Only the `provider_data` marked with `origin` is kept.
    """

    def __init__(self, valid_id: re.Pattern[str], origin: str) -> None:
        self._valid_id, self._origin = valid_id, origin
        self._used: set[str] = set()
        self._renamed: dict[str, deque[str]] = {}  # of the latest calls

    def normalize(self, messages: Iterable[Message]) -> list[Message]:
        """The history may come in parts, if each later one begins with an assistant's message."""
        history: list[Message] = []
        for message in messages:
            if not message.text.strip():
                message = replace(message, text="" if message.tool_calls else BLANK)
            if message.role == "assistant":
                message = self._assistant(message)
            elif message.role == "tool":
                if ids := self._renamed.get(message.tool_call_id or ""):
                    message = replace(message, tool_call_id=ids.popleft())
            elif history and history[-1].role == "user":
                earlier = history.pop()
                text, files = f"{earlier.text}\n\n{message.text}", (*earlier.files, *message.files)
                message = Message("user", text, files=files)
            history.append(message)
        return history

    def _assistant(self, message: Message) -> Message:
        given, data = message.tool_calls, message.provider_data
        is_foreign = data is not None and data.get("origin") != self._origin
        valid = _ANY_ID if data and data.get(OWN_IDS) and not is_foreign else self._valid_id
        calls = tuple(_well_formed(call, _claim(call.id, valid, self._used)) for call in given)
        self._renamed = {}
        if calls != given:
            for old, new in zip(given, calls, strict=True):
                self._renamed.setdefault(old.id, deque()).append(new.id)
            message = replace(message, tool_calls=calls)
        return replace(message, provider_data=None) if is_foreign else message


def with_distinct_ids(calls: Iterable[ToolCall], *, keep_duplicates: bool = True) -> tuple[ToolCall, ...]:
    """Give each call of a reply its own id. Some servers give none, or the same to all.

    A call that came twice, id and all, stays a duplicate, so that the engine can tell it from a second call.
    """
    used: set[str] = set()
    named: dict[ToolCall, ToolCall] = {}
    distinct = []
    for call in calls:
        if not (keep_duplicates and call.id and call in named):
            named[call] = ToolCall(_claim(call.id, _ANY_ID, used), call.name, call.arguments)
        distinct.append(named[call])
    return tuple(distinct)


def _claim(wanted: str, valid: re.Pattern[str], used: set[str]) -> str:
    if wanted in used or not valid.fullmatch(wanted):
        # Nine letters and digits are the one shape that every provider accepts.
        spares = (hashlib.sha256(b"%d" % n).hexdigest()[:9] for n in count(len(used)))
        wanted = next(spare for spare in spares if spare not in used)
    used.add(wanted)
    return wanted


def _well_formed(call: ToolCall, id: str) -> ToolCall:
    name = _NOT_IN_A_NAME.sub("_", call.name)[:64] or "unnamed"
    arguments = _as_read(clean_json(call.arguments).strip())
    if not _is_object(arguments):
        # Wrapped and not dropped, so that the model can see what it is being corrected for.
        arguments = json.dumps({"invalid_arguments": arguments}, ensure_ascii=False)
    return ToolCall(id, name, arguments)


def _as_read(arguments: str) -> str:
    """Write `null`, or an object inside a string, as the object that the tool was given."""
    if arguments.startswith('"'):
        with suppress(ValueError):
            if _is_object(inner := json.loads(arguments)):
                return str(inner)
    return "{}" if arguments in ("", "null") else arguments


def _not_json(constant: str) -> NoReturn:
    raise ValueError(constant)


def _finite(text: str) -> Any:
    return _not_json(text) if abs(float(text)) == float("inf") else float(text)


_STRICT = json.JSONDecoder(parse_constant=_not_json, parse_float=_finite)


def _is_object(text: str) -> bool:
    try:
        return isinstance(_STRICT.decode(text), dict)
    except (ValueError, RecursionError):
        return False
