"""Copy a record, such as a run's summary or a review's request, without its secrets."""

from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, cast

from dalsegno.failures import Failure, hiding_fields, redact_data, redact_output
from dalsegno.failures.json_text import json_in
from dalsegno.outputs import EnsembleOutput, ReviewRequest, TaskOutput

_T = TypeVar("_T")

# These are left as they are, because links, forms and commands find things by them.
_IDENTIFIERS = {"id", "run_id", "pipeline", "task_name", "tool_name", "name", "idempotency_key", "call_id"}
# These hold only dalsegno's own words and numbers.
_NOT_TEXT = {"seq", "at", "tone", "status", "kind", "usage", "counts", "action", "closed_at", "gate"}
# These are recorded without their defaults, and a parameter's name is no secret.
_SCHEMAS = {"schema", "result_schema"}
_KEPT = _IDENTIFIERS | _NOT_TEXT | _SCHEMAS


def redacted(value: _T) -> _T:
    """Copy a record, or a list of them, without the secrets in any of its fields."""
    copy: Any
    match value:
        case None | int() | float():
            copy = value
        case str() | dict() | tuple() if not value:
            copy = value
        case Failure():
            copy = value.replace()
        case EnsembleOutput():
            copy = _redacted_run(value)
        case ReviewRequest():
            copy = _redacted_request(value)
        case TaskOutput():
            copy = _redacted_output(value)
        case list() if all(is_dataclass(item) or isinstance(item, Failure) for item in value):
            copy = [*map(redacted, value)]
        case _ if is_dataclass(value) and not isinstance(value, type):
            copy = _redacted_fields(value)
        case _:
            copy = redact_data(value)
    return cast(_T, copy)


def _redacted_run(run: EnsembleOutput) -> EnsembleOutput:
    """A run may have 100,000 outputs and effects, so this drops what no summary shows."""
    arguments = redact_data([effect.arguments for effect in run.effects])
    return replace(
        _redacted_fields(replace(run, completed_outputs=[], effects=[], missing={})),
        completed_outputs=[replace(output, raw="", parsed=None) for output in run.completed_outputs],
        effects=[replace(e, arguments=a, result=None) for e, a in zip(run.effects, arguments, strict=True)],
        missing={name: redact_data(why) for name, why in run.missing.items()},  # a task may be named "auth"
    )


def _redacted_request(request: ReviewRequest) -> ReviewRequest:
    with hiding_fields(request.arguments):
        shown = _redacted_fields(request)
        if request.output and request.tool_name:  # a tool's result, which is not the run's output
            return replace(shown, output=TaskOutput(request.task_name, redact_data(request.output.raw)))
        return shown


def _redacted_output(output: TaskOutput) -> TaskOutput:
    """Prose loses only what is certainly a secret. JSON also loses its fields with secret-like names."""
    clean = redact_output if json_in(output.raw) is None else redact_data
    return replace(output, raw=clean(output.raw), parsed=None)


def _redacted_fields(record: _T) -> _T:
    names = [field.name for field in fields(record) if field.name not in _KEPT]  # type: ignore[arg-type]
    return replace(record, **{name: redacted(getattr(record, name)) for name in names})  # type: ignore[type-var]
