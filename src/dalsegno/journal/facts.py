"""Everything that a journal can say. These classes are the stored format: see docs/journal.md.

A field made with `content()` can hold a prompt, an argument or an output, and is kept from listeners.
"""

from dataclasses import MISSING, dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

from dalsegno.failures import Failure
from dalsegno.models import ToolCall
from dalsegno.outputs import Action, ExitReason, Usage
from dalsegno.recovery.ladder import Move

FORMAT = 1

ROOT = ""  # the scope of a task's own conversation; a delegate's scope is the id of the call to it


class _FromDict:
    """Tells pydantic how to read a stored failure, at no cost to a process that reads none."""

    def __get_pydantic_core_schema__(self, source: object, handler: object) -> Any:
        from pydantic_core import core_schema

        return core_schema.no_info_plain_validator_function(Failure.from_dict)


StoredFailure = Annotated[Failure, _FromDict()]
OnTimeout = Literal["exit", "fail", "continue"]

_T = TypeVar("_T")
_NOTHING = Usage()


def content(*, default: Any = MISSING) -> Any:
    return field(default=default, metadata={"content": True})


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(content,))
def _fact(cls: type[_T]) -> type[_T]:
    cls.__doc__ = cls.__doc__ or cls.__name__  # or `dataclass` takes its time to write one
    return dataclass(frozen=True, kw_only=True, eq=False)(cls)


@_fact
class Fact:
    pass


# The run


@_fact
class RunStarted(Fact):
    pipeline: str
    tasks: tuple[str, ...]
    inputs: dict[str, Any] = content()
    labels: dict[str, str]
    nonce: str  # keeps idempotency keys apart when a run id is used again elsewhere
    owner: str | None = None  # none for a run that was submitted to workers


@_fact
class RunResumed(Fact):
    pipeline: str
    tasks: tuple[str, ...]
    owner: str


@_fact
class RollbackStarted(Fact):
    pipeline: str
    owner: str


@_fact
class RunParked(Fact):
    pass


@_fact
class RunInterrupted(Fact):
    pass


@_fact
class CancelRequested(Fact):
    """It asks a run's owner to stop. After an ending, it dismisses the escalation."""

    by: str


@_fact
class ResumeRequested(Fact):
    by: str


@_fact
class RunFinished(Fact):
    exit_reason: ExitReason
    cause: str | None = None
    next_step: str | None = None
    degraded: bool = False
    needs_human_review: bool = False
    usage: Usage = _NOTHING


# Tasks


@_fact
class TaskFact(Fact):
    task: str


@_fact
class TaskStarted(TaskFact):
    description: str = content()  # the template: inputs are stored once, with the run
    expected_output: str | None = content(default=None)
    after: tuple[str, ...] = ()
    agent_role: str | None = None


@_fact
class TaskSkipped(TaskFact):
    pass


@_fact
class TaskReset(TaskFact):
    new_keys: bool


@_fact
class TaskDrafted(TaskFact):
    """An output passed its checks. It is `text`, else the result of `call`, else the model's last reply."""

    text: str | None = content(default=None)
    call: str | None = None
    parsed: Any = content(default=None)  # left out where it is the call's result
    no_result: bool = False  # a person settled the call as done, and gave none


@_fact
class TaskFinished(TaskFact):
    pass


@_fact
class TaskDeclined(TaskFact):
    reason: str = content()


@_fact
class TaskFailed(TaskFact):
    error: str  # the exception's class name, for people to read
    failure: StoredFailure
    then: Literal["stop", "fall_back", "go_on"]
    call_again: bool = False  # the handler's result was refused, and calling it again is harmless


# Models and tools


@_fact
class ModelReplied(TaskFact):
    scope: str = ROOT
    model: str
    text: str = content(default="")
    tool_calls: tuple[ToolCall, ...] = content(default=())
    provider_data: dict[str, Any] | None = content(default=None)
    usage: Usage
    seconds: float
    fallback: bool = False
    clipped_to: int | None = None  # characters; the earlier tool results stay that short from here on


class Purpose(StrEnum):
    CORRECTION = "correction"
    REMINDER = "reminder"
    LOOP_WARNING = "loop_warning"
    REVISION = "revision"


@_fact
class ModelTold(TaskFact):
    scope: str = ROOT
    purpose: Purpose
    text: str = content()
    failure: StoredFailure | None = None


@_fact
class AttemptFailed(TaskFact):
    scope: str = ROOT
    call: str | None = None  # None for a model call
    failure: StoredFailure
    move: Move
    refused: bool = False  # the tool is known to have done nothing
    wait: float = 0
    usage: Usage = _NOTHING
    seconds: float = 0


@_fact
class CallFact(TaskFact):
    call: str


@_fact
class CallStarted(CallFact):
    """The intent to make a side effect. It is on disk before the tool runs."""

    tool: str
    fallback: str | None = None
    signature: str  # equal for calls of one tool with equal arguments
    key: str
    repeatable: bool = False  # the tool is idempotent, and its undo says that it has an effect
    arguments: dict[str, Any] | None = content(default=None)  # left out where they are the model's own


@_fact
class CallFinished(CallFact):
    tool: str
    fallback: str | None = None
    signature: str
    result: Any = content(default=None)
    seconds: float = 0
    late: bool = False


@_fact
class CallReused(CallFact):
    """After a "revise", the call takes the result of an identical one, to be reviewed again."""

    of: str


@_fact
class CallSettled(CallFact):
    done: bool
    result: Any = content(default=None)
    by: str


class Verdict(StrEnum):
    RESULT = "result"
    DELEGATED = "delegated"
    REUSED = "reused"
    INVALID = "invalid"
    FAILED = "failed"
    DECLINED = "declined"
    SENT_BACK = "sent_back"
    OVER_CAP = "over_cap"


@_fact
class CallAnswered(CallFact):
    """The model was told how its call went: `text`, else the result that is already on record."""

    tool: str
    verdict: Verdict
    text: str | None = content(default=None)
    signature: str = ""
    idempotent: bool = False
    failure: StoredFailure | None = None


# People


@_fact
class ReviewRequested(TaskFact):
    id: str
    gate: str
    prompt: str = content()
    call: str | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = content(default=None)
    actions: tuple[Action, ...]
    deadline: float | None = None
    on_timeout: OnTimeout = "exit"
    problem: str | None = content(default=None)


@_fact
class ReviewDecided(TaskFact):
    id: str
    action: Action
    text: str = content(default="")
    by: str


@_fact
class ReviewExpired(TaskFact):
    id: str
