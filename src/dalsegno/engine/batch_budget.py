"""Share one budget among the items of a batch, and start no item that it has no room for."""

import asyncio
import math

from dalsegno.engine.meters import Meter
from dalsegno.errors import BudgetExceededError
from dalsegno.outputs import Usage
from dalsegno.spec.budget import Budget


class BatchMeter(Meter):
    """Tracks the budget of a whole batch, and admits its items."""

    def __init__(self, budget: Budget, spent: Usage) -> None:
        super().__init__(budget, spent)
        self._starting: set[ItemMeter] = set()  # admitted, and yet to make a request
        self._one_started = asyncio.Event()

    async def admit(self) -> "ItemMeter":
        """Return the meter of one more item. Raises `BudgetExceededError` if the budget is spent."""
        most = self.budget.max_model_calls or math.inf
        while self._starting and self._spent.model_calls + len(self._starting) >= most:
            self._one_started.clear()
            await self._one_started.wait()
        self.check_room()
        if self.stopwatch.left <= 0:
            raise BudgetExceededError("the budget's deadline has passed")
        self._starting.add(item := ItemMeter(self))
        return item

    def is_starting(self, item: "ItemMeter") -> bool:
        return item in self._starting

    def stop_awaiting(self, item: "ItemMeter") -> None:
        """Note that the item has made its first request, or has ended."""
        self._starting.discard(item)
        self._one_started.set()


class ItemMeter(Meter):
    """One item's use of its batch's budget.

    Its first request counts as in flight from its admission. So what other items spend in the meantime
    does not leave it stored as an error that never did anything.
    """

    def __init__(self, batch: BatchMeter) -> None:
        super().__init__(batch.budget, Usage())
        self._batch, self.stopwatch = batch, batch.stopwatch

    def check_room(self) -> None:
        if self._batch.is_starting(self):
            self._batch.check_calls()
        else:
            self._batch.check_room()

    def count_call(self) -> None:
        self._batch.count_call()
        self._batch.stop_awaiting(self)

    def charge(self, usage: Usage) -> None:
        super().charge(usage)
        self._batch.charge(usage)
