"""What a drill found."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from dalsegno.outputs import Record
from dalsegno.testing.drills.recording import CalleeKind


class Verdict(StrEnum):
    """How a run comes out of a fault, from best to worst."""

    RECOVERED = "recovered"  # it completes as if nothing had happened
    DEGRADED = "degraded"  # it completes, labelled degraded
    STOPS_RESUMABLY = "stops_resumably"  # it stops, and a resume completes it once the fault has passed
    NEEDS_A_PERSON = "needs_a_person"  # a resume is not enough

    @property
    def rank(self) -> int:
        """The place in that order. The best verdict has 0."""
        return list(Verdict).index(self)


@dataclass(frozen=True, kw_only=True)
class Trial(Record):
    """One fault at one step.

    Attributes:
        task: The task or the workflow's step. It is "(end)" for a crash after a workflow's last step.
        name: The tool, the handler or the workflow or, for a model's call, the agent's role.
        number: Which of its calls in this task, from 1.
        stopped_by: The error's class name, "crash" or "deadline". `None` if the run completed.
        recovery_path: What the engine did about the fault, up to the run's first ending.
        assumed: The assumptions that the verdict rests on.
    """

    task: str
    kind: CalleeKind
    name: str
    number: int
    fault: str
    verdict: Verdict
    stopped_by: str | None
    recovery_path: list[str]
    assumed: list[str]


@dataclass(frozen=True, kw_only=True)
class DrillReport(Record):
    """Every trial of a drill, and what follows from them.

    Attributes:
        trials: Each has `task`, `kind`, `name`, `number`, `fault`, `verdict`, `stopped_by`, `recovery_path`
            and `assumed`.
        steps: How many calls of models, tools and handlers the recording has.
        notes: What was not drilled, or not as it was recorded.
    """

    pipeline: str
    run_id: str
    steps: int
    trials: list[Trial]
    advice: list[str]
    notes: list[str]

    @property
    def worst(self) -> Verdict:
        """The worst verdict of any trial."""
        verdicts = (trial.verdict for trial in self.trials)
        return max(verdicts, key=lambda verdict: verdict.rank, default=Verdict.RECOVERED)

    @property
    def assumed(self) -> list[str]:
        """The assumptions that the trials rest on, each listed once."""
        return list(dict.fromkeys(each for trial in self.trials for each in trial.assumed))

    def at_least(self, verdict: Verdict | str) -> list[Trial]:
        """Return the trials that have this verdict or a worse one."""
        return [trial for trial in self.trials if trial.verdict.rank >= Verdict(verdict).rank]

    def to_dict(self) -> dict[str, object]:
        return {**super().to_dict(), "worst": self.worst.value, "assumed": self.assumed}


def abbreviated(names: Sequence[str], most: int = 4) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
