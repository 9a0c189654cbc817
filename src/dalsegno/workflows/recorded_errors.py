"""A step's error as JSON data and back, so that a replay raises what the first run raised."""

from typing import Any

from dalsegno import errors
from dalsegno.errors import TaskExecutionError
from dalsegno.failures import Failure

_ERRORS = {
    name: value
    for name, value in vars(errors).items()
    if isinstance(value, type) and issubclass(value, TaskExecutionError)
}


def error_to_data(error: TaskExecutionError) -> dict[str, Any]:
    """The fields that the engine has set. Those that describe the whole run are added when it ends."""
    fields = {
        name: value for name, value in vars(error).items() if name not in ("output", "effects", "__notes__")
    }
    if "errors" in fields:
        fields["errors"] = [error_to_data(each) for each in fields["errors"]]
    kind = next(cls.__name__ for cls in type(error).__mro__ if _ERRORS.get(cls.__name__) is cls)
    return {**fields, "type": kind, "failure": error.failure.to_dict()}


def error_from_data(data: dict[str, Any]) -> TaskExecutionError:
    """A stored name only ever selects one of dalsegno's own error classes."""
    fields: dict[str, Any] = {**data, "failure": Failure.from_dict(data["failure"])}
    kind = _ERRORS.get(fields.pop("type"), TaskExecutionError)
    if "errors" in fields:
        fields["errors"] = [error_from_data(each) for each in fields["errors"]]
    error = kind.__new__(kind, fields["problem"])
    vars(error).update(fields)
    return error
