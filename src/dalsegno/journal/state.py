"""The state of a run. Only `fold` changes these objects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any, Literal

from dalsegno.failures import Failure, Kind
from dalsegno.journal.codec import as_text
from dalsegno.journal.envelopes import own_result
from dalsegno.journal.events import (
    BatchLimits,
    CallStarted,
    Details,
    ModelReplied,
    ReviewDecided,
    ReviewRequested,
    RunFinished,
    RunStarted,
    StepStarted,
    TaskStarted,
)
from dalsegno.models import Message, ToolCall
from dalsegno.outputs import Action, ExitReason, Status, Usage
from dalsegno.recovery.tool_failures import UnmetCall, needs_operator
from dalsegno.runtime.records import record

CHECKS = "checks"  # the scope of a task's guardrails and verify functions

# A spent budget and an expired review are counted under kinds of their own, apart from providers' faults.
OWN_KINDS = {(Kind.QUOTA, "budget"): "budget", (Kind.TIMEOUT, "review"): "review_expired"}

UNUSED = Usage()
_EMPTY: Mapping[str, Any] = {}


def _mostly_empty() -> Any:
    """A mapping that is replaced and never changed, so the tasks of a long run can share one empty dict."""
    return field(default_factory=lambda: _EMPTY)


def clipped(messages: list[Message], limit: int) -> list[Message]:
    """Return the messages, with the middle cut out of each tool result that is over `limit` characters."""

    def clip(text: str) -> str:
        gap = "\n[Part of this result was cut to fit the context.]\n"
        keep = (limit - len(gap)) // 4
        return text[: 3 * keep] + gap + text[-keep:]

    return [
        replace(m, text=clip(m.text)) if m.role == "tool" and len(m.text) > limit else m for m in messages
    ]


@record
class Result:
    value: Any
    by_hand: bool = False  # a person settled the call with this value or none, or `verify` did with none
    details: Details = ()

    @property
    def raw(self) -> str:
        return "" if self.value is None else as_text(own_result(self.value))


@dataclass(eq=False, slots=True)
class Call:
    """One call of a tool, handler, task fallback, delegate or undo."""

    id: str
    task: str
    conversation_id: str = ""
    request: ToolCall | None = None  # None unless a model asked for it
    given: dict[str, Any] | None = None  # the arguments that a workflow gave it
    tool: str = ""
    fallback: str | None = None
    signature: str = ""  # known once it has a result
    attempts: int = 0
    last_failure: Failure | None = None
    final_failures: tuple[Kind, ...] = ()  # the tool's, then each fallback's
    intent: CallStarted | None = None  # stays for as long as the side effect may have happened
    intent_at: float = 0
    intent_owner: str | None = None  # who made the latest attempt
    used_key: bool = False  # an attempt of an idempotent tool has shown that it has a side effect
    is_read_only: bool = False  # it took the `Context`, and finished without reading its idempotency key
    recent_attempts: dict[str, int] = field(default_factory=dict)  # by tool, since its task last failed
    withdrawn_intent: CallStarted | None = None  # settled as "retry"
    tries_in_doubt: int = 0  # attempts with an intent, less those that were refused
    went_unanswered: bool = False  # an attempt was neither refused nor declined by its provider
    result: Result | None = None
    done_inside: tuple[str, ...] = ()  # as in `AttemptFailed`, of the latest attempt
    begun_inside: tuple[str, ...] = ()
    asked_inside: tuple[ToolCall, ...] = ()  # by an agent in that attempt, until it is seen to fail
    is_waived: bool = False
    is_blocked: bool = False  # its result has not passed the task's guardrails
    answer: str | None = None

    @property
    def is_unsettled(self) -> bool:
        """Whether it may have had its effect, and can't be made again until it is settled."""
        return self.intent is not None and self.result is None and not self.intent.repeatable

    @property
    def may_have_acted(self) -> bool:
        """Whether it has no result, and not just because its provider has declined it."""
        return bool(self.intent and not self.result and (self.went_unanswered or not self.last_failure))

    def is_in_flight(self, owner: str | None) -> bool:
        """Whether an attempt by `owner` is under way. It is unsettled only if it ends with no result."""
        has_ended = self.result is not None or self.last_failure is not None
        return self.intent is not None and self.intent_owner == owner and not has_ended

    @property
    def took_effect(self) -> bool:
        return self.intent is not None and self.result is not None


@dataclass(slots=True)
class Conversation:
    """An agent's turns after the opening prompt, which is rebuilt from the task."""

    messages: list[Message] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)  # of the model's last turn
    repairing: bool = False
    clipped_to: int | None = None  # as its latest clip left them, for a chat's earlier turns
    dropped_turns: int = 0
    delegated: Mapping[str, int] = _mostly_empty()  # by tool name

    @property
    def unanswered(self) -> list[Call]:
        return [call for call in self.calls if call.answer is None]

    @property
    def answer(self) -> str | None:
        """The model's final reply, if no message has followed it."""
        last = self.messages[-1] if self.messages else None
        return last.text if last and last.role == "assistant" and not last.tool_calls else None


