"""The journal's event types. These classes are the stored format: see docs/reference/events.md.

A field made with `content()` can hold a prompt, an argument or an output, and is kept from listeners.
"""

from collections.abc import Callable
from dataclasses import MISSING, dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

from dalsegno.failures import Failure
from dalsegno.models import ToolCall
from dalsegno.outputs import Action, ExitReason, Usage
from dalsegno.recovery.ladder import Move
from dalsegno.recovery.tool_failures import Remedy

FORMAT = 2
TYPES: dict[str, type[Any]] = {}  # every event's class, by its stored name

ROOT = ""  # the scope of a task's own conversation; a delegate's scope is the id of the call to it
INSIDE = "inside-"  # begins the scope of a model call that a tool's own code makes


class _FromDict:
    """Tells pydantic how to read a stored failure, at no cost to a process that reads none."""

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(Failure.from_dict)


StoredFailure = Annotated[Failure, _FromDict()]
OnTimeout = Literal["exit", "fail", "continue"]
Server = tuple[str | None, str, int]  # the provider, if it is a known one; the host; the port
Check = Literal["guardrail", "verify"]
Place = tuple[str | int, ...]  # the path to a part of a typed value
Details = tuple[tuple[Place, Any], ...]  # for each such part, a model's unset fields or a time's zone

_T = TypeVar("_T")
_NOTHING = Usage()


