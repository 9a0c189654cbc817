"""Describe another framework's tool so that the engine can call it."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from dalsegno.journal.envelopes import own_result
from dalsegno.runtime.records import with_fields
from dalsegno.spec.context import Context
from dalsegno.spec.foreign import ForeignFunction, ForeignSignature
from dalsegno.spec.interception import stand_in
from dalsegno.spec.plan import PlannedTask
from dalsegno.spec.planning import Planner
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool, Tool
from dalsegno.spec.type_codecs import SchemaError, TypeCodec
from dalsegno.validation import Validator


def declared_tool(function: object) -> AnyTool | None:
    """Return the `@tool` that a framework's function is, or wraps."""
    found = inspect.unwrap(function, stop=lambda each: isinstance(each, Tool)) if callable(function) else None
    return found if isinstance(found, Tool) else None


def tool_names(tools: Iterable[object], problems: Validator, option: str = "idempotent") -> frozenset[str]:
    """Read an adapter's option that lists tools or their names."""
    names = []
    for each in problems.items(option, tools):
        name = each if isinstance(each, str) else getattr(each, "name", None) or getattr(each, "__name__", "")
        problems.expect(bool(name), f"one of {option}", each, "a tool or its name")
        names.append(str(name))
    return frozenset(names)


@dataclass(frozen=True, kw_only=True)
class ExternalTool:
    """What an adapter says about one call of a tool.

    Attributes:
        invoke: A sync or async function that makes the call once, with the JSON arguments that it is given,
            which a reviewer may have edited. It lets out what the tool raised. It returns `storable` of the
            tool's own result, which `undo`, `effects` and people see, or else a `NoEffect`.
        check: Raises `SchemaError` for arguments that the tool would not take. Edits go through it.
        declared: The user's `@tool`, whose options apply.
        idempotent: The adapter's `idempotent=` names it.
        refusals: The framework's own exceptions for "I did nothing".
        timeout: The framework's own limit for the tool, in seconds. It applies to each attempt.
        options: A tool whose options apply in place of `declared`'s. Its function is never called.
        typed: Converts JSON arguments as the framework would, for `verify`, a fallback and the repeat rule.
    """

    name: str
    invoke: Callable[[dict[str, Any]], Any]
    parameters: dict[str, Any] = field(default_factory=dict)
    check: Callable[[dict[str, Any]], object] | None = None
    declared: AnyTool | None = None
    idempotent: bool = False
    refusals: Sequence[type[Exception]] = ()
    timeout: float | None = None
    options: AnyTool | None = None
    typed: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None

    def as_tool(self) -> AnyTool:
        function, declared = _Function(self), self.options or self.declared
        if declared:
            tool = replace(
                declared,
                function=function,
                name=self.name,
                idempotent=self.idempotent or declared.idempotent,
                refusals=[*declared.refusal_types, *self.refusals],
            )
        else:
            tool = Tool(function, idempotent=self.idempotent, refusals=self.refusals)
        if self.timeout:
            tool = replace(tool, timeout=self.timeout)
        vars(tool)["signature"] = _CallSignature(function, self)
        return tool


class ToolPlans:
    """Plans the task of each call. A tool's options are checked once, and again if they change."""

    def __init__(self) -> None:
        self._by_name: dict[str, tuple[object, PlannedTask]] = {}

    def plan(self, external: ExternalTool) -> PlannedTask:
        function = _Function(external)
        signature = _CallSignature(function, external)
        options = (external.declared, external.options, external.idempotent, external.timeout)
        basis = (*options, *external.refusals, signature.names)
        earlier, planned = self._by_name.get(external.name, (None, None))
        if planned is None or earlier != basis:
            with Validator() as problems:
                planned = Planner([], [], False, problems).plan_call(external.as_tool())
            self._by_name[external.name] = basis, planned
        assert planned.handler
        tool = with_fields(planned.handler, function=function, signature=signature)
        vars(tool)["_fallbacks"] = planned.handler.chain[1:]
        return with_fields(planned, handler=tool, goes_on_if_rejected=True)


class _Function(ForeignFunction):
    def __init__(self, tool: ExternalTool) -> None:
        self.name, self.description, self.parameters, self._tool = tool.name, "", tool.parameters, tool

    def check(self, arguments: dict[str, Any]) -> None:
        if self._tool.check:
            self._tool.check(arguments)

    def applied(self, arguments: dict[str, Any]) -> Callable[[], Any]:
        return partial(self._tool.invoke, arguments)


class _CallSignature(ForeignSignature):
    """Serves one call. The framework gets its arguments as JSON, and `verify` as the `@tool` types them."""

    def __init__(self, function: _Function, tool: ExternalTool) -> None:
        super().__init__(function)
        self._tool, self._declared = tool, tool.declared
        self._data: dict[str, Any] = {}
        self.takes_context = bool(tool.declared and tool.declared.takes_own_context)

    @cached_property
    def returns(self) -> TypeCodec:
        return _Result(self._declared)

    def bind(self, text: str) -> Arguments:
        arguments = super().bind(text)
        self._data = arguments.data
        if self._tool.typed:
            return replace(arguments, values=self._tool.typed(arguments.data), converted=None)
        with suppress(Exception):  # the function may also take the framework's own context
            if self._declared:
                values = self._declared.signature.bind(text).values
                return replace(arguments, values=values, converted=None)
        return arguments

    def applied(self, values: Mapping[str, Any], context: Callable[[], Context]) -> Callable[[], Any]:
        call = self._foreign.applied(dict(self.copied(self._data)))
        return stand_in(self._declared, context, call) if self._declared else call


class _Result(TypeCodec):
    """Stores any result, as the framework would accept it, and loads it as its declared type if it fits."""

    def __init__(self, declared: AnyTool | None) -> None:
        vars(self).update(vars(TypeCodec.of(Any)))
        self._declared = declared

    def dump(self, value: object) -> Any:
        return TypeCodec.of(Any).dump(value)

    def fit(self, data: Any) -> Any:
        return data

    def load(self, data: Any) -> Any:
        data = own_result(data)
        with suppress(SchemaError, TypeError, NameError):
            if self._declared:
                codec = self._declared.signature.returns
                return codec.load(codec.fit(data))
        return TypeCodec.of(Any).load(data)
