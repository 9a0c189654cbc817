"""An agent's messages as the checks, the journal and the model get them. Each is read once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby
from operator import attrgetter
from typing import Any

from langchain_core.messages import AIMessage, AnyMessage, HumanMessage, ToolMessage
from pydantic_core import PydanticSerializationError

from dalsegno.engine import prompts
from dalsegno.integrations.langchain.transcript import label
from dalsegno.models import Message, ToolCall
from dalsegno.models.corrections import NO_ANSWER
from dalsegno.models.langchain_messages import PerMessage
from dalsegno.models.langchain_replies import as_json
from dalsegno.models.surrogates import clean_data
from dalsegno.workflows.external import Fingerprint, fingerprint, key_json

_NO_MESSAGES = Fingerprint()


class _Entry:
    """What is read from one message.

    Attributes:
        key: The message without its ids. `json` is that as JSON, unless it has a lone surrogate.
        is_plain: The model is sent it as it is, with nothing before it.
        hashed: The fingerprints of its latest history, before it and with it.
    """

    def __init__(self, message: AnyMessage) -> None:
        calls, text = vars(message).get("tool_calls", ()), str(message.text)
        if isinstance(message, ToolMessage):
            self.view = Message(
                "tool", text, tool_call_id=message.tool_call_id, is_error=message.status == "error"
            )
        else:
            made = tuple(ToolCall(each["id"] or "", each["name"], as_json(each["args"])) for each in calls)
            self.view = Message("assistant" if isinstance(message, AIMessage) else "user", text, made)
        self.kind = message.type
        self.key = [
            self.kind,
            message.name,
            message.content,
            [(each["name"], each["args"]) for each in calls],
        ]
        try:
            self.json = key_json(self.key)
        except PydanticSerializationError:
            self.json = b""
        self.is_plain = bool(self.json) and label(message).keys().isdisjoint(("correction", "loop_warning"))
        self.hashed: tuple[Fingerprint | None, Fingerprint] = None, _NO_MESSAGES
        self.is_twin = "same_as" in label(message)

    @cached_property
    def order(self) -> str:
        return repr(self.key) if self.kind == "tool" else ""


_entries: PerMessage[_Entry] = PerMessage()


class History:
    """The messages of one request."""

    def __init__(self, messages: Sequence[AnyMessage]) -> None:
        self.messages, self._entries = messages, _entries.map(_Entry, messages)
        if any(map(attrgetter("is_twin"), self._entries)):
            self.messages = _with_shared_results(messages)
            self._entries = _entries.map(_Entry, self.messages)

    def view(self) -> tuple[Message, ...]:
        return tuple(map(attrgetter("view"), self._entries))

    def fingerprint(self) -> str:
        """The results of one reply count in any order."""
        entries = self._entries
        if "tooltool" in "".join(map(attrgetter("kind"), entries)):
            groups = groupby(entries, key=attrgetter("kind"))
            entries = [each for _, group in groups for each in sorted(group, key=attrgetter("order"))]
        if not all(map(attrgetter("json"), entries)):
            return fingerprint([each.key for each in entries])
        so_far = _NO_MESSAGES
        for each in entries:
            before, after = each.hashed
            if before is not so_far:
                _, after = each.hashed = so_far, so_far.followed_by(each.json)
            so_far = after
        return so_far.text()

    def to_send(self, correction: str | None, *, loop_warning: bool) -> list[AnyMessage]:
        """Return the messages with this attempt's warning and correction at the end.

        Both stay out of the agent's state, but are sent again before the reply that they led to, since the
        signature of that reply's thinking covers them.
        """
        sent: list[AnyMessage] = []

        def add(correction: str | None = None, loop_warning: bool = False, **_: Any) -> None:
            if loop_warning and sent and isinstance(sent[-1], ToolMessage):
                sent[-1] = _with_loop_warning(sent[-1])
            if correction:  # some providers refuse a user's message after a tool's, or two in a row
                sent.extend([AIMessage(NO_ANSWER), HumanMessage(correction)])

        for message, entry in zip(self.messages, self._entries, strict=True):
            if not entry.is_plain:
                add(**label(message))
            sent.append(message if entry.json else _without_surrogates(message))
        add(clean_data(correction), loop_warning)
        return sent


def _with_shared_results(messages: Sequence[AnyMessage]) -> list[AnyMessage]:
    """Give each call that was in its reply twice the other one's result, which was not known at the time."""
    shared: list[AnyMessage] = []
    for _, group in groupby(messages, key=lambda message: message.type):
        turn = list(group)
        results = {each.tool_call_id: each for each in turn if isinstance(each, ToolMessage)}
        for message in turn:
            if other := results.get(label(message).get("same_as", "")):
                text = str(other.text) if other.status == "error" else prompts.repeated(other.text)
                shared.append(message.model_copy(update={"content": text, "status": other.status}))
            else:
                shared.append(message)
    return shared


def _with_loop_warning(result: ToolMessage) -> ToolMessage:
    content, warning = result.content, prompts.LOOP_WARNING
    warned = (
        f"{content}\n\n{warning}"
        if isinstance(content, str)
        else [*content, {"type": "text", "text": warning}]
    )
    return result.model_copy(update={"content": warned})


def _without_surrogates(message: AnyMessage) -> AnyMessage:
    fields = {name: getattr(message, name) for name in ("content", "tool_calls") if hasattr(message, name)}
    return message.model_copy(update=clean_data(fields))
