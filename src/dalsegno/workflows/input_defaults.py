"""Record what a `default_factory` makes for a workflow's inputs, so that a replay gets the same."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import MISSING, fields, is_dataclass
from functools import reduce
from operator import getitem
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.spec.canonical import canonical
from dalsegno.spec.details import with_details
from dalsegno.spec.tools import tool
from dalsegno.workflows.flow import Flow
from dalsegno.workflows.function import Function

STEP = "input_defaults"

_Default = tuple[list[Any], Any]  # its path in the inputs, and its JSON data


async def with_defaults(function: Function, inputs: Mapping[str, Any], flow: Flow) -> Mapping[str, Any]:
    """Return the inputs with the generated defaults filled in. If there are any, a step records them."""
    if not (function.generated_names or any(isinstance(each, dict | list) for each in inputs.values())):
        return inputs
    values = function.values(inputs)
    members = [(name, values[name], name in function.generated_names) for name in function.names]
    defaults = [*_among(members, inputs, [])]
    if not (defaults and _fits(function, _filled(inputs, defaults))):
        return inputs

    def generate() -> list[tuple[list[Any], Any]]:
        """The defaults that were generated for the inputs."""
        return defaults

    return with_details(_filled(inputs, await flow.call(tool(generate, name=STEP, idempotent=True))), values)


def _among(
    members: list[tuple[str, Any, bool]], given: Mapping[str, Any], path: list[Any]
) -> Iterator[_Default]:
    """Each member is a key, its value, and whether it has a factory. An empty value needs no record."""
    for key, value, has_factory in members:
        if key in given:
            yield from _inside(value, given[key], [*path, key])
        elif has_factory:
            others: list[object] = []
            data = canonical(value, others.append, keep_scale=True)
            if not others and data not in ([], {}, ""):
                yield [*path, key], data


def _inside(value: Any, given: object, path: list[Any]) -> Iterator[_Default]:
    if isinstance(given, dict):
        yield from _among(_members(value), given, path)
    elif isinstance(given, list) and isinstance(value, list | tuple) and len(value) == len(given):
        for n, each in enumerate(given):
            yield from _inside(value[n], each, [*path, n])


def _members(value: Any) -> list[tuple[str, Any, bool]]:
    from pydantic import BaseModel

    if isinstance(value, BaseModel):
        return [
            (
                field.validation_alias if isinstance(field.validation_alias, str) else name,
                getattr(value, name),
                field.default_factory is not None and name not in value.model_fields_set,
            )
            for name, field in type(value).model_fields.items()
        ]
    if is_dataclass(value):
        return [
            (f.name, getattr(value, f.name), f.default_factory is not MISSING)
            for f in fields(value)
            if f.init
        ]
    return [(key, each, False) for key, each in value.items()] if isinstance(value, dict) else []


def _filled(inputs: Mapping[str, Any], defaults: list[_Default]) -> dict[str, Any]:
    filled = deepcopy(dict(inputs))
    for (*path, key), data in defaults:
        reduce(getitem, path, filled)[key] = data
    return filled


def _fits(function: Function, inputs: Mapping[str, Any]) -> bool:
    """A default is not validated, so its own type may reject it as an input."""
    try:
        function.values(inputs)
    except ValidationError:
        return False
    return True
