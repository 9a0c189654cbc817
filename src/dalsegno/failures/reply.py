"""Reads an error reply of any provider's shape into the few facts that rules look at.

Only the fields in which a server speaks for itself are read. Whatever it echoes (a prompt, a rejected
value, a failed generation) is left out, so that a user's words cannot decide the kind.
"""

from __future__ import annotations

import html
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from dalsegno.failures.redaction import redact

# Field names, in lower case and without underscores.
_MESSAGES = {"message", "msg", "errormessage", "errordescription", "error", "errors", "detail", "title"}
_MESSAGES |= {"raw", "originalmessage"}  # what a gateway heard from the provider behind it
_CODES = {"code", "type", "status", "statuscode", "reason", "errorcode", "errortype", "quotaid"}
_ENVELOPES = {"error", "errors", "detail", "details", "innererror", "metadata", "violations", "raw"}
_DELAYS = {"retrydelay", "retryafter", "retryafterseconds"}

_MAX_DEPTH = 8
_MAX_FIELDS = 200
_MAX_TEXT = 8_000

_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.|(?<=\w)'(?=\w))*+'"""
_EMBEDDED_FIELD = re.compile(rf"""["'](\w{{1,20}})["']\s?:\s?({_QUOTED}|\d+)""")
_QUOTATION = re.compile(rf"(?P<blame>(?:error|exception)[:( -]{{1,3}}b?)?(?<![^\Wb])(?:{_QUOTED})", re.I)
_ECHO_FOLLOWS = re.compile(
    r"""["'](?:input|prompt|messages|content|failed_generation|flagged_input)["']:\s?["'\[{]|input_value="""
    r"|(?:^|(?<=[.\n(;,]))\s?(?:(?:your|the|original) )?(?:prompt|input|query|text)(?: was)?\s?[:=]"
    r"|\b(?:received(?: messages)?|request body|you sent|offending \w+)\s?[:=]",
    re.I,
)
_MARKUP = re.compile(r"\s*<(?:!doctype|\?xml|html|head|body|title|h1|center|error)", re.I)


@dataclass(frozen=True)
class Reply:
    """What a server said about a fault.

    Attributes:
        status: The HTTP status or, for an error inside a 200, the status that the body names.
        headers: Named in lower case.
        codes: Every machine-readable label, in snake case and without `_error` or `_exception`.
        message: The server's own words, for people.
        text: Those words for rules: in lower case, without quotations and links.
        delay: A wait named in a field of the body, as written.
    """

    status: int
    headers: Mapping[str, str]
    codes: frozenset[str]
    message: str
    text: str
    delay: str | None


def parse_body(body: object) -> object:
    """The JSON that a body holds (of an event stream, its last event), or else its text."""
    if isinstance(body, bytes | bytearray):
        body = body.decode(errors="replace")
    if not isinstance(body, str):
        return body
    text = body.lstrip("\ufeff").strip()
    if text.startswith(("data:", "event:")):
        events = [line[5:] for line in text.splitlines() if line.startswith("data:") and "{" in line]
        text = events[-1] if events else text
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def read_reply(status: int, headers: Any, body: object) -> Reply:
    """Gather the facts from a body that `parse_body` has seen."""
    lowered = _lower_case(headers)
    fields = list(islice(_fields("error", body, 0), _MAX_FIELDS))
    labels = [value for name, value in fields if name in _CODES]
    labels.append(lowered.get("x-amzn-errortype", "").partition(":")[0])
    messages = list(dict.fromkeys(value for name, value in fields if name in _MESSAGES))
    labels += [message for message in messages if re.fullmatch(r"\w+", message)]
    if status < 300:
        status = next((int(label) for label in labels if re.fullmatch(r"[45][0-9][0-9]", label)), status)
    return Reply(
        status=status,
        headers=lowered,
        codes=frozenset(_snake_case(label) for label in labels if 0 < len(label) <= 120),
        message=_readable(messages),
        text="\n".join(_own_words(message) for message in messages[:8]),
        delay=next((value for name, value in fields if name in _DELAYS), None),
    )


def _lower_case(headers: Any) -> dict[str, str]:
    with suppress(AttributeError, TypeError, ValueError):
        pairs = headers.items() if hasattr(headers, "items") else headers
        return {str(name).lower(): str(value).strip() for name, value in pairs}
    return {}


def _fields(name: str, value: object, depth: int) -> Iterator[tuple[str, str]]:
    """Each (name, text) that the server wrote, outermost first."""
    if depth > _MAX_DEPTH:
        return
    if isinstance(value, Mapping) and name in _ENVELOPES:
        if isinstance(value.get("loc"), list) and "msg" in value:  # one complaint of a FastAPI server
            yield from _fields_in_text(f"{'.'.join(map(str, value['loc']))}: {value['msg']}", depth)
            return
        for key, inner in value.items():
            yield from _fields(_plain(key), inner, depth + 1)
    elif isinstance(value, Mapping) and name == "message":  # Mistral puts its complaints here
        yield from _fields("error", value, depth + 1)
    elif isinstance(value, list | tuple):
        for inner in value[:20]:
            yield from _fields(name, inner, depth + 1)
    elif isinstance(value, str) and name in _MESSAGES:
        yield from _fields_in_text(value, depth)
    elif isinstance(value, str | int | float) and name in _CODES | _DELAYS:
        with suppress(ValueError):  # an integer too long to print
            yield name, str(value)


def _fields_in_text(text: str, depth: int) -> Iterator[tuple[str, str]]:
    """A message, and the upstream reply that a gateway may have pasted into it."""
    if text.lstrip().startswith(("{", "[")) and not isinstance(parsed := parse_body(text), str):
        yield from _fields("error", parsed, depth + 1)
        return
    text = redact(text)[:_MAX_TEXT]  # in this order: half a secret would not be recognised
    if _MARKUP.match(text):
        yield from _fields_in_markup(text)
    elif text.strip():
        yield "message", text.strip()
        for name, literal in _EMBEDDED_FIELD.findall(_before_echo(text)):
            value = literal.strip("\"'").replace("\\n", "\n").replace('\\"', '"').replace("\\'", "'")
            yield from _fields(_plain(name), value, depth + 2)


def _fields_in_markup(page: str) -> Iterator[tuple[str, str]]:
    """The headline of an HTML page, or the code and message of an XML error."""
    if code := re.search(r"<Code>(\w+)</Code>", page):
        yield "code", code[1]
    if headline := re.search(r"<(?:message|title|h1)\b[^<>]*>([^<]+)", page, re.I):
        yield "message", html.unescape(headline[1]).strip()


def _before_echo(message: str) -> str:
    return _ECHO_FOLLOWS.split(message, maxsplit=1)[0]


def _own_words(message: str) -> str:
    def unless_echoed(quotation: re.Match[str]) -> str:
        return quotation[0] if quotation["blame"] or " " not in quotation[0] else "''"

    words = _QUOTATION.sub(unless_echoed, _before_echo(message))
    return " ".join(re.sub(r"https?://\S+", "", words).lower().replace("’", "'").split())


def _readable(messages: list[str]) -> str:
    """The first few messages on one line, each wrapper giving way to the message pasted into it."""
    innermost = [m for m in messages if not (_EMBEDDED_FIELD.search(m) and m is not messages[-1])]
    return "; ".join(" ".join(message.split()) for message in innermost[:3])


def _plain(name: object) -> str:
    return str(name).lower().replace("_", "")


def _snake_case(label: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", label.rpartition("#")[2])
    return "_".join(words).lower().removesuffix("_exception").removesuffix("_error")
