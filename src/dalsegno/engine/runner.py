"""Start, resume and roll back: claim the run, let the engine work, and hand back what came of it."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dalsegno.engine import results, rollback
from dalsegno.engine.changes import ResumeOptions, changed_parts, check_pipeline, reconcile, stale_tasks
from dalsegno.engine.dispatcher import EventDispatcher, Listener
from dalsegno.engine.meters import Meter
from dalsegno.engine.ownership import Claim, owning
from dalsegno.engine.scheduler import Scheduler
from dalsegno.engine.task_scope import Execution
from dalsegno.errors import ParallelExecutionError, RunMismatchError, StoreError, ValidationError
from dalsegno.failures import classify, hiding, hiding_fields
from dalsegno.failures.secrets import keep_hiding
from dalsegno.journal import view
from dalsegno.journal.events import JournalEvent, RunResumed, RunStarted
from dalsegno.journal.log import Journal
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Store
from dalsegno.outputs import EnsembleOutput, RollbackOutput
from dalsegno.recovery import Recovery
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import call_within, in_thread, insulated
from dalsegno.spec.budget import Budget
from dalsegno.spec.data import digest
from dalsegno.spec.plan import Plan
from dalsegno.spec.review import Reviewer
from dalsegno.validation import Validator


@dataclass(frozen=True, kw_only=True)
class NewRun:
    """What a run is begun with, if its id is new."""

    inputs: dict[str, Any]
    labels: dict[str, str]

    def event(self, plan: Plan, owner: str | None) -> RunStarted:
        return RunStarted(
            pipeline=plan.name,
            tasks=tuple(plan.tasks),
            inputs=self.inputs,
            labels=self.labels,
            nonce=secrets.token_hex(8),
            owner=owner,
            definition=plan.definition,
        )

    def check(self, run: RunState, plan: Plan) -> None:
        """Raise if the run that already has this id is another job."""
        if digest(self.inputs) != digest(run.start.inputs):
            raise RunMismatchError(
                f"Run {run.run_id!r} was started with other inputs. Give the same ones, resume it "
                "without any, or use another run id."
            )


@dataclass(frozen=True, kw_only=True)
class Runner:
    plan: Plan
    store: Store
    recovery: Recovery
    budget: Budget
    reviewer: Reviewer | None
    listeners: Sequence[Listener]
    deps: Any
    make_deps: Callable[[], Any] | None
    max_concurrency: int | None
    keep_going: bool
    shared_meter: Meter | None = None

    def check_models(self) -> None:
        """Find what would make every call fail, such as a missing key. This blocks."""
        budgets = [self.budget, *([self.shared_meter.budget] if self.shared_meter else [])]
        with Validator() as problems:
            for model in self.plan.models:
                try:
                    model.prepare()
                except ValidationError as error:
                    problems.add(*error.problems)
                    continue
                if any(budget.max_cost for budget in budgets) and not model.has_price:
                    problems.add(
                        f"max_cost can't be enforced, since the price of {model.name} is unknown. "
                        "Give the model a price, or limit max_tokens."
                    )

    async def run(self, run_id: str, start: NewRun | None, options: ResumeOptions) -> EnsembleOutput:
        """Take the run to its next ending. With `start` it is begun if it is new; without, it must exist.

        Cancelling it lets the side effects under way finish, unless the cancel's message is `AT_ONCE`.
        """
        return await insulated(partial(self._run_to_ending, run_id, start, options))

    async def _run_to_ending(
        self, run_id: str, start: NewRun | None, options: ResumeOptions
    ) -> EnsembleOutput:
        journal = await self._open(run_id, must_exist=start is None)
        claim = partial(self._claim, start, options)
        if not claim(journal.state, None):  # tried out first: a run with nothing to do needs no key or deps
            return self._describe(journal.state)
        await in_thread(self.check_models)
        error = None
        async with self._executing(journal, claim, options.take_over) as execution:
            if execution.owner.is_current:  # or another process has just completed it
                error = await Scheduler(
                    execution, max_concurrency=self.max_concurrency, keep_going=self.keep_going
                ).run()
            output = replace(self._describe(journal.state), side_errors=execution.dispatcher.side_errors)
        if error is None:
            return output
        for each in (error, *(error.errors if isinstance(error, ParallelExecutionError) else ())):
            each.run_id, each.output, each.effects = run_id, output, output.effects
            each.__context__ = None  # what lay behind it is in `failure`, redacted
        raise error.with_traceback(None)

    def _describe(self, run: RunState) -> EnsembleOutput:
        is_stale = bool(stale_tasks(run, self.plan) or (run.is_complete and changed_parts(run, self.plan)))
        return results.describe(run, self.plan, is_stale=is_stale)

    async def submit(self, run_id: str, start: NewRun) -> None:
        """Record a new run for a worker to take. A known one stays as it is."""

        def decide(run: RunState) -> list[JournalEvent]:
            events = self._claim(start, ResumeOptions(), run, owner=None)  # raises if it is another run
            return [] if run.started else events

        await (await self._open(run_id, must_exist=False)).write(decide)

    async def roll_back(self, run_id: str) -> RollbackOutput:
        journal = await self._open(run_id, must_exist=True)
        async with self._executing(journal, partial(rollback.claim, self.plan)) as execution:
            return await rollback.roll_back(replace(execution, meters=()))

    async def _open(self, run_id: str, *, must_exist: bool) -> Journal:
        journal = Journal(self.store, run_id)
        await journal.refresh()
        if must_exist:
            journal.must_exist()
        return journal

    def _claim(
        self, start: NewRun | None, options: ResumeOptions, run: RunState, owner: str | None
    ) -> list[JournalEvent]:
        """The events with which `owner` starts or resumes the run. There are none if it has nothing to do."""
        plan, tasks = self.plan, tuple(self.plan.tasks)
        if start and not run.started:
            return [start.event(plan, owner)]
        if start:
            start.check(run, plan)
        if options.only_if_due and not run.is_due(current_clock().now()):
            return []
        is_outdated = run.is_complete and bool(options.on_change and changed_parts(run, plan))
        if is_outdated and options.on_change == "keep" and not options.from_task:
            check_pipeline(run, plan)
            return []
        changes, kept = reconcile(run, plan, options)
        if run.is_complete and not (options.from_task or changes or is_outdated):
            if new := next((name for name in tasks if not run.tasks[name].is_over), None):
                raise RunMismatchError(
                    f"Run {run.run_id!r} completed before the pipeline had the task {new!r}. To run that "
                    f"too, resume with from_task={new!r}."
                )
            return []
        plan.check_inputs(run.start.inputs, [*kept, *(name for name in tasks if run.tasks[name].is_kept)])
        resumed = RunResumed(
            pipeline=plan.name,
            tasks=tasks,
            owner=owner or "",
            definition=None if plan.definition == run.definition else plan.definition,
            kept=tuple(kept),
            took_over=options.take_over,
        )
        return [resumed, *changes]

    async def _deps(self) -> Any:
        if self.deps is not None or self.make_deps is None:
            return self.deps
        try:
            return await call_within(self.make_deps, DEFAULT_TIMEOUT)
        except Exception as error:
            reason = classify(error).message
        raise ValidationError(f"The ensemble's deps function failed ({reason}). Mend it, and try again.")

    @asynccontextmanager
    async def _executing(
        self, journal: Journal, claim: Claim, take_over: bool = False
    ) -> AsyncIterator[Execution]:
        run = journal.state
        dispatcher = EventDispatcher(run.run_id, self.listeners)
        journal.observer = dispatcher.emit
        deps = await self._deps()
        with hiding(deps):
            try:
                async with owning(journal, claim, take_over=take_over) as owner:
                    with hiding_fields(run.start.inputs):
                        yield Execution(
                            plan=self.plan,
                            owner=owner,
                            deps=deps,
                            recovery=self.recovery,
                            dispatcher=dispatcher,
                            reviewer=self.reviewer,
                            meters=[Meter(self.budget, run.usage), *filter(None, [self.shared_meter])],
                        )
            except StoreError as error:
                if run.started:
                    error.run_id, error.effects = run.run_id, view.effects(run)
                    with suppress(RunMismatchError):
                        error.completed_outputs = results.describe(run, self.plan).completed_outputs
                raise
            finally:
                keep_hiding(view.exact_texts(run))
