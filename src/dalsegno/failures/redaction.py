"""Takes secrets out of failure text.

Each pattern starts at a literal, and then either consumes all that it scans or scans a bounded length,
so the time taken is linear in the text.
"""

from __future__ import annotations

import binascii
import re

from dalsegno.failures.secrets import known_secrets

REDACTED = "[redacted]"

_PRIVATE_KEY = r"(?s)-----BEGIN [A-Z ]{0,30}PRIVATE KEY[A-Z ]{0,10}-----.*?(?:-----END [A-Z ]{1,50}-----|\Z)"
_KEY_SHAPES = (
    r"sk-[\w-]{12,}",  # OpenAI, Anthropic, OpenRouter, DeepSeek, LiteLLM
    r"(?:gsk_|xai-|hf_|pplx-|r8_|fw_|csk-|npm_|whsec_)[A-Za-z0-9]{16,}",
    r"(?:tgp_v1_|nvapi-|tvly-|lsv2_|glpat-|github_pat_|gh[pousr]_|pypi-Ag|GOCSPX-|ya29\.)[\w-]{16,}",
    r"AIza[\w-]{20,}",  # Google
    r"(?:AKIA|ASIA)[A-Z0-9]{16}|(?:ABSK|bedrock-api-key-)[\w+/=]{20,}",  # AWS
    r"[sr]k_(?:live|test)_\w{8,}",  # Stripe
    r"(?:xox[a-z]|xapp)-[\w-]{10,}",  # Slack
    r"SG\.[\w-]{16,64}\.[\w-]{16,}",  # SendGrid
    r"(?<!-)eyJ[\w-]{8,}+\.[\w-]++\.[\w-]*",  # JSON Web Token
)
_KEY = rf"(?a)(?:(?<!\w)|(?<=\\[nt])|(?<=%[0-9A-F]{{2}}))(?:{'|'.join(_KEY_SHAPES)})"
_USER = r"""[^\s/?#"']"""
_RAW_LOGIN = r"""[^\s/:@"']{0,100}+:(?!\d{1,5}[/?#])[^\s@"']{1,200}+"""  # with a password left unescaped
_IN_URL = (
    rf"(?<=://)(?:{_USER}{{1,1000}}|{_RAW_LOGIN}(?:@{_USER}{{0,200}})?)(?=@)",
    r"(?<=hooks\.slack\.com/services/)[\w/]+|(?<=/api/webhooks/)\d+/[\w-]+|(?<=/bot)\d{5,15}:[\w-]{20,}",
)
_QUERY = r"""(?i)([?&;](?:key|sig|[\w-]{0,20}(?:signature|credential)|auth|code|appid|jwt|pass)=)[^\s&#"']+"""
_COOKIE = r"""(?i)(\bcookie: ?)(?=[\w.-]{1,100}=)[^\r\n"']+"""
_HEADER_TUPLE = r"""(?i)(\(b?["'](?:[\w-]{1,30}-(?:key|token)|authorization|cookie)["'], b?["'])[^"'\n]+"""
_SCHEME = r"(?i)\b(bearer|basic)( {1,5}|%20)([\w~+/-][\w.~+/-]*(?<!\.)=*)"

_NAME = (
    r"pass(?:word|wd|phrase)|pwd|secret|token|credentials?|authorization|cookie(?=\\?[\"'])"
    r"|(?:api|access|secret|private|account|subscription|signing|encryption|license|master|auth)[_-]?key"
)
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
    text = re.sub(_PRIVATE_KEY, REDACTED, text)
    text = _without_known_secrets(text)
    for pattern in (*_IN_URL, _KEY):
        text = re.sub(pattern, REDACTED, text)
    for pattern in (_QUERY, _COOKIE, _HEADER_TUPLE):
        text = re.sub(pattern, rf"\1{REDACTED}", text)
    text = re.sub(_SCHEME, _without_credential, text)
    return re.sub(_PAIR, _without_value, text)


def _without_known_secrets(text: str) -> str:
    for secret in sorted(known_secrets(), key=len, reverse=True):  # one may contain another
        if secret in text:
            text = REDACTED.join(part.replace(secret, REDACTED) for part in text.split(REDACTED))
    return text


def _without_credential(match: re.Match[str]) -> str:
    scheme, gap, value = match.groups()
    is_secret = _is_login(value) if scheme.lower() == "basic" else not _is_word(value.rstrip("="))
    return f"{scheme}{gap}{REDACTED}" if is_secret else match[0]


def _without_value(match: re.Match[str]) -> str:
    lead = match["name"] + match["link"]
    if match["quote"]:
        value, before, after = match["quoted"], lead + match["quote"], ""
    else:
        value = match["bare"].rstrip(".)]}")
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
        if len(value) < 6 or (stands_alone and _is_word(value)):
            return True
    return in_sentence and bool(pair["bare"] and re.fullmatch(_PROSE, value))


def _is_word(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z][a-z]{0,14}", text))


def _is_login(text: str) -> bool:
    """Whether this is `user:password` in Base64, as opposed to the word after "basic"."""
    try:
        return not _is_word(text) and b":" in binascii.a2b_base64(text + "==")
    except ValueError:
        return False
