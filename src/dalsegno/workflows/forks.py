"""Give a branch to each task and each thread pool's job that a workflow's function starts.

The run's own event loop has a task factory. Python has no such hook for a pool, or for a loop that a plain
`def` makes, so a few functions of the standard library are wrapped. They pass on any other code's calls.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import Context, copy_context
from functools import cache, partial, wraps
from itertools import islice
from traceback import walk_stack
from types import CoroutineType
from typing import Any, TypeVar

from dalsegno.runtime.threads import DaemonExecutor
from dalsegno.spec.tools import Tool
from dalsegno.workflows.bare_threads import marking_threads
from dalsegno.workflows.branches import Job, current_branch, running_branch
from dalsegno.workflows.function import BaseFlow
from dalsegno.workflows.jobs import start_job
from dalsegno.workflows.step_entry import StepEntry, running_loop
from dalsegno.workflows.steps import StepRequest

T = TypeVar("T")

_PLAIN = {str, int, bool, tuple}


@contextmanager
def watching_forks() -> Iterator[None]:
    """Have the running loop report new tasks. Its own task factory still makes them, and is put back."""
    _wrap_standard_library()
    loop = asyncio.get_running_loop()
    factory = _factory_of(loop)
    factory.users += 1
    try:
        yield
    finally:
        factory.users -= 1
        if not factory.users and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.inner)


def _factory_of(loop: asyncio.AbstractEventLoop) -> _TaskFactory:
    if not isinstance(factory := loop.get_task_factory(), _TaskFactory):
        loop.set_task_factory(factory := _TaskFactory(factory))
    return factory


class _TaskFactory:
    def __init__(self, inner: Any) -> None:
        self.inner, self.users = inner, 0

    def __call__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, /, **options: Any) -> Any:
        given: Context | None = options.get("context")
        parent = running_branch(given)
        if parent is None:
            return self._create(loop, coroutine, options)
        step = _step_of(coroutine)
        label = ("<step>", step.key or step.signature) if step else _task_label(coroutine)
        branch = parent.fork(label, is_remote=loop is not parent.branches.loop)
        if step:
            branch.is_one_step = True
            _argument(coroutine, StepEntry).note_task(step)
        context = copy_context() if given is None else given.copy()
        context.run(current_branch.set, branch)
        return branch.branches.track(self._create(loop, coroutine, {**options, "context": context}), branch)

    def _create(self, loop: asyncio.AbstractEventLoop, coroutine: Any, options: dict[str, Any]) -> Any:
        if self.inner is None:
            return asyncio.Task(coroutine, loop=loop, **options)
        if (context := options.pop("context", None)) is None:
            return self.inner(loop, coroutine, **options)
        return context.copy().run(self.inner, loop, coroutine, **options)  # not every factory takes a context


@cache
def _wrap_standard_library() -> None:
    def wrap(owner: object, name: str, wrapper: Callable[[Any], Any]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, wraps(original)(wrapper(original)))

    wrap(ThreadPoolExecutor, "submit", _forking_jobs)
    wrap(DaemonExecutor, "submit", _forking_jobs)
    wrap(threading.Thread, "start", marking_threads)
    wrap(asyncio.BaseEventLoop, "create_task", partial(_watching_loop, lambda loop: loop))
    wrap(asyncio, "as_completed", _starting_in_order)
    wrap(asyncio.Runner, "run", partial(_watching_loop, asyncio.Runner.get_loop))  # which may be uvloop's


def _watching_loop(loop_of: Callable[[Any], Any], method: Callable[..., Any]) -> Callable[..., Any]:
    def watched(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (branch := running_branch()) and (loop := loop_of(self)) is not branch.branches.loop:
            _factory_of(loop)
        return method(self, *args, **kwargs)

    return watched


def _starting_in_order(as_completed: Callable[..., Any]) -> Callable[..., Any]:
    """It would start its coroutines in the order of a set, so others would get a semaphore in a replay."""

    def in_order(fs: Any, **options: Any) -> Any:
        if running_branch() and running_loop() and isinstance(fs, Iterable) and not asyncio.isfuture(fs):
            fs = [asyncio.ensure_future(each) for each in dict.fromkeys(fs)]
        return as_completed(fs, **options)

    return in_order


def _forking_jobs(submit: Callable[..., Future[Any]]) -> Callable[..., Future[Any]]:
    def forking(pool: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        parent = running_branch()
        if parent is None or _is_for_to_thread():
            return submit(pool, function, *args, **kwargs)
        call = _unwrapped(function, *args)
        branch = parent.fork(_label(_name_of(call[0]), call[1:]), is_remote=True)
        branch.is_one_step = isinstance(getattr(call[0], "__self__", call[0]), Tool | BaseFlow)
        return start_job(partial(submit, pool), partial(function, *args, **kwargs), branch, Job(pool, call))

    return forking


def _is_for_to_thread() -> bool:
    """That thread is its task's branch, since the task does nothing but wait for it."""
    callers = islice(walk_stack(sys._getframe(2)), 4)
    return any(frame.f_code is asyncio.to_thread.__code__ for frame, _ in callers)


def _unwrapped(function: Any, *args: Any) -> tuple[Any, ...]:
    """Return the function that a job is really for, and its arguments."""
    if isinstance(function, partial):
        return _unwrapped(function.func, *function.args, *args)
    is_contexts_run = isinstance(getattr(function, "__self__", None), Context)
    return _unwrapped(*args) if is_contexts_run and args else (function, *args)


def _name_of(function: object) -> str:
    return getattr(function, "__name__", type(function).__name__)


def _step_of(coroutine: object) -> StepRequest | None:
    """Return the step, if that is all that the coroutine takes."""
    is_step = getattr(coroutine, "cr_code", None) is StepEntry.take.__code__
    return _argument(coroutine, StepRequest) if is_step else None


def _argument(coroutine: object, kind: type[T]) -> T:
    """`f_locals` would leave a frame and a dict on each task of a wide `gather`."""
    return next(each for each in gc.get_referents(coroutine) if type(each) is kind)


def _task_label(coroutine: object) -> tuple[object, ...]:
    if not isinstance(coroutine, CoroutineType) or (frame := coroutine.cr_frame) is None:
        return (type(coroutine).__name__,)
    code, values = coroutine.cr_code, frame.f_locals
    return _label(code.co_name, [values[name] for name in code.co_varnames if name in values])


def _label(name: str, arguments: Any) -> tuple[object, ...]:
    return (name, *[_plain(each) if type(each) in _PLAIN else None for each in arguments])


def _plain(value: object) -> object:
    """Only what can't change tells branches apart. A float is too often a time."""
    if type(value) is tuple:
        return tuple(map(_plain, value)) if len(value) <= 100 else None
    return repr(value) if type(value) in _PLAIN and value.__sizeof__() < 1_000 else None
