"""What a tool takes and returns."""

from __future__ import annotations

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from agents import FunctionTool, ToolOutputFileContent, ToolOutputImage, ToolOutputText, function_tool
from agents.function_schema import function_schema
from pydantic import BaseModel, ValidationError

from dalsegno.files import File
from dalsegno.models.formats.attachments import data_url, pdf_fields
from dalsegno.runtime.threads import call_within
from dalsegno.spec.data import exceeded_limit
from dalsegno.spec.foreign import ForeignFunction
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError, TypeCodec


@dataclass(frozen=True)
class ToolSignature:
    check: Callable[[dict[str, Any]], None]
    takes_context: bool
    returns: TypeCodec | None = None

    def load(self, data: Any) -> Any:
        """Give a recorded result its declared type, as `tool_use_behavior` and the model would see it."""
        parts = data if isinstance(data, list) else [data]
        if any(isinstance(part, File) for part in parts):
            return [*map(_content, parts)]
        with suppress(SchemaError):
            if self.returns and not isinstance(data, str | None):
                return self.returns.load(data)
        return data


def _content(part: object) -> object:
    if not isinstance(part, File):
        return ToolOutputText(text=str(part))
    return (
        ToolOutputImage(image_url=data_url(part))
        if part.is_image
        else ToolOutputFileContent.model_validate(pdf_fields(part))
    )


def signature_of(tool: FunctionTool, function: Callable[..., Any] | None) -> ToolSignature:
    if function is None:
        return ToolSignature(partial(_check_schema, tool), takes_context=tool._mcp_tool_binding is None)
    return _read_signature(function if hasattr(function, "__name__") else function.__call__)  # type: ignore[operator]


@lru_cache(maxsize=1024)
def _read_signature(function: Callable[..., Any]) -> ToolSignature:
    schema = function_schema(function, use_docstring_info=False, strict_json_schema=False)
    returns = None
    with suppress(Exception):  # the SDK accepts a result of any type, or of none
        returns = TypeCodec(schema.return_annotation)
    return ToolSignature(partial(_check_model, schema.params_pydantic_model), schema.takes_context, returns)


def _check_model(model: type[BaseModel], arguments: dict[str, Any]) -> None:
    with suppress(ValidationError):
        model.model_validate_json(json.dumps(arguments))  # a strict date or enum is written as JSON
        return
    try:
        model.model_validate(arguments)
    except ValidationError as error:
        raise SchemaError.of(error) from None


def _check_schema(tool: FunctionTool, arguments: dict[str, Any]) -> None:
    from jsonschema.validators import validator_for
    from referencing import Registry

    schema = tool.params_json_schema
    if tool.strict_json_schema:  # which lists the optional parameters as required too
        schema = {**schema, "required": []}
    for error in validator_for(schema)(schema, registry=Registry()).iter_errors(arguments):
        raise SchemaError(f"{error.json_path}: {error.message}")


def data_or_text(result: object) -> object:
    """The SDK sends the model `str(result)`, so that stands in for a result that is not data."""
    if isinstance(result, str) or exceeded_limit(result):
        return result
    try:
        TypeCodec.of(Any).dump(result)
    except SchemaError:
        return str(result)
    return result


@lru_cache(maxsize=1024)
def as_function_tool(tool: AnyTool) -> FunctionTool:
    """Offer a `@tool` that has no decorator of the SDK's."""
    if not isinstance(foreign := tool.function, ForeignFunction):
        return function_tool(tool, name_override=tool.name, strict_mode=False)

    async def invoke(_: object, text: str) -> Any:
        return await call_within(foreign.applied(json.loads(text)), None)

    return FunctionTool(tool.name, tool.description, tool.schema.parameters, invoke, strict_json_schema=False)
