"""Track the time and the usage that a run has spent against its budget."""

import math
from collections.abc import Sequence
from typing import Literal

from dalsegno.errors import BudgetExceededError
from dalsegno.journal.events import BatchLimits
from dalsegno.outputs import Usage
from dalsegno.runtime.clock import Duration, current_clock, seconds
from dalsegno.spec.budget import Budget

Use = Literal["task", "function", "person"]

ONE_CALL = Usage(model_calls=1)


class Stopwatch:
    """Counts down while a task is working, or while a workflow's function runs and no person is awaited."""

    def __init__(self, limit: Duration | None) -> None:
        self.limit = math.inf if limit is None else seconds(limit)
        self._clock = current_clock()
        self._used = self._since = 0.0
        self._users: dict[Use, int] = {"task": 0, "function": 0, "person": 0}

    @property
    def left(self) -> float:
        if self.limit == math.inf:
            return math.inf
        is_counting = self._users["task"] or (self._users["function"] and not self._users["person"])
        return self.limit - self._used - (self._clock.monotonic() - self._since if is_counting else 0)

    def refund(self, used: float) -> None:
        self._used -= used

    def add_users(self, use: Use, number: int) -> None:
        if self.limit != math.inf:
            self._used, self._since = self.limit - self.left, self._clock.monotonic()
            self._users[use] += number


class Running:
    """Has these stopwatches count a use for the length of a block."""

    def __init__(self, stopwatches: Sequence[Stopwatch], use: Use = "task") -> None:
        self._stopwatches, self._use = stopwatches, use

    def __enter__(self) -> None:
        for stopwatch in self._stopwatches:
            stopwatch.add_users(self._use, 1)

    def __exit__(self, *error: object) -> None:
        for stopwatch in self._stopwatches:
            stopwatch.add_users(self._use, -1)


class Meter:
    """Tracks one budget. A call counts from its start, so parallel branches can't exceed it together.

    Attributes:
        batch_limits: What a run records of this budget, so that it holds in every resume.
    """

    advice: str | None = None
    batch_limits: BatchLimits | None = None

    def __init__(self, budget: Budget, spent: Usage) -> None:
        self.budget = budget
        self.stopwatch = Stopwatch(budget.deadline)
        self._spent = spent

    async def refresh(self) -> None:
        """Take in what other processes have spent of this budget. A run's own has only its owner."""

    def check_room(self) -> None:
        self.check_enforceable()
        self.check_calls()
        self._check_limit("max_tokens", self.budget.max_tokens, self._spent.total_tokens)
        self._check_limit("max_cost", self.budget.max_cost, self._spent.cost)

    def check_calls(self) -> None:
        self._check_limit("max_model_calls", self.budget.max_model_calls, self._spent.model_calls)

    def check_enforceable(self) -> None:
        for name, limit, used in (
            ("max_tokens", self.budget.max_tokens, self._spent.total_tokens),
            ("max_cost", self.budget.max_cost, self._spent.cost),
        ):
            if limit is not None and used is None:
                raise BudgetExceededError(
                    f"the budget's {name} can't be enforced: a reply did not report its usage",
                    "Limit max_model_calls in its place",
                )

    def count_call(self) -> None:
        self._spent += ONE_CALL

    def charge(self, usage: Usage) -> None:
        self._spent += Usage(0, usage.input_tokens, usage.output_tokens, usage.cost)

    def _check_limit(self, name: str, limit: float | None, used: float | None) -> None:
        if limit is not None and used is not None and round(used, 9) >= limit:  # in any order of summing
            problem = f"the budget is spent: {name} is {limit:.10g}, and {used:.10g} used"
            raise BudgetExceededError(problem, self.advice)
