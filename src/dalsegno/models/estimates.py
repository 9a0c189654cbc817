"""Estimate a request's tokens before it is sent, with no tokenizer."""

from collections.abc import Iterator
from itertools import chain
from operator import attrgetter

from dalsegno.models.base import Request
from dalsegno.models.settings import token_limit
from dalsegno.models.streams import CHARACTERS_PER_TOKEN


def estimated_tokens(request: Request) -> int:
    """Count its text and its tools by their size, and its reply at the limit, if it has one."""
    tools = (f"{tool.name} {tool.description} {tool.parameters}" for tool in request.tools)
    size = sum(len(text.encode(errors="replace")) for text in (*texts_of(request), *tools))
    return 1 + size // CHARACTERS_PER_TOKEN + (token_limit(request.settings) or 0)


def texts_of(request: Request) -> Iterator[str]:
    """The checks read these at each turn, so the pass over the history is in compiled code."""
    calls = chain.from_iterable(map(attrgetter("tool_calls"), request.messages))
    texts = map(attrgetter("text"), request.messages)
    return chain([request.system], texts, map(attrgetter("arguments"), calls))
