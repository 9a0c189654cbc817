"""A pipeline that is a list of tasks."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Literal

from dalsegno.engine.task_list import TaskList
from dalsegno.errors import ValidationError
from dalsegno.pipeline import Pipeline
from dalsegno.spec.plan import Plan
from dalsegno.spec.planning import Planner
from dalsegno.spec.task import Task
from dalsegno.validation import Validator

MAX_TASKS = 1_000


@dataclass(frozen=True, eq=False)
class Ensemble(Pipeline):
    """Runs its tasks one after another, or in parallel. `Pipeline` has its methods and its other options.

    Attributes:
        workflow: In a "parallel" one, each task starts as soon as its `context` is finished.
        max_concurrency: The most tasks of one run that work at once.
        keep_going: After a failure, still start the tasks that don't depend on it.
    """

    tasks: Sequence[Task]
    _: KW_ONLY
    workflow: Literal["sequential", "parallel"] = "sequential"
    max_concurrency: int | None = None
    keep_going: bool = False
    plan: Plan = field(init=False, repr=False)

    def __post_init__(self) -> None:
        if isinstance(self.tasks, Sequence) and len(self.tasks) > MAX_TASKS:
            raise ValidationError(
                f"There are over {MAX_TASKS:,} tasks. For the same work on many items, use map."
            )
        with Validator() as problems:
            agents, tasks = self._check_options(problems), self._check_tasks(problems)
            plan = Planner(tasks, agents, self.workflow == "parallel", problems).plan(self.name)
        plan = replace(plan, max_concurrency=self.max_concurrency, keep_going=self.keep_going)
        object.__setattr__(self, "plan", plan)
        self._set_up(TaskList(plan))

    def _check_tasks(self, problems: Validator) -> list[Task]:
        if self.tasks in ([], ()):
            problems.add("tasks is empty. Give at least one Task.")
        tasks = problems.items("tasks", self.tasks)
        for task in tasks:
            problems.instance("one of tasks", task, Task, optional=False)
        is_known = self.workflow in ("sequential", "parallel")
        problems.expect(is_known, "workflow", self.workflow, '"sequential" or "parallel"')
        problems.count("max_concurrency", self.max_concurrency, optional=True)
        return [task for task in tasks if isinstance(task, Task)]
