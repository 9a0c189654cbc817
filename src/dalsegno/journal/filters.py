"""The one set of filters that lists, counts and bulk actions take, in Python, the command and the pages."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, TypedDict

from dalsegno.errors import ValidationError
from dalsegno.failures import Kind
from dalsegno.journal import index, search
from dalsegno.journal.counters import source_name
from dalsegno.journal.state import OWN_KINDS
from dalsegno.journal.store import Query
from dalsegno.outputs import ExitReason, Need, Status
from dalsegno.runtime.clock import Duration, current_clock, seconds
from dalsegno.validation import Validator

KINDS = (*Kind, *OWN_KINDS.values())

Time = datetime | Duration | str

_UNITS = {"s": "seconds", "m": "minutes", "h": "hours", "d": "days", "w": "weeks"}
_AGE = re.compile(r"(\d{1,8}(?:\.\d+)?) ?([smhdw])")
_CHOICES: dict[str, tuple[str, ...]] = {
    "status": (*Status,),
    "exit_reason": (*ExitReason,),
    "need": (*Need,),
    "kind": KINDS,
    "origin": ("model", "tool", "task"),
}


class Filters(TypedDict, total=False):
    """A run must match all that are given. A time is a `datetime`, an age, or text such as "2h".

    Attributes:
        search: Any part of its id, of a label or of a short input, in any letter case.
        batch: The name that `map` was given.
        need: What it is waiting for.
        unfinished: It has no exit reason yet.
        retrying: It is running, and has yet to get past its latest failed attempt, which is of any `source`.
        kind: It had such a failure. `source`, `origin` and `recovered` describe the same failure.
        source: The name of the model, tool or task that failed.
        since: It started or had a failure since then. A failure that is described must be that recent.
    """

    search: str | None
    pipeline: str | None
    batch: str | None
    labels: Mapping[str, str] | None
    status: Status | str | None
    exit_reason: ExitReason | str | None
    need: Need | str | None
    degraded: bool
    unfinished: bool
    retrying: bool
    kind: str | None
    source: str | None
    origin: str | None
    recovered: bool | None
    since: Time | None
    started_after: Time | None
    started_before: Time | None


def query_of(filters: Filters) -> Query:
    """Raises a `ValidationError` for a value that no run could match."""
    given: dict[str, Any] = {name: value for name, value in filters.items() if value is not None}
    _check(given)
    retrying = index.retrying_after(source_name(given["source"])) if "source" in given else index.RETRYING
    flags = {retrying: given.get("retrying"), index.UNFINISHED: given.get("unfinished")}
    tagged = ("status", "exit_reason", "need", "labels", "pipeline", "degraded")
    tags = [
        *(index.tags(labels={"batch": given["batch"]}) if "batch" in given else ()),
        *(tag for tag, is_wanted in flags.items() if is_wanted),
        *index.tags(**{name: given[name] for name in tagged if name in given}),
    ]
    stored_as: dict[str, Any] = {"kind": str, "origin": str, "source": source_name, "recovered": int}
    return Query(
        tags=tags,
        search=search.folded(given.get("search", "")),
        failure={name: stored(given[name]) for name, stored in stored_as.items() if name in given},
        since=_timestamp("since", given.get("since")),
        started_after=_timestamp("started_after", given.get("started_after")),
        started_before=_timestamp("started_before", given.get("started_before")),
    )


def _check(given: dict[str, Any]) -> None:
    for name in given:
        if name not in Filters.__optional_keys__:
            raise TypeError(f"There is no filter {name!r}. Use: {', '.join(Filters.__annotations__)}.")
    with Validator() as problems:
        for name, value in given.items():
            if name in _CHOICES:
                problems.expect(value in _CHOICES[name], name, value, f"one of: {', '.join(_CHOICES[name])}")
            elif name in ("search", "pipeline", "batch", "source"):
                problems.text(name, value)
        is_short = len(str(given.get("search"))) <= search.SHORT
        problems.expect(is_short, "search", given.get("search"), f"up to {search.SHORT} characters")
        problems.instance("labels", given.get("labels"), Mapping, "a dict of strings")
        problems.instance("recovered", given.get("recovered"), bool, "True or False")


def age(text: str, name: str) -> timedelta:
    if not (found := _AGE.fullmatch(text.strip())):
        raise ValidationError(f"{name} got {text[:60]!r}. Give a number and s, m, h, d or w, as in 30d.")
    return timedelta(**{_UNITS[found[2]]: float(found[1])})


def _timestamp(name: str, time: Time | None) -> float | None:
    if isinstance(time, str):
        with suppress(ValueError, OverflowError):
            return datetime.fromisoformat(time).timestamp()
        time = age(time, name)
    if time is None:
        return None
    if isinstance(time, datetime):
        return time.timestamp()
    with Validator() as problems:
        problems.duration(name, time)
    return current_clock().now() - seconds(time)
