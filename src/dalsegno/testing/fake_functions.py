"""Fit a test's function to the signature of the function that it replaces."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from dalsegno.errors import ValidationError
from dalsegno.spec.foreign import ForeignFunction
from dalsegno.spec.tools import AnyTool


def with_signature_of(fake: Callable[..., Any], original: AnyTool) -> Callable[..., Any]:
    """Give `fake` the original's name, parameters and types, so that it may be a lambda or a mock."""
    if isinstance(original.function, ForeignFunction):
        return _ForeignFake(original.function, adapted(fake, original.name, original.signature.names))
    signature = inspect.signature(original.function)
    call_fake = adapted(fake, original.name, list(signature.parameters))

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return call_fake(bound.arguments)

    wrapper.__name__, wrapper.__doc__ = original.name, original.description
    wrapper.__annotations__ = original.signature.hints
    vars(wrapper)["__signature__"] = signature
    return wrapper


class _ForeignFake(ForeignFunction):
    """Replaces a LangChain or MCP tool, and keeps its schema."""

    def __init__(self, original: ForeignFunction, call_fake: Callable[[Mapping[str, Any]], Any]) -> None:
        self.name, self.description, self.parameters = (
            original.name,
            original.description,
            original.parameters,
        )
        self.reported_errors = original.reported_errors
        self._original, self._call_fake = original, call_fake

    def check(self, arguments: dict[str, Any]) -> None:
        self._original.check(arguments)

    def applied(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        return partial(self._call_fake, defaults_of(self.parameters) | arguments)


def defaults_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """The default of each parameter in a JSON schema, or `None`."""
    properties = parameters.get("properties", {}).items()
    return {name: p.get("default") if isinstance(p, dict) else None for name, p in properties}


def adapted(fake: Callable[..., Any], name: str, offered: list[str]) -> Callable[[Mapping[str, Any]], Any]:
    """Give `fake` the arguments that it names, or else the first ones in order."""
    try:
        parameters = [*inspect.signature(fake).parameters.values()]
    except ValueError:  # a builtin, such as `str`
        parameters = [inspect.Parameter("args", inspect.Parameter.VAR_POSITIONAL)]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    required = [p.name for p in named if p.default is p.empty]
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    if [p.kind for p in parameters] == [inspect.Parameter.VAR_POSITIONAL]:
        return lambda arguments: fake(*arguments.values())
    if set(required) <= set(offered) and all(p.kind is not p.POSITIONAL_ONLY for p in named):
        wanted = [each for each in offered if takes_any or any(p.name == each for p in named)]
        return lambda arguments: fake(**{each: arguments[each] for each in wanted})
    if len(required) <= len(offered):
        return lambda arguments: fake(*list(arguments.values())[: len(required)])
    raise ValidationError(
        f"swap: the replacement for {name!r} needs ({', '.join(required)}), and the original has only "
        f"({', '.join(offered)}). Take fewer, or give a tool(...), which brings its own parameters."
    )
