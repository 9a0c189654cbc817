"""A chat's turn as a model sees it later. It is rebuilt from the turn's own journal, and never copied."""

import json
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from dalsegno.engine import prompts
from dalsegno.engine.context_window import EarlierTurns
from dalsegno.engine.requests.notes import given
from dalsegno.errors import AgentExecutionError, RunNotFoundError
from dalsegno.failures import Kind, redact_data
from dalsegno.files import File
from dalsegno.journal import threads, view
from dalsegno.journal.codec import as_text
from dalsegno.journal.entries import read_entries
from dalsegno.journal.events import ROOT
from dalsegno.journal.fold import apply
from dalsegno.journal.log import Journal
from dalsegno.journal.run_secrets import secrets_in_state
from dalsegno.journal.state import Call, Conversation, Phase, RunState, TaskState
from dalsegno.journal.store import IndexEntry, Store
from dalsegno.models import Message

TASK = "reply"
CACHED_CHARACTERS = 16_000_000

_REFUSALS = (Kind.BAD_REQUEST, Kind.CONTENT_FILTER, Kind.CONTEXT_OVERFLOW)
_KEPT_OF_REFUSED = 2_000  # characters

_LEFT_OUT = "[The model refused this message, so all or a part of it is left out.]"
_NOT_RUN = "Not run: the turn ended first."
_IN_DOUBT = "The turn ended before this call had a result. It may have taken effect."
_UNREVIEWED = "The call ran, but the turn ended before a reviewer had passed its result."


@dataclass(frozen=True)
class ChatTurn:
    """`model` and `dropped_turns` say how many earlier turns did not fit which model.

    Attributes:
        amended_to: Its last event, unless that is the one that completed or closed it. A rollback adds more.
        keys: By signature, the idempotency key of each call that is in doubt, or `None` once it has a result.
        secrets: The values that it holds in fields such as `password`, which later turns may quote.
    """

    run_id: str
    message_id: str | None
    messages: tuple[Message, ...]
    role: str | None
    model: str | None
    dropped_turns: int
    amended_to: int | None
    keys: Mapping[str, str | None]
    secrets: frozenset[str] = field(repr=False)

    @property
    def size(self) -> int:
        """About how many characters it holds."""
        return 500 + sum(len(repr(message)) for message in self.messages)


class TurnReader:
    """Reads threads. It remembers the latest turns that it has read, for as long as they have not changed."""

    def __init__(self, reviewed_tools: Collection[str]) -> None:
        self._reviewed_tools = reviewed_tools  # those whose results a person has to pass
        self._lock = threading.Lock()
        self._cache: OrderedDict[object, tuple[ChatTurn, int]] = OrderedDict()
        self._size = 0

    def read(self, store: Store, thread_id: str) -> list[ChatTurn]:
        """Return the thread's turns, oldest first. This blocks."""
        turns = []
        for entry in threads.turns_of(store, thread_id):
            with suppress(RunNotFoundError):
                turns.append(self._turn(store, entry))
        return turns

    def earlier(self, turns: Sequence[ChatTurn], left_out: int) -> EarlierTurns:
        """Return these turns for a model, with a note that does not grow with the thread."""
        numbers = [threads.turn_number(turn.run_id) for turn in turns]
        spans = ([n for _, n in span] for _, span in groupby(enumerate(numbers), lambda x: x[1] - x[0]))
        note = given(
            spans=[[span[0], span[-1]] for span in spans],
            left_out=left_out,
            amended={str(n): t.amended_to for n, t in zip(numbers, turns, strict=True) if t.amended_to},
            reviewed=sorted(self._reviewed_tools) if turns else None,
        )
        return EarlierTurns([turn.messages for turn in turns], left_out, note)

    def _turn(self, store: Store, entry: IndexEntry) -> ChatTurn:
        key = store, entry.run_id, entry.number, entry.last, entry.updated_at
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key][0]
        turn = _turn_of(Journal.load(store, entry.run_id), self._reviewed_tools)
        with self._lock:
            if key not in self._cache:
                self._cache[key] = turn, (size := turn.size)
                self._size += size
            while self._size > CACHED_CHARACTERS:
                self._size -= self._cache.popitem(last=False)[1][1]
        return turn


def as_noted(store: Store, run_id: str, note: Mapping[str, Any]) -> EarlierTurns:
    """Return the earlier turns as this turn saw them. Raises `RunNotFoundError` if one has been deleted."""
    found = []
    for number in (n for first, last in note.get("spans", ()) for n in range(first, last + 1)):
        journal = Journal(store, threads.turn_id(threads.thread_of(run_id), number))
        run, amended_to = journal.state, note.get("amended", {}).get(str(number))
        for entry in read_entries(store, run.run_id):
            apply(run, entry.event, entry.at.timestamp())
            if run.seq == (amended_to or run.final_seq):
                break
        found.append(_turn_of(journal, note.get("reviewed", ())).messages)
    return EarlierTurns(found, note.get("left_out", 0))