@dataclass
class Gate:
    """One review request and its outcome."""

    request: ReviewRequested
    decision: ReviewDecided | None = None
    expired: bool = False
    withdrawn: bool = False  # its run ended without going past it, so a resume asks again

    @property
    def is_open(self) -> bool:
        return not (self.decision or self.expired or self.withdrawn)

    def is_overdue(self, now: float) -> bool:
        return self.is_open and self.request.deadline is not None and now >= self.request.deadline

    @property
    def says_stop(self) -> bool:
        return self.decision is not None and self.decision.action is Action.STOP


@record
class Draft:
    id: int
    raw: str
    parsed: Any
    call: Call | None  # the handler or fallback that gave it
    no_result: bool
    details: Details = ()


@dataclass(frozen=True)
class FailureSite:
    """Where a failure arose. `source` is a name from the pipeline's code, never one that a model made up."""

    task: str
    kind: str
    origin: Literal["model", "tool", "task"]
    source: str
    seq: int
    at: float
    call: Call | None = None
    scope: str | None = None  # of its key in `RunState.succeeded`
    is_retried: bool = False  # the ladder went on to another attempt


class Phase(Enum):
    UNSTARTED = auto()
    STARTED = auto()
    FINISHED = auto()
    SKIPPED = auto()
    DECLINED = auto()
    MISSING = auto()  # optional, and failed


_NOT_OVER = (Phase.UNSTARTED, Phase.STARTED)


@dataclass(slots=True)
class TaskState:
    key_epoch: int = 0  # how often `from_task` has asked for new idempotency keys
    phase: Phase = Phase.UNSTARTED
    started: TaskStarted | None = None
    why_missing: str = ""
    stops_dependants: bool = False  # a reviewer rejected it
    definition: dict[str, Any] | None = None  # the run's, when its output was made
    parent: str = ""  # the step whose child it belongs to
    key_name: str = ""  # the step whose idempotency key it has, if not its own
    is_dropped: bool = False  # its workflow returned without reaching it
    went_on_without: bool = False  # it failed, and its workflow caught the error
    is_made_good: bool = False  # it failed, and a model's later call did what it should have
    is_kept: bool = False  # it keeps the prompt that it began with, which the code no longer has
    draft: Draft | None = None

    conversations: defaultdict[str, Conversation] = field(default_factory=partial(defaultdict, Conversation))
    calls: list[Call] = field(default_factory=list)
    earlier_calls: tuple[Call, ...] = ()  # of the steps that it retries, those that may have had an effect
    handler_call: Call | None = None
    fallback_call: Call | None = None
    last_failure: Failure | None = None
    last_error: str = ""  # the class of the error that had that failure
    is_input_blocked: bool = False  # a guardrail has kept it from starting, by a verdict or by raising
    gates: Mapping[str, Gate] = _mostly_empty()

    # By a call's signature:
    effects: dict[str, Call] = field(default_factory=dict)  # those that took place; also by identity
    successes: dict[str, int] = field(default_factory=dict)
    finished: dict[str, Call] = field(default_factory=dict)
    reusable: Mapping[str, Call] = _mostly_empty()  # those finished before the last "revise"

    latest_effect: Call | None = None
    unmet: Mapping[str, UnmetCall] = _mostly_empty()  # by the call's id
    key_first_used: dict[str, float] = field(default_factory=dict)  # when, by idempotency key

    usage: Usage = UNUSED
    recovery_path: tuple[str, ...] = ()
    marked_degraded: bool = False
    unreviewed: bool = False

    @property
    def is_over(self) -> bool:
        return self.phase not in _NOT_OVER

    @property
    def degraded(self) -> bool:
        is_lost = self.went_on_without and not (self.is_over or self.is_made_good)
        return self.marked_degraded or bool(self.unmet) or is_lost

    @property
    def needs_a_person(self) -> bool:
        """Whether it went on past an expired review, or past a tool's bad key or spent quota."""
        kinds = {kind for call in self.unmet.values() for kind in call.kinds}
        # `optional`, a `fallback` or an `except` may have covered a tool that stopped the task
        if self.is_over or self.went_on_without:
            unanswered = (call for call in self.calls if not call.result and call.answer is None)
            kinds |= {kind for call in unanswered for kind in call.final_failures}
        return self.unreviewed or (needs_operator(kinds) and not self.is_made_good)


@dataclass(slots=True)
class StepState:
    """What a workflow's step has beside its `TaskState`. `started_seq` and `ended_seq` are event numbers."""

    started: StepStarted
    started_seq: int
    ended_seq: int = 0
    error: dict[str, Any] | None = None
    is_abandoned: bool = False
    followed_failure: tuple[dict[str, Any] | None, int] | None = None  # `error` and `ended_seq`, as followed
    awaits_cancel: bool = False  # it began another after it had cancelled this one
    is_retried: bool = False  # it took an equal step after that error or cancel
    is_unfinished: bool = False  # an agent asked for it, and the child returned without that run's end

    @property
    def is_followed(self) -> bool:
        """Whether the function began another step after this one's error."""
        return self.followed_failure is not None


