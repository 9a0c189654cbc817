"""Put fakes into each step of a workflow and of its children, for a drill or a replay."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from dalsegno.engine.task_list import TaskList
from dalsegno.ensemble import Ensemble
from dalsegno.pipeline import Pipeline
from dalsegno.spec.plan import Plan, PlannedTask
from dalsegno.workflows.external import ModelCall
from dalsegno.workflows.steps import StepRequest
from dalsegno.workflows.workflow import Workflow


class StepFakes(Protocol):
    def step(self, step: StepRequest) -> PlannedTask:
        """Return the task for a step that is neither a review nor a child."""

    def child_task(self, planned: PlannedTask) -> PlannedTask:
        """Return the fake of a task of a child ensemble."""

    def model_call(self, call: ModelCall) -> ModelCall:
        """Return a call of another framework's agent, with fake models."""


def fake_workflow(original: Workflow, fakes: StepFakes, *, real_deps: bool) -> Workflow:
    """Copy the workflow. Each step keeps its signature, so resumes work as usual."""
    children: dict[Pipeline, Pipeline] = {}

    def substitute(part: Any) -> Any:
        part = original.substitute(part)
        if isinstance(part, ModelCall):
            return fakes.model_call(part)
        if not isinstance(part, StepRequest) or part.kind == "review":
            return part
        if part.child is None:
            return replace(part, planned=fakes.step(part), models=())
        if part.child not in children:
            children[part.child] = _fake_child(part.child, fakes, real_deps)
        return replace(part, child=children[part.child], models=())

    return replace(original, substitute=substitute, deps=original.deps if real_deps else None)


def _fake_child(child: Pipeline, fakes: StepFakes, real_deps: bool) -> Pipeline:
    if isinstance(child, Workflow):
        return fake_workflow(child, fakes, real_deps=real_deps)
    assert isinstance(child, Ensemble)
    tasks = {name: fakes.child_task(each) for name, each in child.plan.tasks.items()}
    plan = replace(child.plan, tasks=tasks, resolved_agents=[])
    deps = child.deps if real_deps else None
    return _FakeEnsemble(plan, name=child.name, recovery=child.recovery, budget=child.budget, deps=deps)


@dataclass(frozen=True, eq=False)
class _FakeEnsemble(Pipeline):
    plan: Plan

    def __post_init__(self) -> None:
        self._set_up(TaskList(self.plan))
