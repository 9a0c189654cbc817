"""Runs and reviews as the command and the dashboard show them: without their secrets.

A value that a run holds under a name such as `password` is hidden wherever else the run repeats it.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Self, TypeVar, cast

from dalsegno.errors import StoreError, ValidationError
from dalsegno.failures import REDACTED, Failure, hiding_fields, redact_data, redact_output
from dalsegno.failures.data_redaction import json_in
from dalsegno.failures.restoration import UnrestorableError, restored
from dalsegno.journal import events
from dalsegno.journal.codec import dumps
from dalsegno.journal.entries import Entry, read_entries
from dalsegno.journal.fold import apply
from dalsegno.journal.state import RunState
from dalsegno.outputs import Action, EnsembleOutput, ReviewRequest, TaskOutput
from dalsegno.runs import Runs
from dalsegno.spec.review import Decision
from dalsegno.timeline.resumes import ResumeChoice, resume_choices
from dalsegno.timeline.states import TaskStatus
from dalsegno.timeline.tasks import OmittedSteps, TaskTimeline, Timeline

_T = TypeVar("_T")

# These are left as they are, because links, forms and commands find things by them.
_IDENTIFIERS = {"id", "run_id", "pipeline", "task_name", "tool_name", "name", "idempotency_key", "call_id"}
# These hold only dalsegno's own words and numbers.
_NOT_TEXT = {"seq", "at", "tone", "status", "kind", "usage", "counts"}
_KEPT = _IDENTIFIERS | _NOT_TEXT


@dataclass(frozen=True)
class RedactedRun:
    """One run, for a person to read. Only `exact` and `entries` hold its secrets, so never show those."""

    exact: EnsembleOutput
    entries: Sequence[Entry]

    @classmethod
    def read(cls, runs: Runs, run_id: str) -> Self:
        entries = read_entries(runs.store, run_id)  # first, so a form never vouches for more than `run` shows
        return cls(runs.get(run_id), entries)

    @cached_property
    def run(self) -> EnsembleOutput:
        """The run without its outputs' text and its effects' results, which are in `tasks`."""
        return self.redacted(self.exact)

    @property
    def is_workflow(self) -> bool:
        return any(isinstance(e.event, events.RunStarted) and e.event.is_workflow for e in self.entries[:1])

    def tasks(self, *, all_steps: bool = False) -> list[TaskTimeline | OmittedSteps]:
        return self.redacted(self._timeline.tasks(all_steps=all_steps))

    def steps_with(self, *statuses: TaskStatus) -> dict[str, TaskStatus]:
        """The workflow's steps that have one of these statuses. An ensemble has none."""
        found = self._timeline.statuses if self.is_workflow else {}
        return {name: status for name, status in found.items() if status in statuses}

    def reason(self, name: str) -> str:
        """Why a task has no output."""
        return self.redacted(self._timeline.reason(name))

    @property
    def resume_choices(self) -> list[ResumeChoice]:
        return resume_choices(self.exact, self._state) if self.is_workflow else [ResumeChoice()]

    @property
    def inputs(self) -> object:
        return self.redacted(self._state.start.inputs)

    def to_dict(self) -> dict[str, Any]:
        """The failures are redacted again, since one may quote a secret of another task."""
        with self._hiding():
            run = self.exact
            return replace(run, cause=redacted(run.cause), failures=redacted(run.failures)).to_dict()

    def redacted(self, value: _T) -> _T:
        with self._hiding():
            return redacted(value)

    def with_secrets(self, request_id: str, decision: Decision) -> Decision:
        """Restore an edit's secrets. A review that has closed is left for `Runs.decide` to refuse."""
        for request in self.exact.pending_reviews:
            if request.id == request_id:
                with self._hiding():
                    return with_secrets(request, decision)
        return decision

    @cached_property
    def _state(self) -> RunState:
        state = RunState(self.exact.run_id)
        for entry in self.entries:
            apply(state, entry.event, entry.at.timestamp())
        return state

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self.exact, self._state, self.entries)

    def _hiding(self) -> AbstractContextManager[None]:
        return hiding_fields(self._data)

    @cached_property
    def _data(self) -> list[object]:
        """Repeats are left out, since `hiding_fields` stops at a limit and a loop could use that up."""
        return list({dumps(each): each for each in self._secret_sources()}.values())

    def _secret_sources(self) -> Iterator[object]:
        """The run's inputs, labels, arguments and tool results.

        An ensemble's outputs and a workflow's result declare no secret. A step's result does, since the
        workflow may pass it on.
        """
        drafts = (entry.event for entry in self.entries if isinstance(entry.event, events.TaskDrafted))
        outputs = set() if self.is_workflow else {draft.call for draft in drafts}
        for entry in self.entries:
            match event := entry.event:
                case events.RunStarted():
                    yield from (event.inputs, event.labels)
                case events.CallStarted() | events.ReviewRequested() | events.StepStarted():
                    yield event.arguments
                case events.ModelReplied():
                    yield from (json_in(call.arguments) for call in event.tool_calls)
                case events.CallFinished() | events.CallSettled() | events.CallVerified():
                    is_result = self.is_workflow and event.result == self.exact.parsed
                    if event.call not in outputs and not is_result:
                        yield json_in(event.result) or event.result


