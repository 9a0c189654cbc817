"""Keep what another framework needs back with a tool's result. All other readers take the result alone."""

from typing import Any

_RESULT, _ENVELOPE = "$result", "$envelope"


def enveloped(result: Any, envelope: Any) -> Any:
    """Return the data to record. Both arguments are JSON data, and `envelope` may be `None`."""
    if envelope is None and not _is_enveloped(result):
        return result
    return {_RESULT: result, _ENVELOPE: envelope}


def opened(data: Any) -> tuple[Any, Any]:
    """Return the tool's own result, and the envelope or `None`."""
    return (data[_RESULT], data[_ENVELOPE]) if _is_enveloped(data) else (data, None)


def own_result(data: Any) -> Any:
    return data[_RESULT] if _is_enveloped(data) else data


def _is_enveloped(data: Any) -> bool:
    return isinstance(data, dict) and data.keys() == {_RESULT, _ENVELOPE}
