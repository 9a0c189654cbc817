"""The circuit breaker and the rate limits of one endpoint, shared by all runs in this process."""

from __future__ import annotations

import threading
from collections.abc import Hashable
from weakref import WeakKeyDictionary, finalize

from dalsegno.failures import Category, Failure, Kind
from dalsegno.recovery.pace import TokenPace
from dalsegno.runtime.clock import Clock, current_clock

OUTAGE_AFTER = 5  # failures in a row
PROBE_EVERY = 30.0  # seconds

_OUTAGE_SIGNS = {Kind.OVERLOADED, Kind.CONNECTION, Kind.CONNECTION_LOST, Kind.TIMEOUT}

_lock = threading.Lock()
_known: WeakKeyDictionary[Clock, dict[Hashable, CircuitBreaker]] = WeakKeyDictionary()


class CircuitBreaker:
    """One endpoint's condition. Times are on the monotonic clock. Safe to share between threads."""

    def __init__(self) -> None:
        self.tokens = TokenPace()
        self._streak = 0
        self._broken_by: Failure | None = None
        self._next_probe = 0.0
        self._held_by: Failure | None = None
        self._held_until = 0.0
        self._next_slot = 0.0

    @staticmethod
    def of(client: object, endpoint: Hashable | None) -> CircuitBreaker:
        """Return the breaker of an endpoint or, with none, of this client for as long as it lives."""
        key = id(client) if endpoint is None else endpoint
        with _lock:
            known = _known.setdefault(current_clock(), {})
            if key not in known:
                known[key] = CircuitBreaker()
                if endpoint is None:
                    finalize(client, known.pop, key)
            return known[key]

    @property
    def is_broken(self) -> bool:
        return self._broken_by is not None

    def open_reason(self, now: float, wait_left: float) -> Failure | None:
        """Return the failure that opened the breaker, if it is open. One caller a period may probe."""
        with _lock:
            if self._held_until - now > wait_left:
                return self._held_by
            if self._broken_by and now >= self._next_probe:
                self._next_probe = now + PROBE_EVERY
                return None
            return self._broken_by

    def hold(self, now: float) -> float:
        """Return the seconds that the server has asked every caller to wait."""
        return max(0.0, self._held_until - now)

    def reserve(self, now: float, per_minute: float | None) -> float:
        """Take the next free slot at this pace, and return the seconds until it comes."""
        if per_minute is None:
            return 0
        with _lock:
            slot = max(now, self._next_slot)
            self._next_slot = slot + 60 / per_minute
            return slot - now

    def succeeded(self) -> None:
        with _lock:
            self._streak, self._broken_by = 0, None

    def failed(self, failure: Failure, now: float) -> None:
        with _lock:
            if failure.kind is Kind.RATE_LIMIT and now + (failure.retry_after or 0) > self._held_until:
                self._held_by, self._held_until = failure, now + (failure.retry_after or 0)
            outage = failure.kind in _OUTAGE_SIGNS
            self._streak = self._streak + 1 if outage else 0
            if failure.category is Category.SERVICE_UNAVAILABLE or self._streak >= OUTAGE_AFTER:
                self._broken_by, self._next_probe = failure, now + PROBE_EVERY
            elif not outage:  # it answered, if only to refuse this request
                self._broken_by = None
