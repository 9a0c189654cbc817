"""Runs and reviews as the command and the dashboard show them: without their secrets.

A value that a run holds under a name such as `password` is hidden wherever else the run repeats it.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import dropwhile, islice
from typing import Any, Self, TypeVar

from dalsegno.engine.requests.rebuild import rebuild_requests
from dalsegno.errors import ReviewClosedError, StoreError
from dalsegno.failures import redact_data
from dalsegno.failures.json_text import json_in
from dalsegno.failures.secrets import hiding_values
from dalsegno.formatting import local_time
from dalsegno.journal import endings, events, threads, view
from dalsegno.journal.codec import as_indented_text
from dalsegno.journal.entries import Entry, read_entries
from dalsegno.journal.fold import apply
from dalsegno.journal.run_secrets import secrets_in_events
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Store
from dalsegno.outputs import EnsembleOutput, ReviewRequest, UnsettledCall
from dalsegno.redacted_records import redacted
from dalsegno.runs import Runs, person_named
from dalsegno.runtime.clock import current_clock
from dalsegno.spec.details import without_details
from dalsegno.spec.recorded_schemas import Schema
from dalsegno.spec.review import Decision
from dalsegno.timeline.changes import Change
from dalsegno.timeline.decisions import ReviewRecord, Settlement, progress_of, review_records, settlements
from dalsegno.timeline.display import Display
from dalsegno.timeline.edits import Editable
from dalsegno.timeline.items import TimelineItem
from dalsegno.timeline.requests import RequestView, displayed, request_views
from dalsegno.timeline.resumes import ResumeChoice, resume_choices
from dalsegno.timeline.states import TaskStatus
from dalsegno.timeline.tasks import OmittedSteps, TaskTimeline, Timeline

_T = TypeVar("_T")


@dataclass(frozen=True)
class RedactedRun:
    """One run, for a person to read. Only its fields hold secrets, so never show those.

    Attributes:
        earlier: The events of each earlier turn of its chat, whose text and secrets the run may repeat.
    """

    exact: EnsembleOutput
    entries: Sequence[Entry]
    earlier: Sequence[Sequence[Entry]] = ()

    @classmethod
    def read(cls, runs: Runs, run_id: str) -> Self:
        entries = read_entries(runs.store, run_id)  # before `run`, so a form's `seen` is never the newer
        return cls(runs.get(run_id), entries, threads.earlier_entries(runs.store, entries))

    @classmethod
    def of(cls, store: Store, output: EnsembleOutput) -> Self:
        entries = read_entries(store, output.run_id)
        return cls(output, entries, threads.earlier_entries(store, entries))

    @cached_property
    def run(self) -> EnsembleOutput:
        """The run without its outputs' text and its effects' results, which are in `tasks`."""
        run = self.exact
        if self._state.files:
            named = self._timeline.display.named
            run = replace(run, effects=[replace(e, arguments=named(e.arguments)) for e in run.effects])
        return self.redacted(run)

    @property
    def is_workflow(self) -> bool:
        return any(isinstance(e.event, events.RunStarted) and e.event.is_workflow for e in self.entries[:1])

    def tasks(self, *, all_steps: bool = False, last: int | None = None) -> list[TaskTimeline | OmittedSteps]:
        return self.redacted(self._timeline.tasks(all_steps=all_steps, last=last))

    def task(self, name: str, *, last: int, before: int | None) -> TaskTimeline | None:
        return self.redacted(self._timeline.task(name, last=last, before=before))

    def items_of(self, seq: int) -> list[TimelineItem]:
        return self.redacted(self._timeline.items_of(seq))

    def request_views(self, store: Store, only: Container[int] | None = None) -> list[RequestView]:
        with self._hiding():
            return [*request_views(rebuild_requests(store, self.entries, only), self._request_display)]

    def request_dicts(self, store: Store) -> list[dict[str, Any]]:
        with self._hiding():
            found, display = rebuild_requests(store, self.entries), self._request_display
            return [displayed(request, display).to_dict() for request in found]

    @property
    def _request_display(self) -> Display:
        return Display(self._state, self.entries, self.earlier)

    def steps_with(self, *statuses: TaskStatus) -> dict[str, TaskStatus]:
        """The workflow's steps that have one of these statuses. An ensemble has none."""
        found = self._timeline.statuses if self.is_workflow else {}
        return {name: status for name, status in found.items() if status in statuses}

    def reason(self, name: str) -> str:
        """Why a task has no output."""
        return self.redacted(self._timeline.reason(name))

    @property
    def concerns(self) -> str:
        """Why it needs a person although it has completed, if it does."""
        is_due = self.exact.is_complete and self.exact.needs_human_review
        return self.redacted(" ".join(islice(endings.concerns(self._state), 5))) if is_due else ""

    @property
    def target(self) -> str | None:
        """Where its pipeline is defined, if the command started it."""
        return self._state.start.target

    @property
    def resume_choices(self) -> list[ResumeChoice]:
        if self._state.is_closed:
            return []
        return resume_choices(self.exact, self._state) if self.is_workflow else [ResumeChoice()]

    @cached_property
    def inputs(self) -> dict[str, Any] | None:
        """`None` once a guardrail has stopped a task from starting, since it may have blocked these."""
        if self._state.has_blocked_input:
            return None
        named: dict[str, Any] = self._timeline.display.named(without_details(self._state.start.inputs))
        return self.redacted(named)

    def to_dict(self) -> dict[str, Any]:
        """The failures are redacted again, since one may quote a secret of another task."""
        with self._hiding():
            run = self.exact
            return replace(run, cause=redacted(run.cause), failures=redacted(run.failures)).to_dict()

    def redacted(self, value: _T) -> _T:
        with self._hiding():
            return redacted(value)

    @cached_property
    def reviews(self) -> dict[str, ReviewRecord]:
        """Every review of the run by its id, not redacted. `review` gives one to show."""
        shows_inputs = not self._state.has_blocked_input
        records = review_records(self.entries, current_clock().now(), shows_inputs=shows_inputs)
        return {record.request.id: record for record in records}

    def review(self, request_id: str) -> ReviewRecord:
        return self.redacted(replace(self.reviews[request_id], edit=None, refused_edit=None))

    def editable(self, request_id: str) -> Editable:
        with self._hiding():
            return _editable(self.reviews[request_id].request)

    def changes(self, request_id: str, text: str | None = None) -> list[Change]:
        """What `text` would change, or else what the review's recorded edit has changed."""
        text = self.reviews[request_id].edit if text is None else text
        with self._hiding():
            return [] if text is None else redacted(self.editable(request_id).changes(text))

    def outcome(self, request_id: str) -> str:
        """Who decided what on a closed review, and what has come of it."""
        record, found = self.review(request_id), self.changes(request_id)
        when = f" at {local_time(record.closed_at)}" if record.closed_at else ""
        edit = f", changing {'; '.join(map(str, found))}" if found else ""
        return f"{record.verdict}{when}{edit}. {record.consequence}".rstrip()

    def is_driven_by(self, by: str | None) -> bool:
        """Whether this person gave every earlier answer, and no worker has taken the run on since."""
        answers = (events.ReviewDecided, events.CallSettled)
        since = [*dropwhile(lambda event: not isinstance(event, answers), (e.event for e in self.entries))]
        people = {event.by for event in since if isinstance(event, answers)}
        is_unwatched = any(isinstance(event, events.RunResumed) and event.by_worker for event in since)
        return people <= {person_named(by)} and not is_unwatched

    def check_open(self, request_id: str) -> None:
        if request_id not in self.reviews:
            raise ReviewClosedError(f"Run {self.exact.run_id!r} has no review {request_id}.")
        if self.reviews[request_id].closed_at:
            prompt = self.review(request_id).request.prompt
            raise ReviewClosedError(f'The review "{prompt}" had already closed. {self.outcome(request_id)}')

    def history_of(self, call_id: str) -> str:
        """Who has settled a call, and where it stands now."""
        settled = (each for each in self.settlements if each.call.id == call_id)
        said = [f"{each.verdict} at {local_time(each.at)}." for each in settled]
        if call := self._state.calls.get(call_id):
            said.append(self.redacted(f"The call {progress_of(call)}"))
        return " ".join(said) or f"The run has no call {call_id}."

    @cached_property
    def settlements(self) -> list[Settlement]:
        return self.redacted([*settlements(self.entries)])

    def call(self, call_id: str) -> UnsettledCall | None:
        """The call with this id, if it has an attempt that may have taken effect."""
        call = self._state.calls.get(call_id)
        return self.redacted(view.unsettled_call(call)) if call and call.intent else None

    def attempts(self, call_id: str) -> int:
        return self._state.calls[call_id].attempts

    @cached_property
    def _state(self) -> RunState:
        state = RunState(self.exact.run_id)
        for entry in self.entries:
            apply(state, entry.event, entry.at.timestamp())
        return state

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline(self.exact, self._state, self.entries)

    def _hiding(self) -> AbstractContextManager[object]:
        return hiding_values(self._secrets)

    @cached_property
    def _secrets(self) -> frozenset[str]:
        return secrets_in_events(self.entries, self.earlier, self.exact.parsed)


