"""Test a pipeline with no provider, no key and no waiting."""

from dalsegno.testing.clock import FakeClock

__all__ = ["FakeClock"]
