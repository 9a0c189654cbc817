"""Rebuild the requests of a run from its journal, with the code that first built them."""

from collections import Counter
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dalsegno.engine import prompts, turns
from dalsegno.engine.context_window import ContextWindow, EarlierTurns
from dalsegno.engine.prompts import AgentSetup, Persona, Prompt, TaskMaterial
from dalsegno.engine.requests.external import ExternalReader
from dalsegno.engine.requests.notes import parts_in
from dalsegno.engine.requests.sent import SentRequest
from dalsegno.errors import RunNotFoundError
from dalsegno.files.references import FileTable
from dalsegno.journal import events
from dalsegno.journal.entries import Entry
from dalsegno.journal.events import ROOT
from dalsegno.journal.fold import apply
from dalsegno.journal.state import Conversation, RunState
from dalsegno.journal.store import Store
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.models.corrections import corrected

_Attempt = events.ModelReplied | events.AttemptFailed

_NOT_NOTED = (
    "the system prompt",
    "the tools",
    "the output schema, with which the first message may have ended",
    "the settings",
)
_NOT_NOTED_RETRY = "any correction or clipping after an earlier failed attempt"
_NOT_NOTED_CONTEXT = "any context that a task with no output passed on"
_FRAMEWORKS_OWN = (
    "the framework's settings other than the token limit, parts that are not text or calls, "
    "and any tool parameters or later system messages that are not shown"
)
_DELETED_TURNS = "the earlier turns of the chat, of which some have been deleted since"


def is_request(event: events.JournalEvent) -> bool:
    """Whether the event ends an attempt in which a model was sent a request."""
    if isinstance(event, events.AttemptFailed):
        return not (event.call or event.check) and event.usage.model_calls > 0
    return isinstance(event, events.ModelReplied)


def rebuild_requests(
    store: Store, entries: Sequence[Entry], only: Container[int] | None = None
) -> Iterator[SentRequest]:
    """Yield a run's requests in the order in which they ended. `only` has the numbers of their events."""
    run = RunState(entries[0].run_id)
    rebuilder = _Rebuilder(store, run)
    for entry in entries:
        event = entry.event
        if isinstance(event, _Attempt) and is_request(event):
            rebuilder.read_note(event)
            if only is None or entry.seq in only:
                yield rebuilder.request(entry, event)
        apply(run, event, entry.at.timestamp())
        rebuilder.follow(event)


def rebuild_prompts(entries: Sequence[Entry], only: Container[int]) -> dict[int, tuple[str, Message]]:
    """Return the system prompt and the user's message that open a conversation, by its first attempt's event.

    They are given again where a resume has changed them. This reads no other run.
    """
    run = RunState(entries[0].run_id)
    rebuilder, found = _Rebuilder(None, run), {}
    latest: dict[tuple[str, str], tuple[str, Message]] = {}
    for entry in entries:
        event = entry.event
        if isinstance(event, _Attempt) and is_request(event):
            basis, key = rebuilder.read_note(event), (event.task, event.scope)
            if entry.seq in only:
                opening = basis.build(Conversation())
                prompt = opening.system, opening.messages[-1]
                if prompt[1].role == "user" and latest.get(key) != prompt:
                    found[entry.seq] = latest[key] = prompt
        apply(run, event, entry.at.timestamp())
        rebuilder.follow(event)
    return found


@dataclass(frozen=True)
class _Basis:
    """How a conversation's requests are made, until its next note."""

    build: Callable[[Conversation], Request]
    unknown: tuple[str, ...] = ()
    earlier: EarlierTurns = field(default_factory=EarlierTurns)


