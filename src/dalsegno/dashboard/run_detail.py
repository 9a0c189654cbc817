"""One run as a person wants it told: what is the matter, and what can be done."""

from __future__ import annotations

from dalsegno.dashboard import labels
from dalsegno.outputs import Event, ExitReason, Status
from dalsegno.redacted_runs import RedactedRun

_ERRORS = {
    "MaxIterationsExceededError": "Looping agent",
    "GuardrailViolationError": "Blocked by a guardrail",
    "GuardrailExecutionError": "Broken guardrail",
    "BudgetExceededError": "Over budget",
    "ReviewTimeoutError": "Absent reviewer",
    "ConstraintViolationError": "Broken constraint",
    "OutputParsingError": "Bad output",
}


class RunDetail(RedactedRun):
    @property
    def diagnosis(self) -> str:
        """In a word or two, why the run stands as it does."""
        run = self.run
        if run.unsettled_calls:
            return "Outcome unknown"
        if run.rolled_back:
            return "Rolled back" if run.exit_reason is ExitReason.USER_EXIT_EARLY else "Rollback unfinished"
        match run.exit_reason or run.status:
            case ExitReason.COMPLETED:
                return "Went on unreviewed" if self._was_escalated else "Completed"
            case ExitReason.USER_EXIT_EARLY:
                return "Deliberate stop"
            case ExitReason.TIMEOUT:
                return "Absent reviewer" if self._was_escalated else "Out of time"
            case ExitReason.ERROR:
                return self._fault()
            case Status.WAITING:
                return "Waiting for review" if run.pending_reviews else "Queued"
        return run.status.capitalize()

    @property
    def can_cancel(self) -> bool:
        return self.run.status is not Status.FINISHED and not self.run.rolled_back

    @property
    def can_dismiss(self) -> bool:
        return self.run.needs_human_review and not self.run.unsettled_calls

    @property
    def dismissal(self) -> Event | None:
        """The cancel that came after the run's ending."""
        cancel, ending = self._latest("cancel_requested"), self._latest("run_finished")
        has_ended = self.run.status is Status.FINISHED
        return cancel if has_ended and cancel and ending and cancel.seq > ending.seq else None

    @property
    def can_resume(self) -> bool:
        run = self.run
        has_stopped = run.status in (Status.FINISHED, Status.INTERRUPTED)
        return has_stopped and not (run.is_complete or run.rolled_back or run.unsettled_calls)

    @property
    def is_cancelling(self) -> bool:
        return self.run.status is Status.RUNNING and self._latest("cancel_requested") is not None

    @property
    def call_to_settle_again(self) -> str | None:
        """The call that was settled with a result of the wrong type, and so has to be settled again."""
        failed = self._latest("task_failed")
        if not (self.can_resume and failed and failed.data["error"] == "OutputParsingError"):
            return None
        steps = [e for e in self.events if e.task_name == failed.task_name and e.type != "task_failed"]
        return steps[-1].data["call"] if steps[-1].type == "call_settled" else None

    @property
    def inputs(self) -> object:
        """`None` once a guardrail has stopped a task from starting, since it may have blocked these."""
        started = {event.task_name for event in self.events if event.type == "task_started"}
        blocked = {e.task_name for e in self.events if e.data.get("error", "").startswith("Guardrail")}
        return None if blocked - started else super().inputs

    def _fault(self) -> str:
        if not (failed := self._latest("task_failed")):  # its gate has expired, and nobody has recorded that
            return "Absent reviewer" if self._has_asked else "Error"
        return _ERRORS.get(failed.data["error"]) or labels.fault(failed.data["failure"]["kind"])

    @property
    def _was_escalated(self) -> bool:
        return self.run.needs_human_review or self.dismissal is not None

    @property
    def _has_asked(self) -> bool:
        return any(event.data.get("on_timeout") == "fail" for event in self.events)

    def _latest(self, kind: str) -> Event | None:
        """The last such event since the run was last taken up, other than a failure that it went past."""
        for event in reversed(self.events):
            if event.type == kind and event.data.get("then", "stop") == "stop":
                return event
            if event.type in ("run_resumed", "rollback_started"):
                break
        return None
