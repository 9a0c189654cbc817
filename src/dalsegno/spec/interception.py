"""Let a workflow intercept the tools that its code calls, and the runs that it starts."""

import inspect
import threading
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any, Protocol
from weakref import WeakSet

from dalsegno.errors import ValidationError
from dalsegno.files.file import keeps_bytes
from dalsegno.outputs import EnsembleOutput
from dalsegno.spec.inner_effects import call_noting_effect
from dalsegno.spec.nested_effects import enclosing_attempt


class Interceptor(Protocol):
    def call_tool(self, tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call, or refuse it. For an async tool, return what is to be awaited."""

    def check_nested_run(self, name: str, cure: str) -> None:
        """Raise a `ValidationError` if a run of this pipeline may not be started here."""

    def note_nested_output(self, output: EnsembleOutput) -> None:
        """Such a run has returned."""
        return


class Watcher(Protocol):
    def check_bare_call(self, tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise a `ValidationError` if this call, made outside any workflow, should have been a step."""


class _Watchers:
    """The workflows that expect calls of their tools. Any thread may add one, or call a tool."""

    def __init__(self) -> None:
        self._all: WeakSet[Watcher] = WeakSet()
        self._lock = threading.Lock()

    def add(self, watcher: Watcher) -> None:
        with self._lock:
            self._all.add(watcher)

    def check_bare_call(self, tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._all and running_tool.get() is None:
            with self._lock:
                current = list(self._all)
            for watcher in current:
                watcher.check_bare_call(tool, args, kwargs)


watchers = _Watchers()
interceptor: ContextVar[Interceptor | None] = ContextVar("dalsegno_interceptor", default=None)
running_tool: ContextVar[Any] = ContextVar("dalsegno_running_tool", default=None)  # as the engine calls it
running_call: ContextVar[str] = ContextVar("dalsegno_running_call", default="")  # its id in the journal
_is_approved = ContextVar("dalsegno_is_approved", default=False)  # that call, by a person


def call_outside(tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a tool from code that is in no workflow."""
    watchers.check_bare_call(tool, args, kwargs)
    make = partial(call_noting_effect, tool, args, kwargs, partial(tool.function, *args, **kwargs))
    outer = running_tool.get()
    if outer is None:
        return make()
    if tool.review and not (_is_approved.get() or outer.has_review_for(tool) or tool.asks_human):
        raise ValidationError(
            f"{tool.name} has a review, which can't be asked for inside {outer.name}, so it was not called. "
            f"Have a person approve each call of {outer.name} first."
        )
    enclosing = None if tool.idempotent else enclosing_attempt.get()
    return enclosing.call(tool, make) if enclosing else make()


class RunningTool:
    """Marks a block as the engine's own call of this tool."""

    def __init__(self, tool: Any, *, is_approved: bool = False) -> None:
        self._tool, self._is_approved = tool, is_approved

    def __enter__(self) -> None:
        self._tokens = (
            running_tool.set(self._tool),
            keeps_bytes.set(True),
            _is_approved.set(self._is_approved),
        )

    def __exit__(self, *error: object) -> None:
        running_tool.reset(self._tokens[0])
        keeps_bytes.reset(self._tokens[1])
        _is_approved.reset(self._tokens[2])


# The `@tool` that a framework is about to call as the running step, and the maker of its `Context`.
expected_tool: ContextVar[tuple[Any, Callable[[], Any]] | None] = ContextVar(
    "dalsegno_expected", default=None
)


def stand_in(tool: Any, context: Callable[[], Any], call: Callable[[], Any]) -> Callable[[], Any]:
    """Return `call`, a framework's call of `tool`, such that the tool knows that the step is its own."""

    def call_sync() -> Any:
        expected_tool.set((tool, context))  # the engine calls it in a context of its own
        return call()

    async def call_async() -> Any:
        return await call_sync()

    return call_async if inspect.iscoroutinefunction(call) else call_sync
