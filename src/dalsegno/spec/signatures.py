"""Inspect a user's function: which parameter gets what, and what it returns."""

import inspect
import json
import typing
from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import cached_property, partial
from inspect import Parameter
from types import MethodType
from typing import TYPE_CHECKING, Annotated, Any

from dalsegno.files.references import current_files
from dalsegno.models.surrogates import clean_json
from dalsegno.runtime.records import record
from dalsegno.spec.arguments import load_arguments, read_arguments
from dalsegno.spec.canonical import canonical, secret_in
from dalsegno.spec.context import Context
from dalsegno.spec.data import digest
from dalsegno.spec.type_codecs import SchemaError, TypeCodec, lenient

if TYPE_CHECKING:
    from pydantic import BaseModel


@record
class Arguments:
    """A call's arguments: as the function takes them, as JSON data, and without those at their default."""

    values: Mapping[str, Any]
    data: dict[str, Any]
    chosen: dict[str, Any]
    converted: Mapping[str, Any] | None = None  # the values, where the tool converts them itself

    @cached_property
    def _signatures(self) -> dict[str, str]:
        return {}

    def signature(self, tool_name: str) -> str:
        """Return a hash that is equal for identical calls, however the model spelled them."""
        if tool_name not in self._signatures:
            self._signatures[tool_name] = digest(tool_name, self.chosen, *self._secrets())
        return self._signatures[tool_name]

    def identity(self, tool_name: str) -> str:
        """Return a hash that is equal for equal values, also where their JSON or the defaults differ."""

        def describe(value: object) -> str:
            if type(value).__repr__ is object.__repr__:  # it shows an address, which another value may reuse
                return self.signature(tool_name)
            return secret_in(value) or repr(value)

        return digest(tool_name, canonical(self.converted or self.values, describe))

    def loop_key(self, tool_name: str) -> str:
        """Equal for calls in which the model chose equal values. Generated defaults do not count."""
        return digest(tool_name, canonical(self.chosen, repr), *self._secrets())

    def _secrets(self) -> list[str]:
        """Return the text of each secret, since JSON data shows them all as the same asterisks."""
        found: list[str | None] = []
        if "**********" in str(self.chosen):
            canonical(self.values, lambda value: found.append(secret_in(value)))
        return [secret for secret in found if secret]


def underlying_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function that holds the annotations of a partial, a wrapper, a class or an object."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = function.__init__ if isinstance(function, type) else type(function).__call__  # type: ignore[misc]
    found: Callable[..., Any] = inspect.unwrap(getattr(function, "__func__", function))
    return found


def own_contexts(function: Callable[..., Any]) -> list[str]:
    """Return the parameters that are annotated as dalsegno's `Context`, and not as another framework's."""
    names = getattr(underlying_function(function), "__globals__", {})

    def is_context(hint: object) -> bool:
        if isinstance(hint, str):
            return hint == "dalsegno.Context" or names.get(hint) is Context
        return hint is Context

    return [p.name for p in inspect.signature(function).parameters.values() if is_context(p.annotation)]


def _whole_signature(function: Callable[..., Any]) -> inspect.Signature:
    """A tool hides its `Context` from other frameworks, also from inside a decorator's wrapper."""
    if isinstance(function, partial):
        return inspect.signature(partial(_past_tools(function.func), *function.args, **function.keywords))
    return inspect.signature(_past_tools(function))


def _past_tools(function: Callable[..., Any]) -> Callable[..., Any]:
    if inspect.ismethod(function):
        return MethodType(_past_tools(function.__func__), function.__self__)
    found = inspect.unwrap(
        function, stop=lambda each: hasattr(each, "__signature__") or inspect.ismethod(each)
    )
    return _past_tools(found.function) if hasattr(type(found), "takes_own_context") else function


