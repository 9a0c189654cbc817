"""The one ladder that every outside call climbs: detect, classify, retry, fall back, give up."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, Protocol, TypeVar

from dalsegno.failures import Category, Failure, Kind, is_control_signal, is_refusal
from dalsegno.recovery.breaker import CircuitBreaker
from dalsegno.recovery.pace import Share
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import Aborted, Overdue

T = TypeVar("T")


class RetryPolicy(Protocol):
    """What the ladder asks of a policy. `Recovery` implements it."""

    @property
    def fall_back(self) -> bool: ...

    @property
    def breaker(self) -> bool: ...

    def classify(self, error: BaseException) -> Failure: ...

    def wait_left(self, waited: float) -> float: ...

    def delay(self, failure: Failure, attempt: int, waited: float) -> float | None: ...


class Move(StrEnum):
    """What the ladder does about a failure."""

    RETRY = "retry"
    FALL_BACK = "fall_back"
    SKIP = "skip"  # no request was made: another run has just seen this failure
    GIVE_UP = "give_up"

    def step(self, failure: Failure) -> str:
        """This move as an entry of a `recovery_path`."""
        return f"{self}:{failure.kind}"


@dataclass(frozen=True)
class Outcome(Generic[T]):
    """What `Recovery.call` returns: the value, and the failures before it. A fallback's is `degraded`."""

    value: T
    degraded: bool
    failures: list[Failure]
    recovery_path: list[str]


@dataclass(frozen=True)
class Diagnosis:
    failure: Failure
    may_retry: bool = True
    may_fall_back: bool = True
    is_refusal: bool = False


def diagnose_tool(
    error: Exception, failure: Failure, *, idempotent: bool, refusals: Sequence[type[BaseException]] = ()
) -> Diagnosis:
    """After a tool with a side effect has failed, the ladder goes on only if the tool refused the call."""
    refused = not isinstance(error, Overdue | Aborted) and is_refusal(error, failure, refusals)
    if not idempotent and not refused:
        message = f"[{failure.kind}] {failure.message}"
        return Diagnosis(failure.replace(kind=Kind.OUTCOME_UNKNOWN, message=message))
    if refused and failure.kind is Kind.UNEXPECTED:  # a type that is declared is no bug
        failure = failure.replace(kind=Kind.BAD_REQUEST)
    return Diagnosis(
        failure,
        may_retry=failure.category is Category.TRANSIENT,
        may_fall_back=failure.category is not Category.INVALID_INPUT,
        is_refusal=refused,
    )


class Rung(ABC, Generic[T]):
    """One way to get the value: a model, a tool, a function."""

    name: str
    breaker: CircuitBreaker | None = None
    per_minute: float | None = None
    tokens_per_minute: float | None = None

    def estimated_tokens(self) -> int:
        """What the next attempt is expected to use."""
        return 0

    def used_tokens(self) -> int | None:
        """What the latest attempt used: 0 if no reply came, and `None` if the reply did not say."""
        return None

    async def prepare(self) -> None:
        """Runs before each attempt. What it raises ends the climb, unclassified."""

    @abstractmethod
    async def attempt(self) -> T:
        """Try once, within a timeout. What it raises is classified."""

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        """Narrow what may be done about a failure. The policy can only narrow it further."""
        return Diagnosis(failure)


