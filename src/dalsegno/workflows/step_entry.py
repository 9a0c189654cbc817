"""How a function's code gets to its steps: from its own tasks, from threads, and by calling a tool."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from dalsegno.errors import TaskExecutionError, ValidationError
from dalsegno.files.references import using_files
from dalsegno.spec.interception import Interceptor, interceptor
from dalsegno.spec.tools import AnyTool
from dalsegno.workflows import blocked_loop
from dalsegno.workflows.branches import Branch, outside_the_function, running_branch
from dalsegno.workflows.children import ChildRun
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.step_run import StepRun
from dalsegno.workflows.steps import StepRequest
from dalsegno.workflows.unheard_effects import UnheardEffects

if TYPE_CHECKING:
    from dalsegno.workflows.external.own_loops import OwnLoops
    from dalsegno.workflows.function_run import FunctionRun

Build = Callable[[], StepRequest]


class StepEntry(Interceptor):
    """The `Interceptor` for a function's own code.

    Attributes:
        from_threads: The tasks that take steps for other threads.
        own_loops: Is set once the function has used a wrapped client.
    """

    def __init__(self, function: FunctionRun) -> None:
        self.function, self._replay = function, function.replay
        self._context = outside_the_function()
        self._own_threads = function.root.for_threads()
        self._refusals: dict[str, None] = {}
        self._unawaited: dict[int, StepRequest] = {}
        self._unheard, self._blocked = UnheardEffects(), blocked_loop.BlockedLoop()
        self.from_threads: set[asyncio.Task[Any]] = set()
        self.own_loops: OwnLoops | None = None

    def left_undone(self) -> list[str]:
        """The refusals that the function has caught, and the steps that it never awaited or gave up on."""
        unawaited = (f"The step {step.name!r} was never awaited." for step in self._unawaited.values())
        return list(dict.fromkeys([*self._refusals, *unawaited, *self._unheard.left_undone()]))

    def now(self) -> float:
        if self.function.is_closed:
            raise self._too_late()
        return self._replay.now(self.function.parent, self._branch())

    def request(self, build: Build) -> Coroutine[Any, Any, Any]:
        """Check a step at once, and take it when it is awaited, on any event loop."""
        step = self._build(build)
        self._unawaited[id(step)] = step
        return self.take(step)

    def note_task(self, step: StepRequest) -> None:
        """The step has been given to a task. If that is cancelled unstarted, only work is left undone."""
        if not (step.kind in ("review", "run") or step.declares_effect):
            self._unawaited.pop(id(step), None)

    async def take(self, step: StepRequest, branch: Branch | None = None) -> Any:
        """`branch` is given for a step that has come from another thread."""
        self._unawaited.pop(id(step), None)
        if asyncio.get_running_loop() is not self._replay.loop and not self.function.is_closed:
            return await self._take_from_other_loop(step)
        branch = branch or self._branch()
        if self.function.is_closed:
            await asyncio.sleep(0.05)
            raise self._too_late()
        if self._replay.is_stopping:
            await self._replay.halt()
        if self.own_loops:
            self.own_loops.branches.add(branch)
        if self.own_loops and step.kind == "call" and not step.run_with:
            step = await self.own_loops.link(step, branch)
        branch.note_step(step)
        try:
            self._unheard.check(step, branch)
            run_with = step.run_with or (ChildRun if step.child else StepRun)
            return await run_with(self.function, step, branch).take()
        except ValidationError as error:
            self._note_refusal(error)
            raise
        finally:
            branch.step = None

    async def _take_from_other_loop(self, step: StepRequest) -> Any:
        try:
            return await asyncio.wrap_future(self._submit(step))
        except asyncio.CancelledError:
            self._check_deadlock(step)
            if step.declares_effect and not (step.run_with or self.function.is_closed):
                self._unheard.note(step, self._branch())
            raise

    def take_blocking(self, build: Build) -> Any:
        if self.function.is_closed:
            time.sleep(0.05)  # so that a loop around `except BaseException` does not spin
            raise self._too_late()
        step = self._build(build)
        try:
            return self._submit(step).result()
        except CancelledError:
            self._check_deadlock(step)
            raise asyncio.CancelledError from None  # which `except Exception` does not catch

    def _check_deadlock(self, step: StepRequest) -> None:
        if (branch := self._branch()).is_deadlocked and not self._replay.is_stopping:
            if step.declares_effect and branch.step is step:  # it has begun, so it goes on
                self._unheard.note(step, branch.local)
            self.refuse(blocked_loop.PROBLEM)

    def call_tool(self, tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        build = partial(self.function.steps.call, tool, args, kwargs, None)
        if tool.is_async:
            return self.request(build)
        if running_loop() is self._replay.loop:
            self.refuse(
                f"{tool.name} is a sync tool, and its step would block the event loop. Write "
                f"`await flow.call({tool.name}, ...)`, or make the tool async."
            )
        return self.take_blocking(build)

    def check_nested_run(self, name: str, cure: str) -> None:
        self.refuse(
            f"A replay of {self.function.name!r} would start {name!r} again, outside its budget. {cure}."
        )

    def _build(self, build: Build) -> StepRequest:
        try:
            with using_files(self._replay.owner.journal.files):
                return build()
        except ValidationError as error:
            self._note_refusal(error, build.args[0] if isinstance(build, partial) and build.args else None)
            raise

    def _branch(self) -> Branch:
        """Raises a `ValidationError` where no step may be taken."""
        inside, branch = interceptor.get(), running_branch()
        if isinstance(inside, InsideStep) and inside.branch.branches is self._replay.branches:
            inside.refuse(
                f"The step {inside.name!r} used the flow, and a step can't take steps of its own. Call that "
                "code straight from the workflow's function, or make it a workflow and use flow.run."
            )
        return branch if branch and branch.branches is self._replay.branches else self._own_threads

    def _submit(self, step: StepRequest) -> Future[Any]:
        """A thread of the user's has none of the run's context variables, such as its secrets to hide."""
        branch = self._branch()
        context = self._context.copy() if branch is self._own_threads else outside_the_function()
        submit: Callable[..., Future[Any]] = asyncio.run_coroutine_threadsafe
        taking = context.run(submit, self._take_for_thread(step, branch), self._replay.loop)
        self._blocked.watch(taking, branch)
        return taking

    async def _take_for_thread(self, step: StepRequest, branch: Branch) -> Any:
        task = asyncio.current_task()
        assert task
        if branch.is_deadlocked:
            raise asyncio.CancelledError
        self.from_threads.add(task)
        self._unheard.watch(step, branch, task)
        try:
            return await self.take(step, branch)
        finally:
            self.from_threads.discard(task)

    def refuse(self, problem: str) -> NoReturn:
        self._note_refusal(error := ValidationError(problem))
        raise error

    def _note_refusal(self, error: ValidationError, called: object = None) -> None:
        is_models_mistake = self.own_loops and self.own_loops.note_refusal(called)
        if not (isinstance(error, TaskExecutionError) or is_models_mistake):
            self._refusals[f"A step was refused: {' '.join(error.problems)}"] = None

    def _too_late(self) -> BaseException:
        """What is left of a stopped function must not take this for a failure, and go on."""
        root, branch = self.function.root, running_branch()
        is_its_own = branch is not None and branch.branches is self._replay.branches
        if (root.task and not root.task.done()) or (self._replay.is_stopping and is_its_own):
            return asyncio.CancelledError()
        return ValidationError(
            f"The workflow {self.function.name!r} has ended, so its flow can take no more steps. Await each "
            "step and each task before the function returns, and do not keep the flow."
        )


def running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
