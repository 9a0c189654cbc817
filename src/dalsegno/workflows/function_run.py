"""One call of a workflow's function, from its first line until its steps have all come to rest."""

from __future__ import annotations

import asyncio
import inspect
import time
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future
from pathlib import Path
from typing import Any

from dalsegno.engine.task_scope import Execution
from dalsegno.errors import (
    ParallelExecutionError,
    TaskExecutionError,
    ValidationError,
    WorkflowError,
    WorkflowUsageError,
)
from dalsegno.failures import Failure, Kind, classify
from dalsegno.runtime.threads import result_of, spawn
from dalsegno.spec.interception import interceptor
from dalsegno.spec.tools import AnyTool
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.workflows.branches import Branch, current_branch, outside_the_function
from dalsegno.workflows.children import ChildRun
from dalsegno.workflows.flow import Flow, SyncFlow
from dalsegno.workflows.function import Function
from dalsegno.workflows.inside_steps import InsideStep
from dalsegno.workflows.replay import Replay
from dalsegno.workflows.sequencer import SETTLE
from dalsegno.workflows.step_run import StepRun
from dalsegno.workflows.steps import StepBuilder, StepRequest

UNWIND = 1.0  # seconds that a cancelled function gets for its `finally` blocks

_NOT_THE_USERS = (str(Path(__file__).parents[1]), str(Path(inspect.__file__).parent))