def _turn_of(journal: Journal, reviewed_tools: Collection[str]) -> ChatTurn:
    run = journal.state
    if not run.start.is_turn:
        raise RunNotFoundError(f"Run {run.run_id!r} is no turn of a chat.")
    task = run.tasks[TASK]
    agent = run.definition["agents"][0] if run.definition else {}
    is_admitted = task.started is not None  # or an input guardrail may have blocked its text
    messages = _without_refused([*_messages(journal, task, reviewed_tools)], task) if is_admitted else ()
    dropped = task.conversations[ROOT].dropped_turns
    amended_to = None if run.seq == run.final_seq else run.seq
    message_id, role, model = run.start.labels.get("message_id"), agent.get("role"), agent.get("model")
    calls = (call for call in task.calls if call.result or call.may_have_acted)
    keys = {call.intent.signature: None if call.result else call.intent.key for call in calls if call.intent}
    return ChatTurn(
        run.run_id, message_id, messages, role, model, dropped, amended_to, keys, secrets_in_state(run)
    )


def keys_in_doubt(turns: Sequence[ChatTurn]) -> dict[str, str]:
    """An equal call in a later turn is another try, so its provider must get the same key."""
    latest = {signature: key for turn in turns for signature, key in turn.keys.items()}
    return {signature: key for signature, key in latest.items() if key}


def sent_by_user(journal: Journal) -> tuple[str, tuple[File, ...]]:
    inputs = journal.state.start.inputs
    return inputs["text"], tuple(journal.files.files_in(inputs["files"]))


def _messages(journal: Journal, task: TaskState, reviewed_tools: Collection[str]) -> Iterator[Message]:
    """Yield the user's message, the tool calls and the reply. Rejected answers are left out."""
    text, files = sent_by_user(journal)
    yield Message("user", text, files=files)
    conversation = task.conversations[ROOT]
    yield from (message for message in conversation.messages if message.tool_calls or message.role == "tool")
    yield from (_answer_to_open_call(journal, call, reviewed_tools) for call in conversation.unanswered)
    yield _reply(journal.state, task, conversation)


def _without_refused(messages: list[Message], task: TaskState) -> tuple[Message, ...]:
    """Take out what a model has refused, or it would refuse every later turn of the thread too."""
    failure, conversation = task.last_failure, task.conversations[ROOT]
    is_models = task.last_error == AgentExecutionError.__name__ and not conversation.unanswered
    if task.is_over or not (failure and is_models and failure.kind in _REFUSALS):
        return tuple(messages)
    accepted = max((n + 1 for n, message in enumerate(messages) if message.tool_calls), default=0)
    for n, message in enumerate(messages[accepted:-1], accepted):
        text = "" if failure.kind is Kind.CONTENT_FILTER else message.text[:_KEPT_OF_REFUSED]
        is_whole = text == message.text and not message.files
        messages[n] = replace(message, text=text if is_whole else f"{text}\n{_LEFT_OUT}".lstrip(), files=())
    return tuple(messages)


def _answer_to_open_call(journal: Journal, call: Call, reviewed_tools: Collection[str]) -> Message:
    """Answer a call that its turn left open, since providers refuse a call without a result."""
    assert call.request
    has_review = f"after-{call.id}" in journal.state.tasks[call.task].gates
    if call.result and (has_review or call.request.name in reviewed_tools):
        text = _UNREVIEWED
    elif call.result:
        value = call.result.value
        text = prompts.DONE_WITHOUT_RESULT if value is None else journal.files.text_for_model(value)
    elif call.last_failure and not (call.intent or call.withdrawn_intent):
        text = prompts.call_failed(call.last_failure)
    else:
        is_begun = call.intent or call.id in journal.state.tasks[call.task].conversations
        text = _IN_DOUBT if is_begun else _NOT_RUN
    return Message("tool", text, tool_call_id=call.request.id, is_error=call.result is None)


def _reply(run: RunState, task: TaskState, conversation: Conversation) -> Message:
    reply = task.draft.raw if task.draft and task.phase is Phase.FINISHED else None
    in_doubt = _calls_in_doubt(task)
    if reply is not None and not (run.rolled_back or task.fallback_call or in_doubt):
        return conversation.messages[-1] if conversation.answer == reply else Message("assistant", reply)
    effects = [
        f"{each.tool_name}({json.dumps(each.arguments, ensure_ascii=False)}){', since undone' * each.undone}"
        for each in view.effects(run)
    ]
    notes = [
        "[This turn ended without a reply.]" if reply is None else reply,
        *([f"[Side effects of this turn: {'; '.join(effects)}.]"] if effects else []),
        *([f"[These calls failed, and may have taken effect: {'; '.join(in_doubt)}.]"] if in_doubt else []),
    ]
    return Message("assistant", "\n".join(notes))


def _calls_in_doubt(task: TaskState) -> list[str]:
    """Describe the failed calls that a provider may have acted on."""
    done = {call.intent.key for call in task.calls if call.intent and call.result}
    described = {
        call.intent.key: f"{call.intent.tool}({as_text(redact_data(view.arguments_of(call)))})"
        for call in task.calls
        if call.intent and call.used_key and call.intent.key not in done
    }
    return [*described.values()]
