"""Refuse side effects in a `threading.Thread` that a workflow's function has started.

Such a thread is no branch, since nothing says whether it works for this function alone or serves all code.
"""

import weakref
from collections.abc import Callable
from concurrent.futures import thread as pool_threads
from functools import partial
from threading import Thread
from types import MethodType
from typing import Any

from dalsegno.spec.interception import Interceptor, call_outside, interceptor
from dalsegno.spec.tools import AnyTool
from dalsegno.workflows.step_entry import StepEntry


class BareThread(Interceptor):
    """The interceptor of such a thread. Once the function has ended, it refuses nothing."""

    def __init__(self, entry: StepEntry) -> None:
        self._entry = weakref.ref(entry)  # a library's thread may last as long as the process

    def call_tool(self, tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if tool.needs_intent:
            self.check(tool.name, f"Use a ThreadPoolExecutor, or write flow.call({tool.name}, ...) there")
        return call_outside(tool, args, kwargs)

    def check_nested_run(self, name: str, cure: str) -> None:
        self.check(repr(name), cure)

    def check(self, subject: str, cure: str) -> None:
        if (entry := self._entry()) and not entry.function.is_closed:
            entry.refuse(
                f"{subject} was called in a threading.Thread that {entry.function.name!r} started. That is "
                f"no step, so a resume would run it again. {cure}. If the thread serves other code too, "
                "start it outside the workflow."
            )


def marking_threads(start: Callable[[Thread], None]) -> Callable[[Thread], None]:
    """Wrap `Thread.start`. A pool's thread is left alone, since its next job may come from anywhere."""

    def marking(thread: Thread) -> None:
        mark = BareThread(found) if isinstance(found := interceptor.get(), StepEntry) else found
        if isinstance(mark, BareThread) and getattr(thread, "_target", None) is not pool_threads._worker:
            vars(thread)["run"] = MethodType(partial(_run, thread.run, mark), thread)  # others wrap it too
        start(thread)

    return marking


def _run(run: Callable[[], None], mark: BareThread, thread: Thread) -> None:
    del vars(thread)["run"]
    interceptor.set(mark)
    run()
