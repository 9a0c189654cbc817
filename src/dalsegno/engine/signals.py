"""Reasons to leave a task that are not failures. No `except Exception` can swallow them."""

from collections.abc import Callable

from dalsegno.journal.events import RunFinished
from dalsegno.journal.state import Gate, RunState

GRACE = 5.0  # seconds that side effects get to finish, when somebody is waiting to leave


class Parked(BaseException):
    """The task can't go on until a person decides."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate


class Ended(BaseException):
    """The run is to stop. `ending` words it once every branch has come to rest."""

    def __init__(self, ending: Callable[[RunState], RunFinished]) -> None:
        self.ending = ending
