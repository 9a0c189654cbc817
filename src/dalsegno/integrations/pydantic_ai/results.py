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


def stored(own: Any, encoded: dict[str, Any], **beside: object) -> Any:
    """`encoded` is the result of the framework's operation."""
    is_plain = encoded == _NOTHING and not any(beside.values())
    data = storable(own, None if is_plain else {"operation": encoded, **beside})
    return NoEffect(data) if encoded["kind"] in _PUT_OFF else data


def envelope_of(data: Any) -> dict[str, Any]:
    envelope: dict[str, Any] = opened(data)[1] or {"operation": _NOTHING}
    return envelope


def restored(data: Any, decoded: Any) -> Any:
    """`decoded` is what the framework has made of its operation's result."""
    return _with_files_kept(opened(data)[0], []) if decoded is None else decoded
