"""Translate a run's journal events, and its models' text, into stream events."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from dalsegno.journal import events, view
from dalsegno.journal.events import ROOT
from dalsegno.journal.state import Call, Phase, RunState, TaskState
from dalsegno.streams.events import StreamEvent, StreamEventType

_ENDINGS = (events.RunFinished, events.RunInterrupted, events.RunParked)
_TASK_ENDINGS = (
    events.TaskFinished,
    events.TaskSkipped,
    events.TaskDeclined,
    events.TaskFailed,
    events.ChildReturned,
)


class Translator:
    """Tracks the text that a reader has for each task, and corrects it whenever the journal has other text.

    Args:
        run: The state, which the caller keeps in step with the events that it passes to `add_event`.
        after: The reader has had the events up to this number, and perhaps some text since.
    """

    def __init__(self, run: RunState, emit: Callable[[StreamEvent], None], after: int = 0) -> None:
        self._run, self._emit, self._after = run, emit, after
        self._shown: dict[str, list[str]] = {}  # since the last `tool_finished`, by agent's task under way
        self._recorded: dict[str, str] = {}  # the same, as far as the journal has it
        self._started_calls: set[str] = set()

    def add_event(self, event: events.JournalEvent) -> None:
        """Only an event's last translation has its number, so a reader that leaves part-way misses none."""
        translated, seq = [*self._translate(event)], self._run.seq
        if seq == self._after:
            translated = [*self._restate()]
        if translated and seq >= self._after:
            for each in translated[:-1]:
                self._emit(replace(each, seq=max(seq - 1, self._after)))
            self._emit(translated[-1])

    def add_text(self, task: str, text: str) -> None:
        self._shown[task].append(text)
        self._emit(StreamEvent("text", self._run.run_id, self._run.seq, task, text))

    def start_call(self, call: Call) -> None:
        """Announce a call that is being made. A lookup leaves no event until it has ended."""
        for each in self._tool_started(call):
            self._emit(each)

    def take_back_unrecorded(self) -> None:
        """Discard the text of replies that will never be recorded."""
        for each in self._correct_all():
            self._emit(each)

    def _translate(self, event: events.JournalEvent) -> Iterator[StreamEvent]:
        match event:
            case events.TaskStarted():
                yield self._event("task_started", event.task)
                if event.agent_role:
                    self._shown[event.task], self._recorded[event.task] = [], ""
            case events.ModelReplied() if event.scope == ROOT:
                yield from self._correct(event.task, "" if event.is_held else event.text)
            case events.AttemptFailed(call=None, check=None) if event.scope == ROOT:
                yield from self._correct(event.task)
            case events.ModelTold() if event.scope == ROOT:
                yield from self._correct(event.task, "")
            case events.TaskReset() | events.StepAbandoned():
                yield from self._correct(event.task, "")
            case events.CallStarted():
                yield from self._tool_started(self._run.calls[event.call])
            case events.CallAnswered():
                yield from self._tool_finished(self._run.calls[event.call], event)
            case events.ReviewRequested():
                request = view.review_request(self._run, self._run.gates[event.id])
                yield self._event("review", event.task, review=replace(request, output=None))
            case events.TaskEvent() if isinstance(event, _TASK_ENDINGS):
                yield from self._task_ended(event.task, self._run.tasks[event.task])
            case _ if isinstance(event, _ENDINGS):
                yield from self._correct_all()

    def _task_ended(self, name: str, task: TaskState) -> Iterator[StreamEvent]:
        output = view.task_output(self._run, name) if task.phase is Phase.FINISHED else None
        if task.is_over or not (ROOT in task.conversations and task.conversations[ROOT].unanswered):
            yield from self._correct(name, output.raw if output else "")
        if task.is_over:
            self._shown.pop(name, None)
            self._recorded.pop(name, None)
            yield self._event("task_finished", name, task_output=output)

    def _tool_started(self, call: Call) -> Iterator[StreamEvent]:
        if call.request and call.conversation_id == ROOT and call.id not in self._started_calls:
            self._started_calls.add(call.id)
            yield self._event("tool_started", call.task, tool_name=call.request.name, call_id=call.id)

    def _tool_finished(self, call: Call, answer: events.CallAnswered) -> Iterator[StreamEvent]:
        if call.conversation_id != ROOT:
            return
        if call.result or call.attempts or answer.verdict is events.CallVerdict.DELEGATED:
            yield from self._tool_started(call)
        self._started_calls.discard(call.id)
        self._shown[call.task], self._recorded[call.task] = [], ""
        yield self._event(
            "tool_finished", call.task, tool_name=answer.tool, call_id=call.id, outcome=answer.verdict.value
        )

    def _correct(self, task: str, text: str | None = None) -> Iterator[StreamEvent]:
        """Yield what turns the reader's text into `text`, or by default into the recorded text."""
        if task not in self._shown:
            return
        text = self._recorded[task] if text is None else text
        shown = "".join(self._shown[task])
        self._shown[task], self._recorded[task] = [text], text
        if not text.startswith(shown):
            shown = ""
            yield self._event("discard", task)
        if rest := text[len(shown) :]:
            yield self._event("text", task, text=rest)

    def _correct_all(self) -> Iterator[StreamEvent]:
        for task in self._shown:
            yield from self._correct(task)

    def _restate(self) -> Iterator[StreamEvent]:
        """A reader that comes back may hold any part of a reply, so each open task's text is sent anew."""
        for task, text in self._recorded.items():
            yield self._event("discard", task)
            if text:
                yield self._event("text", task, text=text)

    def _event(self, type: StreamEventType, task: str, **fields: Any) -> StreamEvent:
        return StreamEvent(type, self._run.run_id, self._run.seq, task, **fields)


def is_outdated(event: StreamEvent, run: RunState) -> bool:
    """Whether a replayed event asks for a review that is no longer open."""
    return event.review is not None and not run.gates[event.review.id].is_open
