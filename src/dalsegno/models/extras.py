"""What an adapter adds to a request unasked, and how it does without a part that a server refuses."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Enum

from dalsegno.failures import Failure, Kind

MODEST_MAX_TOKENS = 16_000

_LEAST_ROOM = 1_024  # tokens


class Extra(Enum):
    """A part that a request can do without. Its value matches the server's refusal."""

    SCHEMA_MODE = r"grammar is too large|schema is too complex|grammar compilation timed out"
    STREAM_USAGE = r"stream_options|include_usage"
    STREAM = r"verified to stream|'stream' does not support|stream(ing)? is not supported"
    PROMPT_CACHE = r"cache_control"
    ENCRYPTED_REASONING = r"encrypted content is not supported"
    EARLIER_REASONING = r"encrypted content .*could not be"  # another account made it


@dataclass(frozen=True)
class Extras:
    """The optional parts of one request.

    Attributes:
        has_reader: Someone is waiting for the text.
        room: A ceiling on the default `max_tokens`.
    """

    has_reader: bool = False
    refused: frozenset[Extra] = frozenset()
    room: int | None = None

    def __contains__(self, extra: Extra) -> bool:
        return extra not in self.refused

    @property
    def streams(self) -> bool:
        return self.has_reader and Extra.STREAM in self

    def without(self, failure: Failure, max_tokens: int | None) -> Extras:
        """Leave out the part that the server's refusal names. If it names none, nothing changes."""
        if failure.retryable:
            return self
        words = failure.message.lower()
        if extra := next((each for each in Extra if re.search(each.value, words)), None):
            return replace(self, refused=self.refused | {extra})
        room = _room(words, failure.kind)
        return replace(self, room=room) if max_tokens and _LEAST_ROOM <= room < max_tokens else self


def _room(words: str, kind: Kind) -> int:
    """Return the `max_tokens` that a refusal says would do, or 0."""
    if found := re.search(r"exceed context limit: (\d{1,9}) \+ \d+ > (\d{1,9})", words):
        return int(found[2]) - int(found[1])
    if found := re.search(r"max_tokens: \d+ > (\d{1,9})", words):
        return int(found[1])
    blames_limit = re.search(r"max(imum)?[_ ]tokens|in the output", words)
    return MODEST_MAX_TOKENS if blames_limit and kind is not Kind.TRUNCATED else 0
