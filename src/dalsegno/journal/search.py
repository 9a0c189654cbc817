"""The text in which a search looks for a run: its id, its labels and its short inputs, without secrets."""

import re
import unicodedata
from itertools import accumulate, islice
from typing import Any

from dalsegno.failures import REDACTED, redact_data
from dalsegno.failures.secrets import hiding_values
from dalsegno.journal.codec import leaf_texts
from dalsegno.journal.run_secrets import secrets_in_state
from dalsegno.journal.state import RunState

SHORT = 500  # characters of one input
_ALL_INPUTS = 2_000  # characters; the shortest inputs go first
_MEMBERS, _DEPTH = 100, 4  # of nested inputs

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def database_text(text: str) -> str:
    """Replace the characters that a database's text can't hold."""
    return _UNSTORABLE.sub("\ufffd", text)


def folded(text: str) -> str:
    """Return one spelling for all letter cases, widths, compositions and runs of spaces."""
    caseless = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", database_text(text)).casefold())
    dotted = caseless.replace("i\N{COMBINING DOT ABOVE}", "i").replace(
        "\N{LATIN SMALL LETTER DOTLESS I}", "i"
    )
    return " ".join(dotted.split())


def words_of(run: RunState) -> str:
    """Return one line for each value. A search has no line break, so it can't span two."""
    start, lines = run.start, [run.run_id]
    if start.inputs or start.labels:
        with hiding_values(secrets_in_state(run)):
            labels, inputs = redact_data(
                [start.labels, None if run.has_blocked_input else _short(start.inputs)]
            )
        values = sorted(dict.fromkeys(leaf_texts(inputs)), key=len)
        sizes = accumulate(map(len, values))
        lines += [f"{key}={value}"[:_ALL_INPUTS] for key, value in labels.items()]
        lines += [value for value, size in zip(values, sizes, strict=True) if size <= _ALL_INPUTS]
    return "\n".join(folded(part) for line in lines for part in line.split(REDACTED))


def _short(value: Any, depth: int = _DEPTH) -> Any:
    """Copy the data without what is long or deep, which would take time to redact."""
    if isinstance(value, dict):
        return {k: _short(v, depth - 1) for k, v in islice(value.items(), _MEMBERS)} if depth else None
    if isinstance(value, list):
        return [_short(item, depth - 1) for item in value[:_MEMBERS]] if depth else None
    return None if isinstance(value, str) and len(value) > SHORT else value
