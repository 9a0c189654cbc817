"""Takes secrets out of text.

Each pattern starts at a literal, and then either consumes all that it scans or scans a bounded length,
so the time taken is linear in the text. A pattern is tried only on a text that holds one of its literals,
since looking for those is a hundred times faster.
"""

from __future__ import annotations

import binascii
import re
from collections.abc import Iterable
from functools import lru_cache

from dalsegno.failures.secret_fragments import MIN_FRAGMENT, Fragments, TextRange, merged
from dalsegno.failures.secret_names import is_secret_field, is_word, looks_random
from dalsegno.failures.secret_options import secret_options
from dalsegno.failures.secrets import is_registered, known_secrets

REDACTED = "[redacted]"
"""The text that replaces a secret."""
_AFTER_LEAD = rf"\1{REDACTED}"

_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----.*?(?:-----END [A-Z ]{1,50}-----|\Z)"
_CUT_PRIVATE_KEY = r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----(?:(?:\s|\\[nr]){0,8}[\w+/=]{16,})+"
_KEY_SHAPES = {  # the prefixes of a sort of key, and what follows them
    "sk-": r"[\w-]{12,}",  # OpenAI, Anthropic, OpenRouter, DeepSeek, LiteLLM
    "gsk_ xai- hf_ pplx- r8_ fw_ csk- npm_ whsec_": r"[A-Za-z0-9]{16,}",
    "tgp_v1_ nvapi- tvly- lsv2_ glpat- pypi-Ag GOCSPX- ya29.": r"[\w-]{16,}",
    "github_pat_ ghp_ gho_ ghu_ ghs_ ghr_": r"[\w-]{16,}",
    "AIza": r"[\w-]{20,}",  # Google
    "AKIA ASIA": r"[A-Z0-9]{16}",  # AWS
    "ABSK bedrock-api-key-": r"[\w+/=]{20,}",
    "sk_ rk_": r"(?:live|test)_\w{8,}",  # Stripe
    "xox": r"[a-z]-[\w-]{10,}",  # Slack
    "xapp-": r"[\w-]{10,}",
    "SG.": r"[\w-]{16,64}\.[\w-]{16,}",  # SendGrid
    "eyJ": r"(?<!-eyJ)[\w-]{8,}+\.[\w-]++\.[\w-]*",  # JSON Web Token
}
_KEY_PREFIXES = {prefix: rest for prefixes, rest in _KEY_SHAPES.items() for prefix in prefixes.split()}
# Most prefixes have one of these characters, and looking for a single character is quicker still.
_BY_MARK = {mark: [prefix for prefix in _KEY_PREFIXES if mark in prefix] for mark in "_-A"}
_UNMARKED = [prefix for prefix in _KEY_PREFIXES if _BY_MARK.keys().isdisjoint(prefix)]
_ANY_SHAPE = "|".join(re.escape(prefix) + rest for prefix, rest in _KEY_PREFIXES.items())
_KEY = (
    rf"(?a)(?:(?<!\w)|(?<=\\[nt])|(?<=%[0-9A-F]{{2}}))(?:{_ANY_SHAPE})"
    r"(?:\.\.\.[\w-]+)?"  # the end of a key that was shortened in the middle
)
_USER = r"""[^\s/?#"']"""
_RAW_LOGIN = r"""[^\s/:@"']{0,100}+:(?!\d{1,5}[/?#])[^\s@"']{1,200}+"""  # with a password left unescaped
_URL_LOGIN = rf"(?<=://)(?:{_USER}{{1,1000}}|{_RAW_LOGIN}(?:@{_USER}{{0,200}})?)(?=@)"
_URL_PASSWORD = r"""(://[^\s/:@"',]{0,100}+:)(?!\d{1,5}[/?#,])([^\s/"']{1,200})(?=@)"""
_DUMMY = r"(?i)(?:my|your)?_?(?:password|passwd|pass|pwd|secret)|[<{\[].*[>}\]]|\$\{.*\}|\$[a-z_]+|\*+|x+"
_URL_PATH = (
    r"(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)\d+/[\w-]+|(?<=/bot)\d{5,15}:[\w-]{20,}"
)
_QUERY = r"""(?i)([?&;](?:key|sig|[\w-]{0,20}(?:signature|credential)|auth|code|appid|jwt|pass)=)[^\s&#"']+"""
_COOKIE = r"""(?i)(\bcookie: ?)(?=[\w.-]{1,100}=)[^\r\n"']+"""
_HEADER_TUPLE = r"""(?i)(\(b?["'](?:[\w-]{1,30}-(?:key|token)|authorization|cookie)["'], b?["'])[^"'\n]+"""
# An HTTP client quotes the value that it refuses. Space at its ends is usually the fault, so that stays.
_REFUSED_HEADER = (
    r"""(?i)(header value:? b?(?P<mark>\\{0,3}["'])(?:\\{1,4}[nrt]| ){0,8}+)"""
    r"""(?:(?!(?:\\{1,4}[nrt]| ){0,8}(?P=mark))(?:\\.|[^\n]))++"""
)
# pydantic names a field on one line, and quotes its value on the next.
_REFUSED_FIELD = (
    r"(?m)^(?P<lead>(?P<name>[\w.-]{1,200})\n  .{1,400}?, input_value=)(?P<value>.{1,60}?)(?=, input_type=)"
)
_SCHEME = r"(?i)\b(bearer|basic)( {1,5}|%20)([\w~+/-][\w.~+/-]*(?<!\.)=*)"

