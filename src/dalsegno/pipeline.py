"""What an ensemble and a workflow share: their options, and the methods that run them."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypedDict, Unpack

from dalsegno.engine.batch import Item, run_batch, run_batch_sync
from dalsegno.engine.batch_budget import BatchMeter, NamedBatchMeter
from dalsegno.engine.dispatcher import Listener
from dalsegno.engine.many_resumes import resume_each
from dalsegno.engine.meters import Running
from dalsegno.engine.program import OnChange, Program, ResumeOptions
from dalsegno.engine.run_ids import ItemKey
from dalsegno.engine.run_options import (
    batch_labels,
    check_batch,
    check_on_change,
    checked_labels,
    run_id_or_new,
)
from dalsegno.engine.runner import NewRun, Runner
from dalsegno.errors import ValidationError
from dalsegno.journal.filters import Filters
from dalsegno.journal.locations import Location, StoreHandle
from dalsegno.outputs import EnsembleOutput, RollbackOutput, Selection
from dalsegno.recovery import Recovery
from dalsegno.runs import Runs
from dalsegno.runtime.threads import in_thread, run_sync
from dalsegno.spec.agent import Agent
from dalsegno.spec.budget import Budget
from dalsegno.spec.interception import interceptor
from dalsegno.spec.plan import UNNAMED
from dalsegno.spec.review import Reviewer
from dalsegno.streams import StreamEvent
from dalsegno.streams.live import LiveStream, read_async, read_sync
from dalsegno.validation import Validator, check_keywords

DEFAULT_CONCURRENCY = 8


class _ResumeKeywords(TypedDict, total=False):
    retry_unknown: bool
    on_change: OnChange
    from_task: str | None
    repeat_effects: bool
    retry_failed: bool
    waive: Sequence[str]


@dataclass(frozen=True, eq=False, kw_only=True)
class Pipeline:
    """An `Ensemble` or a `Workflow`. One serves any number of runs at once, from threads or async tasks.

    Attributes:
        agents: The agents that tasks and delegates name by role.
        reviewer: Decides at review gates. Without one, or if it returns `None`, the run parks.
        listeners: Called with each `Event`, which holds no prompt, argument or output.
        store: A path, ":memory:" or a postgresql:// URL. By default `$DALSEGNO_STORE`, else
            `runs.db` in the project's nearest `.dalsegno` folder.
        deps: Makes the `deps` of each run that is given none, as in the command.
        loaded_from: The file or module that the command took it from. Its runs record that, for hints.
    """

    name: str = UNNAMED
    agents: Sequence[Agent] = ()
    recovery: Recovery | None = None
    budget: Budget | None = None
    reviewer: Reviewer | None = None
    listeners: Sequence[Listener] = ()
    store: Location = field(default=None, repr=False)
    deps: Callable[[], Any] | None = field(default=None, repr=False)
    loaded_from: str | None = field(default=None, repr=False)
    program: Program = field(init=False, repr=False)
    _store: StoreHandle = field(init=False, repr=False)

    def _set_up(self, program: Program) -> None:
        object.__setattr__(self, "program", program)
        object.__setattr__(self, "_store", StoreHandle(self.store))

    def _check_options(self, problems: Validator) -> list[Agent]:
        """Add what is wrong with the shared options, and return the agents among `agents`."""
        problems.identifier("name", self.name)
        agents = problems.items("agents", self.agents)
        for agent in agents:
            problems.instance("one of agents", agent, Agent, "an Agent", optional=False)
        problems.instance("recovery", self.recovery, Recovery)
        problems.instance("budget", self.budget, Budget)
        problems.function("reviewer", self.reviewer, optional=True)
        problems.functions("listeners", self.listeners)
        if self.deps is not None and not callable(self.deps):
            problems.add(
                "deps is not a function. Give a function that makes them, or pass them to run(deps=...)."
            )
        return [agent for agent in agents if isinstance(agent, Agent)]

    @property
    def runs(self) -> Runs:
        """The runs in this pipeline's store."""
        return Runs(self._store.get())

    def check(self, inputs: Mapping[str, Any] | None = None) -> None:
        """Raise the `ValidationError` that `run` would, without making any call."""
        if inputs is not None:
            self._start(inputs, None, None)
        self.runner().check()

    def run(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        deps: Any = None,
        labels: Mapping[str, str] | None = None,
    ) -> EnsembleOutput:
        """Run the pipeline until it completes, is stopped, times out or parks at a review.

        Args:
            inputs: JSON data and `File`s, which are stored. Credentials belong in `deps`, which is not.
            run_id: If the store knows it, that run is resumed.
            labels: To find the run by.

        Raises:
            TaskExecutionError: A task failed for good. The error holds all that was finished.
        """
        return run_sync(self.arun(inputs, run_id=run_id, deps=deps, labels=labels))

    async def arun(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        deps: Any = None,
        labels: Mapping[str, str] | None = None,
    ) -> EnsembleOutput:
        """The async version of `run`. A cancel interrupts the run, after any side effect under way."""
        runner = await in_thread(self.runner, deps)
        return await runner.run(run_id_or_new(run_id), self._start(inputs, labels, run_id), ResumeOptions())

    def stream(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        deps: Any = None,
        labels: Mapping[str, str] | None = None,
    ) -> Generator[StreamEvent, None, None]:
        """Like `run`, but yield what the run does, and its text as it arrives. The last event has the output.

        The run begins with the first read, and goes on if the reader leaves. A known `run_id` is told from
        its beginning, and then resumed.
        """
        return read_sync(
            partial(self._run_streamed, run_id_or_new(run_id), self._start(inputs, labels, run_id), deps)
        )

    def astream(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        deps: Any = None,
        labels: Mapping[str, str] | None = None,
    ) -> AsyncGenerator[StreamEvent, None]:
        """The async version of `stream`. Cancelling the reader does not end the run either.

        If the event loop ends first, the run is interrupted, with a `RuntimeWarning`.
        """
        return read_async(
            partial(self._run_streamed, run_id_or_new(run_id), self._start(inputs, labels, run_id), deps)
        )

    async def _run_streamed(
        self, run_id: str, start: NewRun, deps: Any, stream: LiveStream
    ) -> EnsembleOutput:
        runner = replace(await in_thread(self.runner, deps), stream=stream)
        return await runner.run(run_id, start, ResumeOptions())

    def submit(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Record a run for a worker to take, and return its id. Submitting it again changes nothing."""
        return run_sync(self.asubmit(inputs, run_id=run_id, labels=labels))

    async def asubmit(
        self,
        inputs: Mapping[str, Any] | None = None,
        *,
        run_id: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """The async version of `submit`."""
        run_id = run_id_or_new(run_id)
        runner = await in_thread(self.runner)
        await runner.submit(run_id, self._start(inputs, labels, run_id))
        return run_id

    def resume(self, run_id: str, *, deps: Any = None, **options: Unpack[_ResumeKeywords]) -> EnsembleOutput:
        """Go on from where the run stopped. Nothing that is recorded is done again.

        Args:
            retry_unknown: Declare that the calls with unknown outcomes did not take effect.
            on_change: With "keep", a task that has finished or has had a side effect keeps the prompt that it
                began with. With "redo", the tasks whose definition has changed are done again.
            from_task: Redo this task of an ensemble and its dependants, with new idempotency keys.
            repeat_effects: Let `from_task` or "redo" redo tasks that had side effects.
            retry_failed: Try a workflow's failed and rejected steps again, also those that it went on past.
            waive: The ids of recorded side effects that a workflow's code no longer reaches.
        """
        return run_sync(self.aresume(run_id, deps=deps, **options))

    async def aresume(
        self, run_id: str, *, deps: Any = None, **options: Unpack[_ResumeKeywords]
    ) -> EnsembleOutput:
        """The async version of `resume`."""
        with Validator() as problems:
            problems.identifier("run_id", run_id)
            check_keywords("resume", options, _ResumeKeywords.__optional_keys__)
            allowed = ResumeOptions(**options)
            check_on_change(problems, allowed.on_change)
            self.program.check_options(allowed, problems)
        runner = await in_thread(self.runner, deps)
        return await runner.run(run_id, None, allowed)

    def resumable(self, **filters: Unpack[Filters]) -> Selection:
        """Select this pipeline's runs as `Runs.resumable` does."""
        if filters.get("pipeline") not in (None, self.name):
            raise ValidationError(f"The filter names another pipeline than {self.name!r}. Leave it out.")
        filters["pipeline"] = self.name
        return self.runs.resumable(**filters)

    def resume_all(
        self,
        selection: Selection | None = None,
        /,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        deps: Any = None,
        on_change: OnChange = None,
        retry_failed: bool = False,
        **filters: Unpack[Filters],
    ) -> list[EnsembleOutput]:
        """Resume each matching run that has ended and needs no decision. Return the outputs, failed ones too.

        A run that changes before its turn is left alone, and has no output here. One whose batch has spent
        its budget is left alone too, and its output's `next_step` says so.

        Args:
            selection: What `resumable` returned, in place of filters.
        """
        return run_sync(
            self.aresume_all(
                selection,
                concurrency=concurrency,
                deps=deps,
                on_change=on_change,
                retry_failed=retry_failed,
                **filters,
            )
        )

    async def aresume_all(
        self,
        selection: Selection | None = None,
        /,
        *,
        concurrency: int = DEFAULT_CONCURRENCY,
        deps: Any = None,
        on_change: OnChange = None,
        retry_failed: bool = False,
        **filters: Unpack[Filters],
    ) -> list[EnsembleOutput]:
        """The async version of `resume_all`."""
        allowed = ResumeOptions(on_change=on_change, retry_failed=retry_failed)
        with Validator() as problems:
            problems.instance("selection", selection, Selection)
            if selection and filters:
                problems.add("Give a selection or filters, and not both.")
            problems.count("concurrency", concurrency)
            check_on_change(problems, on_change)
            self.program.check_options(allowed, problems)
        selection = selection or await in_thread(partial(self.resumable, **filters))
        return await resume_each(await in_thread(self.runner, deps), selection.runs, allowed, concurrency)

    def rollback(self, run_id: str, *, deps: Any = None) -> RollbackOutput:
        """Call each finished call's `undo`, once and newest first. The run can't be resumed afterwards.

        A failed undo is reported in the result, and the others still run.
        """
        return run_sync(self.arollback(run_id, deps=deps))

    async def arollback(self, run_id: str, *, deps: Any = None) -> RollbackOutput:
        """The async version of `rollback`."""
        with Validator() as problems:
            problems.identifier("run_id", run_id)
        runner = await in_thread(self.runner, deps)
        return await runner.roll_back(run_id)

    def map(
        self,
        items: Iterable[Item],
        *,
        key: ItemKey = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        budget: Budget | None = None,
        deps: Any = None,
        labels: Mapping[str, str] | None = None,
        batch: str | None = None,
        on_change: OnChange = None,
    ) -> Generator[EnsembleOutput, None, None]:
        """Run each item as the inputs of a run, and yield the outputs in order, failed ones too.

        Mapping the items again does only what is unfinished, even if their order has changed.

        Args:
            key: A field name, or a function of the item, that names its run. By default its content does.
            budget: For all that a named `batch` has spent in any call, or else for what this call spends.
                An item that it leaves no room for is not stored, and its output is `waiting`.
            batch: Names this job, so that equal items of another job get runs of their own. `deps` needs it.
            on_change: For an item that was finished under another definition: "keep" yields its result,
                labelled `stale`, and "redo" does the changed tasks again.

        Raises:
            RunMismatchError: There is such an item, and no `on_change`.
        """
        check_batch(items, Iterable, key, concurrency, budget)
        labels = batch_labels(labels, batch, deps, on_change)
        start = partial(self.amap, key=key, concurrency=concurrency, budget=budget, deps=deps, labels=labels)
        return run_batch_sync(partial(start, batch=batch, on_change=on_change), items, concurrency)

    async def amap(
        self,
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        key: ItemKey = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        budget: Budget | None = None,
        deps: Any = None,
        labels: Mapping[str, str] | None = None,
        batch: str | None = None,
        on_change: OnChange = None,
    ) -> AsyncGenerator[EnsembleOutput, None]:
        """The async version of `map`."""
        check_batch(items, Iterable | AsyncIterable, key, concurrency, budget)
        labels = batch_labels(labels, batch, deps, on_change)
        runner, meter = await in_thread(self.runner, deps), None
        if budget:
            meter = NamedBatchMeter(budget, runner.store, self.name, batch) if batch else BatchMeter(budget)
        runner = replace(runner, shared_meter=meter)
        await in_thread(runner.check)
        outputs = run_batch(
            runner,
            items,
            meter=meter,
            key=key,
            concurrency=concurrency,
            labels=labels,
            batch=batch,
            on_change=on_change,
        )
        with Running([meter.stopwatch] if meter else []):
            async with aclosing(outputs):
                async for output in outputs:
                    yield output

    def _start(
        self, inputs: Mapping[str, Any] | None, labels: Mapping[str, str] | None, run_id: str | None
    ) -> NewRun:
        inputs = {} if inputs is None else inputs
        return NewRun.accepted(self.program, inputs, labels=checked_labels(labels), has_new_id=not run_id)

    def _way_into_workflows(self) -> str:
        return f"Use flow.run({self.name}, inputs), with asyncio.gather for many"

    def runner(self, deps: Any = None) -> Runner:
        """Build the runner for this pipeline, as dalsegno's own workers do. This touches the disk."""
        if workflow := interceptor.get():
            workflow.check_nested_run(self.name, self._way_into_workflows())
        return Runner(
            program=self.program,
            store=self._store.get(),
            recovery=self.recovery or Recovery(),
            budget=self.budget or Budget(),
            reviewer=self.reviewer,
            listeners=self.listeners,
            deps=deps,
            make_deps=self.deps,
            target=self.loaded_from,
        )
