"""The ladder that outside calls climb, and the policy that steers it."""

from dalsegno.recovery.ladder import Outcome
from dalsegno.recovery.policy import Recovery

__all__ = ["Outcome", "Recovery"]
