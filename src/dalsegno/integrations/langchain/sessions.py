"""Find the workflow's `Session` for an agent's turn, which lasts from a human message to the answer."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from dalsegno.errors import MaxIterationsExceededError, TaskExecutionError
from dalsegno.integrations.langchain.run_ends import watch_end
from dalsegno.integrations.langchain.transcript import Transcript, label
from dalsegno.workflows.branches import running_branch
from dalsegno.workflows.external import Host, Session
from dalsegno.workflows.step_entry import running_loop

T = TypeVar("T")

_BLOCKED_AFTER = 3.0  # seconds


class RunStopped(BaseException):
    """Unwinds a stopped workflow. LangGraph would turn a cancel from a node into an ordinary exception."""


@contextmanager
def letting_stops_out(host: Host | None) -> Iterator[None]:
    try:
        yield
    except asyncio.CancelledError:
        task = asyncio.current_task() if running_loop() else None
        if host and not host.inside and host.function.is_closed and not (task and task.cancelling()):
            raise RunStopped from None
        raise


def session_of(host: Host, transcript: Transcript) -> tuple[str, Session]:
    """Return the session and its name, which each reply carries in its label to the calls that follow."""
    sessions: dict[str, Session] = host.shared(Session, dict)
    name = label(transcript.latest_reply).get("session")
    if not (name in sessions and sessions[name].host == host):
        sessions[name := secrets.token_hex(4)] = Session(host)
    watch_end(sessions[name])
    return name, sessions[name]


def note_stuck(host: Host, transcript: Transcript, error: TaskExecutionError) -> None:
    """A resume asks again for the last reply of a loop or a streak of mistakes, but not at a limit."""
    if transcript.is_in_a_loop or not isinstance(error, MaxIterationsExceededError):
        session_of(host, transcript)[1].note_rejection(error)


def run_in_workflow(work: Coroutine[Any, Any, T]) -> T:
    """Run a hook of a sync agent. It blocks on its step and never suspends, so it needs no event loop."""
    try:
        work.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise AssertionError("A hook of a sync agent has suspended.")


def check_loop_is_free(host: Host) -> None:
    """Refuse a sync call of the agent from an async function, whose event loop has to take the steps.

    LangGraph may have moved this node to a thread. The calling task then never comes to an `await`.
    """
    loop, branch = host.function.replay.loop, running_branch()
    give_up = time.monotonic() + _BLOCKED_AFTER
    is_on_loop, task = running_loop() is loop, branch.local.task if branch else None
    while is_on_loop or (task and asyncio.current_task(loop) is task):
        if is_on_loop or time.monotonic() > give_up:
            (host.inside or host.function.entry).refuse(
                "The agent's invoke or stream would block the workflow's event loop. Use ainvoke or astream, "
                "or make the workflow a plain def."
            )
        time.sleep(0.001)
