"""What code may call from inside a step. Only the step as a whole is journaled."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NoReturn

from dalsegno.errors import ValidationError
from dalsegno.failures import Failure, Kind
from dalsegno.journal.events import WorkLeftUndone
from dalsegno.outputs import EnsembleOutput
from dalsegno.spec.inner_effects import call_noting_effect
from dalsegno.spec.interception import RunningTool, running_call, running_tool
from dalsegno.spec.tools import AnyTool
from dalsegno.workflows.branches import Branch

if TYPE_CHECKING:
    from dalsegno.engine.task_scope import TaskScope
    from dalsegno.workflows.external.own_loops import OwnLoops
    from dalsegno.workflows.function_run import FunctionRun


def left_undone(step: str, reason: str) -> WorkLeftUndone:
    return WorkLeftUndone(step=step, failure=Failure(Kind.BAD_REQUEST, reason))


class InsideStep:
    """The `Interceptor` while a step runs.

    Attributes:
        is_retry: The step has failed before, and no later step is known to have followed.
        is_admitted: Its side effects need not wait for the history.
        misuse: The first call that was refused. The step's own error would hide its cure.
        own_loops: Is set once the step's code has used a wrapped client.
    """

    def __init__(
        self, name: str, branch: Branch, function: FunctionRun | None = None, scope: TaskScope | None = None
    ) -> None:
        self.name, self.branch, self.function, self.scope = name, branch, function, scope
        self.is_retry = self.is_admitted = False
        self.misuse: ValidationError | None = None
        self._reports: list[tuple[str, Callable[[], Iterable[str]]]] = []
        self._told: set[str] = set()
        self._flawed_runs: dict[str, str] = {}  # what is wrong with each, by its id
        self.own_loops: OwnLoops | None = None

    def report_undone(self, report: Callable[[], Iterable[str]]) -> None:
        """Have `report` asked for reasons to degrade the step, once the running call has succeeded."""
        self._reports.append((running_call.get(), report))

    def note_undone(self, reason: str) -> None:
        self.report_undone(lambda: [reason])

    def note_nested_output(self, output: EnsembleOutput) -> None:
        """The step's code may pass on a part of the output, such as its `raw`, without the labels."""
        run_id, flawed = output.run_id, self._flawed_runs
        if output.is_complete and not output.degraded:
            flawed.pop(run_id, None)
        else:
            flaw = "is degraded." if output.is_complete else f"has not completed. {output.cause}"
            flawed[run_id] = f"The run {run_id!r} inside it {flaw}"
            self.report_undone(lambda: islice(flawed.values(), 10))

    def left_undone(self, call_id: str | None = None) -> list[WorkLeftUndone]:
        """Return what is still to be recorded, of one call or of the whole step."""
        if not self._reports:
            return []
        reports = (report for of, report in self._reports if call_id is None or of in (call_id, ""))
        new = dict.fromkeys(each for report in reports for each in report() if each not in self._told)
        self._told.update(new)
        return [left_undone(self.name, each) for each in new]

    def substitute(self, original: Any) -> Any:
        return self.function.steps.substitute(original) if self.function else original

    def call_tool(self, tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.check_call(tool)
        outer: AnyTool | None = running_tool.get()
        is_spied_on = outer is not None and outer.name == tool.name  # its substitute is calling it
        replacement = tool if is_spied_on else self.substitute(tool)
        make = (
            partial(tool.function, *args, **kwargs)
            if replacement is tool
            else partial(_call_as, replacement, args, kwargs)
        )
        make = partial(call_noting_effect, tool, args, kwargs, make)
        return self.own_loops.call_inside(tool, args, kwargs, make) if self.own_loops else make()

    def check_call(self, tool: AnyTool) -> None:
        outer: AnyTool | None = running_tool.get()
        if tool.review and not (outer and outer.has_review_for(tool)):
            self.refuse(
                f"{tool.name} has a review, which can't be asked for inside the step {self.name!r}. Call it "
                "from the workflow's function, and not from another step."
            )
        if outer and outer.idempotent and not tool.idempotent:
            self.refuse(
                f"{tool.name} has a side effect, and a retry of the idempotent {outer.name} would repeat it. "
                f"Call it from the workflow's function, or take idempotent=True off {outer.name}."
            )

    def check_nested_run(self, name: str, cure: str) -> None:
        """A step may do as it likes, since it is recorded as a whole."""

    def refuse(self, problem: str) -> NoReturn:
        if not self.misuse:
            self.misuse = ValidationError(problem)
            self.note_undone(f"A call was refused: {problem}")  # in case the step's code catches it
        raise ValidationError(problem)


def _call_as(tool: AnyTool, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call a substitute, which counts as the running tool until it has its result."""

    async def awaited(result: Awaitable[Any]) -> Any:
        with RunningTool(tool):
            return await result

    with RunningTool(tool):
        result = tool.function(*args, **kwargs)
    return awaited(result) if inspect.isawaitable(result) else result