class FunctionRun:
    """It is the `Interceptor` for the function's own code.

    Args:
        parent: The step whose child this is, or "" for the run's own function.
        caller: The branch that took that step.
    """

    def __init__(
        self,
        function: Function,
        replay: Replay,
        execution: Execution,
        parent: str = "",
        caller: Branch | None = None,
    ) -> None:
        self.replay, self.execution, self.parent = replay, execution, parent
        self.steps = StepBuilder(function.agents, execution.inputs, function.substitute)
        self.effects_under_way: set[asyncio.Task[Any]] = set()
        self._function, self._caller = function, caller
        self._root = Branch(replay.branches, caller, "")
        self._from_threads: set[asyncio.Task[Any]] = set()
        self._is_closed = False

    def child(self, function: Function, execution: Execution, parent: str, caller: Branch) -> FunctionRun:
        return FunctionRun(function, self.replay, execution, parent, caller)

    async def run(self) -> Any:
        """What the function returned, as JSON data. Raises a `TaskExecutionError` if it failed."""
        try:
            value, error = await self._call()
            if error is None:
                await self._finish_effects()
            elif self._caller is None:  # the run ends, so its steps in flight finish and no new one starts
                self.replay.stop(self._as_error(error))
            if self.replay.is_stopping:
                await self.replay.halt()
            if error:
                raise self._as_error(error)
            return self._stored(value)
        finally:
            await self._close()

    async def look(self) -> None:
        """In a dry replay: call the function, whatever comes of it."""
        try:
            await self._call()
        finally:
            await self._close()

    async def _call(self) -> tuple[Any, BaseException | None]:
        body = self.replay.branches.start_root(self._body(), self._root)
        self._count_as_waiting(1)
        await asyncio.wait([body])
        outcome: tuple[Any, BaseException | None] = body.result()
        return outcome

    def _count_as_waiting(self, change: int) -> None:
        if self._caller:  # the child's own branches show whether anything can go on
            self._caller.waits += change

    async def _body(self) -> tuple[Any, BaseException | None]:
        interceptor.set(self)
        try:
            flow = Flow(self) if self._function.is_async else SyncFlow(self)
            function = self._function.with_arguments(self.execution.inputs, flow)
            return await (function() if self._function.is_async else result_of(spawn(function))), None
        except BaseException as error:
            return None, error

    async def _finish_effects(self) -> None:
        """Tasks that the function left running may still reach a recorded side effect, or start one."""
        await self.replay.reach_effects(self.parent)
        while any(branch.root is self._root for branch in self.replay.branches.live.values()):
            for _ in range(SETTLE):
                await asyncio.sleep(0)
            if not self.effects_under_way:
                return
            await asyncio.wait(self.effects_under_way)

    async def _close(self) -> None:
        """Cancel what is left of the function. A task that took no step may be a library's, and stays."""
        self._is_closed = True
        self._count_as_waiting(-1 if self._root.task else 0)
        live = self.replay.branches.live.items()
        left = [task for task, b in live if b is self._root or (b.root is self._root and b.has_taken_steps)]
        for task in (*left, *self._from_threads):
            task.cancel()
        if left or self._from_threads:
            await asyncio.wait([*left, *self._from_threads], timeout=UNWIND)

    def _stored(self, value: object) -> Any:
        if inspect.iscoroutine(value):
            value.close()
            raise self.misuse(f"It returned {value.__qualname__}(...) and did not await it. Add `await`.")
        try:
            return self._function.returns.dump(value)
        except SchemaError as error:
            wanted = self._function.returns.name
            fault = "can't be stored" if wanted == "Any" else f"is not valid as {wanted}"
            problem = (
                f"what it returned {fault} ({error}). Return JSON data or a type that pydantic validates"
            )
        raise self._named(WorkflowError(Failure(Kind.MALFORMED_OUTPUT, problem), problem))

    def misuse(self, *problems: str) -> WorkflowError:
        return self._named(WorkflowUsageError(*problems))

    def _named(self, error: WorkflowError) -> WorkflowError:
        error.task_name = self._function.name
        return error

    def _as_error(self, error: BaseException) -> BaseException:
        """What the function's exception means for the run. Ctrl-C and its like stay as they are."""
        if isinstance(error, BaseExceptionGroup):
            members = [self._as_error(each) for each in error.exceptions]
            failures = [each for each in members if isinstance(each, TaskExecutionError)]
            return ParallelExecutionError(failures) if 1 < len(failures) == len(members) else members[0]
        if isinstance(error, TaskExecutionError):
            return error
        if isinstance(error, ValidationError):
            return self.misuse(*error.problems)
        if not isinstance(error, Exception | SystemExit | asyncio.CancelledError):
            return error
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)
        ]
        place = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        failure = classify(error).replace(source=self._function.name)
        said = failure.message.removeprefix(type(error).__name__).removeprefix(": ")
        problem = f"it raised {type(error).__name__}{place}{': ' * bool(said)}{said}"
        return self._named(WorkflowError(failure, problem))

    # Steps

    def branch(self) -> Branch:
        """Raises a `ValidationError` where no step may be taken."""
        if (
            isinstance(inside := interceptor.get(), InsideStep)
            and inside.branch.branches is self.replay.branches
        ):
            inside.refuse(
                f"The step {inside.name!r} used the flow, and a step can't take steps of its own. Call that "
                "code straight from the workflow's function, or make it a workflow and use flow.run."
            )
        branch = current_branch.get()
        return branch if branch and branch.branches is self.replay.branches else self._root

    def now(self) -> float:
        if self._is_closed:
            raise self._too_late()
        return self.replay.now(self.parent, self.branch())

    async def take(self, step: StepRequest) -> Any:
        """Take a step from any event loop."""
        if asyncio.get_running_loop() is not self.replay.loop and not self._is_closed:
            return await asyncio.wrap_future(self._submit(step))
        return await self._take(step, self.branch())

    def take_blocking(self, step: StepRequest) -> Any:
        if self._is_closed:
            time.sleep(0.05)  # so that a loop around `except BaseException` does not spin
            raise self._too_late()
        try:
            return self._submit(step).result()
        except CancelledError:
            raise asyncio.CancelledError from None  # which `except Exception` does not catch

    def _submit(self, step: StepRequest) -> Future[Any]:
        submit: Callable[..., Future[Any]] = asyncio.run_coroutine_threadsafe
        return outside_the_function().run(
            submit, self._take_for_thread(step, self.branch()), self.replay.loop
        )

    async def _take_for_thread(self, step: StepRequest, branch: Branch) -> Any:
        task = asyncio.current_task()
        assert task
        self._from_threads.add(task)
        try:
            return await self._take(step, branch)
        finally:
            self._from_threads.discard(task)

    async def _take(self, step: StepRequest, branch: Branch) -> Any:
        if self._is_closed:
            await asyncio.sleep(0.05)
            raise self._too_late()
        branch.has_taken_steps = True
        if self.replay.is_stopping:
            await self.replay.halt()
        return await (ChildRun if step.child else StepRun)(self, step, branch).take()

    def _too_late(self) -> BaseException:
        if self._root.task and not self._root.task.done():
            return asyncio.CancelledError()
        return ValidationError(
            f"The workflow {self._function.name!r} has ended, so its flow can take no more steps. Await each "
            "step and each task before the function returns, and do not keep the flow."
        )

    def call_tool(
        self, tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Coroutine[Any, Any, Any] | Any:
        is_async = inspect.iscoroutinefunction(tool.function)
        if not is_async and _running_loop() is self.replay.loop:
            raise ValidationError(
                f"{tool.name} is a sync tool, and its step would block the event loop. Write "
                f"`await flow.call({tool.name}, ...)`, or make the tool async."
            )
        step = self.steps.call(tool, args, kwargs, None)
        return self.take(step) if is_async else self.take_blocking(step)

    def check_nested_run(self, name: str) -> None:
        raise ValidationError(
            f"A replay of {self._function.name!r} would start {name!r} again, outside its budget. Use "
            f"flow.run({name}, inputs), with asyncio.gather for many."
        )


def _running_loop() -> asyncio.AbstractEventLoop | None:
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
