"""The providers' words for how a reply ended. Gateways pass each other's on, so one table serves all."""

import re

from dalsegno.models.base import Finish

_CALLED = "tool_calls tool_call tool_use function_call"
_WORDS = {
    Finish.COMPLETE: f"stop end_turn stop_sequence eos eos_token complete completed {_CALLED}",
    Finish.TRUNCATED: "length model_length max_tokens max_output_tokens model_context_window_exceeded "
    "pause_turn",
    Finish.FILTERED: "content_filter content_filtered refusal safety recitation blocklist prohibited_content "
    "spii image_safety language sensitive guardrail_intervened",
    Finish.MALFORMED: "schema_enforcement_failed malformed_function_call malformed_response "
    "unexpected_tool_call function_call_filter",
    Finish.OVERLOADED: "error network_error insufficient_system_resource abort",
}
_FINISHES = {word: finish for finish, words in _WORDS.items() for word in words.split()}


def known_finish(reason: object) -> Finish | None:
    # Gemini adds its own word after a colon: "content_filter: RECITATION".
    return _FINISHES.get(re.split(r"[:\s]", reason.lower())[0]) if isinstance(reason, str) else None


def read_finish(reason: object, *, has_calls: bool) -> tuple[Finish, str]:
    """How a reply ended, and the detail to report. Only a word known to mean so makes it complete."""
    finish = known_finish(reason)
    if finish is None:
        return Finish.TRUNCATED, f"unknown finish reason {reason!r}" if reason else "no finish reason"
    if finish is not Finish.COMPLETE:
        return finish, str(reason)
    if not has_calls and str(reason).lower() in _CALLED.split():
        return Finish.MALFORMED, f"{reason}, but no call"  # its text is a preamble, not an answer
    return finish, ""