_NAME = (
    r"pass(?:word|wd|phrase)|pwd|secret|token|credentials?|authorization|cookie(?=\\?[\"'])"
    r"|(?:api|access|secret|private|account|subscription|signing|encryption|license|master|auth)[_-]?key"
)
# A part of each name. None has an "i", which also matches letters that `casefold` does not turn into one.
_NAME_PARTS = ("pass", "pwd", "secret", "token", "credent", "author", "cook", "key")
_PAIR = (
    rf"""(?i)(?P<name>{_NAME})(?P<link>\\?["']?[ \t]{{0,3}}(?::|=>|=(?!=))[ \t]{{0,8}})"""
    r"""(?:(?P<quote>b?(?P<mark>\\?["']))(?P<quoted>(?:(?!(?P=mark))(?:\\.|[^\n]))*+)"""
    r"""|(?![\w-]{1,40}: |[{(<]|\[(?!redacted))(?P<scheme>(?:bearer|basic|token|digest|apikey) )?"""
    r"""(?P<bare>(?:[^\s&"',;]|[,;](?!\s|$|[\w ]{1,30}=))++))"""
)
# What follows `password:` in a sentence about one.
_PROSE = (
    r"(?i)an?|the|this|is|was|not?|must|should|can|cannot|too|field|input|value|please|set|use|check|expected"
    r"|required|missing|invalid|incorrect|expired|revoked|denied|failed|empty|unknown|str|string"
)


def redact(text: str) -> str:
    """The text with every secret that can be recognised replaced by `[redacted]`. Idempotent."""
    return current_redactor().text(text)


def current_redactor() -> Redactor:
    """A redactor for the secrets that are known here and now. Get it once for many texts."""
    return _redactor_for(known_secrets())


class Redactor:
    def __init__(self, secrets: Iterable[str]) -> None:
        self.stamp = object()  # marks what it has cleaned, and holds no secret
        self._secrets = sorted(secrets, key=len, reverse=True)  # one may contain another
        self._fragments = Fragments(self._secrets)

    def text(self, text: str) -> str:
        """Remove what is a secret by its value, its shape or its place."""
        if self._is_bare_word(text):
            return text
        if "-----" in text:
            text = re.sub(_PRIVATE_KEY, REDACTED, text)
        text = _without_values(text, self._secrets)
        if fragments := self._fragments.anywhere(text) + self._fragments.at_cuts(text):
            text = blanked(text, fragments)
        folded = text.casefold()
        for pattern, replacement, is_possible in (
            (_URL_LOGIN, REDACTED, "://" in text),
            (_URL_PATH, REDACTED, _holds(text, ("/services/", "/api/webhooks/", "/bot"))),
            (_KEY, REDACTED, _has_key_prefix(text)),
            (_QUERY, _AFTER_LEAD, "=" in text),
            (_COOKIE, _AFTER_LEAD, "cook" in folded),
            (_HEADER_TUPLE, _AFTER_LEAD, _holds(folded, ("',", '",'))),
            (_REFUSED_HEADER, _AFTER_LEAD, "header value" in folded),
            (_REFUSED_FIELD, _without_input, "input_value=" in text),
        ):
            if is_possible:
                text = re.sub(pattern, replacement, text)
        if options := [*secret_options(text)]:
            text = blanked(text, options)
        if _holds(folded, ("bearer", "bas")):
            text = re.sub(_SCHEME, _without_credential, text)
        return re.sub(_PAIR, _without_value, text) if _holds(folded, _NAME_PARTS) else text

    def output(self, text: str) -> str:
        """Remove only what is certainly a secret, since this text is somebody's result."""
        if self._is_bare_word(text):
            return text
        if "-----" in text:
            text = re.sub(_PRIVATE_KEY, _without_key_block, text)
        present = [secret for secret in self._secrets if secret in text]
        text = _without_values(text, [s for s in present if is_registered(s) or not _is_everyday(s)])
        text = blanked(text, [(a, b) for a, b in self._fragments.anywhere(text) if looks_random(text[a:b])])
        if "://" in text:
            text = re.sub(_URL_PASSWORD, _without_url_password, text)
            text = re.sub(_URL_PATH, _without_random, text)
        return re.sub(_KEY, _without_random, text) if _has_key_prefix(text) else text

    def _is_bare_word(self, text: str) -> bool:
        """Whether the text is too short for a key or a fragment, and too plain to give a secret a place."""
        return len(text) < MIN_FRAGMENT and text.isidentifier() and not _holds(text, self._secrets)