def content(*, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"content": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(content,))
def _event(stored_name: str | None = None) -> Callable[[type[_T]], type[_T]]:
    """Declare an event type. Its class may be renamed, but not its stored name. A base class has none."""

    def declare(cls: type[_T]) -> type[_T]:
        cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` spends time generating one
        if stored_name:
            TYPES[stored_name] = cls
        return dataclass(kw_only=True, eq=False)(cls)  # like a `record`, frozen only for the type checker

    return declare


@_event()
class JournalEvent:
    pass


# The run


@dataclass(frozen=True)
class BatchLimits:
    """The budget of a named batch, which all of its runs share."""

    max_tokens: int | None = None
    max_model_calls: int | None = None
    max_cost: float | None = None


@_event("run_started")
class RunStarted(JournalEvent):
    pipeline: str
    tasks: tuple[str, ...]
    inputs: dict[str, Any] = content()
    labels: dict[str, str]
    nonce: str  # keeps idempotency keys apart when a run id is used again elsewhere
    owner: str | None = None  # none for a run that was submitted to workers
    definition: dict[str, Any] | None = content(default=None)  # unknown for a run of format 1
    is_workflow: bool = False  # its tasks are the steps that its function takes
    is_turn: bool = False  # of a chat. Its id names its thread
    quoted_secrets: tuple[str, ...] = content(default=())  # of earlier turns, in its inputs or labels
    goes_on_by: str | None = None  # what a person does in place of a resume, which no worker can do
    target: str | None = content(default=None)  # its pipeline's file or module, if the command started it
    batch_limits: BatchLimits | None = None


@_event("run_resumed")
class RunResumed(JournalEvent):
    pipeline: str
    tasks: tuple[str, ...]
    owner: str
    definition: dict[str, Any] | None = content(default=None)  # left out unless it has changed
    kept: tuple[str, ...] = ()  # tasks that go on with the prompt that they began with
    retry_failed: bool = False  # a workflow's failed steps are tried afresh
    by_worker: bool = False  # so nobody has watched it go on
    took_over: bool = False  # the last owner may still be alive
    batch_limits: BatchLimits | None = None


@_event("rollback_started")
class RollbackStarted(JournalEvent):
    pipeline: str
    owner: str


@_event("run_parked")
class RunParked(JournalEvent):
    pass


@_event("run_interrupted")
class RunInterrupted(JournalEvent):
    pass


@_event("cancel_requested")
class CancelRequested(JournalEvent):
    """Asks a run's owner to stop. After an ending, it dismisses the escalation."""

    by: str


@_event("resume_requested")
class ResumeRequested(JournalEvent):
    by: str


@_event("run_finished")
class RunFinished(JournalEvent):
    exit_reason: ExitReason
    cause: str | None = None
    next_step: str | None = None
    degraded: bool = False
    needs_human_review: bool = False
    usage: Usage = _NOTHING
    unreached_calls: tuple[str, ...] = ()  # side effects that a workflow's code no longer reaches
    needs_retry_failed: bool = False  # a workflow's plain resume would end in the same way
    taken_back: tuple[str, ...] = ()  # steps whose earlier errors stand again, since their retries led here
    cancelled_by: str | None = None  # also if the cause is a stop or a rejection that came with the cancel


@_event("turn_closed")
class TurnClosed(JournalEvent):
    """A chat's next message has come, so this unfinished turn can't be resumed."""


@_event("file_stored")
class FileStored(JournalEvent):
    """The event before this one refers to a file, whose bytes were stored in the same commit."""

    sha256: str
    size: int


# Tasks


@_event()
class TaskEvent(JournalEvent):
    task: str


@_event("task_started")
class TaskStarted(TaskEvent):
    description: str = content()  # the template: inputs are stored once, with the run
    expected_output: str | None = content(default=None)
    after: tuple[str, ...] = ()
    agent_role: str | None = None
    files: tuple[str | dict[str, Any], ...] = content(default=())  # names of inputs, and references
    call: str | None = None  # the id of its handler's call, if that is not from this event's number


@_event("task_skipped")
class TaskSkipped(TaskEvent):
    pass


@_event("task_reset")
class TaskReset(TaskEvent):
    new_keys: bool


@_event("task_drafted")
class TaskDrafted(TaskEvent):
    """An output passed its checks. It is `text`, else the result of `call`, else the model's last reply."""

    text: str | None = content(default=None)
    call: str | None = None
    parsed: Any = content(default=None)  # left out where it is the call's result
    details: Details = content(default=())
    no_result: bool = False  # a person settled the call as done, and gave none


@_event("task_finished")
class TaskFinished(TaskEvent):
    pass


@_event("task_declined")
class TaskDeclined(TaskEvent):
    reason: str = content()
    stops: bool = False  # the tasks that depend on it do not run


@_event("task_failed")
class TaskFailed(TaskEvent):
    error: str  # the exception's class name, for people to read
    failure: StoredFailure
    then: Literal["stop", "fall_back", "go_on"]
    call_again: bool = False  # the handler's result was refused, and calling it again is harmless
    blocked: bool = False  # a guardrail has kept the task's result from being published


# A workflow's steps. Each is a task, and has a task's events too.

# "model" is one call of another framework's agent
StepKind = Literal["ask", "call", "review", "run", "model"]


@_event("step_started")
class StepStarted(TaskEvent):
    """Records what a step is and where the function took it, so that a replay can find it again."""

    kind: StepKind
    subject: str  # the agent's role, the tool's name or the child's name
    signature: str  # equal for steps that are the same
    receiver: str = ""  # a digest of the agent or the object that it goes to
    has_other_receivers: bool = False  # the function has used several for this subject
    parent: str = ""  # the `run` step whose child took it
    key: str | None = None
    branch: str = ""
    count: int = 1  # among the branch's steps with this signature
    arguments: dict[str, Any] | None = content(default=None)  # a call's arguments, or a child's inputs
    tasks: tuple[str, ...] = ()  # those of a child that is an ensemble
    follows: tuple[str, ...] = ()  # the failed steps whose errors the function has now gone on past
    follows_cancelled: tuple[str, ...] = ()  # the steps that it had cancelled, whether or not they ended
    retries: str | None = None  # the equal step that failed, was cancelled or belongs to an unfinished run
    opening: str = ""  # of an external agent's side effect: a digest of that run's first message
    replaces: str | None = None  # the recorded step in its place, whose prompt or arguments differ


@_event("step_failed")
class StepFailed(TaskEvent):
    """The error that was raised in the function, as JSON data, so that a replay can raise it again."""

    error: dict[str, Any] = content()


@_event("step_abandoned")
class StepAbandoned(TaskEvent):
    """The function cancelled the step."""

    has_effect: bool = False  # so the run is degraded


@_event("step_made_good")
class StepMadeGood(TaskEvent):
    """A model was told that this step failed, and a later call of its own has made that good."""


@_event("child_returned")
class ChildReturned(TaskEvent):
    result: Any = content(default=None)
    details: Details = content(default=())
    unreached: tuple[str, ...] = ()  # recorded steps that its code no longer takes
    unfinished: tuple[str, ...] = ()  # the side effects of agents' runs that it has left unfinished


@_event("run_returned")
class RunReturned(JournalEvent):
    result: Any = content(default=None)
    details: Details = content(default=())
    unreached: tuple[str, ...] = ()


@_event("run_raised")
class RunRaised(JournalEvent):
    """The workflow's function raised an exception of its own."""

    failure: StoredFailure


@_event("work_left_undone")
class WorkLeftUndone(JournalEvent):
    """The function, a child or a step has ended with a call that was refused, forgotten or cut off."""

    step: str = ""
    failure: StoredFailure


@_event("time_read")
class TimeRead(JournalEvent):
    key: str
    time: float


# Models and tools


@_event("model_replied")
class ModelReplied(TaskEvent):
    scope: str = ROOT
    model: str
    text: str = content(default="")
    reasoning: str = content(default="")
    tool_calls: tuple[ToolCall, ...] = content(default=())
    provider_data: dict[str, Any] | None = content(default=None)
    usage: Usage
    seconds: float
    fallback: bool = False
    clipped_to: int | None = None  # characters; the earlier tool results stay that short from here on
    dropped_turns: int = 0  # how many of a chat's earlier turns the model did not see
    is_held: bool = False  # a guardrail or a review has yet to pass the task's text, so no stream shows it
    server: Server | None = None
    sent: dict[str, Any] | None = content(default=None)  # what the journal lacks of the request


class Purpose(StrEnum):
    CORRECTION = "correction"
    REMINDER = "reminder"
    LOOP_WARNING = "loop_warning"
    REVISION = "revision"


@_event("model_told")
class ModelTold(TaskEvent):
    scope: str = ROOT
    purpose: Purpose
    text: str = content()
    failure: StoredFailure | None = None


@_event("attempt_failed")
class AttemptFailed(TaskEvent):
    scope: str = ROOT
    call: str | None = None  # None for a model call
    failure: StoredFailure
    move: Move
    check: Check | None = None  # what failed, if it was neither the model nor the tool
    refused: bool = False  # the tool is known to have done nothing
    used_key: bool = False  # an idempotent tool showed that it has a side effect
    done_inside: tuple[str, ...] = content(default=())  # other tools' calls in it that took effect, as text
    begun_inside: tuple[str, ...] = content(default=())  # those that may have
    wait: float = 0
    usage: Usage = _NOTHING
    seconds: float = 0
    server: Server | None = None
    sent: dict[str, Any] | None = content(default=None)  # as in `ModelReplied`


@_event()
class CallEvent(TaskEvent):
    call: str


@_event("call_started")
class CallStarted(CallEvent):
    """Records the intent to make a side effect. It is on disk before the tool runs."""

    tool: str
    fallback: str | None = None
    signature: str  # equal for calls of one tool with equal arguments
    key: str
    identity: str = ""  # equal for calls whose values are equal, also where the signatures differ
    repeatable: bool = False  # the tool is idempotent, and may have an effect all the same
    verifiable: bool = False  # the tool has a verify function
    arguments: dict[str, Any] | None = content(default=None)  # left out where they are the model's own
    result_schema: dict[str, Any] | None = content(default=None)  # left out where it is the tool's last


@_event("call_finished")
class CallFinished(CallEvent):
    tool: str
    fallback: str | None = None
    signature: str
    result: Any = content(default=None)
    details: Details = content(default=())
    seconds: float = 0
    late: bool = False
    read_only: bool = False  # it had an intent, and finished without reading its idempotency key
    partial: bool = False  # a part of its result that no model can take is left out, so the run is degraded


@_event("call_reused")
class CallReused(CallEvent):
    """After a "revise", the call reused the result of an identical one, which is reviewed again."""

    of: str


@_event("call_settled")
class CallSettled(CallEvent):
    done: bool
    result: Any = content(default=None)
    by: str


@_event("call_verified")
class CallVerified(CallEvent):
    """The tool's verify function settled an unknown outcome."""

    done: bool
    result: Any = content(default=None)
    details: Details = content(default=())


@_event("effect_waived")
class EffectWaived(CallEvent):
    """A workflow may go on without reaching this side effect."""


@_event("key_expired")
class KeyExpired(CallEvent):
    """The provider may have forgotten the call's idempotency key, so its outcome is now unknown."""


class CallVerdict(StrEnum):
    RESULT = "result"
    DELEGATED = "delegated"
    REUSED = "reused"
    REPEATED = "repeated"  # the model asked again for a side effect that it has had
    DUPLICATE = "duplicate"  # the provider sent one call twice
    INVALID = "invalid"
    FAILED = "failed"
    DECLINED = "declined"
    SENT_BACK = "sent_back"
    OVER_CAP = "over_cap"


@_event("call_answered")
class CallAnswered(CallEvent):
    """The model was told the outcome of its call: `text`, or else the recorded result."""

    tool: str
    verdict: CallVerdict
    text: str | None = content(default=None)
    signature: str = ""
    idempotent: bool = False
    made_good_by: Remedy | None = None
    failure: StoredFailure | None = None


# People


@_event("review_requested")
class ReviewRequested(TaskEvent):
    id: str
    gate: str
    prompt: str = content()
    call: str | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = content(default=None)
    schema_digest: str = ""  # of the tool's parameters and their defaults
    actions: tuple[Action, ...]
    deadline: float | None = None
    on_timeout: OnTimeout = "exit"
    problem: str | None = content(default=None)
    refused_by: Literal["type", "guardrail"] | None = None  # what found that problem in the last edit
    schema: dict[str, Any] | None = content(default=None)  # of an edit, unless that may be any text


@_event("review_decided")
class ReviewDecided(TaskEvent):
    id: str
    action: Action
    text: str = content(default="")
    by: str


@_event("review_expired")
class ReviewExpired(TaskEvent):
    id: str
