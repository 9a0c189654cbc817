"""Find the code in a model's text, since syntax that stands in code is often only quoted."""

import json
import re
from bisect import bisect_right
from typing import NamedTuple

_CODE = re.compile(
    r"(?P<fence>`{3,}+|~{3,}+(?=\w*+\n))(?s:.*?)(?:(?P=fence)|\Z)|``[^\n]{1,999}?``|`[^`\n]++`"
)
_ONE_FENCE = re.compile(r"\A```\w*+\s*+(.*)```\Z", re.DOTALL)


class CodeSpan(NamedTuple):
    start: int
    end: int


class CodeSpans:
    """The fenced blocks and the inline code of a text. An unclosed fence runs to the end."""

    def __init__(self, text: str) -> None:
        self._spans = [CodeSpan(*match.span()) for match in _CODE.finditer(text)]

    def around(self, position: int) -> CodeSpan | None:
        index = bisect_right(self._spans, position, key=lambda span: span.start) - 1
        return self._spans[index] if index >= 0 and position < self._spans[index].end else None


def is_json(text: str) -> bool:
    """Whether the text is one JSON value, bare or in a fence."""
    try:
        json.loads(_ONE_FENCE.sub(r"\1", text.strip()), strict=False)
    except (ValueError, RecursionError):
        return False
    return True
