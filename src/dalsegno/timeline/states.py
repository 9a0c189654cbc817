"""The state of each task of a run, in a word or two."""

from enum import StrEnum

from dalsegno.journal import events
from dalsegno.journal.state import RunState
from dalsegno.outputs import EnsembleOutput, Status
from dalsegno.timeline.items import Tone


class TaskStatus(StrEnum):
    DONE = "done"
    DEGRADED = "done, degraded"
    SKIPPED = "skipped"
    NO_OUTPUT = "no output"
    UNKNOWN = "outcome unknown"
    WAITING = "waiting for review"
    NOT_STARTED = "not started"
    FAILED = "failed"
    RUNNING = "running"
    UNFINISHED = "unfinished"
    # Only in a workflow:
    CAUGHT = "failed, caught"
    ABANDONED = "abandoned"
    DROPPED = "no longer reached"
    WAIVED = "waived"
    RETURNED = "returned"

    @property
    def tone(self) -> Tone:
        return _TONES.get(self, "plain")


_TONES: dict[TaskStatus, Tone] = {
    TaskStatus.DONE: "good",
    TaskStatus.RETURNED: "good",
    TaskStatus.DEGRADED: "warn",
    TaskStatus.NO_OUTPUT: "warn",
    TaskStatus.CAUGHT: "warn",
    TaskStatus.ABANDONED: "warn",
    TaskStatus.WAIVED: "warn",
    TaskStatus.UNKNOWN: "bad",
    TaskStatus.FAILED: "bad",
    TaskStatus.WAITING: "person",
    TaskStatus.RUNNING: "running",
}


class StatusReader:
    """Works out each task's status. While a run goes on, `run` may be newer than `state`."""

    def __init__(self, run: EnsembleOutput, state: RunState) -> None:
        self._run, self._state = run, state
        self._completed = {output.task_name: output for output in run.completed_outputs}
        self._unsettled = {call.task_name for call in run.unsettled_calls}
        self._waiting = {review.task_name for review in run.pending_reviews}

    def status(self, name: str, last: events.JournalEvent | None, parent: TaskStatus | None) -> TaskStatus:
        """`last` is the task's latest event, and `parent` is the status of the child that it belongs to."""
        task = self._state.tasks[name]
        if any(call.is_waived for call in task.calls):
            return TaskStatus.WAIVED
        if task.is_dropped:
            return TaskStatus.DROPPED
        if output := self._completed.get(name):
            is_degraded = output.degraded or self._state.is_degraded(self._state.descendants(name))
            return TaskStatus.DEGRADED if is_degraded else TaskStatus.DONE
        if name in self._run.missing:
            return TaskStatus.SKIPPED if isinstance(last, events.TaskSkipped) else TaskStatus.NO_OUTPUT
        if name in self._unsettled:
            return TaskStatus.UNKNOWN
        if name in self._waiting:
            return TaskStatus.WAITING
        return self._unfinished(name, last, parent) if last else TaskStatus.NOT_STARTED

    def _unfinished(self, name: str, last: events.JournalEvent, parent: TaskStatus | None) -> TaskStatus:
        step = self._state.steps.get(name)
        if (step and step.error) or (isinstance(last, events.TaskFailed) and last.then == "stop"):
            is_caught = self._state.tasks[name].went_on_without or parent is TaskStatus.CAUGHT
            return TaskStatus.CAUGHT if is_caught else TaskStatus.FAILED
        if (step and step.is_abandoned) or parent is TaskStatus.ABANDONED:
            return TaskStatus.ABANDONED
        return TaskStatus.RUNNING if self._run.status is Status.RUNNING else TaskStatus.UNFINISHED
