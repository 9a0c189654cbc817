"""Start, resume and roll back runs: claim the run, execute its program, and return the output."""

from __future__ import annotations

import secrets
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from dalsegno.engine import rollback
from dalsegno.engine.batch_budget import NamedBatchMeter
from dalsegno.engine.dispatcher import EventDispatcher, Listener
from dalsegno.engine.meters import Meter
from dalsegno.engine.ownership import Claim, owning
from dalsegno.engine.program import Program, ResumeOptions
from dalsegno.engine.task_scope import Execution
from dalsegno.errors import ParallelExecutionError, RunMismatchError, StoreError, ValidationError
from dalsegno.failures import classify, hiding, hiding_fields
from dalsegno.failures.secrets import collecting_secrets, keep_hiding
from dalsegno.files import File
from dalsegno.files.references import FileTable, using_files
from dalsegno.journal import decisions, endings, view
from dalsegno.journal.events import CallSettled, JournalEvent, RollbackStarted, RunResumed, RunStarted
from dalsegno.journal.log import Journal
from dalsegno.journal.state import RunState
from dalsegno.journal.store import Store
from dalsegno.models import Model
from dalsegno.outputs import EnsembleOutput, RollbackOutput, Usage
from dalsegno.recovery import Recovery
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.bursts import wait_to_start
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.records import with_fields
from dalsegno.runtime.threads import call_within, in_thread, insulated
from dalsegno.spec.budget import Budget
from dalsegno.spec.interception import interceptor
from dalsegno.spec.nested_effects import enclosing_attempt
from dalsegno.spec.review import Reviewer
from dalsegno.streams.live import LiveStream
from dalsegno.validation import Validator


@dataclass(frozen=True, kw_only=True)
class NewRun:
    """The inputs and labels that start a run, if its id is new."""

    inputs: dict[str, Any]
    labels: dict[str, str]
    files: Collection[File] = ()  # those that the inputs refer to
    goes_on_by: str | None = None
    has_new_id: bool = False  # the caller gave none, so the same call would start another run
    is_item: ClassVar[bool] = False  # of `map`, which brings its own budget or none
    keeps_cancel: ClassVar[bool] = False  # it is sent again blindly, so only a resume takes a cancel back

    @classmethod
    def accepted(cls, program: Program, inputs: Mapping[str, Any], **fields: Any) -> Self:
        """Raises a `ValidationError` if the program can't run with these inputs."""
        with using_files(FileTable()) as table:
            return cls(inputs=program.accept(inputs), files=[*table.new.values()], **fields)

    def event(self, program: Program, owner: str | None) -> RunStarted:
        return RunStarted(
            pipeline=program.name,
            tasks=program.task_names,
            inputs=self.inputs,
            labels=self.labels,
            nonce=secrets.token_hex(8),
            owner=owner,
            definition=program.definition,
            is_workflow=program.is_workflow,
            goes_on_by=self.goes_on_by,
        )

    def check(self, run: RunState, program: Program) -> None:
        """Raise if the run that already has this id was started with other inputs."""
        if not program.are_same_inputs(self.inputs, run.start.inputs):
            raise RunMismatchError(
                f"Run {run.run_id!r} was started with other inputs. Give the same ones, resume it "
                "without any, or use another run id."
            )


