"""Find a tool call that a model wrote as text, and tell it from one that an answer quotes.

Nothing that is found here is ever run. It only shows that the reply is no answer.
"""

import json
import re
from collections.abc import Collection, Iterator
from enum import Enum, auto
from itertools import islice
from typing import Any

from dalsegno.models import call_syntax
from dalsegno.models.markdown import CodeSpan, CodeSpans, is_json

_NEARBY = 2_000  # characters that are read on each side of a call
_MAX_CANDIDATES = 200  # for each pattern

_MARKUP_START = re.compile(
    r"""<[|｜]|<[\w:]*(?:tool|func|invoke)|(?:\[\s*+)?\{\s*+["']|\[TOOL|^Thought:""", re.I | re.M
)
_MARKUP_END = re.compile(r"(?s:.*)[}\])>]")
_CONTAINER_KEY = re.compile(r"""["'](\w++)["']\s*+:\s*+[\[{]""")
_PART_OF_A_CALL = re.compile(
    r"call|tool_use|function|^(?:tool|action|message|choices|content)$|arg|param|input"
)
_LAST_SENTENCE = re.compile(r"(?s:.*)(?:(?<!e\.g)[.!?。]\s|\n)")
_WORDS = re.compile(r"[^\W\d_]{2,}+[ ,]++[^\W\d_]|[\u3040-\ud7af]{4}")
_MID_SENTENCE = re.compile(r"\w \Z")
_SENTENCE_GOES_ON = re.compile(r"""["'”]?,? [a-z]++ """)
_IS_THE_SUBJECT = re.compile(r" (?:is|was|means|would|tells|asks|calls|shows|represents) ")
_CODE_OPENING = re.compile(r"`++\w*+\s*+")

# How the sentence before a call says that the model is making it, or that it is showing one.
_ANNOUNCES = re.compile(
    r"(?:\b(?:I['’]ll|I will|I['’]m going to|I am going to|I need to|I(?: would|['’]d) like to"
    r"|let me|let['’]s)\b"
    r"(?! (?:now )?(?:show|explain|illustrate|demonstrate|describe|give|quote|walk|write|know|look at an))"
    r"|^calling\b)",
    re.IGNORECASE,
)
_EXPLAINS = re.compile(
    r"\b(?:examples?|e\.g|for instance|syntax|format(?:s|ted)?|sample|template|ejemplo|exemple|beispiel"
    r"|esempio|exemplo|пример)\b|例|格式|예시"
    r"|\b(?:such as|like|looks?|form|shape|would|writes?|written|wrote|emit(?:s|ted)?|sends|sent|logs?|shows"
    r"|contains?|reads|means|expects|produces|outputs|was|used)(?: [\w-]++){0,4}\W*+\Z"
    r"|\b(?:is|['’]s) how\b",
    re.IGNORECASE,
)


class _Form(Enum):
    MARKUP = auto()
    JSON = auto()
    PYTHON = auto()


_PATTERNS = {_Form.MARKUP: call_syntax.MARKUP, _Form.JSON: call_syntax.JSON, _Form.PYTHON: call_syntax.PYTHON}


def has_text_call(
    text: str, tool_names: Collection[str], output_schema: dict[str, Any] | None = None
) -> bool:
    """Whether the text makes a call of one of these tools, and does not merely quote one.

    Args:
        output_schema: The schema of a typed answer, whose JSON may look like a call.
    """
    candidates = list(_candidates(text, tool_names))
    if not candidates:
        return False
    code, is_data = CodeSpans(text), is_json(text)
    for form, match in candidates:
        if is_data and form is not _Form.JSON:  # it stands inside a string
            continue
        start = _start_of_markup(text, match)
        if form is _Form.JSON and _is_other_data(text, start, match, output_schema):
            continue
        span = code.around(match.start("name") - 1)
        if form is _Form.PYTHON and span and _is_inside_a_program(text, span, match):
            continue
        if not _is_quoted(text, form, start, match, span):
            return True
    return False


