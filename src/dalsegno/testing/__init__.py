"""Test a pipeline with no provider, no key and no waiting.

Names load on first use, because pytest imports this package at every start to reach the plugin.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dalsegno.testing.clock import FakeClock
    from dalsegno.testing.drills.drilling import adrill, drill
    from dalsegno.testing.drills.report import DrillReport, Verdict
    from dalsegno.testing.listener import ReceivedRequest
    from dalsegno.testing.model import ScriptedModel
    from dalsegno.testing.replays.player import ReplayMismatchError
    from dalsegno.testing.replays.replaying import ReplayOutput, areplay, replay
    from dalsegno.testing.sandbox import RealModelError, Sandbox
    from dalsegno.testing.script import (
        Step,
        call,
        dropped,
        http,
        overloaded,
        paced,
        sse,
        stalled,
        truncated,
        unfinished,
    )
    from dalsegno.testing.server import ScriptedServer
    from dalsegno.testing.swapping import swap

__all__ = [
    "DrillReport",
    "FakeClock",
    "RealModelError",
    "ReceivedRequest",
    "ReplayMismatchError",
    "ReplayOutput",
    "Sandbox",
    "ScriptedModel",
    "ScriptedServer",
    "Step",
    "Verdict",
    "adrill",
    "areplay",
    "call",
    "drill",
    "dropped",
    "http",
    "overloaded",
    "paced",
    "replay",
    "sse",
    "stalled",
    "swap",
    "truncated",
    "unfinished",
]

_MODULES = {
    "clock": ("FakeClock",),
    "drills.report": ("DrillReport", "Verdict"),
    "drills.drilling": ("adrill", "drill"),
    "listener": ("ReceivedRequest",),
    "model": ("ScriptedModel",),
    "replays.player": ("ReplayMismatchError",),
    "replays.replaying": ("ReplayOutput", "areplay", "replay"),
    "sandbox": ("RealModelError", "Sandbox"),
    "script": (
        "Step",
        "call",
        "dropped",
        "http",
        "overloaded",
        "paced",
        "sse",
        "stalled",
        "truncated",
        "unfinished",
    ),
    "server": ("ScriptedServer",),
    "swapping": ("swap",),
}

if not TYPE_CHECKING:  # or a type checker would accept any misspelt name

    def __getattr__(name):
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