@dataclass(frozen=True, kw_only=True)
class Runner:
    """Runs one program on one store. It keeps nothing between runs."""

    program: Program
    store: Store
    recovery: Recovery
    budget: Budget
    reviewer: Reviewer | None
    listeners: Sequence[Listener]
    deps: Any
    make_deps: Callable[[], Any] | None
    target: str | None = None
    shared_meter: Meter | None = None
    stream: LiveStream | None = None

    def check(self) -> None:
        """Raise a `ValidationError` for what would fail every call of a known model. This blocks."""
        self.check_models(self.program.models, self._meters(Usage()))

    def check_models(self, models: Sequence[Model], meters: Sequence[Meter]) -> None:
        """Raise a `ValidationError` for a missing key, or a price that a budget needs. This blocks."""
        with Validator() as problems:
            for model in models:
                try:
                    model.prepare()
                except ValidationError as error:
                    problems.add(*error.problems)
                    continue
                if any(meter.budget.max_cost for meter in meters) and not model.has_price:
                    problems.add(
                        f"max_cost can't be enforced, since the price of {model.name} is unknown. "
                        "Give the model a price, or limit max_tokens."
                    )

    async def run(self, run_id: str, start: NewRun | None, options: ResumeOptions) -> EnsembleOutput:
        """Run until the next ending. With `start`, a new run is created; without it, the run must exist.

        Cancelling it lets the side effects under way finish, unless the cancel's message is `AT_ONCE`.
        """
        await wait_to_start()
        output = await insulated(partial(self._run_to_ending, run_id, start, options))
        if workflow := interceptor.get():
            workflow.note_nested_output(output)
        return output

    async def _run_to_ending(
        self, run_id: str, start: NewRun | None, options: ResumeOptions
    ) -> EnsembleOutput:
        if not (start and start.has_new_id):
            enclosing_attempt.set(None)
        async with self._opened(run_id, start) as journal:
            is_metered = self.shared_meter or (start and start.is_item)
            meter = None if is_metered else NamedBatchMeter.of_run(self.store, journal.state)
            runner = replace(self, shared_meter=meter) if meter else self
            return await runner._claim_and_run(journal, start, options)

    async def _claim_and_run(
        self, journal: Journal, start: NewRun | None, options: ResumeOptions
    ) -> EnsembleOutput:
        claim = partial(self._claim, start, options)
        if not claim(journal.state, None):  # a dry run: with nothing to do, no key or deps are needed
            self._open_stream()
            return self.program.run_output(journal.state)
        if self.program.models:
            await in_thread(self.check)
        error = None
        async with self._executing(journal, claim, options.take_over) as execution:
            self._open_stream()
            if execution.owner.is_current:  # or another process has just completed it
                error = await self.program.execute(execution)
            output = replace(
                self.program.run_output(journal.state), side_errors=execution.dispatcher.side_errors
            )
        if error is None:
            return output
        for each in (error, *(error.errors if isinstance(error, ParallelExecutionError) else ())):
            each.run_id, each.output, each.effects = output.run_id, output, output.effects
            each.__context__ = None  # the original exception is in `failure`, redacted
        raise error.with_traceback(None)

    async def submit(self, run_id: str, start: NewRun) -> None:
        """Record a new run for a worker to take. An existing run is left unchanged."""

        def decide(run: RunState) -> list[JournalEvent]:
            events = self._claim(start, ResumeOptions(), run, owner=None)  # raises if it is another run
            return [] if run.started else events

        async with self._opened(run_id, start) as journal:
            await journal.write(decide)

    async def roll_back(self, run_id: str) -> RollbackOutput:
        async with (
            self._opened(run_id, None) as journal,
            self._executing(journal, self._claim_for_rollback) as execution,
        ):
            scopes = await self.program.find_tasks(replace(execution, meters=()))
            return await rollback.roll_back(execution.owner, scopes)

    @asynccontextmanager
    async def _opened(self, run_id: str, start: NewRun | None) -> AsyncIterator[Journal]:
        """Read the run, which must exist unless there is a `start`, and make its files the current ones."""
        journal = Journal(self.store, run_id)
        if self.stream:
            self.stream.attach(journal)
        await journal.refresh()
        if start is None:
            journal.must_exist()
        for file in start.files if start else ():
            journal.files.add(file)
        with using_files(journal.files):
            yield journal

    def _open_stream(self) -> None:
        if self.stream:
            self.stream.open()

    def _claim(
        self, start: NewRun | None, options: ResumeOptions, run: RunState, owner: str | None
    ) -> list[JournalEvent]:
        """Return the events with which `owner` starts or resumes the run, or none if it has nothing to do."""
        program, limits = self.program, self.shared_meter.batch_limits if self.shared_meter else None
        if start and not run.started:
            return [with_fields(start.event(program, owner), batch_limits=limits, target=self.target)]
        program.check_owns(run)
        if start:
            start.check(run, program)
        if options.only_if_due and not run.is_due(current_clock().now()):
            return []
        if start and start.keeps_cancel and endings.was_cancelled(run):
            return []
        decisions.check_can_go_on(run)
        is_kept = run.is_complete and options.on_change == "keep" and not options.from_task
        if is_kept or (changes := program.reconcile(run, options)) is None:
            return []
        resumed = RunResumed(
            pipeline=program.name,
            tasks=program.task_names,
            owner=owner or "",
            definition=None if program.definition == run.definition else program.definition,
            kept=changes.kept,
            retry_failed=options.retry_failed,
            by_worker=options.only_if_due,
            took_over=options.take_over,
            batch_limits=limits,
        )
        retried = run.unsettled if options.retry_unknown else []
        settled = [CallSettled(task=c.task, call=c.id, done=False, by="retry_unknown") for c in retried]
        return [resumed, *settled, *changes.events]

    def _claim_for_rollback(self, run: RunState, owner: str) -> list[JournalEvent]:
        self.program.check_owns(run)
        self.program.check_rollback(run)
        return [RollbackStarted(pipeline=self.program.name, owner=owner)]

    def _meters(self, spent: Usage) -> list[Meter]:
        return [Meter(self.budget, spent), *filter(None, [self.shared_meter])]

    @asynccontextmanager
    async def _executing(
        self, journal: Journal, claim: Claim, take_over: bool = False
    ) -> AsyncIterator[Execution]:
        run = journal.state
        dispatcher = EventDispatcher(run.run_id, self.listeners)
        journal.observer = dispatcher.emit
        deps = await build_deps(self.make_deps) if self.deps is None and self.make_deps else self.deps
        with hiding(deps), collecting_secrets():
            try:
                async with owning(journal, claim, take_over=take_over) as owner:
                    with hiding_fields(run.start.inputs):
                        yield Execution(
                            owner=owner,
                            inputs=run.start.inputs,
                            deps=deps,
                            recovery=self.recovery,
                            dispatcher=dispatcher,
                            reviewer=self.reviewer,
                            meters=self._meters(run.usage),
                            check_models=self.check_models,
                            stream=self.stream.translator if self.stream else None,
                        )
            except StoreError as error:
                if run.started:
                    error.run_id, error.effects = run.run_id, view.effects(run)
                    with suppress(RunMismatchError):
                        error.completed_outputs = self.program.run_output(run).completed_outputs
                raise
            finally:
                keep_hiding(view.exact_texts(run))


async def build_deps(make: Callable[[], Any]) -> Any:
    try:
        return await call_within(make, DEFAULT_TIMEOUT)
    except Exception as error:
        reason = classify(error).message
    raise ValidationError(f"The pipeline's deps function failed ({reason}). Fix it, and try again.")
