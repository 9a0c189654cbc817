"""A pipeline that is a function."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any, NoReturn, TypedDict, Unpack, overload

from dalsegno.engine.dispatcher import Listener
from dalsegno.errors import ValidationError
from dalsegno.journal.locations import Location
from dalsegno.pipeline import Pipeline
from dalsegno.recovery import Recovery
from dalsegno.spec.agent import Agent
from dalsegno.spec.budget import Budget
from dalsegno.spec.planning import Planner
from dalsegno.spec.review import Reviewer
from dalsegno.validation import Validator
from dalsegno.workflows.flow import SyncFlow
from dalsegno.workflows.function import Function
from dalsegno.workflows.program import WorkflowProgram


def _itself(part: Any) -> Any:
    return part


@dataclass(frozen=True, eq=False)
class Workflow(Pipeline):
    """A function whose steps are journaled. Make one with `workflow`. `Pipeline` has its methods."""

    function: Callable[..., Any]
    _: KW_ONLY
    version: str | int | None = None
    substitute: Callable[[Any], Any] = field(default=_itself, repr=False)  # for `swap` and `drill`

    def __post_init__(self) -> None:
        with Validator(f"Workflow {self.name!r}") as problems:
            agents = self._check_options(problems)
            problems.function("the workflow", self.function)
            problems.expect(
                type(self.version) in (str, int, type(None)),
                "version",
                self.version,
                "text or a whole number",
            )
            if inspect.isgeneratorfunction(self.function) or inspect.isasyncgenfunction(self.function):
                problems.add("it is a generator. Return its result instead.")
        problems = Validator(f"Workflow {self.name!r}")
        with problems, Planner([], agents, False, problems).reading("it"):
            function = Function(self.function, self.name, agents, self.substitute)
            _ = function.returns, function.lenient_schema
            if function.required[:1] == ["self"]:
                problems.add("it is a method. Make a workflow of the bound one, as in workflow(shop.refund).")
            if function.is_async and SyncFlow in function.flow_types:
                problems.add("it is async, and takes a SyncFlow. Annotate the parameter as Flow.")
        self._set_up(WorkflowProgram(function, self.version))

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValidationError(
            f"{self.name} is a workflow. Start it with {self.name}.run(inputs) or, from another workflow, "
            f"with flow.run({self.name}, inputs)."
        )


class _Options(TypedDict, total=False):
    name: str
    version: str | int | None
    agents: Sequence[Agent]
    recovery: Recovery | None
    budget: Budget | None
    reviewer: Reviewer | None
    listeners: Sequence[Listener]
    store: Location
    deps: Callable[[], Any] | None


@overload
def workflow(function: Callable[..., Any], /, **options: Unpack[_Options]) -> Workflow: ...
@overload
def workflow(**options: Unpack[_Options]) -> Callable[[Callable[..., Any]], Workflow]: ...
def workflow(function: Callable[..., Any] | None = None, /, **options: Unpack[_Options]) -> Any:
    """Make a workflow of a function. A resume calls it again, and its recorded steps return at once.

    The inputs fill its parameters, and one that is annotated `Flow` gets the flow. What it returns is the
    output's `parsed`. The other options are `Pipeline`'s.

    Args:
        name: By default the function's.
        version: Change it when old results should no longer pass for new ones. A worker takes only the runs
            of its own version.
    """
    if isinstance(function, str):
        raise ValidationError(f"workflow takes a function. To name it, write @workflow(name={function!r}).")
    if function is None:
        return partial(workflow, **options)
    return Workflow(function, **{"name": getattr(function, "__name__", "workflow"), **options})  # type: ignore[arg-type]