class Signature:
    """Sort a function's parameters into the `Context`, data, and defaults to leave alone (`lambda log=log:`).

    Args:
        context_first: For handlers. A first parameter with no annotation is the `Context`, whatever its
            name, and only annotated parameters have their defaults overridden.
    """

    def __init__(self, function: Callable[..., Any], *, context_first: bool) -> None:
        self._function, self._is_handler = function, context_first
        self.hints = typing.get_type_hints(
            underlying_function(function), localns={"Context": Context}, include_extras=True
        )
        self._signature = _whole_signature(function)
        kinds = {p.kind for p in self._signature.parameters.values()}
        self._is_all_positional = kinds <= {Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD}
        self._all_names = dict.fromkeys(self._signature.parameters)
        bound = function.keywords if isinstance(function, partial) else {}
        parameters = [p for p in self._signature.parameters.values() if p.name not in bound]
        self._rest = {p.kind: p.name for p in parameters if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
        named = [p for p in parameters if p.kind not in self._rest]
        self._contexts = {p.name for n, p in enumerate(named) if self._is_context(p, is_first=n == 0)}
        self._open = [p for p in named if p.name not in self._contexts and self._is_data(p)]
        passes_context_on = context_first and Parameter.VAR_POSITIONAL in self._rest and not self._open
        self.takes_context: bool = bool(self._contexts) or passes_context_on
        self.presumed_contexts = self._contexts - self.hints.keys() - {"ctx"}
        self.names = [p.name for p in self._open]
        self.required = [p.name for p in self._open if p.default is p.empty]

    def _is_context(self, parameter: Parameter, *, is_first: bool) -> bool:
        if parameter.name not in self.hints:
            is_required = parameter.default is parameter.empty
            return parameter.name == "ctx" or (self._is_handler and is_first and is_required)
        hint = self.hints[parameter.name]
        return hint is Context or Context in typing.get_args(hint)

    def _is_data(self, parameter: Parameter) -> bool:
        if parameter.name in self.hints or parameter.default is parameter.empty:
            return True
        return not self._is_handler and isinstance(parameter.default, str | int | float | None)

    @cached_property
    def returns(self) -> TypeCodec:
        codec = TypeCodec.of(self.hints.get("return", Any))
        codec.check_storable()
        return codec

    @cached_property
    def schema(self) -> dict[str, Any]:
        schema = self._model.model_json_schema()
        for titled in (schema, *schema["properties"].values()):
            titled.pop("title", None)
        return schema

    @cached_property
    def _model(self) -> type["BaseModel"]:
        import pydantic

        # Fields go by alias, since a parameter may have a name that pydantic keeps for itself.
        fields: dict[str, Any] = {
            f"field_{n}": (
                Annotated[self.hints.get(p.name, Any), pydantic.Field(alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for n, p in enumerate(self._open)
        }
        model = pydantic.create_model("arguments", __config__=pydantic.ConfigDict(extra="forbid"), **fields)
        model.model_rebuild()  # raises if a field's type names something undefined
        return model

    def bind(self, text: str) -> Arguments:
        """Check arguments that come as a JSON object. Raises `SchemaError`."""
        from pydantic.fields import FieldInfo

        try:
            model = self._validate(clean_json(text).strip() or "{}")
            dump = partial(model.model_dump, mode="json", by_alias=True, warnings=False)
            values = {  # pydantic hands out copies of defaults, and the function should get its own
                p.name: current_files().with_files(value)
                if name in model.model_fields_set or isinstance(p.default, FieldInfo)
                else p.default
                for p, (name, value) in zip(self._open, model, strict=True)
            }
            return Arguments(values, dump(), dump(exclude_defaults=True, exclude_unset=True))
        except Exception as error:
            raise SchemaError.of(error) from None

    def _validate(self, text: str) -> "BaseModel":
        """Validate the text as it was sent first, since a parameter's own validator may expect that."""
        sent = load_arguments(text)
        meant = read_arguments(sent, self.lenient_schema)
        try:
            return self._model.model_validate_json(text)
        except Exception:
            if meant == sent:
                raise
        return self._model.model_validate_json(json.dumps(meant))

    @cached_property
    def lenient_schema(self) -> dict[str, Any]:
        """The schema, with anything allowed for a type that has none, as a handler's parameter may."""
        return self._model.model_json_schema(schema_generator=lenient())

    def accepts(self, names: list[str]) -> bool:
        """Whether values of these names fill every required parameter, by name or else by position."""
        return set(self.required) <= self._matched(dict.fromkeys(names)).keys()

    def selected(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Select the arguments of another function that this one takes."""
        return values if self._rest else self._matched(values)

    def copied(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Copy the arguments, so that the function can't change them for its next attempt."""
        defaults = {p.name: p.default for p in self._open}
        return {name: v if v is defaults.get(name) else deepcopy(v) for name, v in values.items()}

    def _matched(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        if any(name in values for name in self.names):
            return {name: values[name] for name in self.names if name in values}
        return dict(zip(self.names, values.values(), strict=False))

    def applied(self, values: Mapping[str, Any], context: Callable[[], Context]) -> Callable[[], Any]:
        """Return the function with all its arguments bound."""
        filled = {**self._matched(values), **{name: context() for name in self._contexts}}
        args, kwargs = self._rest.get(Parameter.VAR_POSITIONAL), self._rest.get(Parameter.VAR_KEYWORD)
        if args and not self.names:  # a wrapper that passes on whatever it gets
            filled[args] = (context(),) if self._is_handler and not self._contexts else (*values.values(),)
        elif kwargs and (not self.names or values.keys() & self.names):
            filled[kwargs] = {name: value for name, value in values.items() if name not in self.names}
        return self._bound_to(filled)

    def _bound_to(self, values: dict[str, Any]) -> Callable[[], Any]:
        if self._is_all_positional and values.keys() == self._all_names.keys():
            return partial(self._function, *map(values.get, self._all_names))
        call = inspect.BoundArguments(self._signature, values)
        call.apply_defaults()
        return partial(self._function, *call.args, **call.kwargs)
