"""The options of `dalsegno resume` that fit the way a workflow's run has ended."""

from dataclasses import dataclass

from dalsegno.journal.state import RunState
from dalsegno.outputs import EnsembleOutput, ExitReason


@dataclass(frozen=True)
class ResumeChoice:
    options: tuple[str, ...] = ()
    purpose: str = ""

    @property
    def comment(self) -> str:
        return f"  # {self.purpose}" if self.purpose else ""


def resume_choices(run: EnsembleOutput, state: RunState) -> list[ResumeChoice]:
    """The choices for a workflow, the safest first. There is none if it goes on in another way."""
    if state.start.goes_on_by:
        return []
    if calls := calls_to_waive(state):
        waivers = tuple(word for call_id in calls for word in ("--waive", call_id))
        return [
            ResumeChoice(purpose="once the code makes the recorded call again"),
            ResumeChoice(waivers, "to go on without it; a new call is then made too"),
        ]
    if state.ending and state.ending.needs_retry_failed:
        return [ResumeChoice(("--retry-failed",), "to ask again")]
    if run.exit_reason is ExitReason.ERROR and any(s.error and s.is_followed for s in state.steps.values()):
        return [ResumeChoice(), ResumeChoice(("--retry-failed",), "to try the caught failures again too")]
    return [ResumeChoice()]


def calls_to_waive(state: RunState) -> tuple[str, ...]:
    """The side effects that a workflow's code no longer reaches."""
    return state.ending.unreached_calls if state.ending else ()
