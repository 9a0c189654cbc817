"""`flow.run`: an ensemble or a workflow whose tasks are part of its parent's run."""

from __future__ import annotations

import asyncio
from dataclasses import replace
from functools import cached_property
from typing import Any

from dalsegno.engine import changes, results
from dalsegno.engine.meters import Meter
from dalsegno.engine.program import ResumeOptions
from dalsegno.engine.runner import build_deps
from dalsegno.engine.scheduler import Scheduler
from dalsegno.engine.stops import error_among
from dalsegno.engine.task_list import TaskList
from dalsegno.engine.task_scope import Execution, TaskScope
from dalsegno.failures import hiding
from dalsegno.journal import view
from dalsegno.journal.events import ChildReturned
from dalsegno.journal.state import Phase
from dalsegno.outputs import EnsembleOutput, ExitReason, Status, Usage
from dalsegno.pipeline import Pipeline
from dalsegno.spec.plan import Plan
from dalsegno.workflows.function import Function
from dalsegno.workflows.setbacks import unfinished_in
from dalsegno.workflows.step_run import StepRun, ends_the_run


class ChildRun(StepRun):
    """The child's tasks are named "child/task". So its usage, labels, reviews and effects are the run's."""

    name = ""  # until it is found

    @property
    def _child(self) -> Pipeline:
        assert self.step.child
        return self.step.child

    @cached_property
    def _plan(self) -> Plan | None:
        program = self._child.program
        return program.plan.nested(f"{self.name}/") if isinstance(program, TaskList) else None

    @property
    def _function(self) -> Function:
        return self._child.program.function  # type: ignore[attr-defined,no-any-return]

    @property
    def task_names(self) -> tuple[str, ...]:
        return tuple(self._plan.tasks if self._plan else ())

    async def take(self) -> Any:
        try:
            return await super().take()
        finally:
            if self.name in self.run.steps:
                self.replay.setbacks.note_left(unfinished_in(self.run, self.name), self.branch)
                self._check_deps()

    def _check_deps(self) -> None:
        """Only another framework's tools record their changes, so nothing else pays for the import."""
        if self._has_ended or self.replay.is_dry or self.replay.is_stopping:
            return
        steps = (self.run.steps.get(name) for name in self.run.descendants(self.name))
        if any(step and step.started.kind == "model" for step in steps):
            from dalsegno.workflows.external.context_changes.children import check_child
            from dalsegno.workflows.external.host import Host

            check_child(self.name, Host(self.function))

    async def run_task(self) -> None:
        execution = await self._execution()
        with hiding(execution.deps):
            if self._plan:
                await self.replay.record(await self._run_ensemble(execution, self._plan))
                return
            self.replay.setbacks.note_left(self.function.unfinished_calls(self.branch), self.branch)
            function = self.function.child(self._function, execution, self.name, self.branch)
            with self.replay.awaiting_function():
                result = await function.run()
        unreached = tuple(self.replay.history.unreached(self.name))
        unfinished = tuple(function.unfinished_calls(self.branch))
        returned = ChildReturned(
            task=self.name,
            result=result,
            details=function.details,
            unreached=unreached,
            unfinished=unfinished,
        )
        await self.replay.record(*function.left_undone, returned)

    async def look_inside(self) -> None:
        execution = await self._execution()
        if self._plan:
            tasks = self._plan.tasks
            self.replay.found |= {name: TaskScope(execution, task, tasks) for name, task in tasks.items()}
        elif not self.replay.history.is_exhausted:
            await self.function.child(self._function, execution, self.name, self.branch).look()

    async def _execution(self) -> Execution:
        """The child's own options hold where it has them. Its budget holds beside its parent's."""
        parent, child = self.function.execution, self._child
        own_meter = [Meter(child.budget, self._usage())] if child.budget and not self.replay.is_dry else []
        return replace(
            parent,
            inputs=self.run.steps[self.name].started.arguments or {},
            deps=await build_deps(child.deps) if child.deps else parent.deps,
            recovery=child.recovery or parent.recovery,
            reviewer=parent.reviewer or child.reviewer,
            meters=[*own_meter, *parent.meters],
        )

    async def _run_ensemble(self, execution: Execution, plan: Plan) -> ChildReturned:
        recorded = self.run.children[self.name]
        resets = changes.reconcile(self.run, plan, ResumeOptions(), recorded).events
        await self.replay.record(*resets)
        self.replay.history.reach(self.name, with_descendants=True)
        with self.replay.busy:
            stops = await Scheduler(execution, plan).run()
        for stop in filter(ends_the_run, stops):
            self.replay.stop(stop)
        if self.replay.is_stopping:
            raise asyncio.CancelledError
        if error := error_among(stops):
            raise error
        draft = self.run.tasks[[*plan.tasks][-1]].draft
        return ChildReturned(task=self.name, result=draft and draft.raw)

    def _usage(self) -> Usage:
        return sum((self.run.tasks[name].usage for name in self.run.descendants(self.name)), Usage())

    def result(self) -> EnsembleOutput:
        run, prefix = self.run, f"{self.name}/"
        names = [name for name in run.descendants(self.name) if not run.tasks[name].is_dropped]
        outputs = view.task_outputs(run, names, Phase.FINISHED)
        if plan := self._plan:
            outputs = [
                results.typed(run, plan.tasks[o.task_name], o) for o in outputs if o.task_name in plan.tasks
            ]
            final = outputs[-1] if outputs and outputs[-1].task_name == [*plan.tasks][-1] else None
        else:
            final, draft = view.task_output(run, self.name), run.tasks[self.name].draft
            assert draft
            final = replace(final, parsed=self._function.returns.restore(final.parsed, draft.details))
        own = set(names)
        return EnsembleOutput(
            run_id=run.run_id,
            pipeline=self._child.name,
            status=Status.FINISHED,
            exit_reason=ExitReason.COMPLETED,
            degraded=run.is_degraded([self.name, *names]),
            needs_human_review=any(run.tasks[name].needs_a_person for name in names),
            raw=final.raw if final else None,
            parsed=final.parsed if final else None,
            effects=view.effects(run, (call for name in names for call in run.tasks[name].calls)),
            completed_outputs=[replace(o, task_name=o.task_name.removeprefix(prefix)) for o in outputs],
            missing={name.removeprefix(prefix): why for name, why in view.missing(run, names).items()},
            failures=[
                each for each, site in zip(run.failures, run.failure_sites, strict=True) if site.task in own
            ],
            usage=self._usage(),
        )
