"""Functions that a model, or the pipeline itself, may call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property, partial
from types import MethodType
from typing import Any, Generic, ParamSpec, Protocol, TypedDict, TypeVar, Unpack, overload

from dalsegno.failures import Failure, Kind
from dalsegno.journal.events import CallStarted
from dalsegno.models import ToolSchema
from dalsegno.recovery import Recovery
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import Duration
from dalsegno.spec.context import Context
from dalsegno.spec.docstrings import with_parameter_descriptions
from dalsegno.spec.foreign import ForeignFunction, read_signature
from dalsegno.spec.interception import call_outside, expected_tool, interceptor
from dalsegno.spec.langchain_tools import LangChainFunction, is_langchain_tool
from dalsegno.spec.review import Review
from dalsegno.spec.signatures import Signature, own_contexts
from dalsegno.validation import Validator

P = ParamSpec("P")
R = TypeVar("R")
Refusals = Sequence[type[BaseException]]

DEFAULT_VERIFY_AFTER = 30.0

_COPIED = ("__qualname__", "__module__", "__code__", "__defaults__", "__kwdefaults__")


class Invocable(Protocol):
    """A LangChain tool or chat model, as far as a type checker needs to know."""

    def invoke(self, input: Any, /) -> Any: ...


@dataclass(frozen=True, eq=False)
class Tool(Generic[P, R]):
    """A function and how to treat it. Make one with `tool`.

    Calling it calls the bare function, except that in a workflow the call is a step.
    """

    function: Callable[P, R]
    _: KW_ONLY
    name: str = ""
    description: str = ""
    idempotent: bool = False
    idempotent_for: Duration | None = None
    refusals: Refusals | bool = ()
    verify: Callable[..., Any] | None = None
    verify_after: Duration = DEFAULT_VERIFY_AFTER
    allow_repeats: bool = False
    timeout: Duration = DEFAULT_TIMEOUT
    fallback: Callable[..., Any] | None = None
    undo: Callable[..., Any] | None = None
    review: Review | None = None
    recovery: Recovery | None = None

    def __post_init__(self) -> None:
        for part in ("function", "fallback"):
            if is_langchain_tool(given := getattr(self, part)):
                object.__setattr__(self, part, LangChainFunction(given))
        if isinstance(self.function, ForeignFunction):
            object.__setattr__(self, "name", self.name or self.function.name)
            object.__setattr__(
                self, "description", self.description or self.function.description or self.name
            )
        named: object = self.function
        while isinstance(named, partial):
            named = named.func
        object.__setattr__(self, "name", self.name or getattr(named, "__name__", type(named).__name__))
        object.__setattr__(self, "description", self.description or inspect.getdoc(named) or "")
        object.__setattr__(self, "undo", self.undo or (self.wrapped and self.wrapped.undo))
        with Validator(f"Tool {self.name!r}") as problems:
            self._check_options(problems)
        object.__setattr__(self, "idempotent", self.idempotent or self.idempotent_for is not None)
        if inspect.isroutine(self.function):  # so that decorators and other frameworks take it for one
            vars(self).update(
                {name: getattr(self.function, name) for name in _COPIED if hasattr(self.function, name)}
            )
            vars(self).update(__name__=self.name, __doc__=self.description, __wrapped__=self.function)
            vars(self)["__annotations__"] = getattr(self.function, "__annotations__", {})

    def _check_options(self, problems: Validator) -> None:
        problems.function("the tool", self.function)
        for name in ("idempotent", "allow_repeats"):
            problems.instance(name, getattr(self, name), bool, "True or False", optional=False)
        for name in ("fallback", "undo", "verify"):
            problems.function(name, getattr(self, name), optional=True)
        problems.duration("timeout", self.timeout)
        problems.duration("idempotent_for", self.idempotent_for, optional=True)
        problems.duration("verify_after", self.verify_after, zero=True)
        problems.instance("review", self.review, Review)
        problems.instance("recovery", self.recovery, Recovery)
        if self.refusals is True and not self.refusal_types:
            problems.add("refusals=True is for an MCP tool. List exception types, as in refusals=[Declined].")
        for each in () if isinstance(self.refusals, bool) else problems.items("refusals", self.refusals):
            is_type = isinstance(each, type) and issubclass(each, Exception)
            problems.expect(is_type, "one of refusals", each, "an exception type")

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if (expected := expected_tool.get()) and expected[0] is self:
            return self._call_for_framework(expected[1], args, kwargs)  # type: ignore[no-any-return]
        if workflow := interceptor.get():
            return workflow.call_tool(self, args, kwargs)  # type: ignore[no-any-return]
        return call_outside(self, args, kwargs)  # type: ignore[no-any-return]

    def _call_for_framework(self, context: Callable[[], Context], args: Any, kwargs: Any) -> Any:
        if not self._own_contexts:
            return self.function(*args, **kwargs)
        given = inspect.signature(self).bind(*args, **kwargs).arguments
        contexts = {name: context() for name in self._own_contexts}
        call = inspect.BoundArguments(inspect.signature(self.function), {**given, **contexts})
        call.apply_defaults()
        return self.function(*call.args, **call.kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """Another framework builds its schema from this, so it leaves out the `Context`."""
        return self._without_context

    @cached_property
    def _without_context(self) -> inspect.Signature:
        whole, hidden = inspect.signature(self.function), self._own_contexts
        return whole.replace(parameters=[p for p in whole.parameters.values() if p.name not in hidden])

    @property
    def takes_own_context(self) -> bool:
        """Whether the function has a parameter that is annotated as dalsegno's `Context`."""
        return bool(self._own_contexts)

    @cached_property
    def _own_contexts(self) -> list[str]:
        return [] if isinstance(self.function, ForeignFunction) else own_contexts(self.function)

    def __get__(self, instance: object, owner: type) -> Tool[..., R]:
        """Bind a tool that is a method to its instance."""
        unbound: Tool[..., R] = self
        return self if instance is None else replace(unbound, function=MethodType(self.function, instance))

    @cached_property
    def wrapped(self) -> AnyTool | None:
        """The tool inside the function, if that is a `partial` or is decorated. Its undo still holds."""
        found: Any = self.function
        while not isinstance(found, Tool | None):
            found = found.func if isinstance(found, partial) else getattr(found, "__wrapped__", None)
        return found

    def has_review_for(self, inner: AnyTool) -> bool:
        """Whether it wraps that tool, and its own review comes no later than that one's."""
        is_as_early = self.review and inner.review and self.review.when in (None, "before", inner.review.when)
        return bool(is_as_early) and self.wrapped is inner

    @cached_property
    def signature(self) -> Signature:
        """The function's parameters and return type."""
        return read_signature(self.function)

    @cached_property
    def schema(self) -> ToolSchema:
        """What a model is sent. Runs and approvals record the two parts as written, and not this."""
        as_written = ToolSchema(self.name, self.description, self.signature.schema)
        if isinstance(self.function, ForeignFunction):
            return as_written
        return with_parameter_descriptions(as_written, self.signature.hints)

    @property
    def chain(self) -> tuple[AnyTool, ...]:
        """This tool, then its fallbacks. A plain function gets this tool's options."""
        return (self, *self._fallbacks)

    @cached_property
    def _fallbacks(self) -> tuple[AnyTool, ...]:
        if self.fallback is None:
            return ()
        fallback = as_tool(
            self.fallback,
            idempotent=self.idempotent,
            idempotent_for=self.idempotent_for,
            refusals=self.refusal_types,
            timeout=self.timeout,
        )
        return fallback.chain

    @cached_property
    def verifier(self) -> AnyTool | None:
        """The `verify` function as an idempotent tool, if there is one."""
        return None if self.verify is None else as_tool(self.verify, idempotent=True)

    def attempted_in(self, intent: CallStarted | None) -> AnyTool | None:
        """Return the tool or the fallback that recorded the intent, if one still has that name."""
        if intent is None or intent.tool != self.name:
            return None
        return (
            next((each for each in self.chain[1:] if each.name == intent.fallback), None)
            if intent.fallback
            else self
        )

    @property
    def refusal_types(self) -> Refusals:
        """The exception types by which the function says that it did nothing."""
        if not isinstance(self.refusals, bool):
            return self.refusals
        if self.refusals and isinstance(self.function, ForeignFunction):
            return self.function.reported_errors
        return ()

    @cached_property
    def has_effect(self) -> bool:
        """Whether its options say that it changes something. Reading the idempotency key says so too."""
        return not self.idempotent or self.undo is not None or self.idempotent_for is not None

    @cached_property
    def is_async(self) -> bool:
        """Whether the function is an `async def`."""
        return inspect.iscoroutinefunction(self.function)

    @cached_property
    def needs_intent(self) -> bool:
        """Whether the journal must record a call before it starts."""
        return self.has_effect or self.signature.takes_context

    @property
    def asks_human(self) -> bool:
        """Whether this is `ask_human`, with any options."""
        return self.function is ask_human.function


