"""The conversation that the SDK gives each request whole, read only from where it is new."""

from __future__ import annotations

from typing import Any

from dalsegno.models import Message, ToolCall
from dalsegno.models.snapshots import snapshot_of_fields
from dalsegno.models.surrogates import clean_data
from dalsegno.workflows.external import Fingerprint, is_broken, key_json


class History:
    """The input of a run's latest request.

    Attributes:
        items: As they are sent, without what servers reject: lone surrogates, and arguments that are no JSON.
        messages: As the checks on replies read them.
    """

    def __init__(self) -> None:
        self.items: list[Any] = []
        self.messages: list[Message] = []
        self.fingerprint = Fingerprint()
        self.system_messages = 0  # those that lead the input
        self._snapshots: list[object] = []

    def extended_to(self, input: str | list[Any], call_ids: set[str]) -> History:
        """Return this history with the new items, or a new one if an earlier item has changed."""
        items = [{"role": "user", "content": input}] if isinstance(input, str) else input
        if self._snapshots != items[: len(self._snapshots)]:
            return History().extended_to(items, call_ids)
        new = items[len(self._snapshots) :]
        self._snapshots += map(_snapshot, new)
        for item in clean_data(new):
            self.fingerprint = self.fingerprint.followed_by(key_json(item))
            self._read(item)
            is_call = item.get("type") == "function_call"
            self.items.append(
                {**item, "arguments": "{}"} if is_call and is_broken(item["arguments"]) else item
            )
            if is_call:
                call_ids.add(item["call_id"])
        return self

    def _read(self, item: dict[str, Any]) -> None:
        kind, messages = item.get("type", "message"), self.messages
        if kind == "function_call":
            call = ToolCall(item["call_id"], item["name"], item["arguments"])
            turn = (
                messages.pop() if messages and messages[-1].role == "assistant" else Message("assistant", "")
            )
            messages.append(Message("assistant", turn.text, (*turn.tool_calls, call)))
        elif kind == "function_call_output":
            messages.append(Message("tool", _text(item["output"]), tool_call_id=item["call_id"]))
        elif kind == "message":
            is_reply = item.get("role") == "assistant"
            if item.get("role") in ("system", "developer") and len(messages) == self.system_messages:
                self.system_messages += 1
            messages.append(Message("assistant" if is_reply else "user", _text(item.get("content") or "")))


def _snapshot(item: dict[str, Any]) -> dict[str, object]:
    """The SDK keeps more of an item's fields in `provider_data`."""
    copy, more = snapshot_of_fields(item), item.get("provider_data")
    return copy | {"provider_data": snapshot_of_fields(more)} if type(more) is dict else copy


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
