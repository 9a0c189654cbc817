"""The records that a run returns."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from datetime import datetime
from enum import StrEnum
from typing import Any, TypeVar

from dalsegno.call_texts import call_text, calls_text
from dalsegno.failures import Failure, redact_data, redact_output

_N = TypeVar("_N", int, float)


class ExitReason(StrEnum):
    """Why a finished run ended."""

    COMPLETED = "completed"
    ERROR = "error"
    USER_EXIT_EARLY = "user_exit_early"
    TIMEOUT = "timeout"


class Status(StrEnum):
    """The state of a run. Only a finished run has an exit reason."""

    RUNNING = "running"
    WAITING = "waiting"
    INTERRUPTED = "interrupted"
    FINISHED = "finished"


class Action(StrEnum):
    """What a reviewer can decide."""

    APPROVE = "approve"
    EDIT = "edit"
    REVISE = "revise"
    REJECT = "reject"
    STOP = "stop"


class Record:
    """A dataclass whose JSON data and `repr` hold no secret. Its fields say how they are redacted."""

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as JSON data, without secrets."""
        return {f.name: _redactor(f)(_plain(getattr(self, f.name))) for f in fields(self)}  # type: ignore[arg-type]

    def __repr__(self) -> str:
        shown = (f"{f.name}={_shown(getattr(self, f.name), f)}" for f in fields(self))  # type: ignore[arg-type]
        return f"{type(self).__name__}({', '.join(shown)})"


_DATA = {"redact": redact_data}  # whatever looks like a secret is removed
_RESULT = {"redact": redact_output}  # a run's result: only what is certainly a secret is removed


def _redactor(of: Field[Any]) -> Callable[[Any], Any]:
    return of.metadata.get("redact", lambda value: value)  # type: ignore[no-any-return]


def _shown(value: object, of: Field[Any]) -> str:
    if isinstance(value, str | dict):
        return repr(_redactor(of)(value))
    return str(_redactor(of)(repr(value)))


def _plain(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    if isinstance(value, Record | Failure):
        return value.to_dict()
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return to_jsonable_python(value, inf_nan_mode="null")


@dataclass(frozen=True)
class Usage(Record):
    """What model calls consumed. `None` is unknown, and stays unknown in a sum. `cost` is in US dollars."""

    model_calls: int = 0
    input_tokens: int | None = 0
    output_tokens: int | None = 0
    cost: float | None = 0.0

    @property
    def total_tokens(self) -> int | None:
        """The sum of the input and output tokens, or `None` if either is unknown."""
        return _add(self.input_tokens, self.output_tokens)

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.model_calls + other.model_calls,
            _add(self.input_tokens, other.input_tokens),
            _add(self.output_tokens, other.output_tokens),
            _add(self.cost, other.cost),
        )


def _add(a: _N | None, b: _N | None) -> _N | None:
    return None if a is None or b is None else a + b


@dataclass(frozen=True, repr=False)
class TaskOutput(Record):
    """One task's result. `parsed` is the typed output or the handler's value, else `None`."""

    task_name: str
    raw: str = field(metadata=_RESULT)
    parsed: Any = field(default=None, metadata=_RESULT)
    agent_role: str | None = None
    degraded: bool = False
    recovery_path: list[str] = field(default_factory=list)
    usage: Usage = Usage()


@dataclass(frozen=True, repr=False)
class CallOutput(TaskOutput):
    """The output of a workflow's `call` step. It is a tool's result, and is redacted as one."""

    raw: str = field(metadata=_DATA)
    parsed: Any = field(default=None, metadata=_DATA)


@dataclass(frozen=True, repr=False)
class ReviewRequest(Record):
    """A question for a person: about an `output`, or about a call of `tool_name` with `arguments`.

    `actions` are the decisions that make sense here. `problem` says why the last edit was refused.
    `schema` is the JSON schema of an edit, unless that may be any text.
    """

    id: str
    run_id: str
    task_name: str
    prompt: str = field(metadata=_DATA)
    output: TaskOutput | None = field(default=None, metadata=_DATA)
    tool_name: str | None = None
    arguments: dict[str, Any] | None = field(default=None, metadata=_DATA)
    deadline: datetime | None = None
    actions: tuple[Action, ...] = tuple(Action)
    problem: str | None = None
    schema: dict[str, Any] | None = None


