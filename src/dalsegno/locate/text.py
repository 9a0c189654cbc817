"""Normalise words for comparison: without case, accents or punctuation."""

import re
import unicodedata
from dataclasses import dataclass

_WORD = re.compile(r"[^\W_]+(?:['’ʻʼ`][^\W_]+)*")
_HANGUL = re.compile("[가-힣]")
_INITIALS = re.compile(r"\b(?:[^\W\d]\.){2,}|\b[^\W\d]\.[^\W\d]\b")
_COMMA = re.compile(r"[,;:()\[\]|，、]|\s[-–—/]+\s|—")
_SENTENCE_END = re.compile(r"[?!？。]|\.\s")
_ABBREVIATIONS = {"blvd", "pkwy", "bldg", "calif", "mass", "penn", "avda", "dept"}

# Unicode decomposes é into e and an accent, but has no such rule for these letters.
_PLAIN_LETTERS = str.maketrans(
    {"ł": "l", "ø": "o", "đ": "d", "ð": "d", "ħ": "h", "ı": "i", "æ": "ae", "œ": "oe", "þ": "th"}
    | dict.fromkeys("'’‘ʻʼ`", "")
    | dict.fromkeys(map(chr, range(0x300, 0x370)), "")
)


def fold(text: str) -> str:
    if text.isascii():
        return text.lower().replace("'", "").replace("`", "")
    plain = unicodedata.normalize("NFKD", text).casefold().translate(_PLAIN_LETTERS)
    return unicodedata.normalize("NFC", plain)


def words(text: str) -> list[str]:
    return _WORD.findall(fold(_without_initials(text) if "." in text else text))


def phrase(text: str) -> str:
    """One spelling for all the ways to type a name: "St. Étienne" and "saint-etienne" are the same."""
    return join(words(text))


def join(parts: list[str]) -> str:
    return " ".join([_SPELLED_OUT.get(part, part) for part in parts])


_SPELLED_OUT = {"st": "saint", "ste": "sainte", "ft": "fort", "mt": "mount"}


def has_hangul(text: str) -> bool:
    return bool(_HANGUL.search(unicodedata.normalize("NFC", text)))


def has_digit(text: str) -> bool:
    return any(character.isdigit() for character in text)


@dataclass(frozen=True)
class Token:
    """A word of a question. Tokens with the same `clause` have no comma or full stop between them."""

    text: str
    word: str
    gap: str  # what stands between the previous token and this one
    clause: int
    sentence: int


def tokenize(text: str) -> list[Token]:
    text = _without_initials(unicodedata.normalize("NFC", text))
    tokens: list[Token] = []
    clause = sentence = end = 0
    for match in _WORD.finditer(text):
        gap, end = text[end : match.start()], match.end()
        if tokens and _ends_sentence(tokens[-1].word, gap):
            clause, sentence = clause + 1, sentence + 1
        elif _COMMA.search(gap):
            clause += 1
        tokens.append(Token(match[0], fold(match[0]), gap, clause, sentence))
    return tokens


def as_typed(tokens: list[Token]) -> str:
    return "".join((token.gap if index else "") + token.text for index, token in enumerate(tokens))


def _ends_sentence(word: str, gap: str) -> bool:
    is_abbreviation = len(word) <= 3 or word in _ABBREVIATIONS or word.endswith("str")
    return bool(_SENTENCE_END.search(gap)) and not (gap.startswith(".") and is_abbreviation)


def _without_initials(text: str) -> str:
    return _INITIALS.sub(lambda match: match[0].replace(".", ""), text)
