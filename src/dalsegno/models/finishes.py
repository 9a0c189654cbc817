"""The providers' finish reasons. Gateways pass on each other's, so one table serves all."""

import re

from dalsegno.failures.non_answers import FLAWED_FINISHES
from dalsegno.models.base import FLAWS, Finish

NO_REASON = "no finish reason"

_CALLED = "tool_calls tool_call tool_use function_call"
_COMPLETE = f"stop end_turn stop_sequence eos eos_token complete completed {_CALLED}"
_END_OF_WORD = re.compile(r"[:\s]")
_BY_KIND = {kind: finish for finish, (kind, _) in FLAWS.items()}
_FINISHES = {
    **dict.fromkeys(_COMPLETE.split(), Finish.COMPLETE),
    **{word: _BY_KIND[kind] for word, kind in FLAWED_FINISHES.items() if kind in _BY_KIND},
}


def known_finish(reason: object) -> Finish | None:
    # Gemini adds its own word after a colon: "content_filter: RECITATION".
    return _FINISHES.get(_END_OF_WORD.split(reason.lower())[0]) if isinstance(reason, str) else None


def read_finish(reason: object, *, has_calls: bool) -> tuple[Finish, str]:
    """Return how a reply ended, and the detail to report. An unknown reason never counts as complete."""
    finish = known_finish(reason)
    if finish is None:
        return Finish.TRUNCATED, f"unknown finish reason {reason!r}" if reason else NO_REASON
    if finish is not Finish.COMPLETE:
        return finish, str(reason)
    if not has_calls and str(reason).lower() in _CALLED.split():
        return Finish.MALFORMED, f"{reason}, but no call"  # its text is a preamble, not an answer
    return finish, ""
