"""What a run does about a change that it does not have."""

from typing import Any

from dalsegno.errors import RunMismatchError
from dalsegno.workflows.external.host import Host

SECRET = "a secret is not recorded", "Put the secret there before the run"
PRIVATE = "a private attribute is not recorded", "Make it public"
_SHOWN = 5


class Loss(Exception):
    """A change can't be recorded, or made again. A minor one degrades the run, but stops no side effect."""

    def __init__(self, reason: str, cure: str, is_minor: bool = False) -> None:
        self.reason, self.cure, self.is_minor = reason, cure, is_minor


def is_minor(edit: dict[str, Any]) -> bool:
    return "lost" in edit and Loss(*edit["lost"]).is_minor


def not_data(cls: type) -> Loss:
    return Loss(f"its {cls.__name__} is not data", "Keep it as data, such as a dataclass, or return it")


class Losses:
    """The losses of one function's replay. Unless their calls are waived, no new side effect starts."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._cures: dict[str, str] = {}  # by problem
        self._calls: dict[str, None] = {}

    def add(self, loss: Loss, field: str, call_id: str) -> None:
        replay = self._host.function.replay
        call = replay.run.calls.get(call_id)
        tool, where = repr(call.task) if call else "a tool", f"{field!r} of " if field else ""
        problem = f"what {tool} changed in {where}the agent's deps or context: {loss.reason}"
        self._host.report_undone(lambda: [f"The run has lost {problem}."])
        if call and not (loss.is_minor or call.is_waived):
            self._cures[problem], self._calls[call_id] = loss.cure, None
            replay.objection = self._error(replay.run.run_id)

    def _error(self, run_id: str) -> RunMismatchError:
        lines = [
            f"Run {run_id!r} has lost a change, so it starts no new side effect.",
            *(f"  lost: {problem}" for problem in list(self._cures)[:_SHOWN]),
            f"{next(iter(self._cures.values()))}. To go on without the change, resume with "
            f"waive={list(self._calls)!r} (--waive).",
        ]
        error = RunMismatchError("\n".join(lines))
        error.unreached_calls = tuple(self._calls)
        return error
