"""What a workflow's code refers to. `swap` checks its names against this before any step is taken."""

import inspect
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from dalsegno.pipeline import Pipeline
from dalsegno.spec.agent import Agent
from dalsegno.spec.langchain_tools import is_langchain_tool
from dalsegno.spec.signatures import underlying_function
from dalsegno.spec.tools import Tool
from dalsegno.testing.external_swaps import names_in_agent
from dalsegno.workflows.workflow import Workflow

_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


@dataclass
class References:
    """The references of one workflow's function, and of the helper functions that it refers to.

    Attributes:
        direct: The agents, tools and pipelines that the function itself refers to.
        indirect: Those that only a helper refers to. The helper may be a step, in which a call is no step.
        words: Every other name and string in the code. Any of them may turn out to name a step.
    """

    direct: list[Any] = field(default_factory=list)
    indirect: list[Any] = field(default_factory=list)
    words: set[str] = field(default_factory=set)


def references_of(workflow: Workflow) -> References:
    """Read the function's code, globals and closure. None of it is run."""
    found, body = References(direct=[*workflow.agents]), underlying_function(workflow.function)
    functions, seen = [body], set[int]()
    for function in functions:  # the list grows as helpers are found
        if not isinstance(function, FunctionType):
            continue
        words = set(_words(function.__code__))
        found.words |= words
        values = [*_variables(function, words)]
        if function is body:
            values.append(workflow.function)
        for value in _reachable(values, words, seen):
            if isinstance(value, Agent | Tool | Pipeline) or is_langchain_tool(value):
                (found.direct if function is body else found.indirect).append(value)
            elif isinstance(value, str):
                found.words.add(value)
            elif inspect.isroutine(value):
                found.words.add(getattr(value, "__name__", ""))  # a `cached_property` has none
                if _is_own(helper := underlying_function(value), body):
                    functions.append(helper)
    return found


def _words(code: CodeType) -> Iterator[str]:
    yield from (code.co_name, *code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        else:
            items = constant if isinstance(constant, tuple | frozenset) else [constant]
            yield from (item for item in items if isinstance(item, str))


def _variables(function: FunctionType, names: set[str]) -> Iterator[object]:
    yield from (function.__globals__[name] for name in sorted(names) if name in function.__globals__)
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable has no value yet
            yield cell.cell_contents


def _reachable(values: list[object], names: set[str], seen: set[int]) -> Iterator[object]:
    """The values, the items of containers, and the attributes that have one of these names."""
    visited: set[int] = set()
    for value in values:
        if id(value) in visited or id(value) in seen:
            continue
        visited.add(id(value))
        if (
            isinstance(value, Agent | Tool | Pipeline | str)
            or inspect.isroutine(value)
            or is_langchain_tool(value)
        ):
            seen.add(id(value))
            yield value
        elif isinstance(value, partial):
            values += [value.func, *value.args, *value.keywords.values()]
        elif isinstance(value, dict | list | tuple | set | frozenset):
            values += value.values() if isinstance(value, dict) else value
        elif not isinstance(value, int | float | bytes | None):
            yield from names_in_agent(value)
            values += (inspect.getattr_static(value, name, None) for name in sorted(names))


def _is_own(helper: object, body: object) -> bool:
    """Whether it is the user's code: outside the installed libraries, or in the workflow's own package."""
    if not isinstance(helper, FunctionType):
        return False
    package = str(helper.__module__).partition(".")[0]
    is_library = package == "dalsegno" or helper.__code__.co_filename.startswith(_LIBRARIES)
    return not is_library or package == str(body.__module__).partition(".")[0]