@dataclass(frozen=True)
class UnsettledCall(Record):
    """A side effect that may or may not have happened. Its `arguments` are redacted.

    Attributes:
        result_schema: The JSON schema of its result, unless that may be any text.
        done_inside: The calls of other tools inside it that took effect, such as `"pay(amount=30)"`.
        begun_inside: Those that may have. If its process died, these are all that an agent in it asked for.
    """

    id: str
    task_name: str
    tool_name: str
    arguments: dict[str, Any]
    idempotency_key: str
    started_at: datetime
    result_schema: dict[str, Any] | None = None
    done_inside: list[str] = field(default_factory=list)
    begun_inside: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Effect(Record):
    """A side effect that took place. Its `arguments` and `result` are JSON data, redacted.

    The `result` is `None` where a guardrail has kept it from being published.
    """

    task_name: str
    tool_name: str
    arguments: dict[str, Any]
    result: Any
    undone: bool = False
    call_id: str = field(default="", compare=False)  # what `resume(waive=...)` takes

    def __str__(self) -> str:
        place = f" in task {self.task_name!r}" if self.task_name else ""
        return f"{call_text(self.tool_name, self.arguments, 80)}{place}{' (undone)' * self.undone}"


def effects_text(effects: Sequence[Effect]) -> str:
    return calls_text(effects, [effect.tool_name for effect in effects])


@dataclass(frozen=True, kw_only=True, repr=False)
class EnsembleOutput(Record):
    """A run's current state: how it ended, what it finished and what went wrong.

    Attributes:
        raw: The final task's text; `None` unless the run is complete and that task has an output.
        stale: It was made under another definition of the pipeline than the one that now returns it.
        effects: The side effects that took place, oldest first.
        pending_outputs: Outputs that were made but not approved.
        missing: Why each skipped, declined or failed optional task has no output.
        failures: Every failure in order, the recovered ones too.
        cause: Why the run is not complete.
        next_step: What to do about it.
        side_errors: Faults of listeners and reviewers in this process. They never change the ending.
    """

    run_id: str
    pipeline: str
    status: Status
    exit_reason: ExitReason | None = None
    degraded: bool = False
    needs_human_review: bool = False
    rolled_back: bool = False
    stale: bool = False
    raw: str | None = field(default=None, metadata=_RESULT)
    parsed: Any = field(default=None, metadata=_RESULT)
    effects: list[Effect] = field(default_factory=list)
    completed_outputs: list[TaskOutput] = field(default_factory=list)
    pending_outputs: list[TaskOutput] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict, metadata=_DATA)
    failures: list[Failure] = field(default_factory=list)
    usage: Usage = Usage()
    cause: str | None = None
    next_step: str | None = None
    pending_reviews: list[ReviewRequest] = field(default_factory=list)
    unsettled_calls: list[UnsettledCall] = field(default_factory=list)
    side_errors: list[Failure] = field(default_factory=list)
    labels: dict[str, str] = field(default_factory=dict, metadata=_DATA)

    @property
    def is_complete(self) -> bool:
        """Whether the run reached its end. It may still be `degraded`."""
        return self.exit_reason is ExitReason.COMPLETED

    def __getitem__(self, task_name: str) -> TaskOutput:
        for output in self.completed_outputs:
            if output.task_name == task_name:
                return output
        raise no_output(task_name, self.missing)

    def __contains__(self, task_name: object) -> bool:
        return any(output.task_name == task_name for output in self.completed_outputs)

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "is_complete": self.is_complete}


