"""Test a pipeline with no provider, no key and no waiting."""

from dalsegno.testing.clock import FakeClock
from dalsegno.testing.model import ScriptedModel
from dalsegno.testing.script import Step, call, http, truncated
from dalsegno.testing.server import ReceivedRequest, ScriptedServer

__all__ = [
    "FakeClock",
    "ReceivedRequest",
    "ScriptedModel",
    "ScriptedServer",
    "Step",
    "call",
    "http",
    "truncated",
]
