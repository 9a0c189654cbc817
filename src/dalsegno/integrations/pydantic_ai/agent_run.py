"""What the steps of one run of an agent share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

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
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    async def on_own_loop(self, function: Callable[[], Awaitable[T]]) -> T:
        """Await a step's work on the agent's loop, to which its dependencies and MCP sessions belong."""

        async def work() -> T:
            return await function()

        return await on_loop(self.loop, work())


def tool_retries(given: int, host: Host | None) -> int:
    """The framework's default would end the run at a second invalid call, and each replay of it too."""
    if host and given == _DEFAULT_RETRIES:
        return max(given, host.function.execution.recovery.corrections)
    return given
