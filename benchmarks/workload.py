"""The work that every contender does: read a book with a tool, one page a turn, and give its checksum.

Each page, and each of the model's notes, is 1 KB of text that depends on the book and the page. The model
gives the right checksum only to a request that holds them all, so no contender can skip any of the work.
"""

import hashlib
import random
import string
from functools import lru_cache

MODEL = "gpt-4.1-mini"
ROLE = "Reader"
INSTRUCTIONS = f"Your role: {ROLE}"
PROMPT = "Read {pages} pages of the book {book} and give its checksum."
MESSAGE_BYTES = 1024

_rng = random.Random(0)
_WORDS = ["".join(_rng.choices(string.ascii_lowercase, k=_rng.randint(2, 9))) for _ in range(5000)]


async def read(book: str, page: int) -> str:
    """Read one page of a book."""
    return page_text(book, page)


def page_text(book: str, page: int) -> str:
    return _prose(f"page {page} of {book}")


def note_text(book: str, page: int) -> str:
    """Return what the model says as it asks for a page."""
    return _prose(f"note {page} on {book}")


def tokens(count: int) -> list[str]:
    """Return the pieces of a streamed reply."""
    first, *rest = random.Random(count).choices(_WORDS, k=count)
    return [first, *(f" {word}" for word in rest)]


def checksum(book: str, pages: int) -> str:
    return hashlib.sha256(f"{book}/{pages}".encode()).hexdigest()[:16]


def books(run: str, tasks: int) -> list[str]:
    """Return one book's name for each task of a run."""
    return [f"{run}.{task}" for task in range(1, tasks + 1)]


def message_bytes(turns: int) -> int:
    """Return the size of a run's messages. Every turn but the last adds a note and a page."""
    return (turns - 1) * 2 * MESSAGE_BYTES


@lru_cache(maxsize=4096)
def _prose(seed: str) -> str:
    words = random.Random(seed).choices(_WORDS, k=MESSAGE_BYTES // 5)
    return " ".join(words)[: MESSAGE_BYTES - 1] + "."
