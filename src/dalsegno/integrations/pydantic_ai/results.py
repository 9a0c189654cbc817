"""Store a tool's result, and beside it whatever else the framework needs back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pydantic_ai.messages import BinaryContent, ToolReturn, is_multi_modal_content

from dalsegno.files import File
from dalsegno.journal.envelopes import opened
from dalsegno.models.surrogates import clean_text
from dalsegno.spec.data import exceeded_limit
from dalsegno.workflows.external import NoEffect, as_data, storable

_NOTHING = {"kind": "tool_return", "result": None}
_PUT_OFF = ("approval_required", "call_deferred")


def split(result: object) -> tuple[Any, Any]:
    """Return the tool's own result as JSON data, and the whole for the framework to encode if it is more."""
    own = result.return_value if isinstance(result, ToolReturn) else result
    if exceeded_limit(own):  # `stored` leaves it out
        return own, None
    files: list[object] = []
    kept = _with_files_kept(own, files)
    if isinstance(result, ToolReturn):
        whole = replace(result, return_value=kept, metadata=_with_files_kept(result.metadata, []))
        return _with_files_named(kept), whole
    return (_with_files_named(kept), kept) if files else (kept, None)


def _with_files_kept(value: Any, files: list[object]) -> Any:
    if isinstance(value, str):
        return clean_text(value)
    if isinstance(value, File):
        value = BinaryContent(value.data, media_type=value.media_type)
    if is_multi_modal_content(value):
        files.append(value)
        return value
    if isinstance(value, list | tuple):
        return [_with_files_kept(each, files) for each in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _with_files_kept(each, files) for key, each in value.items()}
    return as_data(value)


def _with_files_named(value: Any) -> Any:
    if isinstance(value, list):
        return [*map(_with_files_named, value)]
    if isinstance(value, dict):
        return {key: _with_files_named(each) for key, each in value.items()}
    return f"[{value.kind} {value.identifier}]" if is_multi_modal_content(value) else value


def stored(own: Any, encoded: dict[str, Any], usage: object) -> Any:
    """`encoded` is the result of the framework's operation, and `usage` what the tool's delegates used."""
    envelope = {"operation": encoded, "usage": usage} if usage or encoded != _NOTHING else None
    data = storable(own, envelope)
    return NoEffect(data) if encoded["kind"] in _PUT_OFF else data


def encoded(data: Any) -> object:
    envelope = opened(data)[1]
    return envelope["operation"] if envelope else _NOTHING


def usage_in(data: Any) -> object:
    envelope = opened(data)[1]
    return envelope and envelope["usage"]


def restored(data: Any, decoded: Any) -> Any:
    """`decoded` is what the framework has made of `encoded(data)`."""
    return _with_files_kept(opened(data)[0], []) if decoded is None else decoded
