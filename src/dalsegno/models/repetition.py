"""Detect a reply that repeats itself to the end, as a model does when its sampling is stuck.

Only the end of the text is read, so the time taken does not depend on its length.
"""

import re

_WINDOW = 100_000  # characters
_PROBE = 400
_MIN_LENGTH = 800
_MIN_REPEATS = 10  # a refrain comes fewer times than this
_LONG_UNIT, _MIN_LONG_REPEATS = 500, 6
_MAX_EQUAL_ITEMS = 250

_RULE = re.compile(r"[-=_*~#+|:\s\u2014\u2500-\u259f]+")
_TABLE_ROW = re.compile(r"[|\t]|\S[,;]\S|^[-\d\s.,;]++$|^\s*+[\[{<].*[\]}>],?$")
_LIST_ITEM = re.compile(r"\s*(?:[-*+•]|\d+[.)]) .*")


def repeats_to_the_end(text: str) -> bool:
    tail = text.rstrip()[-_WINDOW:]
    return _is_loop(tail) or (tail.endswith((".", "!", "?", "…")) and _is_loop(tail[:-1]))


def _is_loop(text: str) -> bool:
    if len(text) < _MIN_LENGTH or (previous := text.rfind(text[-_PROBE:], 0, -1)) < 0:
        return False
    period = len(text) - _PROBE - previous
    repeats = _MIN_LONG_REPEATS if period >= _LONG_UNIT else _MIN_REPEATS
    if not _ends_with_period(text, period, max(_MIN_LENGTH, period * repeats)):
        return False
    if _RULE.fullmatch(text[-period:]):
        return False
    *whole_lines, last = [line for line in text[-3 * period :].splitlines()[1:] if line.strip()] or [""]
    if last not in whole_lines:  # it is all one line, or it breaks off in the middle of one
        return True
    if all(map(_TABLE_ROW.search, whole_lines)):
        return False
    is_list = all(map(_LIST_ITEM.fullmatch, whole_lines))
    return not is_list or _ends_with_period(text, period, period * _MAX_EQUAL_ITEMS)


def _ends_with_period(text: str, period: int, length: int) -> bool:
    run = text[-length:]
    return len(run) == length and run[period:] == run[:-period]