@dataclass
class RunState:
    run_id: str
    seq: int = 0
    started: RunStarted | None = None
    started_at: float = 0
    updated_at: float = 0
    status: Status = Status.RUNNING  # as last recorded; a running owner may since have died
    owner: str | None = None
    ending: RunFinished | None = None
    cancelled_by: str | None = None
    rolled_back: bool = False
    is_closed: bool = False  # a later turn of its chat has begun
    final_seq: int = 0  # the event that first completed or closed it
    has_new_input: bool = False  # it was submitted, answered or asked to resume since its last claim
    crashes: int = 0  # owners in a row that died without making progress

    displaced_owners: frozenset[str] = frozenset()  # those that were replaced while they may have been alive

    definition: dict[str, Any] | None = None  # as of its latest start or resume
    batch_limits: BatchLimits | None = None  # likewise
    order: list[str] = field(default_factory=list)
    tasks: defaultdict[str, TaskState] = field(default_factory=lambda: defaultdict(TaskState))
    calls: dict[str, Call] = field(default_factory=dict)
    finished_calls: dict[str, Call] = field(default_factory=dict)  # oldest first
    gates: dict[str, Gate] = field(default_factory=dict)  # by request id
    result_schemas: dict[str, dict[str, Any]] = field(default_factory=dict)  # the latest, by tool
    failures: list[Failure] = field(default_factory=list)
    failure_sites: list[FailureSite] = field(default_factory=list)  # one for each of the failures
    # Event numbers, by task and scope: a conversation's latest reply, CHECKS' latest pass, `None`'s output.
    succeeded: dict[tuple[str, str | None], int] = field(default_factory=dict)
    claimed_seq: int = 0  # of its latest resume or rollback
    usage: Usage = UNUSED
    files: set[str] = field(default_factory=set)  # the hashes of those that the store keeps for it
    replies: list[ModelReplied] = field(default_factory=list)
    request_parts: set[str] = field(default_factory=set)  # the names of those in its events' `sent`

    # Of a workflow:
    steps: dict[str, StepState] = field(default_factory=dict)
    children: defaultdict[str, list[str]] = field(default_factory=lambda: defaultdict(list))  # by parent step
    times: dict[str, float] = field(default_factory=dict)
    returned: Result | None = None
    retries_failed: bool = False  # as its latest resume asked

    @property
    def start(self) -> RunStarted:
        assert self.started, "the journal is empty"
        return self.started

    def note_success(self, task: str, scope: str | None) -> None:
        if self.failure_sites:  # only a success after a failure is ever looked up
            self.succeeded[task, scope] = self.seq

    @property
    def has_blocked_input(self) -> bool:
        """A guardrail has kept a task from starting, so the inputs are neither shown nor searched."""
        return any(task.is_input_blocked for task in self.tasks.values())

    @property
    def degraded(self) -> bool:
        return self.is_degraded(self.tasks) or any(call.is_waived for call in self.calls.values())

    def is_degraded(self, names: Iterable[str]) -> bool:
        return any(self.tasks[name].degraded and not self.tasks[name].is_dropped for name in names)

    def step_of(self, task: str) -> StepState:
        """The step with that name or, for a task of an ensemble, the one that runs the ensemble."""
        return self.steps.get(task) or self.steps[self.tasks[task].parent]

    def descendants(self, step: str) -> Iterator[str]:
        """Yield the steps and tasks of a child, at any depth. For "", yield all of the workflow's."""
        for name in self.children.get(step, ()):
            yield name
            yield from self.descendants(name)

    @property
    def is_complete(self) -> bool:
        return self.ending is not None and self.ending.exit_reason is ExitReason.COMPLETED

    @property
    def way_on(self) -> str:
        """What a person does to go on, as the end of a sentence."""
        return self.start.goes_on_by or "resume the run"

    def is_due(self, now: float) -> bool:
        """Whether a worker should take the run, provided that no live process has it."""
        if self.ending or self.rolled_back or self.start.goes_on_by:
            return False
        is_overdue = any(gate.is_overdue(now) for gate in self.gates.values())
        return self.status is not Status.WAITING or self.has_new_input or is_overdue

    @property
    def unsettled(self) -> list[Call]:
        return [call for call in self.calls.values() if call.is_unsettled and not call.is_waived]

    @property
    def in_doubt(self) -> list[Call]:
        """The unsettled calls, and the repeatable ones that may have taken effect and left no result."""
        intents = [(call, call.intent.key) for call in self.calls.values() if call.intent]
        answered = {key for call, key in intents if call.result}
        return [call for call, key in intents if call.is_unsettled or not (call.result or key in answered)]
