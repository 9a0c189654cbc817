"""Control signals that stop a task without a failure. No `except Exception` can swallow them."""

from collections.abc import Callable

from dalsegno.journal.events import RunFinished
from dalsegno.journal.state import Gate, RunState

GRACE = 5.0  # seconds that side effects get to finish during a shutdown


class Parked(BaseException):
    """The task can't go on until a person decides."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate


class SiblingStopped(BaseException):
    """A call that runs beside this one has stopped the task, and has the reason."""


class Ended(BaseException):
    """The run must stop. `ending` builds its last event once every branch has stopped."""

    def __init__(self, ending: Callable[[RunState], RunFinished]) -> None:
        self.ending = ending