_redactor_for = lru_cache(maxsize=32)(Redactor)


def _holds(text: str, literals: Iterable[str]) -> bool:
    return any(map(text.__contains__, literals))


def _has_key_prefix(text: str) -> bool:
    for mark, prefixes in _BY_MARK.items():
        if mark in text and _holds(text, prefixes):
            return True
    return _holds(text, _UNMARKED)


def blanked(text: str, spans: Iterable[TextRange]) -> str:
    """The text with `[redacted]` in place of each span."""
    kept, position = [], 0
    for start, end in merged(spans):
        kept.append(text[position:start])
        position = end
    return REDACTED.join([*kept, text[position:]])


def _without_values(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        if secret in text:
            text = REDACTED.join(part.replace(secret, REDACTED) for part in text.split(REDACTED))
    return text


def _is_everyday(secret: str) -> bool:
    """Whether a result may hold this by chance, as it may `analytics` when that is a database's password."""
    return len(secret) <= 12 and (secret.isdigit() or is_word(secret.lower() if secret.isupper() else secret))


def _without_random(match: re.Match[str]) -> str:
    return REDACTED if looks_random(match[0]) else match[0]


def _without_key_block(match: re.Match[str]) -> str:
    """A text that only mentions the first line of a key keeps all that follows it."""
    if re.search(r"-----END [A-Z ]{1,50}-----\Z", match[0][-70:]):
        return _without_random(match)
    return re.sub(_CUT_PRIVATE_KEY, REDACTED, match[0])


def _without_url_password(match: re.Match[str]) -> str:
    return match[0] if re.fullmatch(_DUMMY, match[2]) else match[1] + REDACTED


def _without_input(match: re.Match[str]) -> str:
    is_secret = is_secret_field(match["name"], match["value"]) and not match["value"].startswith(
        ("{", "None")
    )
    return match["lead"] + REDACTED if is_secret else match[0]


def _without_credential(match: re.Match[str]) -> str:
    scheme, gap, value = match.groups()
    is_secret = _is_login(value) if scheme.lower() == "basic" else not is_word(value.rstrip("="))
    return f"{scheme}{gap}{REDACTED}" if is_secret else match[0]


def _without_value(match: re.Match[str]) -> str:
    lead = match["name"] + match["link"]
    if match["quote"]:
        value, before, after = match["quoted"], lead + match["quote"], ""
    else:
        value = match["bare"].rstrip(".)]}\\")
        if match["bare"].startswith(REDACTED) and len(value) < len(REDACTED):
            return match[0]
        before, after = lead + (match["scheme"] or ""), match["bare"][len(value) :]
    return match[0] if _is_harmless(value, match) else before + REDACTED + after


def _is_harmless(value: str, pair: re.Match[str]) -> bool:
    if not value or (pair["bare"] and value.lower() in ("none", "null", "true", "false")):
        return True
    in_sentence = pair["link"].strip() == ":" and not pair["scheme"]
    if in_sentence and pair["name"].lower() == "token":  # to parsers and models, a token is a piece of text
        stands_alone = pair.string[pair.start() - 1 : pair.start()] not in ("_", "-")
        if len(value) < 6 or (stands_alone and is_word(value)):
            return True
    return in_sentence and bool(pair["bare"] and re.fullmatch(_PROSE, value))


def _is_login(text: str) -> bool:
    """Whether this is `user:password` in Base64, as opposed to the word after "basic"."""
    try:
        return not is_word(text) and b":" in binascii.a2b_base64(text + "==")
    except ValueError:
        return False
