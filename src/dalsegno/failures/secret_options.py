"""Finds the secrets on a command line: a shell string, a printed argv list, or words joined by NUL."""

import re
from collections.abc import Iterator

from dalsegno.failures.secret_fragments import TextRange
from dalsegno.failures.secret_names import is_secret_field, is_secret_name

_QUOTE = r"""\\{0,3}["']"""  # it is escaped once for each repr or JSON string around it
_NEXT_WORD = rf"(?:{_QUOTE}, {{0,2}}b?(?P<quote>{_QUOTE})|(?P<nul>\0)|(?:[ \t]|\\\n){{1,40}}+)"
_WORD_START = r"""(?<![^\s\0"'(\[=])"""

_OPTION = re.compile(rf"{_WORD_START}(?P<name>--?[A-Za-z][\w.-]{{0,60}}+|[A-Z][A-Z0-9_]{{1,60}}+(?==))")
_GAP = re.compile(rf"=|{_NEXT_WORD}")
# What may stand just before an option, and open a word that the option's value is part of.
_OPENING = re.compile(
    rf"(?P<script>(?:Command |-l?c(?:{_QUOTE},)? ?|\d, ){_QUOTE}|-l?c\0)\Z"
    rf"|(?:[\[(]|, ?)b?(?P<quote>{_QUOTE})\Z|(?P<nul>\0)\Z|[^:=] (?P<shell>{_QUOTE})\Z"
)
_LOGIN_OPTION = re.compile(r"-[a-zA-Z]{0,4}[uU]|--(?:proxy-)?user")
_USER = re.compile(r"(?!\d+:\d+\b|git@)[\w.@\\$/-]{0,100}+[:%](?!//)")  # not a uid:gid or an address
_OTHER_SECRET_OPTIONS = re.compile(
    r"\w*(?:store|key)pass|pass(?:in|out)|requirepass|pwd?|oauth2-bearer|secret-string"
)

# A short option means a password only to some programs: `mkdir -p` and `ssh -p` take none.
_PROGRAMS = {
    r"mysql\w*|mariadb[\w-]*|7z[az]?|unrar|rar": r"""-p(?=[^\s\0"']|["'][^\s,\])])""",
    r"sshpass|mongo(?:sh|dump|restore|export|import)?|login|cqlsh|cypher-shell": "-p",
    r"sqlcmd|bcp|zip|unzip|ipmitool|mosquitto_[ps]ub": "-P",
    r"redis-cli|valkey-cli": "-a",
    r"ldap(?:search|add|modify|delete|whoami)": "-w",
    r"curl": r"(?P<login>-u)",
    r"https?|xh": r"(?P<login>-a)",
    r"config(?:ure)?": r"(?:aws_secret_access_key|aws_session_token|[\w./:]{0,60}(?:_authToken|password))\b",
}
_PROGRAM = re.compile(rf"""\b(?:{"|".join(f"({names})" for names in _PROGRAMS)})(?=[ \0]|{_QUOTE},)""")
_PASSWORD_OPTIONS = [
    re.compile(rf"(?:(?!&&|\|\||; )[^\n]){{0,400}}?{_WORD_START}(?P<name>{option})")
    for option in _PROGRAMS.values()
]

# A quote that a space, a comma or a bracket follows closes the text around the command.
_MARKS = [rf"\\{{{escapes}}}{quote}" for escapes in (0, 1, 2, 3) for quote in "'\""]
_IN_QUOTES = "|".join(rf"{mark}(?:(?!{mark})[^\n\0])*+(?:{mark})?" for mark in _MARKS)
_SHELL_WORD = rf"(?:(?!{_QUOTE})(?:\\ |[^\s\0])|(?!{_QUOTE}(?:[\s,\])}}]|$))(?:{_IN_QUOTES}))*+"
_QUOTED = re.compile(rf"({_QUOTE})(.*)\1")
_LONG_OPTION = re.compile(r"--[a-z-]{1,60}")
# What follows an option in a usage line, or in a sentence about it.
_NO_VALUE = re.compile(
    r"-[a-zA-Z]|--[a-z-]{1,60}(?:=.{0,200})?|[|&<>]{1,2}|\$\{?[A-Z_]{1,60}\}?"
    r"|(?:<[\w-]{1,40}>|[A-Z_]{0,40}(?:PASSWORD|TOKEN|KEY|SECRET)|is|was|and|or|to|for|with|in|on|if|not|must"
    r"|can|cannot|requires|required|needs|option|flag|argument|instead|true|false|none)[\].,:]?"
)


