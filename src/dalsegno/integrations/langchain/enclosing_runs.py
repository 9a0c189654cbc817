"""Find the LangChain runs that an agent is inside. A run has only its parent's id, so frames are searched."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from itertools import pairwise
from traceback import walk_stack
from types import FrameType
from typing import Any

from dalsegno.integrations.langchain.checkpoints import loop_in
from dalsegno.workflows.branches import Branch, running_branch
from dalsegno.workflows.step_entry import running_loop
from dalsegno.workflows.task_waits import frames_of

_MODULES = ("langchain_core.runnables.", "langgraph.")
_LOCALS = frozenset({"run_manager", "run_managers"})
_INVOKES = ("Pregel.invoke", "Pregel.ainvoke")


class EnclosingRuns:
    """What is around the graph that `loop` runs.

    Attributes:
        runs: The run managers of that graph and of the chains, nodes and graphs around it, innermost first.
    """

    def __init__(self, loop: Any) -> None:
        run, live = loop.manager, {}
        self._loops, self._invoked = {run.run_id: loop}, set[object]()
        for stack in _all_stacks() if run.parent_run_id else [_stack(sys._getframe())]:
            for caller, frame in pairwise([None, *stack]):
                if frame and frame.f_globals.get("__name__", "").startswith(_MODULES):
                    found = {each.run_id: each for each in self._runs_in(frame)}
                    live.update(found)
                    if caller and caller.f_code.co_qualname in _INVOKES:
                        self._invoked.update(found)
        self.runs = [run]
        while run := live.pop(run.parent_run_id, None):
            self.runs.append(run)

    def streamed_graph(self) -> Any:
        """Return the loop of the innermost graph that is not seen to run under `invoke` or `ainvoke`."""
        streamed = (run.run_id for run in self.runs if run.run_id not in self._invoked)
        return next((self._loops[each] for each in streamed if each in self._loops), None)

    def _runs_in(self, frame: FrameType) -> Iterator[Any]:
        if loop := loop_of_node(frame):  # the graph's own frame is on no stack while its reader has a part
            self._loops[loop.manager.run_id] = loop
            yield loop.manager
        for name in _LOCALS.intersection(frame.f_code.co_varnames + frame.f_code.co_cellvars):
            if found := frame.f_locals.get(name):
                yield from found if isinstance(found, list) else [found]


def loop_of_node(frame: FrameType) -> Any:
    """If the frame is the one in which LangGraph runs a node, return the loop of the node's graph."""
    is_node = frame.f_code.co_name in ("run_with_retry", "arun_with_retry")
    return is_node and loop_in(frame.f_locals.get("configurable") or {})


def tasks_around() -> Iterator[tuple[Branch, asyncio.Task[Any]]]:
    """Yield the workflow's branch that is running, and then those that led to it, with their tasks."""
    branch = running_branch()
    while branch:
        if task := branch.task:
            yield branch, task
        branch = branch.parent


def _all_stacks() -> list[list[FrameType]]:
    """A chain runs its parts in other threads and tasks."""
    stacks = [*map(_stack, sys._current_frames().values())]
    tasks = [task for _, task in tasks_around()]
    if not tasks:
        running = asyncio.BaseEventLoop.run_forever.__code__
        loops = {frame.f_locals["self"] for stack in stacks for frame in stack if frame.f_code is running}
        tasks = [task for loop in {running_loop(), *loops} if loop for task in asyncio.all_tasks(loop)]
    return stacks + [[*frames_of(task)] for task in tasks]


def _stack(top: FrameType) -> list[FrameType]:
    return [frame for frame, _ in walk_stack(top)][::-1]
