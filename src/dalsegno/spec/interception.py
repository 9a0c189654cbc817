"""Let a workflow intercept the tools that its code calls, and the runs that it starts."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol

from dalsegno.files.file import keeps_bytes


class Interceptor(Protocol):
    def call_tool(self, tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Make the call, or refuse it. For an async tool, return what is to be awaited."""

    def check_nested_run(self, name: str) -> None:
        """Raise a `ValidationError` if a run of this pipeline may not be started here."""


interceptor: ContextVar[Interceptor | None] = ContextVar("dalsegno_interceptor", default=None)
running_tool: ContextVar[Any] = ContextVar("dalsegno_running_tool", default=None)  # as the engine calls it


@contextmanager
def as_running_tool(tool: Any) -> Iterator[None]:
    token, bytes_token = running_tool.set(tool), keeps_bytes.set(True)
    try:
        yield
    finally:
        running_tool.reset(token)
        keeps_bytes.reset(bytes_token)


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
