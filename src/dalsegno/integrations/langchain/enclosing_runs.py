"""Find the LangChain runs that an agent is inside. A run knows its parent's id, and only a frame has that."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from traceback import walk_stack
from types import FrameType
from typing import Any

from dalsegno.workflows.branches import Branch, current_branch
from dalsegno.workflows.step_entry import running_loop
from dalsegno.workflows.task_waits import frames_of

_LOCALS = frozenset({"run_manager", "run_managers"})


def runs_around(run: Any) -> list[Any]:
    """Return the run managers of the chains, nodes and graphs around a run, from the inside out."""
    live = {each.run_id: each for each in _live_runs()} if run.parent_run_id else {}
    around = []
    while run := live.pop(run.parent_run_id, None):
        around.append(run)
    return around


def branches_around() -> Iterator[Branch]:
    """Yield the branch that is running, and then those that led to it."""
    branch = current_branch.get()
    while branch:
        yield branch
        branch = branch.parent


def _live_runs() -> Iterator[Any]:
    for frame in _live_frames():
        if frame.f_globals.get("__name__", "").startswith(("langchain_core.runnables.", "langgraph.")):
            for name in _LOCALS.intersection(frame.f_code.co_varnames + frame.f_code.co_cellvars):
                if found := frame.f_locals.get(name):
                    yield from found if isinstance(found, list) else [found]


def _live_frames() -> Iterator[FrameType]:
    """A chain runs its parts in other threads and tasks. A workflow knows which tasks led to this one."""
    frames = [frame for top in sys._current_frames().values() for frame, _ in walk_stack(top)]
    yield from frames
    tasks = [branch.task for branch in branches_around()]
    if not tasks:
        running = asyncio.BaseEventLoop.run_forever.__code__
        loops = {running_loop(), *(frame.f_locals["self"] for frame in frames if frame.f_code is running)}
        tasks = [task for loop in loops if loop for task in asyncio.all_tasks(loop)]
    for task in filter(None, tasks):
        yield from frames_of(task)