def pending_reviews(runs: Runs, limit: int) -> list[ReviewRequest]:
    """The open reviews. A prompt may quote its run's inputs, so each is redacted with its run's secrets."""
    reviews, read = [], cache(partial(RedactedRun.read, runs))
    for review in runs.pending(limit=limit):
        with suppress(StoreError):  # deleted just now
            reviews.append(read(review.run_id).redacted(review))
    return reviews


def redacted(value: _T) -> _T:
    """Copy a record, or a list of them, without the secrets in any of its fields."""
    copy: Any
    match value:
        case None | int() | float():
            copy = value
        case str() | dict() | tuple() if not value:
            copy = value
        case Failure():
            copy = value.replace()
        case EnsembleOutput():
            copy = _redacted_run(value)
        case ReviewRequest():
            copy = _redacted_request(value)
        case TaskOutput():
            copy = _redacted_output(value)
        case list() if all(is_dataclass(item) or isinstance(item, Failure) for item in value):
            copy = [*map(redacted, value)]
        case _ if is_dataclass(value) and not isinstance(value, type):
            copy = _redacted_fields(value)
        case _:
            copy = redact_data(value)
    return cast(_T, copy)


def _redacted_run(run: EnsembleOutput) -> EnsembleOutput:
    """A run may have 100,000 outputs and effects, so this drops what no summary shows."""
    arguments = redact_data([effect.arguments for effect in run.effects])
    return replace(
        _redacted_fields(replace(run, completed_outputs=[], effects=[], missing={})),
        completed_outputs=[replace(output, raw="", parsed=None) for output in run.completed_outputs],
        effects=[replace(e, arguments=a, result=None) for e, a in zip(run.effects, arguments, strict=True)],
        missing={name: redact_data(why) for name, why in run.missing.items()},  # a task may be named "auth"
    )


def with_secrets(request: ReviewRequest, decision: Decision) -> Decision:
    """The decision, with each `[redacted]` that an edit left in place replaced by the value that it hid.

    Raises:
        ValidationError: A `[redacted]` can't be matched to one hidden value.
    """
    if decision.action is not Action.EDIT or REDACTED not in decision.text:
        return decision
    try:
        text = restored(decision.text, _editable(redacted(request)), _editable(request))
    except UnrestorableError:
        raise ValidationError(
            f"The edit has a {REDACTED} that can't be matched to one hidden value, so it was not recorded. "
            "Leave it where it was, after the same name or words, or write the real value in its place."
        ) from None
    return replace(decision, text=text)


def _editable(request: ReviewRequest) -> str:
    """The text that an edit replaces. An answer to `ask_human` replaces none."""
    if request.output:
        return request.output.raw
    return "" if request.tool_name == "ask_human" else json.dumps(request.arguments, ensure_ascii=False)


def _redacted_request(request: ReviewRequest) -> ReviewRequest:
    with hiding_fields(request.arguments):
        shown = _redacted_fields(request)
        if request.output and request.tool_name:  # a tool's result, which is not the run's output
            return replace(shown, output=TaskOutput(request.task_name, redact_data(request.output.raw)))
        return shown


def _redacted_output(output: TaskOutput) -> TaskOutput:
    """Prose loses only what is certainly a secret. JSON also loses its fields with secret-like names."""
    clean = redact_output if json_in(output.raw) is None else redact_data
    return replace(output, raw=clean(output.raw), parsed=None)


def _redacted_fields(record: _T) -> _T:
    names = [field.name for field in fields(record) if field.name not in _KEPT]  # type: ignore[arg-type]
    return replace(record, **{name: redacted(getattr(record, name)) for name in names})  # type: ignore[type-var]
