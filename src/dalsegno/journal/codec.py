"""Facts to JSON text and back. A stored name only ever selects one of the classes in `facts`."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cache
from typing import Any

from dalsegno.errors import StoreError
from dalsegno.failures import Failure
from dalsegno.journal import facts
from dalsegno.journal.facts import FORMAT, Fact
from dalsegno.outputs import Event


@dataclass(frozen=True)
class Row:
    """A fact as it is stored."""

    seq: int
    at: float
    format: int
    type: str
    data: str


_TYPES: dict[str, type[Fact]] = {
    re.sub(r"(?<=.)([A-Z])", r"_\1", cls.__name__).lower(): cls
    for cls in vars(facts).values()
    if isinstance(cls, type) and issubclass(cls, Fact) and not cls.__subclasses__()
}
_DEFAULTS = {cls: {f.name: f.default for f in fields(cls)} for cls in _TYPES.values()}
_NAMES = {cls: name for name, cls in _TYPES.items()}


@cache
def _validator(type_name: str) -> Callable[[object], Fact]:
    from pydantic import TypeAdapter  # listing finished runs decodes nothing

    return TypeAdapter(_TYPES[type_name]).validate_python


def _plain(value: object) -> dict[str, Any]:
    return value.to_dict() if isinstance(value, Failure) else vars(value)


_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain)


def dumps(value: object) -> str:
    # A lone surrogate becomes its JSON escape.
    return _ENCODER.encode(value).encode("utf-8", "backslashreplace").decode()


def as_text(value: Any) -> str:
    """A JSON value as a model or a person reads it."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def encode(fact: Fact, seq: int, at: float) -> Row:
    defaults = _DEFAULTS[type(fact)]
    given = {name: value for name, value in vars(fact).items() if value != defaults[name]}
    return Row(seq, at, FORMAT, _NAMES[type(fact)], dumps(given))


def decode(run_id: str, row: Row) -> Fact:
    if row.format != FORMAT:
        raise StoreError(
            f"Run {run_id!r} has an event in journal format {row.format}, and this dalsegno reads "
            f"format {FORMAT}. Upgrade dalsegno."
        )
    try:
        return _validator(row.type)(json.loads(row.data))
    except (KeyError, TypeError, ValueError, RecursionError):
        pass  # its text would quote the stored data
    raise damaged(run_id, row.seq)


def damaged(run_id: str, seq: int) -> StoreError:
    return StoreError(
        f"The journal of run {run_id!r} is damaged at event {seq}. Restore the store from a backup, "
        "or delete this run."
    )


def moment(at: float) -> datetime:
    return datetime.fromtimestamp(at, UTC)


def to_event(run_id: str, row: Row, fact: Fact, *, with_content: bool) -> Event:
    """A fact as users see it: every field, as JSON data of their own."""
    data = {f.name: getattr(fact, f.name) for f in fields(fact) if with_content or not f.metadata}
    if not with_content and data.get("failure"):
        data["failure"] = data["failure"].replace(partial_text=None, traceback=None)
    return Event(run_id, row.seq, moment(row.at), row.type, json.loads(dumps(data)))
