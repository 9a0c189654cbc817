"""The work that a function leaves undone in tasks which it never awaited."""

import asyncio
import dis
from collections.abc import Iterable, Iterator
from traceback import walk_tb
from types import FrameType
from typing import Any

from dalsegno.errors import TaskExecutionError
from dalsegno.spec.tools import Tool
from dalsegno.workflows.branches import Branch, Branches
from dalsegno.workflows.function import BaseFlow
from dalsegno.workflows.task_waits import frames_of, has_been_awaited


def work_left_in_tasks(branches: Branches, scope: str) -> Iterator[str]:
    """Yield a sentence for each such task of one function. A race's loser or a library's task leaves none."""
    for branch in (*branches.live.values(), *branches.raised):
        if branch.scope == scope and branch.task and not has_been_awaited(branch.task):
            yield from _crash_of(branch.task) if branch.task.done() else _work_of(branch, branch.task)


def _work_of(branch: Branch, task: asyncio.Task[Any]) -> Iterator[str]:
    if step := branch.step:
        is_work, state = (
            not branch.is_one_step or step.kind in ("review", "run"),
            f"was in the step {step.name!r}",
        )
    else:
        is_work, state = _may_take_steps(frames_of(task)), "could still take a step"
    if is_work and not task.cancelling():
        yield f"The function returned while one of its tasks {state}. Await that task, or cancel it."


def _crash_of(task: asyncio.Task[Any]) -> Iterator[str]:
    """A step's own error is on record already."""
    if (error := task.exception()) and not isinstance(error, TaskExecutionError):
        frames = [frame for frame, _ in walk_tb(error.__traceback__)]
        if _may_take_steps(frames):
            name = frames[0].f_code.co_name
            yield f"The task {name!r} raised {error!r}, and the function never awaited it."


def _may_take_steps(frames: Iterable[FrameType]) -> bool:
    """Whether this code holds the flow or a tool in a variable, or names one."""
    for frame in frames:
        code = dis.get_instructions(frame.f_code)
        named = (frame.f_globals.get(each.argval) for each in code if each.opname == "LOAD_GLOBAL")
        if any(issubclass(type(each), BaseFlow | Tool) for each in (*frame.f_locals.values(), *named)):
            return True
    return False
