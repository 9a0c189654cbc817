"""Describe a request by what shapes its reply, so that a replay in another process recognises it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_ai.messages import ModelMessage
from pydantic_ai.models import ModelRequestParameters

from dalsegno.workflows.external import fingerprint, key_data

_LOCAL_TO_A_PART = {"timestamp", "tool_call_id", "metadata"}
_TRANSPORT_SETTINGS = {"timeout", "request_timeout", "first_event_timeout", "max_retries", "extra_headers"}


def request_key(
    model: str, messages: Sequence[ModelMessage], settings: Mapping[str, Any], wanted: ModelRequestParameters
) -> object:
    tools = sorted([*wanted.function_tools, *wanted.output_tools], key=lambda tool: tool.name)
    parts = [_without_local(vars(part)) for message in messages for part in message.parts]
    options = [
        model,
        [part.content for part in wanted.instruction_parts or ()],
        [(tool.name, tool.description, tool.parameters_json_schema, tool.strict) for tool in tools],
        [tool.unique_id for tool in wanted.native_tools],
        [wanted.output_mode, wanted.output_object, wanted.allow_text_output, wanted.thinking],
        {name: value for name, value in settings.items() if name not in _TRANSPORT_SETTINGS},
    ]
    return [key_data(options), fingerprint(parts)]


def stable(arguments: object) -> object:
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
