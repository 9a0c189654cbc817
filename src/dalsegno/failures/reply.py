"""Parse an error reply of any provider into the few fields that the rules read.

Only the server's own message fields are read. Whatever it echoes (a prompt, a rejected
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

from dalsegno.failures.encoded_files import without_base64
from dalsegno.failures.redaction import redact

# Field names, in lower case and without underscores.
_MESSAGES = {"message", "msg", "errormessage", "errordescription", "error", "errors", "detail", "title"}
_MESSAGES |= {"statusmsg", "statusmessage", "errormsg"}
_MESSAGES |= {"raw", "originalmessage"}  # what a gateway heard from the provider behind it
_CODES = {"code", "type", "status", "statuscode", "reason", "errorcode", "errortype", "quotaid"}
_ENVELOPES = {"error", "errors", "detail", "details", "innererror", "metadata", "violations", "raw"}
_ENVELOPES |= {"baseresp", "headers"}  # MiniMax; the provider's headers, as OpenRouter passes them on
_DELAYS = {"retrydelay", "retryafter", "retryafterseconds", "retryat", "quotaresetdelay", "xratelimitreset"}
_DELAYS |= {"resetat", "resetsat", "resettime", "resetsinseconds", "quotaresettimestamp"}

_MAX_DEPTH = 8
_MAX_FIELDS = 200
_MAX_TEXT = 8_000

_QUOTED = r""""(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.|(?<=\w)'(?=\w))*+'"""
_EMBEDDED_FIELD = re.compile(rf"""["'](\w{{1,20}})["']\s?:\s?({_QUOTED}|\d+)""")
_QUOTATION = re.compile(rf"(?P<blame>(?:error|exception)[:( -]{{1,3}}b?)?(?<![^\Wb])(?:{_QUOTED})", re.I)
_ECHO_FOLLOWS = re.compile(
    r"""["'](?:input|prompt|messages|content|failed_generation|flagged_input)["']:\s?["'\[{]|input_value="""
    r"|(?:^|(?<=[.\n(;,]))\s?(?:(?:your|the|original) )?(?:prompt|input|query|text)(?: was)?\s?[:=]"
    r"|\b(?:received(?: messages)?|request body|you sent|offending \w+|but got)\s?[:=]",
    re.I,
)
_RELAYED_STATUS = re.compile(
    r"(?:\b(?:upstream|provider|backend|origin)\b[^\n.]{0,40}?"
    r"(?:returned|responded with|status|code|http|error)|\b(?:error code|api error))[:( ]{1,3}([45]\d\d)\b"
)
_LINK = re.compile(r"https?://[^\s#]{1,200}#([\w-]{1,40})")
_MARKUP = re.compile(r"\s*<(?:!doctype|\?xml|html|head|body|title|h1|center|error)", re.I)


@dataclass(frozen=True)
class ErrorReply:
    """What a server said about a fault.

    Attributes:
        status: The HTTP status, or the one that counts in its place: that of an error inside a 200, or
            the provider's, if a gateway's own status blames the wrong side.
        headers: Named in lower case.
        codes: Every machine-readable label, in snake case and without `_error` or `_exception`. A
            number comes with its field, as `errorcode=17`, and the anchor of a link as `link=anchor`.
        message: The server's own words, for people.
        text: Those words for rules: in lower case, without quotations and links.
        delay: A wait or a time of reset named in a field of the body, as written.
        should_retry: What `x-should-retry` says. As in the SDKs, it counts only on an error status.
    """

    status: int
    headers: Mapping[str, str]
    codes: frozenset[str]
    message: str
    text: str
    delay: str | None
    should_retry: bool | None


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


def read_error_reply(status: int, headers: Any, body: object) -> ErrorReply:
    """Extract the fields from a body that `parse_body` has returned."""
    lowered = _lower_case(headers)
    fields = list(islice(_fields("error", body, 0), _MAX_FIELDS))
    labels = [value for name, value in fields if name in _CODES]
    labels.append(lowered.get("x-amzn-errortype", "").partition(":")[0])
    messages = list(dict.fromkeys(value for name, value in fields if name in _MESSAGES))
    labels += [message for message in messages if re.fullmatch(r"\w+", message)]
    codes = {_snake_case(label) for label in labels if 0 < len(label) <= 120}
    numbers = [(name, value) for name, value in fields if name in _CODES and value.isdigit()]
    codes |= {f"{'code' if name == 'type' else name}={number}" for name, number in numbers}
    codes |= {f"link={_snake_case(link)}" for message in messages for link in _LINK.findall(message)}
    text = "\n".join(_own_words(message) for message in messages[:8])
    advice = lowered.get("x-should-retry", "").lower() if status >= 300 else ""
    return ErrorReply(
        status=_deciding_status(status, labels, text),
        headers=lowered,
        codes=frozenset(codes),
        message=_readable(messages),
        text=text,
        delay=next((value for name, value in fields if name in _DELAYS), None),
        should_retry={"true": True, "false": False}.get(advice),
    )


def _deciding_status(status: int, labels: list[str], text: str) -> int:
    named = [int(label) for label in labels if re.fullmatch(r"[45][0-9][0-9]", label)]
    if status < 300:
        status = named[0] if named else status
    # Some services put `"code": 500` on every error, so it counts only if the text blames an upstream.
    relayed = [int(found) for found in _RELAYED_STATUS.findall(text)]
    if re.search(r"upstream|provider|litellm", text):
        relayed += named
    if status in (400, 404, 422, 424):
        return next((each for each in relayed if each in (408, 429) or each >= 500), status)
    if status in (500, 502):
        return next((each for each in relayed if each in (400, 401, 402, 413, 422)), status)
    return status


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
    text = redact(without_base64(text))[:_MAX_TEXT]  # in this order: half a secret would not be recognised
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
    """Join the first few messages on one line. A message that quotes another is replaced by it."""
    innermost = [m for m in messages if not (_EMBEDDED_FIELD.search(m) and m is not messages[-1])]
    return "; ".join(" ".join(message.split()) for message in innermost[:3])


def _plain(name: object) -> str:
    return str(name).lower().replace("_", "").replace("-", "")


def _snake_case(label: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+", label.rpartition("#")[2])
    return "_".join(words).lower().removesuffix("_exception").removesuffix("_error")
