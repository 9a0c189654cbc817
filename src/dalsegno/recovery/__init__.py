"""The ladder that retries outside calls, its policy, and the rules for a model's failed calls."""

from dalsegno.recovery.ladder import Outcome
from dalsegno.recovery.policy import Recovery

__all__ = ["Outcome", "Recovery"]
