"""What a run's page needs to know: what is wrong with the run, and which actions apply."""

from __future__ import annotations

from functools import cached_property

from dalsegno.dashboard import labels
from dalsegno.dashboard.part_pages import ITEMS_PER_TASK
from dalsegno.journal import events
from dalsegno.journal.entries import Entry, UnhandledFailure, unhandled_after
from dalsegno.outputs import ExitReason, Status, effects_text
from dalsegno.redacted_runs import RedactedRun
from dalsegno.timeline.resumes import calls_to_waive
from dalsegno.timeline.tasks import OmittedSteps, TaskTimeline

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
    def timeline(self) -> list[TaskTimeline | OmittedSteps]:
        return self.tasks(last=ITEMS_PER_TASK)

    @property
    def diagnosis(self) -> str:
        """The reason for the run's state, in a word or two."""
        run = self.run
        if run.unsettled_calls:
            return "Outcome unknown"
        if run.rolled_back:
            return "Rolled back" if run.exit_reason is ExitReason.USER_EXIT_EARLY else "Rollback unfinished"
        match run.exit_reason or run.status:
            case ExitReason.COMPLETED:
                return (
                    "Went on unreviewed" if self._was_escalated and self._has_unreviewed_task else "Completed"
                )
            case ExitReason.USER_EXIT_EARLY:
                return "Deliberate stop"
            case ExitReason.TIMEOUT:
                return "Absent reviewer" if self._was_escalated else "Out of time"
            case ExitReason.ERROR:
                return self._fault()
            case Status.WAITING if self.resume_choices:
                return "Waiting for review" if run.pending_reviews else "Queued"
        return run.status.capitalize()

    @property
    def standing(self) -> str:
        """Where the run stands and who last acted on it, for a person whose page was out of date."""
        run, resume = self.run, self._latest(events.ResumeRequested)
        said = ["It completed." if run.is_complete else run.cause or f"It is {run.status}."]
        if self.dismissal and isinstance(self.dismissal.event, events.CancelRequested):
            said.append(f"{self.dismissal.event.by} has dismissed it.")
        if resume and isinstance(resume.event, events.ResumeRequested):
            said.append(f"{resume.event.by} has asked for a resume.")
        return " ".join([*said, f"Its side effects: {effects_text(run.effects)}."] if run.effects else said)

    @property
    def late_cancel(self) -> Entry | None:
        """A cancel that the run outran, by ending in another way."""
        has_outrun = self.run.exit_reason not in (None, ExitReason.USER_EXIT_EARLY) and not self.dismissal
        return self._latest(events.CancelRequested) if has_outrun else None

    @property
    def can_cancel(self) -> bool:
        return self.run.status is not Status.FINISHED and not self.run.rolled_back

    @property
    def can_dismiss(self) -> bool:
        return self.run.needs_human_review and not self.run.unsettled_calls

    @property
    def dismissal(self) -> Entry | None:
        """The cancel that came after the run's ending."""
        cancel, ending = self._latest(events.CancelRequested), self._latest(events.RunFinished)
        has_ended = self.run.status is Status.FINISHED
        return cancel if has_ended and cancel and ending and cancel.seq > ending.seq else None

    @property
    def can_resume(self) -> bool:
        run = self.run
        has_stopped = run.status in (Status.FINISHED, Status.INTERRUPTED)
        is_futile = all(choice.options for choice in self.resume_choices)  # a request carries no options
        return has_stopped and not (run.is_complete or run.rolled_back or run.unsettled_calls or is_futile)

    @property
    def is_cancelling(self) -> bool:
        return self.run.status is Status.RUNNING and self._latest(events.CancelRequested) is not None

    @property
    def call_to_settle_again(self) -> str | None:
        """The call that was settled with a result of the wrong type."""
        failure = self._failure
        if not (self.can_resume and failure and failure.error == "OutputParsingError"):
            return None
        for event in (entry.event for entry in reversed(self.entries)):
            is_own = isinstance(event, events.TaskEvent) and event.task == failure.task
            if is_own and not isinstance(event, events.TaskFailed | events.StepFailed):
                return event.call if isinstance(event, events.CallSettled) else None
        return None

    def is_review_step(self, name: str) -> bool:
        """Whether this task is a `flow.review`."""
        step = self._state.steps.get(name)
        return step is not None and step.started.kind == "review"

    def _fault(self) -> str:
        if calls_to_waive(self._state):
            return "Changed code"
        if failure := self._failure:
            return _ERRORS.get(failure.error) or labels.fault(failure.kind or "")
        return "Absent reviewer" if self._fails_on_expiry else "Error"  # an expiry may not be recorded yet

    @cached_property
    def _failure(self) -> UnhandledFailure | None:
        failure = None
        for entry in self.entries:
            failure = unhandled_after(entry.event, failure)
        return failure

    @property
    def _was_escalated(self) -> bool:
        return self.run.needs_human_review or self.dismissal is not None

    @property
    def _has_unreviewed_task(self) -> bool:
        return any(task.unreviewed for task in self._state.tasks.values())

    @property
    def _fails_on_expiry(self) -> bool:
        return any(gate.request.on_timeout == "fail" for gate in self._state.gates.values())

    def _latest(self, kind: type[events.JournalEvent]) -> Entry | None:
        """Find the last such event since the run's latest resume or rollback."""
        for entry in reversed(self.entries):
            if isinstance(entry.event, kind):
                return entry
            if isinstance(entry.event, events.RunResumed | events.RollbackStarted):
                break
        return None
