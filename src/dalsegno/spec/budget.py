"""Limits on what a run may spend."""

from dataclasses import dataclass

from dalsegno.runtime.clock import Duration
from dalsegno.validation import Validator


@dataclass(frozen=True, kw_only=True)
class Budget:
    """Limits a run across all its resumes, or a batch: a named one across all its `map` calls.

    It is checked before each request, so the requests in flight can take tokens and cost past the limit.

    Attributes:
        max_model_calls: Failed attempts count too.
        max_cost: In US dollars. Refused where a model's price is unknown.
        deadline: Working time since the last start or resume. Waits for a person don't count.
    """

    max_tokens: int | None = None
    max_model_calls: int | None = None
    max_cost: float | None = None
    deadline: Duration | None = None

    def __post_init__(self) -> None:
        with Validator("Budget") as problems:
            problems.count("max_tokens", self.max_tokens, optional=True)
            problems.count("max_model_calls", self.max_model_calls, optional=True)
            problems.amount("max_cost", self.max_cost, optional=True)
            problems.duration("deadline", self.deadline, optional=True)