class Ladder(Generic[T]):
    """Takes one call through its rungs. Subclasses get each failure in `report`."""

    def __init__(self, recovery: RetryPolicy) -> None:
        self.recovery = recovery
        self.failures: list[Failure] = []
        self._attempts: list[Failure] = []  # the failures, less the skips
        self._path: list[str] = []
        self._waited = 0.0
        self._clock = current_clock()

    def time_left(self) -> float:
        """Seconds until a deadline that no wait should run into."""
        return math.inf

    async def report(self, rung: Rung[T], failure: Failure, move: Move, wait: float) -> None:
        """Runs after each failure, before its move is made."""

    async def climb(self, rungs: Sequence[Rung[T]]) -> Outcome[T]:
        """Try each rung in turn.

        A rung whose breaker is open is tried last, not dropped: the breaker saves time, and never fails
        a call that could have worked.

        Raises:
            Failure: The last one, when nothing helped.
        """
        ahead = deque(rungs if self.recovery.fall_back else rungs[:1])
        passed_over: deque[Rung[T]] = deque()
        while ahead or passed_over:
            rung = (ahead or passed_over).popleft()
            if ahead and (open_reason := self._open_reason(rung)):
                await self._note(rung, open_reason, Move.SKIP)
                passed_over.append(rung)
                continue
            result = await self._try(rung, is_last=not ahead and not passed_over, has_fallback=bool(ahead))
            if isinstance(result, tuple):
                return Outcome(result[0], rung is not rungs[0], self.failures, self._path)
            if result is Move.GIVE_UP:
                break
        last = self.failures[-1].replace()
        for earlier in dict.fromkeys(map(str, self.failures[:-1])):
            last.add_note(f"Before that: {earlier}")
        raise last

    def account(self) -> str:
        """Describe the last failure of each model or tool that was tried, in order."""
        by_source: dict[str | None, list[Failure]] = {}
        for failure in self._attempts:
            by_source.setdefault(failure.source, []).append(failure)
        return "\nThen ".join(
            f"{each[-1]}" + (f" [{len(each)} attempts]" if len(each) > 1 else "")
            for each in by_source.values()
        )

    async def _try(self, rung: Rung[T], *, is_last: bool, has_fallback: bool) -> tuple[T] | Move:
        """Attempt one rung until it gives a value, or the move that leaves it."""
        breaker = rung.breaker if self.recovery.breaker else None
        is_probe = has_fallback and breaker is not None and breaker.is_broken
        attempt = overdue = 0
        while True:
            attempt += 1
            share = Share(rung.estimated_tokens()) if rung.tokens_per_minute else None
            try:
                await self._wait_for_turn(rung, breaker, share)
                try:
                    value = await rung.attempt()
                except Exception as error:
                    if is_control_signal(error):
                        raise
                    overdue += isinstance(error, Overdue)
                    diagnosis = rung.diagnose(error, self.recovery.classify(error).replace(source=rung.name))
                else:
                    if breaker:
                        breaker.succeeded()
                    return (value,)
            finally:
                if share and rung.breaker:
                    rung.breaker.tokens.settle(share, rung.used_tokens())

            failure = diagnosis.failure
            if breaker:
                breaker.failed(failure, self._clock.monotonic())
            may_retry = diagnosis.may_retry and overdue < 2 and not is_probe
            wait = self.recovery.delay(failure, attempt, self._waited) if may_retry else None
            if wait is None or wait >= self.time_left():
                gives_up = is_last or failure.category is Category.SEVERE or not diagnosis.may_fall_back
                return await self._note(rung, failure, Move.GIVE_UP if gives_up else Move.FALL_BACK)
            await self._note(rung, failure, Move.RETRY, wait)
            await self._sleep(wait)

    def _open_reason(self, rung: Rung[T]) -> Failure | None:
        if not rung.breaker or not self.recovery.breaker:
            return None
        failure = rung.breaker.open_reason(self._clock.monotonic(), self._wait_left())
        # Another run met that failure, and its text may quote that run's prompt.
        return failure and Failure(
            failure.kind, "Passed over: it failed this way just now.", source=rung.name
        )

    async def _wait_for_turn(
        self, rung: Rung[T], breaker: CircuitBreaker | None, share: Share | None
    ) -> None:
        """Wait until the rung may make one attempt. The user's own pace is no part of `max_wait`."""
        if breaker and 0 < (hold := breaker.hold(self._clock.monotonic())) <= self._wait_left():
            await self._sleep(hold)
        if share and rung.breaker and rung.tokens_per_minute:
            await rung.breaker.tokens.wait_for_room(share, rung.tokens_per_minute, self._clock)
        if rung.breaker and (queue := rung.breaker.reserve(self._clock.monotonic(), rung.per_minute)):
            await self._clock.sleep(queue)
        await rung.prepare()
        if share:
            share.mark_sent(self._clock)

    def _wait_left(self) -> float:
        return min(self.recovery.wait_left(self._waited), self.time_left())

    async def _sleep(self, seconds: float) -> None:
        self._waited += seconds
        await self._clock.sleep(seconds)

    async def _note(self, rung: Rung[T], failure: Failure, move: Move, wait: float = 0) -> Move:
        self.failures.append(failure)
        if move is not Move.SKIP:
            self._attempts.append(failure)
        self._path.append(move.step(failure))
        await self.report(rung, failure, move, wait)
        return move
