"""Note the side effects that a tool's attempt has through other tools, in case it ends with no result."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from datetime import date
from decimal import Decimal
from typing import Any
from uuid import UUID

from dalsegno.call_texts import call_text
from dalsegno.failures import Failure, Kind, classify, is_refusal, redact_data

# A list for each attempt that the running code is inside.
effects_inside: ContextVar[tuple[list[InnerEffect], ...]] = ContextVar("dalsegno_effects_inside", default=())


class InnerEffect:
    """A block that calls a tool. The attempts around it count that as a side effect, unless it refuses.

    Args:
        args, kwargs: Those of the tool's function. They are read only after a failure.
    """

    def __init__(self, tool: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], name: str = "") -> None:
        self.name: str = name or tool.name
        self.is_done = False
        self._tool, self._args, self._kwargs = tool, args, kwargs
        self._noted_in = () if tool.idempotent else effects_inside.get()

    def __enter__(self) -> InnerEffect:
        for effects in self._noted_in:
            effects.append(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.is_done = error is None
        is_judged = self._noted_in and isinstance(error, Exception)
        if is_judged and error and is_refusal(error, classify(error), self._tool.refusal_types):
            self.withdraw()
        self._noted_in = ()  # or it would be a cycle

    def withdraw(self) -> None:
        """The call has done nothing."""
        for effects in self._noted_in:
            effects.remove(self)
        self._noted_in = ()

    def __str__(self) -> str:
        try:
            names = inspect.signature(self._tool.function).parameters if self._args else ()
            given = {**dict(zip(names, self._args, strict=False)), **self._kwargs}
            data = json.loads(json.dumps(given, default=_shown))
        except (TypeError, ValueError, RuntimeError):
            return f"{self.name}(…)"
        return call_text(self.name, redact_data(data), 80)


def _shown(value: object) -> str:
    """Any other object's text may hold a secret."""
    return str(value) if isinstance(value, Decimal | date | UUID) else f"<{type(value).__name__}>"


def call_noting_effect(
    tool: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]
) -> Any:
    async def call_async() -> Any:
        with InnerEffect(tool, args, kwargs):
            return await call()

    if not effects_inside.get():
        return call()
    if tool.is_async:
        return call_async()
    with InnerEffect(tool, args, kwargs):
        return call()


def done_and_begun(effects: Iterable[InnerEffect]) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Return the texts of those that took effect, and of those that may have."""
    seen = [(each.is_done, str(each)) for each in [*effects]]  # an abandoned attempt may be going on
    return tuple(text for done, text in seen if done), tuple(text for done, text in seen if not done)


def names_of(effects: Iterable[InnerEffect]) -> str:
    return ", ".join(dict.fromkeys(each.name for each in effects))


def refused_too_late(refusal: Failure, effects: Iterable[InnerEffect]) -> Failure:
    """A refusal can't be believed after another tool's side effect."""
    message = f"It refused after it had called {names_of(effects)}. [{refusal.kind}] {refusal.message}"
    return refusal.replace(kind=Kind.OUTCOME_UNKNOWN, message=message)
