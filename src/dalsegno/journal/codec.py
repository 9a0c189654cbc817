"""Convert events to JSON text and back. A stored name can only select one of the classes in `events`."""

import json
from collections.abc import Callable, Iterator
from dataclasses import fields
from datetime import UTC, datetime
from functools import cache
from typing import Any, NamedTuple

from dalsegno.errors import StoreError
from dalsegno.failures import Failure
from dalsegno.journal.events import FORMAT, TYPES, JournalEvent
from dalsegno.journal.upgrades import upgraded
from dalsegno.outputs import Event
from dalsegno.runtime.json_writer import json_writer


class EventRow(NamedTuple):
    """An event as it is stored."""

    seq: int
    at: float
    format: int
    type: str
    data: str


_DEFAULTS = {cls: {f.name: f.default for f in fields(cls)} for cls in TYPES.values()}
_NAMES = {cls: name for name, cls in TYPES.items()}


@cache
def _validator(type_name: str) -> Callable[[object], JournalEvent]:
    from pydantic import TypeAdapter  # listing finished runs decodes nothing

    return TypeAdapter(TYPES[type_name]).validate_python


def _plain(value: object) -> dict[str, Any]:
    return value.to_dict() if isinstance(value, Failure) else vars(value)


_encode = json_writer(json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain))


def dumps(value: object) -> str:
    text = _encode(value)  # a lone surrogate becomes its JSON escape below
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()


def as_text(value: Any) -> str:
    """Format a JSON value as text for a model or a person."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def encode_event(event: JournalEvent, seq: int, at: float) -> EventRow:
    defaults, given = _DEFAULTS[type(event)], {}
    for name, value in vars(event).items():
        if value is not (default := defaults[name]) and value != default:
            given[name] = value
    return EventRow(seq, at, FORMAT, _NAMES[type(event)], dumps(given))


def decode_event(run_id: str, row: EventRow) -> JournalEvent:
    """Decode a stored event. Raises `StoreError` if it is damaged, or if this release would misread it."""
    try:
        if row.format > FORMAT:
            raise _too_new(run_id, f"is in journal format {row.format}, and this one reads up to {FORMAT}")
        type_name, data = upgraded(row.format, row.type, json.loads(row.data))
        if type_name not in TYPES:
            raise _too_new(run_id, f"has the unknown type {type_name[:60]!r}")
        if unknown := data.keys() - _DEFAULTS[TYPES[type_name]].keys():
            raise _too_new(run_id, f"has the unknown field {min(unknown)[:60]!r}")
        return _validator(type_name)(data)
    except (AttributeError, KeyError, TypeError, ValueError, RecursionError):
        pass  # the exception's text would quote the stored data
    raise damaged(run_id, row.seq)


def _too_new(run_id: str, trait: str) -> StoreError:
    return StoreError(f"Run {run_id!r} has an event from a newer dalsegno: it {trait}. Upgrade dalsegno.")


def damaged(run_id: str, seq: int) -> StoreError:
    return StoreError(
        f"The journal of run {run_id!r} is damaged at event {seq}. Restore the store from a backup, "
        "or delete this run."
    )


def moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)


def to_public(run_id: str, row: EventRow, event: JournalEvent, *, with_content: bool) -> Event:
    """Convert a journal event to the public `Event`, with a JSON copy of its fields."""
    data = {f.name: getattr(event, f.name) for f in fields(event) if with_content or not f.metadata}
    if not with_content and data.get("failure"):
        data["failure"] = data["failure"].replace(partial_text=None, traceback=None)
    return Event(run_id, row.seq, moment(row.at), _NAMES[type(event)], json.loads(dumps(data)))


def as_indented_text(value: Any) -> str:
    """Like `as_text`, with a line for each member of an object or a list."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2)


def leaf_texts(data: Any) -> Iterator[str]:
    """Yield each string and number in JSON data, as text."""
    if isinstance(data, dict | list):
        for member in data.values() if isinstance(data, dict) else data:
            yield from leaf_texts(member)
    elif not isinstance(data, bool | None):
        yield as_text(data)
