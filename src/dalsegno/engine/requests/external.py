"""Note and read back the requests of another framework's agent, which keeps its history to itself.

Each message is a part that names the one before it, so a request adds only its new messages. A text that
the journal holds already is named by its place there: an input, a reply, a call's arguments or a result.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from dalsegno.engine.requests.notes import Note, given
from dalsegno.files.references import FileTable
from dalsegno.journal.codec import as_text, dumps
from dalsegno.journal.envelopes import own_result
from dalsegno.journal.state import RunState
from dalsegno.models import Message, Request, ToolCall
from dalsegno.models.settings import token_limit

_SHORT = 48  # characters; such a text takes no more room than a reference to it

# The ways in which frameworks write a value as text. Their names are stored.
_FORMS: dict[str, Callable[[Any], str]] = {
    "text": as_text,
    "compact": dumps,
    "ascii": json.dumps,
    "python": str,
}

_Place = list[Any]  # the form, the kind of place, and what finds it


def _text_at(run: RunState, place: _Place) -> str:
    form, kind, key, *rest = place
    if kind == "input":
        value = run.start.inputs[key]
    elif kind == "result":
        result = run.calls[key].result
        value = own_result(result.value) if result else None
    elif kind == "reply":
        value = run.replies[key].text
    else:
        value = run.replies[key].tool_calls[rest[0]].arguments
        with suppress(ValueError):
            value = value if form == "text" else json.loads(value)
    return _FORMS[form](value)


class ExternalNotes:
    """Writes the notes of one run. It remembers the messages that it has seen, and hashes only new ones."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._latest: dict[str, tuple[tuple[Message, ...], str]] = {}  # and its last name, by its first text
        self._offer: tuple[str, str] = "", ""  # the latest, as JSON, and its name
        self._unread: dict[str, list[_Place]] = {form: [] for form in _FORMS}  # without their form
        self._places: dict[int, _Place] = {}  # by the hash of the text
        self._replies = self._results = 0  # how many of each have their places
        self._has_inputs = False

    def note(self, run: RunState, request: Request) -> Note:
        for place in self._new_places(run):
            for form in ["text"] if place[0] == "reply" else _FORMS:
                self._unread[form].append(place)
        note = Note()
        last = self._add_messages(run, note, request.messages)
        note.fields = {"external": self._add_offer(run, note, request), "last": last}
        return note

    def _add_messages(self, run: RunState, note: Note, messages: tuple[Message, ...]) -> str:
        earlier, last = self._latest.get(messages[0].text, ((), ""))
        if last not in run.request_parts or messages[: len(earlier)] != earlier:
            earlier, last = (), ""
        for message in messages[len(earlier) :]:
            key = last, message.role, message.text, message.tool_calls, message.tool_call_id, message.is_error
            name = self._names.get((key, message.files))
            if name is None or name not in run.request_parts:
                name = self._names[key, message.files] = note.add(self._part(run, note, message, last))
            last = name
        self._latest[messages[0].text] = messages, last
        return last

    def _add_offer(self, run: RunState, note: Note, request: Request) -> str:
        limit = given(max_tokens=token_limit(request.settings))
        offer = dumps([request.system, [*map(vars, request.tools)], request.output_schema, limit])
        if offer != self._offer[0] or self._offer[1] not in run.request_parts:
            names = note.add_offer(request.tools, request.output_schema, limit)
            self._offer = offer, note.add({"system": self._text(run, note, request.system), **names})
        return self._offer[1]

    def _new_places(self, run: RunState) -> Iterator[_Place]:
        if not self._has_inputs:
            yield from (["input", name] for name in run.start.inputs)
        for n, reply in enumerate(run.replies[self._replies :], self._replies):
            yield ["reply", n]
            yield from (["arguments", n, k] for k in range(len(reply.tool_calls)))
        for call_id in islice(reversed(run.finished_calls), len(run.finished_calls) - self._results):
            yield ["result", call_id]
        self._has_inputs, self._replies, self._results = True, len(run.replies), len(run.finished_calls)

    def _part(self, run: RunState, note: Note, message: Message, after: str) -> dict[str, Any]:
        return given(
            after=after,
            role=message.role,
            text=self._text(run, note, message.text),
            calls=[
                [call.id, call.name, self._text(run, note, call.arguments)] for call in message.tool_calls
            ],
            answers=message.tool_call_id,
            is_error=message.is_error,
            files=[file.reference for file in message.files],
        )

    def _text(self, run: RunState, note: Note, text: str) -> str | _Place:
        if len(text) <= _SHORT:
            return text
        for form, unread in self._unread.items():  # most texts are in the first form
            for each in unread:
                self._places.setdefault(hash(_text_at(run, [form, *each])), [form, *each])
            unread.clear()
            if (place := self._places.get(hash(text))) and _text_at(run, place) == text:
                return place
        return ["text", "part", note.add(text)]


class ExternalReader:
    """Reads the notes back, against the state of the run at the time of each."""

    def __init__(self, run: RunState, parts: Mapping[str, Any], files: FileTable) -> None:
        self._run, self._parts, self._files = run, parts, files
        self._messages: dict[str, Message] = {}

    def messages(self, last: str) -> tuple[Message, ...]:
        found = []
        while last:
            if last not in self._messages:
                self._messages[last] = self._message(self._parts[last])
            found.append(self._messages[last])
            last = self._parts[last].get("after", "")
        return tuple(reversed(found))

    def text(self, noted: str | _Place) -> str:
        if isinstance(noted, str):
            return noted
        return str(self._parts[noted[2]]) if noted[1] == "part" else _text_at(self._run, noted)

    def _message(self, part: dict[str, Any]) -> Message:
        calls = (ToolCall(id_, name, self.text(arguments)) for id_, name, arguments in part.get("calls", ()))
        return Message(
            part["role"],
            self.text(part.get("text", "")),
            tuple(calls),
            part.get("answers"),
            part.get("is_error", False),
            files=tuple(map(self._files.from_store, part.get("files", ()))),
        )
