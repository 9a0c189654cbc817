"""Turn a CSV file's cells into inputs. A cell stays text, which a typed parameter then converts."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, get_args

from dalsegno.engine.program import Program
from dalsegno.engine.task_list import TaskList
from dalsegno.errors import ValidationError
from dalsegno.spec.signatures import Signature
from dalsegno.workflows.program import WorkflowProgram

_Schema = Mapping[str, Any]

_PLAIN = {0x2212: "-"} | {code + 0xFEE0: chr(code) for code in b"+,-.0123456789"}  # full-width forms
_DECIMAL_COMMA = re.compile(r"[+-]?\d+,\d+")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2}([,.\s'])\d{3}(?:\2\d{3})*)(?:(?!\2)[.,](\d+))?")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


@dataclass(frozen=True)
class _Parameter:
    """What a handler or a workflow declares about an input."""

    kinds: set[str]  # JSON schema's types, or for text with a format, that format
    choices: Sequence[object]
    has_other_default: bool  # than None


class Cells:
    """Reads the cells of one file, by the types of the pipeline's parameters."""

    def __init__(self, program: Program, separator: str) -> None:
        self._parameters = dict(_parameters(program))
        self._may_group_by_dots = separator == ";"  # a spreadsheet uses it where the comma is decimal

    def inputs(self, row: Mapping[str, str]) -> dict[str, Any]:
        """Raises a `ValidationError` for a cell that its parameter could misread."""
        inputs: dict[str, Any] = {}
        for name, text in row.items():
            parameter = self._parameters.get(name)
            if not parameter:
                inputs[name] = text
            elif text:
                inputs[name] = text if "string" in parameter.kinds else self._typed(name, text, parameter)
            elif "null" in parameter.kinds and not parameter.has_other_default:
                inputs[name] = None
            elif "string" in parameter.kinds or not parameter.has_other_default:
                inputs[name] = ""
        return inputs

    def _typed(self, name: str, text: str, parameter: _Parameter) -> object:
        if parameter.choices:
            return next((choice for choice in parameter.choices if str(choice) == text), text)
        if parameter.kinds & {"date", "date-time"} and _NUMBER.fullmatch(text):
            raise ValidationError(f"{name} is {text[:40]}, which is no date. Write it as 2026-01-31.")
        if parameter.kinds & {"integer", "number"}:
            return self._number(name, text, is_whole="number" not in parameter.kinds)
        return text

    def _number(self, name: str, typed: str, *, is_whole: bool) -> str:
        """Respell a number with a decimal point and no grouping."""
        text = typed.translate(_PLAIN)
        if _MAYBE_THOUSANDS.fullmatch(text):
            if "." in text and not (is_whole or self._may_group_by_dots):
                return text
            whole, rest = re.split("[.,]", text)
            raise ValidationError(
                f"{name} is {text}, which can be read two ways. Write {whole}{rest} or {whole}.{rest}0."
            )
        if grouped := _GROUPED.fullmatch(text):
            whole, mark, fraction = grouped.groups()
            return whole.replace(mark, "") + (f".{fraction}" if fraction else "")
        return text.replace(",", ".") if _DECIMAL_COMMA.fullmatch(text) else text


def _parameters(program: Program) -> Iterator[tuple[str, _Parameter]]:
    signatures: list[Signature] = [program.function] if isinstance(program, WorkflowProgram) else []
    if isinstance(program, TaskList):
        signatures = [task.handler.signature for task in program.plan.tasks.values() if task.handler]
    for signature, name in ((each, name) for each in signatures for name in each.names):
        root = signature.lenient_schema
        schema = root["properties"].get(name, {})
        options = [*_options(schema, root)]
        kinds = {kind for option in options if (kind := option.get("format", option.get("type")))}
        if "string" in kinds and _has_decimal(signature.hints.get(name)):  # its schema allows any text
            kinds.remove("string")
        if choices := [c for o in options for c in o.get("enum", [o["const"]] if "const" in o else [])]:
            kinds = kinds & {"null"} | {"choice"}
        if kinds:
            has_default = name not in root.get("required", ()) and schema.get("default", ...) is not None
            yield name, _Parameter(kinds, choices, has_default)


def _options(schema: _Schema, root: _Schema) -> Iterator[_Schema]:
    for option in schema.get("anyOf", [schema]):
        yield root["$defs"][option["$ref"].rpartition("/")[2]] if "$ref" in option else option


def _has_decimal(hint: object) -> bool:
    return hint is Decimal or any(map(_has_decimal, get_args(hint)))
