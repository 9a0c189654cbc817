"""Read a request: as the checks see it, and as a key by which a replay in another process knows it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import Any, NamedTuple

from pydantic_ai import messages as ai
from pydantic_ai.models import ModelRequestParameters
from pydantic_core import to_json

from dalsegno.integrations.pydantic_ai.replies import calls_of, text_of
from dalsegno.models import Message, Request, ToolSchema
from dalsegno.models.corrections import NO_ANSWER
from dalsegno.models.snapshots import snapshot_of_fields
from dalsegno.workflows.external import Fingerprint, key_data

_LOCAL_TO_A_PART = {"timestamp", "tool_call_id", "metadata"}
_TRANSPORT_SETTINGS = {"timeout", "request_timeout", "first_event_timeout", "max_retries", "extra_headers"}
_SENT_AS_TEXT = (ai.SystemPromptPart, ai.UserPromptPart, ai.RetryPromptPart)


class _Read(NamedTuple):
    """A message that has been read. The last two fields cover the history up to its end."""

    parts: list[dict[str, object]]  # their snapshots
    messages: tuple[Message, ...]
    fingerprint: Fingerprint
    start: int  # a provider does not read what it has compacted


class History:
    """The messages of an agent's latest request. A turn reads only those that are new or were edited."""

    def __init__(self) -> None:
        self._read = [_Read([], (), Fingerprint(), 0)]  # the first stands for no message

    def read(self, messages: Sequence[ai.ModelMessage]) -> tuple[tuple[Message, ...], str]:
        """Return the messages as the checks see them, and their fingerprint."""
        read, same = self._read, 0
        for earlier, message in zip(read[1:], messages, strict=False):
            if earlier.parts != [*map(vars, message.parts)]:
                break
            same += 1
        del read[same + 1 :]
        for message in messages[same:]:
            read.append(self._next(message))
        seen = chain.from_iterable([each.messages for each in read[read[-1].start :]])
        return tuple(seen), read[-1].fingerprint.text()

    def _next(self, message: ai.ModelMessage) -> _Read:
        *_, fingerprint, start = self._read[-1]
        for part in message.parts:
            fingerprint = fingerprint.followed_by(to_json(key_data(_without_local(vars(part)))))
            start = len(self._read) if isinstance(part, ai.CompactionPart) else start
        return _Read([*map(_snapshot, message.parts)], (*_as_messages(message),), fingerprint, start)


def _snapshot(part: object) -> dict[str, object]:
    """What is local to the part is in no key, so the quickest comparison will do for it."""
    fields = vars(part)
    return fields | snapshot_of_fields(_without_local(fields))


def _as_messages(message: ai.ModelMessage) -> Iterator[Message]:
    if isinstance(message, ai.ModelResponse):
        yield Message("assistant", text_of(message), calls_of(message))
        return
    for part in message.parts:
        if isinstance(part, ai.ToolReturnPart):
            text = part.content if isinstance(part.content, str) else part.model_response_str()
            yield Message("tool", text, tool_call_id=part.tool_call_id)
        elif isinstance(part, ai.RetryPromptPart) and part.tool_name:
            yield Message("tool", part.model_response(), tool_call_id=part.tool_call_id)
        elif isinstance(part, _SENT_AS_TEXT):
            pieces = [part.content] if isinstance(part.content, str) else part.content
            yield Message("user", "\n".join(each for each in pieces if isinstance(each, str)))


def count_system_parts(messages: Sequence[ai.ModelMessage]) -> int:
    """An agent's `system_prompt` leads its first message."""
    parts = messages[0].parts if messages else ()
    return len([*takewhile(lambda part: isinstance(part, ai.SystemPromptPart), parts)])


def with_correction(messages: list[ai.ModelMessage], correction: str) -> list[ai.ModelMessage]:
    """Some providers refuse a user's message straight after a tool's, so a turn is put between them."""
    follows_tool = any(each.role == "tool" for each in _as_messages(messages[-1]))
    between = [ai.ModelResponse([ai.TextPart(NO_ANSWER)])] if follows_tool else []
    return [*messages, *between, ai.ModelRequest([ai.UserPromptPart(correction)])]


def as_request(
    messages: tuple[Message, ...], settings: Mapping[str, Any], wanted: ModelRequestParameters
) -> Request:
    tools = (*wanted.function_tools, *wanted.output_tools)
    return Request(
        system="\n\n".join(part.content for part in wanted.instruction_parts or ()),
        messages=messages,
        tools=tuple(ToolSchema(t.name, t.description or "", t.parameters_json_schema) for t in tools),
        output_schema=wanted.output_object.json_schema if wanted.output_object else None,
        settings={
            "max_tokens": settings.get("max_tokens"),
            "context_management": any(v for k, v in settings.items() if k.endswith("context_management")),
        },
    )


def options_key(model: str, settings: Mapping[str, Any], wanted: ModelRequestParameters) -> object:
    """All that shapes a reply, but for the messages."""
    tools = sorted([*wanted.function_tools, *wanted.output_tools], key=lambda tool: tool.name)
    options = [
        model,
        [part.content for part in wanted.instruction_parts or ()],
        [(tool.name, tool.description, tool.parameters_json_schema, tool.strict) for tool in tools],
        [tool.unique_id for tool in wanted.native_tools],
        [wanted.output_mode, wanted.output_object, wanted.allow_text_output, wanted.thinking],
        {name: value for name, value in settings.items() if name not in _TRANSPORT_SETTINGS},
    ]
    return key_data(options)


def operation_key(arguments: object) -> object:
    """Return the arguments of a durable operation as JSON data. They may hold messages."""
    return _without_stamps(key_data(arguments))


def _without_local(part: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in part.items() if value is not None and name not in _LOCAL_TO_A_PART}


def _without_stamps(data: Any) -> Any:
    if isinstance(data, list):
        return [*map(_without_stamps, data)]
    if not isinstance(data, dict):
        return data
    if "parts" in data and data.get("kind") in ("request", "response"):
        return [data.get("instructions"), [*map(_without_local, data["parts"])]]
    return {name: _without_stamps(value) for name, value in data.items()}
