"""Decide what happens when a model asks for a side effect that it has already had."""

from enum import StrEnum


class RepeatKind(StrEnum):
    """Why a side effect is not made again."""

    DUPLICATE = "duplicate"  # the provider sent one call twice, which does not degrade the output
    REPEATED = "repeated"  # the model gets the recorded result
    HELD = "held"  # after "lock, unlock", a second "lock" may be meant, so a person decides


def classify_repeat(*, is_resent: bool, is_latest_effect: bool) -> RepeatKind:
    """Classify a call that equals an earlier side effect.

    Args:
        is_resent: Both calls came in one reply, under one id.
        is_latest_effect: No other side effect has followed the earlier call.
    """
    if is_resent:
        return RepeatKind.DUPLICATE
    return RepeatKind.REPEATED if is_latest_effect else RepeatKind.HELD
