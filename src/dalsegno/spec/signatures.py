"""How a user's function is called: which parameter gets what, and what it returns."""

import hashlib
import inspect
import json
import types
import typing
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import Parameter
from typing import Annotated, Any

import pydantic

from dalsegno.spec.context import Context
from dalsegno.spec.shapes import Misfit, Shape


@dataclass(frozen=True)
class Arguments:
    """A call's arguments: as the function takes them, as JSON data, and without those at their default."""

    values: Mapping[str, Any]
    data: dict[str, Any]
    chosen: dict[str, Any]

    def signature(self, tool_name: str) -> str:
        """Equal for identical calls, however the model spelled them."""
        return digest(tool_name, self.chosen)


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


class Signature:
    """With `context_first`, a first parameter with no annotation is the `Context`, whatever its name."""

    def __init__(self, function: Callable[..., Any], *, context_first: bool = False) -> None:
        self._function = function
        self._hints = _type_hints(function)
        bound = function.keywords if isinstance(function, partial) else {}
        self._parameters = [
            p
            for p in inspect.signature(function).parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD) and p.name not in bound
        ]
        self._contexts = {
            p.name for n, p in enumerate(self._parameters) if self._is_context(p, context_first and n == 0)
        }
        self._open = [p for p in self._parameters if p.name not in self._contexts]
        self.names = [p.name for p in self._open]
        self.required = [p.name for p in self._open if p.default is p.empty]

    def _is_context(self, parameter: Parameter, is_first: bool) -> bool:
        if parameter.name not in self._hints:
            return parameter.name == "ctx" or (is_first and parameter.default is parameter.empty)
        hint = self._hints[parameter.name]
        return hint is Context or Context in typing.get_args(hint)

    @cached_property
    def returns(self) -> Shape:
        return Shape(self._hints.get("return", Any))

    @cached_property
    def schema(self) -> dict[str, Any]:
        schema = self._model.model_json_schema()
        for titled in (schema, *schema["properties"].values()):
            titled.pop("title", None)
        return schema

    @cached_property
    def _model(self) -> type[pydantic.BaseModel]:
        # Fields go by alias, since a parameter may have a name that pydantic keeps for itself.
        fields: dict[str, Any] = {
            f"field_{n}": (
                Annotated[self._hints.get(p.name, Any), pydantic.Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for n, p in enumerate(self._open)
        }
        return pydantic.create_model("arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)

    def bind(self, text: str) -> Arguments:
        """Check arguments that come as a JSON object. Raises `Misfit`."""
        try:
            model = self._model.model_validate_json(text.strip() or "{}")
            dump = partial(model.model_dump, mode="json", by_alias=True, warnings=False)
            values = {name: value for name, (_, value) in zip(self.names, model, strict=True)}
            return Arguments(values, dump(), dump(exclude_defaults=True))
        except Exception as error:
            raise Misfit.of(error) from None

    def accepts(self, names: list[str]) -> bool:
        """Whether values of these names fill every required parameter, by name or else by position."""
        return set(self.required) <= self._matched(dict.fromkeys(names)).keys()

    def _matched(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        if any(name in values for name in self.names):
            return {name: values[name] for name in self.names if name in values}
        return dict(zip(self.required, values.values(), strict=False))

    def applied(self, values: Mapping[str, Any], context: Callable[[], Context]) -> Callable[[], Any]:
        """The function with everything filled in, ready to call."""
        given = {**self._matched(values), **{name: context() for name in self._contexts}}
        positional = [given.pop(p.name, p.default) for p in self._parameters if p.kind is p.POSITIONAL_ONLY]
        return partial(self._function, *positional, **given)


def _type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = function.__init__ if isinstance(function, type) else type(function).__call__  # type: ignore[misc]
    # A postponed annotation may name a local class, which is in reach only if the function uses it.
    scope: dict[str, Any] = {"Context": Context}
    if isinstance(function, types.FunctionType):
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):
                scope[name] = cell.cell_contents
    return typing.get_type_hints(function, localns=scope, include_extras=True)
