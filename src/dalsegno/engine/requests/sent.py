"""The record that `Runs.requests` returns."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from dalsegno.failures import Failure, redact_data
from dalsegno.failures.secrets import hiding_values
from dalsegno.models import Message, Request


@dataclass(frozen=True, kw_only=True)
class SentRequest(Request):
    """A request as a model was given it, except that its `settings` have no credentials.

    Attributes:
        seq: The number of the event that has its reply or its failure. `at` is that event's time.
        scope: Empty in a task's own conversation. In a delegate's it is the id of the call to it.
        delegate: The name by which that delegate was called.
        attempt: Counts the tries for one reply from 1, over the model and its fallbacks.
        failure: Why the attempt gave no reply.
        unknown: What the journal does not have, in words. Those parts are left empty.
    """

    seq: int
    at: datetime
    task: str
    scope: str
    delegate: str | None
    model: str
    attempt: int
    failure: Failure | None
    unknown: tuple[str, ...]
    _secrets: frozenset[str] = field(default=frozenset(), repr=False, compare=False)  # those of its run

    def to_dict(self) -> dict[str, Any]:
        """Return it as JSON data, redacted. A file is given by its name, type and size."""
        with hiding_values(self._secrets):
            return self._data()

    def _data(self) -> dict[str, Any]:
        content = {
            "system": self.system,
            "messages": [*map(_message_data, self.messages)],
            "settings": dict(self.settings),
        }
        return {
            **{
                name: getattr(self, name) for name in ("seq", "task", "scope", "delegate", "model", "attempt")
            },
            "at": self.at.isoformat(),
            **redact_data(content),
            "tools": [schema_data(vars(tool)) for tool in self.tools],
            "withheld_tools": [schema_data(vars(tool)) for tool in self.withheld_tools],
            "output_schema": schema_data(self.output_schema),
            "failure": self.failure and self.failure.replace(partial_text=None).to_dict(),
            "unknown": list(self.unknown),
        }


def _message_data(message: Message) -> dict[str, Any]:
    rest = {
        "tool_calls": [vars(call) for call in message.tool_calls],
        "tool_call_id": message.tool_call_id,
        "is_error": message.is_error,
        "files": [{"name": f.name, "media_type": f.media_type, "size": f.size} for f in message.files],
    }
    return {"role": message.role, "text": message.text, **{name: v for name, v in rest.items() if v}}


def schema_data(schema: Any, name: str = "") -> Any:
    """Redact a schema's texts. A parameter named `password` keeps its type, and loses its default."""
    if not isinstance(schema, dict):
        return (
            [schema_data(each, name) for each in schema] if isinstance(schema, list) else redact_data(schema)
        )
    return {
        key: redact_data({name: value})[name]
        if key in ("default", "const", "examples") and name not in ("", "properties")
        else schema_data(value, key)
        for key, value in schema.items()
    }
