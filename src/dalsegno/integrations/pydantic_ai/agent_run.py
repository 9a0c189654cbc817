"""What the steps of one run of an agent share."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

from dalsegno.workflows.external import Session, on_loop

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