AnyTool = Tool[..., Any]


class _Options(TypedDict, total=False):
    name: str
    description: str
    idempotent: bool
    idempotent_for: Duration | None
    refusals: Refusals | bool
    verify: Callable[..., Any] | None
    verify_after: Duration
    allow_repeats: bool
    timeout: Duration
    fallback: Callable[..., Any] | None
    undo: Callable[..., Any] | None
    review: Review | None
    recovery: Recovery | None


@overload
def tool(function: Callable[P, R], /, **options: Unpack[_Options]) -> Tool[P, R]: ...
@overload
def tool(function: Invocable, /, **options: Unpack[_Options]) -> AnyTool: ...
@overload
def tool(**options: Unpack[_Options]) -> Callable[[Callable[P, R]], Tool[P, R]]: ...
def tool(function: Any = None, /, **options: Unpack[_Options]) -> Any:
    """Make a tool of a sync or async function or a LangChain tool, or copy a tool with other options.

    A LangChain tool's artifact and `return_direct` are ignored in an `Agent`, and one that needs a graph's
    state or runtime is refused. Its images and PDFs reach the model as files.

    Args:
        idempotent: Repeating the call is harmless: it only reads, or it passes on `ctx.idempotency_key`.
            Any other tool is never run again after a failure that leaves its outcome unknown.
        idempotent_for: The tool is idempotent for as long as its provider keeps a key. Past that, a call
            with no result has an unknown outcome.
        refusals: Exception types that the function raises only when it has done nothing.
        verify: Settles an unknown outcome. It takes the tool's arguments and the `Context`, only reads, and
            returns `Done(result)` or `NotDone()`.
        verify_after: How long an effect may take to show; 30 seconds by default. Until that long after the
            attempt has ended, `NotDone` does not count.
        allow_repeats: A model may have the same side effect several times in one task.
        timeout: For each attempt; 300 seconds by default. A sync function that overruns is left running.
        fallback: A function to try next, with the same arguments. A plain one inherits `idempotent`,
            `idempotent_for`, `refusals` and `timeout`.
        undo: Called by a rollback, with this tool's result.
        review: A person decides about each call.
        recovery: In place of the agent's or the pipeline's.
        name, description: For the model, in place of the function's name and docstring.
    """
    if function is None:
        return partial(tool, **options)
    return replace(function, **options) if isinstance(function, Tool) else Tool(function, **options)


def as_tool(function: Callable[..., Any] | Invocable, **defaults: Unpack[_Options]) -> AnyTool:
    return function if isinstance(function, Tool) else tool(function, **defaults)


def as_handler(function: Callable[..., Any], **defaults: Unpack[_Options]) -> AnyTool:
    """Make a tool that the pipeline calls itself, so that `lambda c: ...` gets the `Context`."""
    handler = replace(as_tool(function, **defaults))
    vars(handler)["signature"] = read_signature(handler.function, context_first=True)
    return handler


@tool(review=Review("{question}"))
def ask_human(question: str) -> str:
    """Ask a person a question, and wait for the answer. Use it only when you can't go on without one."""
    raise Failure(Kind.BAD_REQUEST, "ask_human works only among an agent's tools.")