class _Rebuilder:
    def __init__(self, store: Store | None, run: RunState) -> None:
        self._store, self._run = store, run
        self._files = FileTable(run.files, store.read_file) if store else FileTable(run.files)
        self._parts: dict[str, Any] = {}
        self._external = ExternalReader(run, self._parts, self._files)
        self._bases: dict[tuple[str, str], _Basis] = {}
        self._attempts: Counter[tuple[str, str]] = Counter()

    def follow(self, event: events.JournalEvent) -> None:
        match event:
            case events.RunStarted() | events.RunResumed():
                self._parts |= {} if self._run.start.is_workflow else parts_in(event.definition)
                self._attempts.clear()
                self._bases.clear()
            case events.ModelReplied():
                del self._attempts[event.task, event.scope]

    def read_note(self, event: _Attempt) -> _Basis:
        key, sent = (event.task, event.scope), event.sent or {}
        self._parts |= sent.get("parts", {})
        self._attempts[key] += 1
        if "agent" in sent:
            self._bases[key] = self._agents_basis(event, sent)
        elif "external" in sent:
            build = partial(self._external_request, self._parts[sent["external"]], sent["last"])
            self._bases[key] = _Basis(build, (_FRAMEWORKS_OWN,))
        elif key not in self._bases:
            self._bases[key] = self._unnoted_basis(event)
        return self._bases[key]

    def request(self, entry: Entry, event: _Attempt) -> SentRequest:
        key, sent, task = (event.task, event.scope), event.sent or {}, self._run.tasks[event.task]
        basis, conversation = self._bases[key], task.conversations[event.scope]
        request, is_reply = basis.build(conversation), isinstance(event, events.ModelReplied)
        window = ContextWindow(basis.earlier, request.messages, conversation)
        shrunk = vars(event) if is_reply else sent
        window.shrink_to(shrunk.get("clipped_to"), shrunk.get("dropped_turns", 0))
        messages = corrected(window.messages, sent["correction"]) if "correction" in sent else window.messages
        may_differ = _NOT_NOTED[0] in basis.unknown and self._attempts[key] > 1
        call = self._run.calls.get(event.scope)
        return SentRequest(
            **vars(replace(request, messages=messages)),
            seq=entry.seq,
            at=entry.at,
            task=event.task,
            scope=event.scope,
            delegate=call.request.name if call and call.request else None,
            model=event.model if isinstance(event, events.ModelReplied) else event.failure.source or "",
            attempt=self._attempts[key],
            failure=event.failure if isinstance(event, events.AttemptFailed) else None,
            unknown=basis.unknown + (_NOT_NOTED_RETRY,) * may_differ,
        )

    def _agents_basis(self, event: _Attempt, sent: Mapping[str, Any]) -> _Basis:
        noted = self._parts[sent["agent"]]
        setup = AgentSetup(
            persona=Persona(*self._parts[noted["persona"]]),
            delegates={name: Persona(*self._parts[n]) for name, n in noted.get("delegates", {}).items()},
            **self._offer(noted),
        )
        material = self._material(event.task, sent.get("context"))
        prompt = Prompt(material, setup, self._opening(event, material, setup.output_schema))
        if not (self._store and "turns" in sent):
            return _Basis(prompt.request)
        try:
            return _Basis(
                prompt.request, earlier=turns.as_noted(self._store, self._run.run_id, sent["turns"])
            )
        except RunNotFoundError:
            return _Basis(prompt.request, (_DELETED_TURNS,))

    def _unnoted_basis(self, event: _Attempt) -> _Basis:
        """A run from before the notes has its tasks' templates and its messages, and no more."""
        material = self._material(event.task, None)
        opening = self._opening(event, material, None)
        has_gap = event.scope == ROOT and any(not self._run.tasks[n].draft for n in material.sources[:1])
        return _Basis(
            lambda conversation: Request("", (opening, *conversation.messages)),
            _NOT_NOTED + (_NOT_NOTED_CONTEXT,) * has_gap,
        )

    def _external_request(self, noted: Mapping[str, Any], last: str, _: Conversation) -> Request:
        system = self._external.text(noted["system"])
        return Request(system, self._external.messages(last), **self._offer(noted))

    def _offer(self, noted: Mapping[str, Any]) -> dict[str, Any]:
        return {
            "tools": tuple(ToolSchema(*self._parts[name]) for name in noted.get("tools", ())),
            **{name: self._parts[noted[name]] for name in ("output_schema", "settings") if name in noted},
        }

    def _material(self, name: str, sources: Sequence[str] | None) -> TaskMaterial:
        run, task = self._run, self._run.tasks[name]
        inputs = run.steps[task.parent].started.arguments or {} if task.parent else run.start.inputs
        after = task.started.after if task.started else ()
        return TaskMaterial(run, name, inputs, self._files, after if sources is None else sources)

    def _opening(self, event: _Attempt, material: TaskMaterial, schema: dict[str, Any] | None) -> Message:
        if call := self._run.calls.get(event.scope):
            return prompts.delegated_task(call)
        return prompts.opening(material, schema)
