"""A workflow's function: which parameter gets the flow, which get the inputs, and what it returns."""

import inspect
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from inspect import Parameter
from typing import Any

from dalsegno.errors import PromptTemplateError, ValidationError
from dalsegno.files.references import current_files
from dalsegno.journal.codec import dumps
from dalsegno.spec.agent import Agent
from dalsegno.spec.canonical import canonical
from dalsegno.spec.classes import changed_parts
from dalsegno.spec.data import exceeded_limit
from dalsegno.spec.details import DETAILS, details_of, restored, without_details
from dalsegno.spec.signatures import Signature, underlying_function
from dalsegno.spec.type_codecs import SchemaError, TypeCodec


class BaseFlow:
    """What a parameter is annotated with to get the flow."""


class Function(Signature):
    """`agents` may be named by role, and `substitute` is what `swap` has arranged."""

    def __init__(
        self, function: Callable[..., Any], name: str, agents: list[Agent], substitute: Callable[[Any], Any]
    ) -> None:
        super().__init__(function, context_first=False)
        self.name, self.agents, self.substitute = name, agents, substitute
        self.package = str(getattr(underlying_function(function), "__module__", "")).partition(".")[0]
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            underlying_function(function)
        )
        self.flow_types = [self.hints.get(name) for name in self._contexts]
        self.generated_names = {p.name for p in self._open if getattr(p.default, "default_factory", None)}

    def _is_context(self, parameter: Parameter, *, is_first: bool) -> bool:
        hint = self.hints.get(parameter.name)
        return (
            parameter.name == "flow"
            if hint is None
            else isinstance(hint, type) and issubclass(hint, BaseFlow)
        )

    def _is_data(self, parameter: Parameter) -> bool:
        return True

    @cached_property
    def returns(self) -> TypeCodec:
        return super().returns.exact()

    def as_data(self, inputs: Mapping[str, Any], *, keep_scale: bool) -> dict[str, Any]:
        """An input may be a date, a set or a model if its parameter's type will turn it back into one."""
        return {name: self._dumped(name, value, keep_scale) for name, value in inputs.items()}

    def _dumped(self, name: str, value: object, keep_scale: bool) -> object:
        if self.hints.get(name, Any) is Any or exceeded_limit(value):
            return value
        data = canonical(value, lambda other: other, keep_scale)
        with suppress(SchemaError, TypeError, ValueError):
            if data != value:
                loaded = TypeCodec.of(self.hints[name]).restore(data, tuple(details_of(value)))
                if loaded == value and not any(changed_parts(value, loaded, {"": {"any"}})):
                    return data
        return value

    def reads_alike(self, name: str, one: object, other: object) -> bool:
        """Whether the parameter's type turns both into equal values, as a `Decimal` does "1.5" and "1.50"."""
        with suppress(SchemaError, TypeError, ValueError):
            if self.hints.get(name, Any) is not Any:
                codec = TypeCodec.of(self.hints[name])
                return bool(codec.load(one) == codec.load(other))
        return False

    def values(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs as the function takes them. Raises a `ValidationError` if they don't fit."""
        others = {name: value for name, value in without_details(inputs).items() if name not in self.names}
        takes = f"It takes: {', '.join(self.names)}." if self.names else "It takes none."
        if missing := [name for name in self.required if name not in inputs]:
            problems = [f"The workflow {self.name!r} needs the input {name!r}. Give it." for name in missing]
            raise PromptTemplateError(*problems, missing_variables=missing)
        if others and Parameter.VAR_KEYWORD not in self._rest:
            raise ValidationError(
                *(f"The workflow {self.name!r} has no parameter {name!r}. {takes}" for name in others)
            )
        try:
            named = self.bind(dumps({name: inputs[name] for name in self.names if name in inputs}))
            values = restored(dict(named.values), inputs.get(DETAILS, ()))
        except (SchemaError, TypeError, ValueError, KeyError) as error:
            raise ValidationError(
                f"The inputs don't fit the workflow {self.name!r}: {error}. Correct them."
            ) from None
        return {**values, **current_files().with_files(json.loads(dumps(others)))}

    def with_arguments(self, inputs: Mapping[str, Any], flow: BaseFlow) -> Callable[[], Any]:
        return partial(self._function, **self.values(inputs), **dict.fromkeys(self._contexts, flow))
