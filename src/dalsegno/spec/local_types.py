"""The local types that a postponed annotation may name. Only the stack knows them."""

import inspect
import typing
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

LocalTypes = dict[str, Any]


def definition_of(function: Callable[..., Any]) -> Callable[..., Any]:
    """What holds the annotations of a partial, a wrapper, a method, a class or a callable object."""
    while isinstance(function, partial):
        function = function.func
    if not inspect.isroutine(function):
        function = function.__init__ if isinstance(function, type) else type(function).__call__  # type: ignore[misc]
    found: Callable[..., Any] = inspect.unwrap(getattr(function, "__func__", function))
    return found


def types_around(subject: object) -> LocalTypes:
    """The types in the functions that `subject` was defined inside, for as long as those are running."""
    scope: LocalTypes = {}
    for argument in typing.get_args(subject):
        scope |= types_around(argument)
    name, module = str(getattr(subject, "__qualname__", "")), getattr(subject, "__module__", None)
    frame = inspect.currentframe() if "<locals>" in name else None
    while frame:
        if (
            name.startswith(f"{frame.f_code.co_qualname}.<locals>.")
            and frame.f_globals.get("__name__") == module
        ):
            scope = {**frame.f_locals, **scope}
        frame = frame.f_back
    if isinstance(subject, FunctionType):
        for free, cell in zip(subject.__code__.co_freevars, subject.__closure__ or (), strict=True):
            with suppress(ValueError):
                scope[free] = cell.cell_contents
    return {key: value for key, value in scope.items() if _may_annotate(value)}


def _may_annotate(value: object) -> bool:
    return issubclass(type(value), type | ModuleType) or type(value).__module__ in ("typing", "types")
