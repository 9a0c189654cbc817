"""Share one budget among the items of a batch, and start no item that it has no room for."""

import asyncio
import math
from dataclasses import astuple

from dalsegno.engine.meters import Meter
from dalsegno.errors import BudgetExceededError
from dalsegno.journal import index
from dalsegno.journal.catalog import Catalog
from dalsegno.journal.events import BatchLimits
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Query, Store
from dalsegno.outputs import Usage
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import in_thread
from dalsegno.spec.budget import Budget

RAISE_THE_BUDGET = "Raise the batch's budget, then map the items again."

# A named batch's total is read again after this time, or after spending this share of what was left.
_REREAD_AFTER = 1.0  # seconds
_REREAD_SHARE = 1 / 16


class BatchMeter(Meter):
    """Tracks the budget of a whole batch, and admits its items."""

    def __init__(self, budget: Budget) -> None:
        super().__init__(budget, Usage())
        self._starting: set[ItemMeter] = set()  # admitted, and yet to make a request
        self._one_started = asyncio.Event()

    async def admit(self) -> "ItemMeter":
        """Return the meter of one more item. Raises `BudgetExceededError` if the budget is spent."""
        await self.refresh()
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


class NamedBatchMeter(BatchMeter):
    """Counts all that a named batch's stored runs have spent, whichever process ran them."""

    advice = "Map the batch with a higher budget"

    def __init__(self, budget: Budget, store: Store, pipeline: str, batch: str) -> None:
        super().__init__(budget)
        self.batch_limits = BatchLimits(budget.max_tokens, budget.max_model_calls, budget.max_cost)
        self._store, self._query = store, Query(tags=index.tags(labels={"batch": batch}, pipeline=pipeline))
        self._reading, self._clock = asyncio.Lock(), current_clock()
        self._read_at, self._spent_then = -math.inf, Usage()

    @classmethod
    def of_run(cls, store: Store, run: RunState) -> "NamedBatchMeter | None":
        """Return a meter for the batch's budget that the run last ran under, if there was one."""
        if run.batch_limits is None:
            return None
        return cls(Budget(**vars(run.batch_limits)), store, run.start.pipeline, run.start.labels["batch"])

    async def refresh(self) -> None:
        async with self._reading:
            if self._is_outdated():
                stored = (await in_thread(Catalog(self._store).stats, self._query, None)).usage
                self._spent = self._spent_then = _larger(self._spent, stored)  # ours may not be stored yet
                self._read_at = self._clock.monotonic()

    def _is_outdated(self) -> bool:
        """Summing a large batch takes too long to do before every request, until little is left."""
        budget, then, now = self.budget, self._spent_then, self._spent
        amounts = (
            (budget.max_model_calls, then.model_calls, now.model_calls),
            (budget.max_tokens, then.total_tokens or 0, now.total_tokens or 0),
            (budget.max_cost, then.cost or 0, now.cost or 0),
        )
        return self._clock.monotonic() - self._read_at >= _REREAD_AFTER or any(
            limit is not None and used - was > max(limit - was, 0) * _REREAD_SHARE
            for limit, was, used in amounts
        )


def _larger(a: Usage, b: Usage) -> Usage:
    pairs = zip(astuple(a), astuple(b), strict=True)
    return Usage(*(None if None in pair else max(pair) for pair in pairs))  # type: ignore[arg-type]


class ItemMeter(Meter):
    """One item's use of its batch's budget.

    Its first request counts as in flight from its admission. So what other items spend in the meantime
    does not leave it stored as an error that never did anything.
    """

    def __init__(self, batch: BatchMeter) -> None:
        super().__init__(batch.budget, Usage())
        self._batch, self.stopwatch, self.batch_limits = batch, batch.stopwatch, batch.batch_limits

    async def refresh(self) -> None:
        await self._batch.refresh()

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
