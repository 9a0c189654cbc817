"""Runs and reviews as the command and the dashboard show them: without their secrets.

A value that a run holds under a name such as `password` is hidden wherever else the run repeats it.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar, cast

from dalsegno.errors import ValidationError
from dalsegno.failures import REDACTED, Failure, hiding_fields, redact_data, redact_output
from dalsegno.failures.data_redaction import json_in
from dalsegno.failures.restoration import UnrestorableError, restored
from dalsegno.outputs import Action, EnsembleOutput, Event, ReviewRequest, TaskOutput
from dalsegno.runs import Runs
from dalsegno.spec.review import Decision
from dalsegno.timeline import TaskTimeline, task_timelines

_T = TypeVar("_T")

# These are left as they are, because links, forms and commands find things by them.
_IDENTIFIERS = {"id", "run_id", "pipeline", "task_name", "tool_name", "name", "idempotency_key", "event"}


@dataclass(frozen=True)
class RedactedRun:
    """One run, for a person to read. Only `exact` and `events` hold its secrets, so never show those."""

    exact: EnsembleOutput
    events: Sequence[Event]

    @classmethod
    def read(cls, runs: Runs, run_id: str) -> Self:
        events = runs.events(run_id)  # first, so that a form never vouches for more than `run` shows
        return cls(runs.get(run_id), events)

    @cached_property
    def run(self) -> EnsembleOutput:
        return self.redacted(self.exact)

    @property
    def task_timelines(self) -> list[TaskTimeline]:
        return self.redacted(task_timelines(self.exact, self.events))

    @property
    def inputs(self) -> object:
        return self.redacted(self.events[0].data["inputs"])

    def to_dict(self) -> dict[str, Any]:
        with self._hiding():
            return self.exact.to_dict()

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

    def _hiding(self) -> AbstractContextManager[None]:
        return hiding_fields(self._data)

    @cached_property
    def _data(self) -> list[object]:
        """The run's inputs, labels, arguments and tool results. A task's own result declares no secret."""
        outputs = {event.data["call"] for event in self.events if event.type == "task_drafted"}
        found: list[object] = []
        for data in (event.data for event in self.events):
            found += [data.get("inputs"), data.get("labels"), data.get("arguments")]
            found += [json_in(call["arguments"]) for call in data.get("tool_calls", ())]
            if "result" in data and data["call"] not in outputs:
                found.append(json_in(data["result"]) or data["result"])
        return found


def redacted(value: _T) -> _T:
    """A copy of a record, or of a list of them, without secrets in any field."""
    copy: Any
    match value:
        case Failure():
            copy = value.replace()
        case EnsembleOutput():  # `missing` is by task, and a task may well be called "auth"
            missing = {name: redact_data(why) for name, why in value.missing.items()}
            copy = replace(_redacted_fields(value), missing=missing)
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


def with_secrets(request: ReviewRequest, decision: Decision) -> Decision:
    """The decision, with each `[redacted]` that an edit left in place replaced by the value that it hid.

    Raises:
        ValidationError: It can't be told what one stands for.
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
    names = [field.name for field in fields(record) if field.name not in _IDENTIFIERS]  # type: ignore[arg-type]
    return replace(record, **{name: redacted(getattr(record, name)) for name in names})  # type: ignore[type-var]
