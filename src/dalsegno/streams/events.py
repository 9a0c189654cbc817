"""What `stream` and `Runs.follow` yield."""

from dataclasses import dataclass
from typing import Literal

from dalsegno.outputs import EnsembleOutput, ReviewRequest, TaskOutput

StreamEventType = Literal[
    "task_started", "text", "discard", "tool_started", "tool_finished", "review", "task_finished", "output"
]


@dataclass(frozen=True, slots=True)
class StreamEvent:
    """One thing that a run has done. `type` says which fields are set.

    A `discard` takes back the task's text since its last `tool_finished` or `task_started`. When the task
    has finished, the text since then is its output.

    Attributes:
        seq: `Runs.follow(run_id, after=seq)` goes on from this event. Several events may share a number.
        task_name: Set on all but `output`.
        tool_name, call_id: For `tool_started` and `tool_finished`.
        outcome: For `tool_finished`: "result", "failed", "declined" or another verdict of the journal.
        review: For `review`. It does not hold the text that is under review.
        task_output: For `task_finished`, unless the task was skipped, was rejected or is missing.
        output: For `output`, which is the last event.
    """

    type: StreamEventType
    run_id: str
    seq: int
    task_name: str = ""
    text: str = ""
    tool_name: str | None = None
    call_id: str | None = None
    outcome: str | None = None
    review: ReviewRequest | None = None
    task_output: TaskOutput | None = None
    output: EnsembleOutput | None = None
