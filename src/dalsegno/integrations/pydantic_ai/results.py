"""Store a tool's result, and beside it whatever else the framework needs back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from pydantic_ai.messages import BinaryContent, ToolReturn, is_multi_modal_content
from pydantic_core import to_jsonable_python

from dalsegno.files import File
from dalsegno.journal.envelopes import enveloped, opened
from dalsegno.models.surrogates import clean_text
from dalsegno.spec.data import exceeded_limit
from dalsegno.workflows.external import NoEffect

_NOTHING = {"kind": "tool_return", "result": None}
_TOO_LARGE = "The call succeeded, but its result {}, which is too much to record."
_PUT_OFF = ("approval_required", "call_deferred")


def split(result: object) -> tuple[Any, Any]:
    """Return the tool's own result as JSON data, and the whole for the framework to encode if it is more."""
    own = result.return_value if isinstance(result, ToolReturn) else result
    if too_much := exceeded_limit(own):
        return _TOO_LARGE.format(too_much), None
    files: list[object] = []
    kept = _with_files_kept(own, files)
    if isinstance(result, ToolReturn):
        whole = replace(result, return_value=kept, metadata=_with_files_kept(result.metadata, []))
        return _with_files_named(kept), whole
    return (_with_files_named(kept), kept) if files else (kept, None)


def as_data(value: object) -> Any:
    """Return JSON data for any value. What pydantic can't convert becomes text."""
    try:
        return to_jsonable_python(
            value, by_alias=True, bytes_mode="base64", inf_nan_mode="null", fallback=str
        )
    except Exception:  # the tool has run, so a serializer's fault must not lose its result
        return repr(value)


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
    if too_much := exceeded_limit([own, encoded]):
        own, encoded = _TOO_LARGE.format(too_much), _NOTHING
    envelope = {"operation": encoded, "usage": usage} if usage or encoded != _NOTHING else None
    data = enveloped(own, envelope)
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
