"""One call of a workflow's function, from its first line until its steps have all come to rest."""

from __future__ import annotations

import asyncio
import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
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
from dalsegno.journal.events import Details, StepFailed, WorkLeftUndone
from dalsegno.journal.state import Result
from dalsegno.runtime.threads import result_of, spawn_in_kept_thread
from dalsegno.spec.details import without_details
from dalsegno.spec.interception import interceptor
from dalsegno.spec.type_codecs import SchemaError
from dalsegno.workflows import input_defaults
from dalsegno.workflows.branches import SETTLE, Branch
from dalsegno.workflows.flow import Flow, SyncFlow
from dalsegno.workflows.framework_errors import advice_for
from dalsegno.workflows.function import Function
from dalsegno.workflows.inside_steps import left_undone
from dalsegno.workflows.leftover_tasks import work_left_in_tasks
from dalsegno.workflows.receivers import Receivers
from dalsegno.workflows.recorded_errors import error_to_data
from dalsegno.workflows.replay import Replay
from dalsegno.workflows.step_entry import StepEntry
from dalsegno.workflows.steps import StepBuilder

UNWIND = 1.0  # seconds that a cancelled function gets for its `finally` blocks

_ON_A_BAD_REPLY = (
    "If it keeps failing, describe the tools and the output more exactly, or use a stronger model"
)
_NOT_THE_USERS = (str(Path(__file__).parents[1]), str(Path(inspect.__file__).parent))


