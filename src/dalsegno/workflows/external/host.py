"""Find the workflow that an agent is running in, and take its steps there."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Generator, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from dalsegno.errors import ValidationError
from dalsegno.spec.interception import interceptor
from dalsegno.workflows.bare_threads import BareThread
from dalsegno.workflows.branches import Branch, running_branch
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.step_entry import StepEntry, running_loop
from dalsegno.workflows.steps import StepRequest

if TYPE_CHECKING:
    from dalsegno.workflows.function_run import FunctionRun

T = TypeVar("T")


@dataclass(frozen=True)
class Host:
    """The function whose code is running, and the step that the code is inside, if any.

    Inside a step, only that step is replayed. Its model calls still climb the ladder and count in the budget.
    """

    function: FunctionRun
    inside: InsideStep | None = None

    @property
    def branch(self) -> Branch:
        """The branch that is running, or else the function's root."""
        return running_branch() or self.function.root

    def report_undone(self, report: Callable[[], Iterable[str]]) -> None:
        """Have `report` asked, when the call or else the function ends, for reasons to degrade the run."""
        (self.inside.report_undone if self.inside else self.function.reports_of_undone_work.append)(report)

    def finish_anyway(self, step: asyncio.Task[Any]) -> None:
        """Keep the function from ending before the task, whose step a replay needs, has ended."""
        if step.get_loop() is self.function.replay.loop:
            self.function.effects_under_way.add(step)
            step.add_done_callback(self.function.effects_under_way.discard)

    def shared(self, key: object, make: Callable[[], T]) -> T:
        """Return the object that adapters keep under this key for as long as this function runs."""
        kept = self.function.kept_for_adapters
        found: T = kept[key] if key in kept else kept.setdefault(key, make())
        return found


def find_host() -> Host | None:
    match found := interceptor.get():
        case StepEntry():
            return Host(found.function)
        case InsideStep(function=function) if function and not function.is_closed:
            return Host(function, found)
        case BareThread():
            found.check("An agent", "Use a ThreadPoolExecutor or asyncio.to_thread")
    return None


def current_host(subject: str) -> Host:
    """Return the host, or say that `subject`, such as "A wrapped client", needs one."""
    if host := find_host():
        return host
    raise ValidationError(
        f"{subject} works only inside a workflow, whose journal records its calls. Call it from a function "
        "with @workflow. To reach it from a thread, use asyncio.to_thread or a ThreadPoolExecutor."
    )


def note_cut_off(tool_name: str) -> None:
    """Degrade the run, if there is one, for a reply that was no step's and so was not checked."""
    if host := find_host():
        reason = f"The tool {tool_name!r} asked a model, and got a reply that was cut off or filtered."
        host.report_undone(lambda: [reason])


async def on_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """Await `work` on that loop. Under a framework's `run_sync`, the agent's is not the workflow's."""
    if running_loop() is loop:
        return await work
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, loop))


class PendingStep(Generic[T]):
    """A step that is taken when it is awaited, on any event loop, or when `wait` is called.

    Args:
        inline: Does the same work from inside another step. It runs on the run's event loop.
    """

    def __init__(
        self, host: Host, step: StepRequest, inline: Callable[[InsideStep], Coroutine[Any, Any, T]]
    ) -> None:
        self._host, self._inline = host, inline
        self._build = partial(host.function.steps.substitute, step)
        self._loop = host.function.replay.loop

    def __await__(self) -> Generator[Any, None, T]:
        inside = self._host.inside
        if inside is None:
            result: T = yield from self._host.function.entry.request(self._build).__await__()
            return result
        return (yield from on_loop(self._loop, self._inline(inside)).__await__())

    def check_may_block(self) -> None:
        if running_loop() is self._loop:
            (self._host.inside or self._host.function.entry).refuse(
                "A sync call would block the workflow's event loop. Use the async client or method, make "
                "the workflow a plain def, or wrap the call in asyncio.to_thread."
            )

    def wait(self) -> T:
        """Block until the step has ended. That is refused on the run's event loop."""
        self.check_may_block()
        entry, inside = self._host.function.entry, self._host.inside
        if inside:
            return asyncio.run_coroutine_threadsafe(self._inline(inside), self._loop).result()
        result: T = entry.take_blocking(self._build)
        return result
