"""Read the filters in a page's address, and write the addresses of lists."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Self, TypeVar, cast
from urllib.parse import urlencode

from starlette.requests import Request

from dalsegno.errors import ValidationError
from dalsegno.journal.filters import Filters
from dalsegno.outputs import ExitReason, Need, Status

_T = TypeVar("_T")

# The menu offers these. Each run is in exactly one of them.
MAIN_STATES = (*ExitReason, "unfinished")

_STATES: dict[str, dict[str, Any]] = {
    **{reason: {"exit_reason": reason} for reason in ExitReason},
    **{flag: {flag: True} for flag in ("unfinished", "degraded", "retrying")},
    **{status: {"status": status} for status in Status},
    **{f"needs-{need}": {"need": need} for need in Need},
}
_FLAGS = {"true": True, "1": True, "on": True, "false": False}
_TIMES = ("since", "started_after", "started_before")
_AS_GIVEN = ("search", "pipeline", "batch", "exit_reason", "need", "kind", "origin", "source", *_TIMES)
_AS_FLAGS = ("degraded", "unfinished", "recovered")


@dataclass(frozen=True)
class Address:
    """The filters of an address, as pairs of text. `label` may come several times."""

    pairs: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, request: Request) -> Self:
        known = ("state", "label", *_AS_GIVEN, *_AS_FLAGS)
        given = request.query_params.multi_items()
        return cls(
            tuple(dict.fromkeys((name, text) for name, text in given if name in known and text.strip()))
        )

    def __bool__(self) -> bool:
        return bool(self.pairs)

    def get(self, name: str) -> str:
        return dict(self.pairs).get(name, "")

    @property
    def filters(self) -> Filters:
        given = dict(self.pairs)
        filters: dict[str, Any] = {name: given[name].strip() for name in _AS_GIVEN if name in given}
        filters |= {name: chosen(_FLAGS, given[name], name) for name in _AS_FLAGS if name in given}
        filters |= chosen(_STATES, given["state"], "state") if "state" in given else {}
        labels = dict(_label(text) for name, text in self.pairs if name == "label")
        return cast(Filters, filters | {"labels": labels})

    def url(self, path: str = "/runs", **changes: str | bool | datetime | None) -> str:
        """Return the address with some filters set, or with `None` removed."""
        kept = [(name, text) for name, text in self.pairs if name not in changes]
        added = [(name, _text(value)) for name, value in changes.items() if value is not None]
        return f"{path}?{urlencode([*kept, *added], errors='replace')}".removesuffix("?")

    def without(self, name: str, text: str) -> str:
        return Address(tuple(pair for pair in self.pairs if pair != (name, text))).url()


def chosen(choices: Mapping[str, _T], value: str, name: str) -> _T:
    if value not in choices:
        raise ValidationError(f"{name} is {value[:60]!r}. Give one of: {', '.join(choices)}.")
    return choices[value]


def _label(text: str) -> tuple[str, str]:
    key, is_pair, value = text.partition("=")
    if not is_pair:
        raise ValidationError(f"The label {key[:60]!r} has no value. Write it as key=value.")
    return key, value


def _text(value: str | bool | datetime) -> str:
    if isinstance(value, datetime):
        return value.astimezone().isoformat(timespec="seconds")
    return str(value).lower() if isinstance(value, bool) else value
