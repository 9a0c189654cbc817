"""Whether a request is larger than a whole limit on tokens, so that no wait can help."""

from __future__ import annotations

import re

from dalsegno.failures.reply import ErrorReply

_COUNT = r"(\d{1,3}(?:,\d{3}){1,4}|\d{1,15})"
_LIMIT = re.compile(
    rf"\blimit(?: of| is)?[:= ]+{_COUNT}(?![\d,]* ?(?:requests|rp[md]))|{_COUNT} (?:\w+ )?tokens per "
)
_REQUESTED = re.compile(
    rf"\b(?:requested|request (?:has|needs|requires|contains|uses))(?: tokens| about)?[:= ]+{_COUNT}"
)


def exceeds_whole_limit(reply: ErrorReply) -> bool:
    """Compare the request's size with the limit. With no size given, see whether the limit was unused."""
    if not re.search(r"token|\btp[md]\b", reply.text) and "tokens" not in reply.codes:
        return False
    counters = _token_counters(reply)
    if requested := _counts(_REQUESTED, reply.text):
        limits = _counts(_LIMIT, reply.text) or [limit for limit, _ in counters]
        return 0 < max(limits, default=0) < requested[0]
    another_is_spent = any("remaining" in name and value == "0" for name, value in reply.headers.items())
    unused = bool(counters) and all(remaining == limit for limit, remaining in counters)
    return reply.status == 429 and unused and not another_is_spent


def _counts(pattern: re.Pattern[str], text: str) -> list[int]:
    return [int("".join(found.groups("")).replace(",", "")) for found in pattern.finditer(text)]


def _token_counters(reply: ErrorReply) -> list[tuple[int, int | None]]:
    """Each limit on tokens in the headers, and what is left of it."""
    numbers = {name: int(value) for name, value in reply.headers.items() if re.fullmatch(r"\d{1,15}", value)}
    return [
        (limit, numbers.get(re.sub(r"(?<!rate)-limit\b", "-remaining", name)))
        for name, limit in numbers.items()
        if limit and "tokens" in name and re.search(r"(?<!rate)-limit\b", name)
    ]