def secret_options(text: str) -> Iterator[TextRange]:
    """Where the values of `--password X`, `-u user:X`, `DB_PASS=X`, `mysql -pX` and their kin stand."""
    if "-" in text or "=" in text:
        yield from _named_options(text)
    if "-" in text or "config" in text:
        yield from _short_options(text)


def _named_options(text: str) -> Iterator[TextRange]:
    position = 0
    while option := _OPTION.search(text, position):
        name, position = option["name"].lstrip("-"), option.end()
        is_login = _LOGIN_OPTION.fullmatch(option["name"])
        is_password = _OTHER_SECRET_OPTIONS.fullmatch(name)
        if (is_login or is_password or is_secret_name(name)) and _GAP.match(text, position):
            start, position = _value(text, option)
            if is_login:
                yield from _password_of_login(text, start, position)
            elif start < position and (is_password or is_secret_field(name, text[start:position])):
                yield start, position


def _short_options(text: str) -> Iterator[TextRange]:
    position = 0
    while program := _PROGRAM.search(text, position):
        position = program.end()
        if option := _PASSWORD_OPTIONS[(program.lastindex or 0) - 1].match(text, position):
            start, position = _value(text, option)
            if "login" in option.groupdict():
                yield from _password_of_login(text, start, position)
            elif start < position:
                yield start, position


def _password_of_login(text: str, start: int, end: int) -> Iterator[TextRange]:
    if user := _USER.match(text, start, end):
        # Without a password, as in `-u KEY:`, the user's name is the secret.
        yield (user.end(), end) if user.end() < end else (start, end)


def _value(text: str, option: re.Match[str]) -> TextRange:
    """The span of the option's value, inside any quotes. It is empty if no value follows."""
    gap = _GAP.match(text, option.end())
    start, name = gap.end() if gap else option.end(), option.start("name")
    is_attached = not gap or gap[0] == "="
    opening = _OPENING.search(text, max(0, name - 12), name) if is_attached else gap
    match opening and opening.lastgroup, opening:
        case "nul", _:
            end = _end_of(r"[^\0]*", text, start)
        case "quote", re.Match() as item:
            end = _end_of(rf"(?:(?!{re.escape(item['quote'])})(?:\\.|[^\n]))*+", text, start)
        case "shell", re.Match() as word:
            end = _end_of_quoted_word(word["shell"], text, start)
        case _:
            return _shell_value(text, start)
    return start, start if _LONG_OPTION.fullmatch(text, start, end) else end


def _shell_value(text: str, start: int) -> TextRange:
    end = _end_of(_SHELL_WORD, text, start)
    if quoted := _QUOTED.fullmatch(text, start, end):
        return quoted.span(2)
    return start, start if _NO_VALUE.fullmatch(text, start, end) else end


def _end_of_quoted_word(quote: str, text: str, start: int) -> int:
    """A shell joins what follows the closing quote to the word, as in `'it'"'"'s'`."""
    mark = re.escape(quote)
    end = _end_of(rf"(?:(?!{mark})[^\n\0])*+(?:{mark}(?![\s,\])]|{mark}|'|$){_SHELL_WORD})?", text, start)
    return end - len(quote) if text.endswith(quote, start, end) else end


def _end_of(pattern: str, text: str, start: int) -> int:
    match = re.compile(pattern).match(text, start)
    return match.end() if match else start