class FunctionRun:
    """Runs a workflow's function, or a child's.

    Args:
        parent: The step whose child this is, or "" for the run's own function.
        caller: The branch that took that step.
        depth: How many functions it runs inside.
    """

    def __init__(
        self,
        function: Function,
        replay: Replay,
        execution: Execution,
        parent: str = "",
        caller: Branch | None = None,
        callers_deps: tuple[Any, ...] = (),
    ) -> None:
        self._given = execution.inputs
        execution = replace(execution, inputs=without_details(self._given))
        self.replay, self.execution, self.parent, self.name = replay, execution, parent, function.name
        self.root = Branch(replay.branches, caller, "", parent, born=replay.branches.tick())
        self.steps = StepBuilder(function, execution, Receivers(replay.run, parent))
        self.entry = StepEntry(self)
        self.effects_under_way: set[asyncio.Task[Any]] = set()
        self.left_undone: list[WorkLeftUndone] = []  # to be recorded with what it returned
        self.details: Details = ()  # likewise
        self.reports_of_undone_work: list[Callable[[], Iterable[str]]] = [
            self.entry.left_undone,
            partial(work_left_in_tasks, replay.branches, parent),
            partial(replay.history.swaps, parent),
        ]
        self.kept_for_adapters: dict[object, Any] = {}
        # Each gives the steps of the models' replies that an error of the function's came from.
        self.rejected_replies: list[Callable[[BaseException], Iterable[str]]] = []
        # Gives the side effects of the agents' runs that a branch would find unfinished.
        self.unfinished_calls: Callable[[Branch], Iterable[str]] = lambda _: ()
        self._bad_replies: dict[str, BaseException] = {}
        self.is_closed = False
        self.package = function.package
        self._function, self._caller = function, caller
        self.all_deps, self.depth = (*callers_deps, execution.deps), len(callers_deps)

    def child(self, function: Function, execution: Execution, parent: str, caller: Branch) -> FunctionRun:
        return FunctionRun(function, self.replay, execution, parent, caller, self.all_deps)

    async def run(self) -> Any:
        """What the function returned, as JSON data. Raises a `TaskExecutionError` if it failed."""
        try:
            value, error = await self._call()
            if error and self.rejected_replies:
                await self._fail_replies(error)
            if error is None:
                await self._finish_effects()
            elif self._caller is None:  # the run ends, so its steps in flight finish and no new one starts
                self.replay.stop(self._as_error(error))
            if self.replay.is_stopping:
                await self.replay.halt()
            if error:
                raise self._as_error(error)
            result = self._stored(value)
            self.details, self.left_undone = result.details, list(self._left_undone())
            return result.value
        finally:
            await self._close()

    async def _fail_replies(self, error: BaseException) -> None:
        """A replay of the replies behind the error would end the same way, so a resume asks for others."""
        for raised, cause in _with_causes(error):
            self._bad_replies |= {step: raised for find in self.rejected_replies for step in find(cause)}
        for step, raised in self._bad_replies.items():
            rejection = self._named(WorkflowError(classify(raised), "The agent rejected this reply."))
            await self.replay.record(StepFailed(task=step, error=error_to_data(rejection)))

    async def look(self) -> None:
        """In a dry replay: call the function, whatever comes of it."""
        try:
            await self._call()
        finally:
            await self._close()

    async def _call(self) -> tuple[Any, BaseException | None]:
        body = self.replay.branches.start_root(self._body(), self.root)
        self._count_as_waiting(1)
        await asyncio.wait([body])
        outcome: tuple[Any, BaseException | None] = body.result()
        return outcome

    def _count_as_waiting(self, change: int) -> None:
        if self._caller:  # the child's own branches show whether anything can go on
            self._caller.waits += change

    async def _body(self) -> tuple[Any, BaseException | None]:
        interceptor.set(self.entry)
        try:
            flow = Flow(self) if self._function.is_async else SyncFlow(self)
            function = self._function.with_arguments(await self._inputs(), flow)
            call = function() if self._function.is_async else result_of(spawn_in_kept_thread(function))
            return await call, None
        except BaseException as error:
            return None, error

    async def _inputs(self) -> Mapping[str, Any]:
        """If the recorded steps began without generated defaults, they go on without."""
        run, inputs = self.replay.run, self._given
        recorded = run.children.get(self.parent)
        if recorded and run.steps[recorded[0]].started.subject != input_defaults.STEP:
            return inputs
        return await input_defaults.with_defaults(self._function, inputs, Flow(self))

    async def _finish_effects(self) -> None:
        """Tasks that the function left running may still reach a recorded side effect, or start one."""
        await self.replay.reach_effects(self.parent)
        while self._branches():
            for _ in range(SETTLE):
                await asyncio.sleep(0)
            if not self.effects_under_way:
                return
            await asyncio.wait(self.effects_under_way)

    def _left_undone(self) -> Iterator[WorkLeftUndone]:
        for report in self.reports_of_undone_work:
            yield from (left_undone(self.parent, reason) for reason in report())

    def _branches(self) -> list[Branch]:
        return [branch for branch in [*self.replay.branches.live.values()] if branch.scope == self.parent]

    async def _close(self) -> None:
        """Cancel what is left of the function. A task that took no step may be a library's, and stays."""
        self.is_closed = True
        self._count_as_waiting(-1 if self.root.task else 0)
        local = (branch for branch in self._branches() if not branch.is_remote)
        left = [b.task for b in local if b.task and (b is self.root or b.has_taken_steps)]
        for task in (left := [*left, *self.entry.from_threads]):
            task.cancel()
        if left:
            await asyncio.wait(left, timeout=UNWIND)

    def _stored(self, value: object) -> Result:
        if inspect.iscoroutine(value):
            value.close()
            raise self.misuse("It returned a step or another coroutine, and did not await it. Add `await`.")
        try:
            return self._function.returns.store(value)
        except SchemaError as error:
            fault = self._function.returns.fault(error)
        problem = f"what it returned {fault}. Return JSON data or a type that pydantic validates"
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
        advice = advice_for(error)
        if any(error is each for each in self._bad_replies.values()):
            advice = f"A resume asks the model again. {advice or _ON_A_BAD_REPLY}"
        if isinstance(error, ValidationError):
            misuse = self.misuse(*error.problems)
            misuse.advice = advice or misuse.advice
            return misuse
        if not isinstance(error, Exception | SystemExit | asyncio.CancelledError):
            return error
        frames = [
            f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(_NOT_THE_USERS)
        ]
        frames = [f for f in frames if not f.filename.startswith(sysconfig.get_path("purelib"))] or frames
        place = f" at {Path(frames[-1].filename).name}, line {frames[-1].lineno}" if frames else ""
        failure = classify(error).replace(source=self._function.name)
        said = failure.message.removeprefix(type(error).__name__).removeprefix(": ")
        problem = f"it raised {type(error).__name__}{place}{': ' * bool(said)}{said}"
        if isinstance(step := error.__cause__, TaskExecutionError):  # as a library for retries wraps it
            return self._named(WorkflowError(failure, f"{problem}\nBefore that: {step.cause}", step.advice))
        return self._named(WorkflowError(failure, problem, advice))


def _with_causes(error: BaseException) -> Iterator[tuple[BaseException, BaseException]]:
    """Pair the error, or each of a group's, with itself and with each that it was raised `from`."""
    if isinstance(error, BaseExceptionGroup):
        for member in error.exceptions:
            yield from _with_causes(member)
        return
    chain = [error]
    while (cause := chain[-1].__cause__) and cause not in chain:
        chain.append(cause)
    yield from ((error, each) for each in chain)