def decide(runs: Runs, request_id: str, decision: Decision, by: str | None) -> None:
    """Call `Runs.decide`. If somebody else has come first, the error says who, and what came of it."""
    try:
        runs.decide(request_id, decision, by)
    except ReviewClosedError:
        RedactedRun.read(runs, request_id.rpartition(":")[0]).check_open(request_id)
        raise


def pending_reviews(runs: Runs, limit: int) -> list[ReviewRequest]:
    """The open reviews. A prompt may quote its run's inputs, so each is redacted with its run's secrets."""
    reviews, read = [], cache(partial(RedactedRun.read, runs))
    for review in runs.pending(limit=limit):
        with suppress(StoreError):  # deleted just now
            reviews.append(read(review.run_id).redacted(review))
    return reviews


def _editable(request: ReviewRequest) -> Editable:
    """What an edit of this exact request replaces. An answer to `ask_human` replaces nothing."""
    shown = redacted(request)
    if request.output and shown.output:
        texts = shown.output.raw, request.output.raw
        data = json_in(request.output.raw) or request.output.parsed
        schema = Schema.of(request.schema) if request.schema else None
    elif request.tool_name == "ask_human":
        return Editable()
    else:
        texts = as_indented_text(shown.arguments), as_indented_text(request.arguments)
        data, schema = request.arguments, Schema.of(request.schema or {"type": "object"})
    # A type that writes its values in another form than it reads is left for the run to check.
    if schema is None or any(schema.problems(data)):
        return Editable(text=texts[0], exact_text=texts[1])
    return Editable(schema, texts[0], redact_data(data), texts[1], data)


def editable_result(call: UnsettledCall) -> Editable:
    return Editable(Schema.of(call.result_schema) if call.result_schema else None)
