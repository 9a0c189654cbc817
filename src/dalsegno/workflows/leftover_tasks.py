"""The work that a function leaves undone in tasks which it never awaited."""

import dis
import gc
import inspect
from collections.abc import Iterable, Iterator
from traceback import walk_tb
from types import CodeType, FrameType
from typing import Any

from dalsegno.errors import TaskExecutionError
from dalsegno.spec.tools import Tool
from dalsegno.workflows.branches import Branch, Job
from dalsegno.workflows.function import BaseFlow
from dalsegno.workflows.live_branches import Branches
from dalsegno.workflows.task_waits import frames_of, has_been_awaited, stack_of

_RUN_JOBS = ("concurrent.futures.thread", "dalsegno.runtime.threads", "dalsegno.workflows.jobs")


def work_left_in_tasks(branches: Branches, scope: str) -> Iterator[str]:
    """Yield a sentence for each such task of one function. A race's loser or a library's task leaves none."""
    for branch in (*branches.live.values(), *branches.raised):
        task, job = branch.task, branch.job
        if branch.scope != scope:
            continue
        if job and job.has_ended:
            yield from () if job.is_unwanted else _crash_of(job.unread_error)
        elif job:
            yield from _work_of(branch, _values_of(job))
        elif task and task.done():
            yield from () if has_been_awaited(task) else _crash_of(task.exception())
        elif task and not task.cancelling():
            yield from _work_of(branch, _values_in(frames_of(task)))


def _work_of(branch: Branch, values: Iterable[object]) -> Iterator[str]:
    if step := branch.step:
        is_work, state = (
            not branch.is_one_step or step.kind in ("review", "run"),
            f"was in the step {step.name!r}",
        )
    else:
        is_work, state = _may_take_steps(values), "could still take a step"
    if is_work:
        yield f"The function returned while one of its tasks {state}. Await that task, or cancel it."


def _crash_of(error: BaseException | None) -> Iterator[str]:
    """A step's own error is on record already."""
    if error and not isinstance(error, TaskExecutionError):
        frames = [f for f, _ in walk_tb(error.__traceback__) if f.f_globals.get("__name__") not in _RUN_JOBS]
        if _may_take_steps(_values_in(frames)):
            name = frames[0].f_code.co_name
            yield f"The task {name!r} raised {error!r}, and the function never awaited it."


def _may_take_steps(values: Iterable[object]) -> bool:
    return any(issubclass(type(each), BaseFlow | Tool) for each in values)


def _values_in(frames: Iterable[FrameType]) -> Iterator[object]:
    """Yield what this code holds in a variable, or names."""
    for frame in frames:
        yield from [*frame.f_locals.values()]
        yield from _globals_named(frame.f_code, frame.f_globals)


def _values_of(job: Job) -> Iterator[object]:
    function, *arguments = job.call or [None]  # it may have ended this moment
    yield from (function, *arguments)
    if inspect.ismethod(function):
        yield function.__self__
    elif inspect.isfunction(function):
        yield from (value for cell in function.__closure__ or () for value in gc.get_referents(cell))
        yield from _globals_named(function.__code__, function.__globals__)
    yield from _values_in(stack_of(job.thread) if job.thread else ())


def _globals_named(code: CodeType, namespace: dict[str, Any]) -> Iterator[object]:
    return (namespace.get(each.argval) for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
