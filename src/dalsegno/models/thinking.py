"""Separate the thinking that leads a reply's text from the answer.

A server with no reasoning parser for its model passes the thinking on as text.
"""

import re

from dalsegno.models.markdown import CodeSpans, is_json

_HARMONY = r"(?:<\|start\|>assistant)?<\|channel\|>"
_AFTER_ANALYSIS = rf"{_HARMONY}(?:final|commentary)|<\|start\|>assistant to="
_GRANITE = "Here is my thought process:"
_TAGS = "think thinking thought thoughts reasoning scratchpad seed:think mm:think"

# How a block of thinking opens and closes, where a chat template may have written the opening.
_MARKERS = {
    **{rf"<{tag}(?: [^<>]{{1,80}}+)?>": rf"</{tag}>" for tag in _TAGS.split()},
    r"\[THINK\]": r"\[/THINK\]",  # Mistral
    "◁think▷": "◁/think▷",  # Kimi
    r"<\|START_THINKING\|>": r"<\|END_THINKING\|>",  # Cohere
    r"<\|begin_of_thought\|>": r"<\|end_of_thought\|>",  # OpenThinker
    r"<\|inner_prefix\|>": r"<\|inner_suffix\|>",  # Apertus
    r"<\|channel>thought": r"<channel\|>",  # Gemma
    rf"{_HARMONY}analysis<\|message\|>": rf"(?:<\|end\|>\s*+)?(?={_AFTER_ANALYSIS})",
}
# The same, where the words close a block only if the reply opened it.
_PHRASES = {
    # Harmony, from a server that drops special tokens
    r"(?-i:(?:assistant)?analysis(?=[A-Z][a-z]*+[ ']))": r"assistantfinal|(?=assistantcommentary)",
    f"{_GRANITE}(?=(?s:.*)Here is my response:)": "Here is my response:",
}
_BLOCKS = [(re.compile(a, re.I), re.compile(b, re.I)) for a, b in (_MARKERS | _PHRASES).items()]
_ANY_OPENING = re.compile("|".join(_MARKERS), re.I)
_ANY_CLOSING = re.compile("|".join(_MARKERS.values()), re.I)
_CLOSING_HINTS = ("</", "[/", "◁/", "|>")

_AS_A_SUBJECT = re.compile(r" (?:is|and|or|tags?|blocks?|elements?|tokens?|marks|opens|starts|begins)\b")
_IN_A_SENTENCE = re.compile(r"(?:[\w,:] |[\s(\[][\"'“‘]|[(/]|\*\*)\Z")
_ANSWER_MARKERS = re.compile(
    rf"\A(?:{_HARMONY}final[^\n]{{0,40}}?<\|message\|>|<\|START_RESPONSE\|>|<\|begin_of_solution\|>)"
    r"(.*?)(?:<\|(?:return|end|END_RESPONSE|end_of_solution)\|>\s*+)?\Z",
    re.DOTALL,
)
_HARMONY_SO_FAR = re.compile(r"a[a-z]{0,16}+(?:[A-Z][a-z]*+)?")
_LONGEST_MARKER = 100  # characters
_MAX_BLOCKS = 10  # after this many, all the rest counts as thinking


def split_thinking(text: str) -> tuple[str, str]:
    """Return the leading thinking and the rest. A text that has none is returned as it is."""
    thoughts: list[str] = []
    while block := _opened_block(text) or _unopened_block(text):
        thought, text = block if len(thoughts) < _MAX_BLOCKS else (text, "")
        thoughts.append(thought.strip())
        text = text.lstrip()
    marked = _ANSWER_MARKERS.match(text)
    return "\n\n".join(filter(None, thoughts)), marked[1].strip() if marked else text


class ThinkingFilter:
    """Passes on the pieces of a streamed text, without the thinking that leads it."""

    def __init__(self) -> None:
        self._held: str | None = ""  # until the answer has begun
        self._next_look = 0

    def add(self, piece: str) -> str:
        if self._held is None:
            return piece
        self._held += piece
        if len(self._held) < self._next_look:
            return ""
        self._next_look = len(self._held) * 101 // 100  # or long thinking would take quadratic time
        answer = split_thinking(self._held)[1]
        if _may_begin_thinking(answer.lstrip().lstrip("\ufeff")):
            return ""
        self._held = None
        return answer


def _may_begin_thinking(text: str) -> bool:
    if text.startswith(("<", "[", "◁")):
        return len(text) < _LONGEST_MARKER
    if text.startswith(_GRANITE):  # it is thinking only if "Here is my response:" follows
        return True
    return _GRANITE.startswith(text) or bool(_HARMONY_SO_FAR.fullmatch(text[:_LONGEST_MARKER]))


def _opened_block(text: str) -> tuple[str, str] | None:
    start = len(text) - len(text.lstrip().lstrip("\ufeff"))
    for opening, closing in _BLOCKS:
        if (opened := opening.match(text, start)) and not _AS_A_SUBJECT.match(text, opened.end()):
            for closed in closing.finditer(text, opened.end()):
                if not _is_quoted(text, closed):
                    return text[opened.end() : closed.start()], text[closed.end() :]
            return text[opened.end() :], ""
    return None


def _unopened_block(text: str) -> tuple[str, str] | None:
    """Find thinking that has only its closing tag, because the chat template wrote the opening one."""
    if not any(hint in text for hint in _CLOSING_HINTS):
        return None
    closed = next(
        (each for each in _ANY_CLOSING.finditer(text) if each[0] and not _is_mentioned(text, each)), None
    )
    if closed is None:
        return None
    if (
        _ANY_OPENING.search(text, 0, closed.start())
        or CodeSpans(text).around(closed.start())
        or is_json(text)
    ):
        return None
    return text[: closed.start()], text[closed.end() :]


def _is_quoted(text: str, tag: re.Match[str]) -> bool:
    return text[tag.start() - 1 : tag.start()] + text[tag.end() : tag.end() + 1] in ("``", '""', "''")


def _is_mentioned(text: str, tag: re.Match[str]) -> bool:
    in_a_sentence = _IN_A_SENTENCE.search(text, max(0, tag.start() - 2), tag.start())
    return _is_quoted(text, tag) or bool(in_a_sentence and not text.startswith("\n\n", tag.end()))
