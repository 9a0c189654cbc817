"""Prepare a run's content to be shown: name its files, and hide what no guardrail has passed."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from dalsegno.failures import Failure, Kind
from dalsegno.failures.json_text import json_in
from dalsegno.files import File
from dalsegno.files.references import FileTable
from dalsegno.journal import events
from dalsegno.journal.codec import as_text, leaf_texts
from dalsegno.journal.entries import Entry
from dalsegno.journal.state import RunState
from dalsegno.models import Message

HIDDEN = "[hidden: no guardrail has passed this text]"

_SHORTEST_QUOTE, _SHORTEST_INPUT = 8, 4  # characters; a shorter match may be chance


def file_label(file: File) -> str:
    return f"[file: {file.name}, {file.media_type}, {file.size:,} bytes]"


def with_file_labels(message: Message) -> str:
    return "\n".join([message.text, *map(file_label, message.files)])


class Display:
    """Apply this before redaction, which would change the texts that it looks for.

    Args:
        earlier: The events of each earlier turn of the chat, whose text the run's requests repeat.
    """

    def __init__(
        self, state: RunState, entries: Sequence[Entry], earlier: Iterable[Sequence[Entry]] = ()
    ) -> None:
        self._files = FileTable(state.files)
        self._hidden = {text for run in (entries, *earlier) for text in _unpassed_texts(run)}
        quoted = {text.strip() for text in self._hidden if len(text.strip()) >= _SHORTEST_QUOTE}
        for parent in {task.parent for task in state.tasks.values() if task.is_input_blocked}:
            inputs = state.steps[parent].started.arguments if parent else state.start.inputs
            quoted |= {text for text in leaf_texts(self.named(inputs)) if len(text) >= _SHORTEST_INPUT}
        escaped = {json.dumps(text, ensure_ascii=only)[1:-1] for text in quoted for only in (True, False)}
        self._quotes = sorted(quoted | escaped, key=len, reverse=True)

    def named(self, data: Any) -> Any:
        """Put a label in place of each file, in JSON data or in its text."""
        if isinstance(data, str):
            parsed = json_in(data) if '"$file"' in data else None
            return as_text(self.named(parsed)) if self._files.files_in(parsed) else data
        return self._files.with_files(data, file_label)

    def content(self, data: Any) -> Any:
        """Name the files, and hide the text that has not passed, also where other text quotes it."""
        return self._masked(self.named(data)) if self._quotes or self._hidden else self.named(data)

    def message(self, message: Message) -> Message:
        calls = tuple(replace(call, arguments=self.content(call.arguments)) for call in message.tool_calls)
        return replace(message, text=self.content(message.text), tool_calls=calls, provider_data=None)

    def _masked(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._masked(each) for key, each in data.items()}
        if isinstance(data, list):
            return [*map(self._masked, data)]
        if not isinstance(data, str):
            return data
        if data in self._hidden:
            return HIDDEN
        for quote in self._quotes:
            data = HIDDEN.join(part.replace(quote, HIDDEN) for part in data.split(HIDDEN))
        return data


def _unpassed_texts(entries: Sequence[Entry]) -> Iterator[str]:
    """Yield the answers of guarded tasks that did not pass, or have yet to.

    A guardrail sees only answers. So a model's thinking, and its words beside a call, are shown only if
    all of the task's answers have passed.
    """
    replies_of: defaultdict[str, list[events.ModelReplied]] = defaultdict(list)
    passed: set[str] = set()
    guarded: set[str] = set()
    unguarded: dict[str, bool] = {}
    for event in (entry.event for entry in entries):
        match event:
            case events.ModelReplied(scope=events.ROOT) | events.AttemptFailed(scope=events.ROOT):
                if event.sent and "agent" in event.sent:
                    unguarded[event.task] = "unguarded" in event.sent
        match event:
            case events.ModelReplied(scope=events.ROOT):
                replies_of[event.task].append(event)
                if event.is_held and not unguarded.get(event.task):
                    guarded.add(event.task)
            case events.TaskDrafted(text=None, call=None):
                passed.update(reply.text for reply in replies_of[event.task][-1:])
            case (
                events.TaskFailed(blocked=True) | events.ModelTold(failure=Failure(kind=Kind.CONTENT_FILTER))
            ):
                guarded.add(event.task)  # a resume may have added the guardrail after the reply
    for replies in (replies_of[task] for task in guarded):
        answers = {reply.text for reply in replies if not reply.tool_calls}
        if not (answers and answers <= passed):
            texts = (text for reply in replies for text in (reply.text, reply.reasoning))
            yield from (text for text in texts if text and text not in passed)