@dataclass(frozen=True, kw_only=True, repr=False)
class RunSummary(Record):
    """One line of a list of runs. Most fields mean what they do in `EnsembleOutput`.

    Attributes:
        need: What it is waiting for.
        degraded_by: Why it is degraded.
    """

    run_id: str
    pipeline: str
    status: Status
    started_at: datetime
    exit_reason: ExitReason | None = None
    degraded: bool = False
    needs_human_review: bool = False
    rolled_back: bool = False
    cause: str | None = None
    usage: Usage = Usage()
    labels: dict[str, str] = field(default_factory=dict, metadata=_DATA)
    need: Need | None = None
    degraded_by: str | None = field(default=None, metadata=_DATA)


class Need(StrEnum):
    """What a run is waiting for. It has the first of these that applies, or none."""

    SETTLING = "settling"  # a side effect's outcome is unknown
    REVIEW = "review"
    ATTENTION = "attention"  # it ended with `needs_human_review`
    RESUME = "resume"  # it was interrupted
    WORKER = "worker"  # it was submitted, answered or asked to go on


@dataclass(frozen=True, kw_only=True)
class FailureCount(Record):
    """How often one `source` failed in one way. `origin` says whether that is a model, a tool or a task.

    A failure is `unrecovered` until what failed has succeeded, or its task has got an output in another way.
    A tool's failure that the model was told of stays so until a later call makes it good.
    """

    kind: str
    origin: str
    source: str
    recovered: int
    unrecovered: int
    first_at: datetime
    last_at: datetime


@dataclass(frozen=True, kw_only=True)
class Period(Record):
    """The runs that started in one period, by exit reason or `"unfinished"`, and how many are degraded."""

    start: datetime
    runs: dict[str, int]
    degraded: int


@dataclass(frozen=True, kw_only=True)
class Stats(Record):
    """Counts over runs, by their current state. A count of zero is left out.

    A run belongs to the period in which it started, and a failure to the one in which it happened. A failure
    is unrecovered until what failed has succeeded, its task has got an output in another way, or a later call
    has made up for it. Its `origin` is "model", "tool" or "task", and its `source` is the name.

    Attributes:
        retrying: The running runs that have yet to get past a failed attempt, by its model or tool.
        known_usage: Like `usage`, but a run's unknown figure is left out instead of voiding the sum.
        failures: For each `kind`, `origin` and `source`: `recovered`, `unrecovered`, `first_at` and
            `last_at`. Those with the most unrecovered come first.
        periods: Every period of the time that was asked about, oldest first. Each has its `start`, its
            `runs` by exit reason, and how many are `degraded`.
    """

    runs: int
    by_status: dict[str, int]
    by_exit_reason: dict[str, int]
    by_need: dict[str, int]
    degraded: int
    needs_human_review: int
    retrying: dict[str, int]
    usage: Usage
    known_usage: Usage
    failures: list[FailureCount]
    periods: list[Period]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Runs to act on at once, oldest first.

    Attributes:
        runs: The number of each one's last event, by its id. A run that has moved on since is left alone.
        left_out: How many other runs matched and have ended without completing, by what rules them out.
        has_bad_key: A refused key or a spent quota failed some of them.
    """

    runs: Mapping[str, int]
    left_out: Mapping[str, int] = field(default_factory=dict)
    has_bad_key: bool = False


@dataclass(frozen=True, repr=False)
class Event(Record):
    """One entry of a run's journal. `seq` counts from 1, and `data` holds the fields of its `type`."""

    run_id: str
    seq: int
    at: datetime
    type: str
    data: dict[str, Any] = field(metadata=_DATA)

    @property
    def task_name(self) -> str | None:
        """The task or step that the event is about, or `None` if it is about the whole run."""
        return self.data.get("task")


def no_output(task_name: str, missing: Mapping[str, str]) -> KeyError:
    return KeyError(
        f"Task {task_name!r} has no output: {missing.get(task_name, 'no such task has finished')}"
    )


@dataclass(frozen=True, kw_only=True)
class RollbackOutput(Record):
    """What a rollback did, by tool name and newest first. Each failure's `source` is its tool."""

    run_id: str
    undone: list[str]
    failures: list[Failure]
    without_undo: list[str]

    @property
    def is_complete(self) -> bool:
        """Whether every undo that exists has run. `without_undo` lists the effects that have none."""
        return not self.failures
