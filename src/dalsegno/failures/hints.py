"""Read how many seconds a server asks us to wait, from its headers, its fields or its message."""

from __future__ import annotations

import re
import time
from contextlib import suppress
from datetime import UTC, datetime

from dalsegno.failures.failure import Kind
from dalsegno.failures.reply import ErrorReply

LONG_WAIT = 3_600  # seconds; a limit that lifts later than this is a spent allowance

_NUMBER = r"[0-9]{1,15}(?:\.[0-9]+)?"
_UNIT = r"(?:milliseconds?|ms|seconds?|secs?|s|minutes?|mins?|m|hours?|hrs?|h|days?|d)(?![a-z])"
_DURATION = rf"(?:{_NUMBER} ?{_UNIT}(?:,? (?:and )?)?)+"
_COME_BACK = (
    r"(?:try again|retry|retrying|resets?|renews?|refresh(?:es)?|available) (?:in|after)|wait(?: for)?"
)
_PHRASE = re.compile(rf"(?:{_COME_BACK}):? (?:about |~)?({_DURATION})")
_DATE = re.compile(
    r"(?:try again|retry|resets?|renews?|resumes?|available|access|until)(?: again)?(?: at| on| after)?:? "
    r"(\d{4}-\d\d-\d\d)(?:(?:t| at | )(\d\d:\d\d(?::\d\d)?)(?:\.\d+)? ?(z\b|utc|gmt|[+-]\d\d:?\d\d)?)?"
)
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}
_EPOCH_SECONDS = 1e9  # a larger number is a date
_EPOCH_MILLISECONDS = 1e12


def wait_hint(reply: ErrorReply, kind: Kind) -> float | None:
    """The wait that the reply states or, for a limit, the time until its headers say that it resets."""
    if (wait := stated_wait(reply)) is not None or kind not in (Kind.RATE_LIMIT, Kind.QUOTA):
        return wait
    reset = _reset(reply, _now(reply))
    return reset if kind is Kind.RATE_LIMIT or (reset or 0) > LONG_WAIT else None


def stated_wait(reply: ErrorReply) -> float | None:
    """Return the most explicit hint in the reply, skipping any that can't be read."""
    headers, now = reply.headers, _now(reply)
    milliseconds = _number(headers.get("retry-after-ms") or headers.get("x-ms-retry-after-ms", ""))
    phrase = _PHRASE.search(reply.text)
    hints = (
        None if milliseconds is None else milliseconds / 1_000,
        _seconds(headers.get("retry-after", ""), now),
        _seconds(reply.delay or "", now),
        _seconds(phrase[1], now) if phrase else None,
        _until_date_in(reply.text, now),
    )
    return next((hint for hint in hints if hint is not None), None)


def _now(reply: ErrorReply) -> float:
    return _date(reply.headers.get("date", "")) or time.time()  # the server's clock, since ours may differ


def _until_date_in(text: str, now: float) -> float | None:
    """Seconds until the date that a message names. With no zone, it counts only if it is near in UTC."""
    if not (found := _DATE.search(text)):
        return None
    day, clock, zone = found.groups("")
    date = _date(f"{day}T{clock or '00:00'}{zone if zone.startswith(('+', '-')) else ''}")
    if date is None or date - now < -LONG_WAIT or (not zone and date - now > LONG_WAIT):
        return None
    return max(0.0, date - now)


def _reset(reply: ErrorReply, now: float) -> float | None:
    """Return when the limit that was hit resets. Servers list every limit, hit or not."""
    resets = {
        name: seconds
        for name, value in reply.headers.items()
        if re.search("rate-?limit|quota", name) and "reset" in name and (seconds := _seconds(value, now))
    }
    left = {name: _number(reply.headers.get(name.replace("reset", "remaining"), "")) for name in resets}
    # A long window with something left is not the one that was hit.
    resets = {name: s for name, s in resets.items() if s <= LONG_WAIT or not left[name]}
    spent = [s for name, s in resets.items() if left[name] == 0]
    named = [s for name, s in resets.items() if reply.codes.intersection(name.split("-"))]
    return max(spent or named, default=min(resets.values(), default=None))


def _seconds(text: str, now: float) -> float | None:
    """Reads `30`, `1m30.5s`, `2 minutes`, a Unix time or a date."""
    if (number := _number(text)) is not None:
        if number < _EPOCH_SECONDS:
            return number
        return max(0.0, (number / 1_000 if number >= _EPOCH_MILLISECONDS else number) - now)
    if re.fullmatch(_DURATION, text):
        parts = re.findall(rf"({_NUMBER}) ?({_UNIT})", text)
        return round(sum(float(amount) * _length_of(unit) for amount, unit in parts), 9)
    date = _date(text)
    return None if date is None else max(0.0, date - now)


def _length_of(unit: str) -> float:
    return 0.001 if unit.startswith(("ms", "milli")) else _SECONDS[unit[0]]


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(_NUMBER, text) else None


def _date(text: str) -> float | None:
    if not text:
        return None
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        with suppress(ValueError, OverflowError, IndexError):
            date = parse(text)
            return date.replace(tzinfo=date.tzinfo or UTC).timestamp()
    return None
