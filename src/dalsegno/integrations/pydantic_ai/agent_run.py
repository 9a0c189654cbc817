"""What the steps of one run of an agent share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from pydantic_ai import AgentRunResult, DeferredToolRequests

from dalsegno.integrations.pydantic_ai.requests import History
from dalsegno.workflows.branches import Branch, running_branch
from dalsegno.workflows.external import Host, Session, on_loop

_DEFAULT_RETRIES = 1  # pydantic-ai's

T = TypeVar("T")


@dataclass
class AgentRun:
    """Make it on the agent's event loop, which under `run_sync` is not the workflow's."""

    name: str
    session: Session
    idempotent: frozenset[str]
    refusals: frozenset[str]
    history: History = field(default_factory=History)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)
    branch: Branch | None = field(default_factory=running_branch)

    @property
    def is_cancelled(self) -> bool:
        """Whether the code that runs the agent is cancelled, and not just a task of the framework's."""
        branch = self.branch
        while branch and not _is_cancelled(branch.task):
            branch = branch.parent
        return branch is not None

    def ended_with(self, result: AgentRunResult[Any]) -> AgentRunResult[Any]:
        """Degrade the run if its answer came with calls that were skipped, as by `end_strategy="early"`."""
        if not isinstance(result.output, DeferredToolRequests):
            for reason in self.session.conduct.skipped_calls():
                self.session.note_undone(reason)
        return result

    def watch_reader(self) -> None:
        """Under `run_stream_events`, the reader may leave without the result of a run that has ended."""
        branch = self.branch
        while branch and not _runs_for_events(branch.task):
            branch = branch.parent
        if branch and branch.task and (frame := getattr(branch.task.get_coro(), "cr_frame", None)):
            events = frame.f_locals["self"]
            events.aclose = partial(self._close, events, events.aclose)

    async def _close(self, events: Any, close: Callable[[], Awaitable[None]]) -> None:
        if not events._result_yielded:
            self.session.note_error()
        await close()

    async def on_own_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await a step's work on the agent's loop, to which its dependencies and MCP sessions belong."""

        async def work() -> T:
            return await function()

        return await on_loop(self.loop, work())


def _runs_for_events(task: asyncio.Task[Any] | None) -> bool:
    """`run_stream_events` runs the agent in a task of its own, and cancels that when the reader leaves."""
    return getattr(task and task.get_coro(), "__qualname__", "").startswith("AgentRunEvents.")


def _is_cancelled(task: asyncio.Task[Any] | None) -> bool:
    return bool(task and task.cancelling()) and not _runs_for_events(task)


def tool_retries(given: int, host: Host | None) -> int:
    """The framework's default would end the run at a second invalid call, and each replay of it too."""
    if host and given == _DEFAULT_RETRIES:
        return max(given, host.function.execution.recovery.corrections)
    return given