def _candidates(text: str, tool_names: Collection[str]) -> Iterator[tuple[_Form, re.Match[str]]]:
    if named := {name for name in tool_names if name in text}:
        for form, patterns in _PATTERNS.items():
            for pattern in patterns:
                matches = (match for match in pattern.finditer(text) if match["name"] in named)
                yield from ((form, match) for match in islice(matches, _MAX_CANDIDATES))
    unfinished = call_syntax.CUT_SHORT.search(text, max(0, len(text) - 200)) if tool_names else None
    if not unfinished or _MID_SENTENCE.search(text, max(0, unfinished.start() - 2), unfinished.start()):
        return
    if any(name.startswith(unfinished["name"]) for name in tool_names):
        yield _Form.MARKUP, unfinished


def _start_of_markup(text: str, match: re.Match[str]) -> int:
    """Find where the tags or the JSON that lead up to the match begin, in its paragraph."""
    earliest = max(0, match.start() - _NEARBY)
    paragraph = max(earliest, text.rfind("\n\n", earliest, match.start()))
    found = _MARKUP_START.search(text, paragraph, match.end())
    return min(found.start(), match.start()) if found else match.start()


def _is_other_data(text: str, start: int, match: re.Match[str], schema: dict[str, Any] | None) -> bool:
    """Whether JSON that looks like a call is part of a larger value, or is the typed answer."""
    outer = _CONTAINER_KEY.search(text, start, match.start())
    if outer and not _PART_OF_A_CALL.search(outer[1]):
        return True
    if schema is None:
        return False
    try:
        value, _ = json.JSONDecoder(strict=False).raw_decode(text, start)
    except (ValueError, RecursionError):
        return False
    keys, fields = value[0] if isinstance(value, list) else value, set(_field_names(schema))
    is_open = not fields or bool(schema.get("additionalProperties"))
    return is_open or (isinstance(keys, dict) and keys.keys() <= fields)


def _field_names(schema: object) -> Iterator[str]:
    if isinstance(schema, dict):
        if isinstance(properties := schema.get("properties"), dict):
            yield from properties
        schema = list(schema.values())
    for part in schema if isinstance(schema, list) else ():
        yield from _field_names(part)


def _is_inside_a_program(text: str, code: CodeSpan, match: re.Match[str]) -> bool:
    has_earlier_lines = code.start < match.start() and not _CODE_OPENING.fullmatch(
        text, code.start, match.start()
    )
    return has_earlier_lines and not text.startswith("```tool_", code.start)


def _is_quoted(text: str, form: _Form, start: int, match: re.Match[str], code: CodeSpan | None) -> bool:
    """Judge a call by the prose around it."""
    is_code = code is not None and not text.startswith("```tool_", code.start)
    start, end = code or (start, _end_of_markup(text, match))
    before, after = text[max(0, start - _NEARBY) : start], text[end : end + _NEARBY]
    lead_in = _last_sentence(before)
    same_line = before.rpartition("\n")[2].strip()
    has_prose_after = bool(_WORDS.search(after))

    goes_on = _SENTENCE_GOES_ON if same_line or is_code else _IS_THE_SUBJECT
    if goes_on.match(after) or same_line.startswith(">"):
        return True
    if not lead_in:
        return has_prose_after and (form is _Form.PYTHON or (is_code and bool(_EXPLAINS.search(after))))
    if _ANNOUNCES.search(lead_in):
        return False
    is_introduced = is_code or not lead_in.endswith((".", "!", "?", "。"))
    if is_introduced and _EXPLAINS.search(lead_in):
        return True
    if is_code:
        is_inline = bool(same_line) and not text.startswith("```", start)
        return has_prose_after or is_inline or form is _Form.PYTHON
    if form is _Form.PYTHON:
        return has_prose_after or is_introduced
    is_mid_sentence = same_line[-1:].isalpha() or same_line.endswith(('"', "'", "“", "("))
    return is_mid_sentence and (has_prose_after or after.lstrip("\"'”)").startswith("."))


def _end_of_markup(text: str, match: re.Match[str]) -> int:
    """Find the last closing bracket of the match's paragraph. A call that has none is cut short."""
    limit = match.end() + _NEARBY
    paragraph = text.find("\n\n", match.end(), limit)
    closed = _MARKUP_END.match(text, match.end() - 1, limit if paragraph < 0 else paragraph)
    return closed.end() if closed else len(text)


def _last_sentence(text: str) -> str:
    text = text.rstrip()
    earlier = _LAST_SENTENCE.match(text)
    return text[earlier.end() if earlier else 0 :].strip()
