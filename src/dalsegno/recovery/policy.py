"""The recovery policy: every retry that dalsegno makes is decided here."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from dalsegno.failures import Classifier, Failure, Kind, classify
from dalsegno.recovery.ladder import Ladder, Outcome, Rung
from dalsegno.runtime.clock import Duration, current_clock, seconds
from dalsegno.runtime.threads import call_within, run_sync
from dalsegno.validation import Validator

DEFAULT_TIMEOUT = 300.0


@dataclass(frozen=True, kw_only=True)
class Recovery:
    """The policy for retries with backoff, fallbacks, self-correction and the circuit breaker.

    Attributes:
        attempts: Requests to one model or tool for one call, the first included.
        max_wait: The most that one call sleeps in all, across its fallbacks.
        backoff: The first wait. It doubles up to `max_backoff`, less up to half as jitter.
        corrections: How often in a row one kind of mistake goes back to the model.
        fall_back: Whether fallback models and tools are tried.
        clip: Whether the largest tool results are clipped when the context overflows.
        breaker: Whether calls use each endpoint's circuit breaker, which all runs share.
        classifiers: Functions from an exception to a `Failure` or `None`, tried before the built-in rules.
    """

    attempts: int = 6
    max_wait: Duration = 120
    backoff: Duration = 0.5
    max_backoff: Duration = 30
    corrections: int = 2
    fall_back: bool = True
    clip: bool = True
    breaker: bool = True
    classifiers: Sequence[Classifier] = ()

    def __post_init__(self) -> None:
        with Validator("Recovery") as problems:
            problems.count("attempts", self.attempts)
            problems.count("corrections", self.corrections, least=0)
            for name in ("max_wait", "backoff", "max_backoff"):
                problems.duration(name, getattr(self, name), zero=True)
            problems.functions("classifiers", self.classifiers)

    @classmethod
    def none(cls) -> Recovery:
        """Exactly one request per call, for programs that retry at the call site."""
        return cls(attempts=1, corrections=0, fall_back=False, clip=False, breaker=False)

    def classify(self, error: BaseException) -> Failure:
        """Classify an exception, trying this policy's `classifiers` first."""
        return classify(error, self.classifiers)

    def wait_left(self, waited: float = 0) -> float:
        """The seconds that a call may still sleep."""
        return seconds(self.max_wait) - waited

    def delay(self, failure: Failure, attempt: int, waited: float = 0) -> float | None:
        """Seconds to wait after attempt number `attempt` (from 1) failed, or `None` to stop retrying."""
        wait_left = self.wait_left(waited)
        hint = failure.retry_after or 0
        if not failure.retryable or attempt >= self.attempts or hint > wait_left:
            return None
        ceiling = min(math.ldexp(seconds(self.backoff), min(attempt - 1, 64)), seconds(self.max_backoff))
        delay = max(hint, ceiling * (1 - current_clock().random() / 2))
        return None if delay > 0 and wait_left <= 0 else min(delay, wait_left)

    def call(
        self,
        function: Callable[..., Any],
        *args: Any,
        fallbacks: Sequence[Callable[..., Any]] = (),
        validate: Callable[[Any], object] | None = None,
        timeout: Duration | None = DEFAULT_TIMEOUT,
    ) -> Outcome[Any]:
        """Call a sync or async function on the ladder. It must be harmless to repeat.

        Args:
            fallbacks: Functions to try next, with the same arguments.
            validate: Rejects a value by raising, or by returning `False` or a message.
            timeout: For each attempt.

        Raises:
            Failure: The last one, when nothing helped. Its notes list the earlier ones.
        """
        return run_sync(self.acall(function, *args, fallbacks=fallbacks, validate=validate, timeout=timeout))

    async def acall(
        self,
        function: Callable[..., Any],
        *args: Any,
        fallbacks: Sequence[Callable[..., Any]] = (),
        validate: Callable[[Any], object] | None = None,
        timeout: Duration | None = DEFAULT_TIMEOUT,
    ) -> Outcome[Any]:
        """The async version of `call`."""
        with Validator("Recovery.call") as problems:
            problems.function("the first argument", function)
            problems.functions("fallbacks", fallbacks)
            problems.duration("timeout", timeout, optional=True)
        limit = None if timeout is None else seconds(timeout)
        rungs = [_FunctionRung(each, args, validate, limit) for each in (function, *fallbacks)]
        return await Ladder(self).climb(rungs)


class _FunctionRung(Rung[Any]):
    def __init__(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        validate: Callable[[Any], object] | None,
        timeout: float | None,
    ) -> None:
        self.name = getattr(function, "__name__", None) or getattr(function, "name", type(function).__name__)
        self._call = partial(function, *args)
        self._validate = validate
        self._timeout = timeout

    async def attempt(self) -> Any:
        value = await call_within(self._call, self._timeout)
        try:
            verdict = self._validate and await call_within(partial(self._validate, value), self._timeout)
        except Failure:
            raise
        except Exception as error:
            verdict = f"{type(error).__name__}: {error}"
        if isinstance(verdict, str) or (verdict is not None and not verdict):
            raise Failure(Kind.MALFORMED_OUTPUT, str(verdict or "The result did not pass validation."))
        return value
