"""Implement `map`: make one run for each item, a few at a time."""

import asyncio
from collections import deque
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Collection,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, ClassVar

from dalsegno.engine.batch_budget import RAISE_THE_BUDGET, BatchMeter
from dalsegno.engine.program import OnChange, Program, ResumeOptions
from dalsegno.engine.run_ids import ItemKey, RunIds
from dalsegno.engine.runner import NewRun, Runner
from dalsegno.engine.signals import GRACE
from dalsegno.errors import (
    BudgetExceededError,
    RunBusyError,
    RunMismatchError,
    TaskExecutionError,
    ValidationError,
)
from dalsegno.failures import Failure, Kind
from dalsegno.files.file import FileChangedError
from dalsegno.journal.run_secrets import labels_without, secrets_in
from dalsegno.journal.state import RunState
from dalsegno.outputs import EnsembleOutput, ExitReason, Status
from dalsegno.runtime.threads import AT_ONCE, iterate_sync

Item = Mapping[str, Any]
ITEMS_PER_SLOT = 2  # items held, as a multiple of `concurrency`


class NotStarted(EnsembleOutput):
    """The output of an item that the batch's budget had no room for. No run is stored for it."""


class _OutdatedError(Exception):
    """An item was finished under another definition. It ends the whole `map`, and not just that item."""


@dataclass(frozen=True, kw_only=True)
class _NewItemRun(NewRun):
    """The start of an item's run. Its id follows from its content, so another batch may have used it."""

    batch: str | None
    on_change: OnChange
    is_item: ClassVar[bool] = True
    keeps_cancel: ClassVar[bool] = True

    def check(self, run: RunState, program: Program) -> None:
        super().check(run, program)
        if self._is_another_job(run.start.labels):
            raise RunMismatchError(
                f"Run {run.run_id!r} has these inputs and other labels, so it may be another job. Name "
                'each job with its own batch="..." (--batch), or give batch="" to share the run.'
            )
        if run.is_complete and not self.on_change and (parts := ", ".join(program.changed_parts(run))):
            raise _OutdatedError(
                f"Run {run.run_id!r} was finished under another definition. Changed: {parts}. "
                'Give on_change="keep" (--on-change keep) to get such results labelled stale, or '
                'on_change="redo" to do the changed tasks again.'
            )

    def _is_another_job(self, recorded: dict[str, str]) -> bool:
        """Whether the labels show another job, such as another tenant's. A named batch may gain labels."""
        if not self.batch:
            return self.batch is None and recorded != self.labels
        return "batch" not in recorded or any(
            self.labels.get(k, value) != value for k, value in recorded.items()
        )


async def run_batch(
    runner: Runner,
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    meter: BatchMeter | None,
    key: ItemKey,
    concurrency: int,
    labels: dict[str, str],
    batch: str | None,
    on_change: OnChange,
) -> AsyncGenerator[EnsembleOutput, None]:
    """Yield the outputs in order. It holds twice `concurrency` items, so a slow one delays the rest."""
    slots = asyncio.Semaphore(concurrency)
    window: deque[asyncio.Future[EnsembleOutput]] = deque()

    async def run(run_id: str, start: _NewItemRun) -> EnsembleOutput:
        async with slots:
            return await (
                _run_within(meter, runner, run_id, start) if meter else _run_item(runner, run_id, start)
            )

    def begin(item: Item) -> asyncio.Future[EnsembleOutput]:
        try:
            start = _NewItemRun.accepted(
                runner.program, item, labels=labels, batch=batch, on_change=on_change
            )
            return asyncio.create_task(run(ids.of(runner.program.identity(item, start.inputs)), start))
        except ValidationError as error:
            return asyncio.create_task(asyncio.sleep(0, _refused(runner.program, "", error)))

    with closing(RunIds(runner.program.name, key, batch)) as ids:
        try:
            source: AsyncIterator[Item] | None = _each(items)
            fault = None
            while source or window:
                if not source or len(window) >= ITEMS_PER_SLOT * concurrency or (window and window[0].done()):
                    yield await asyncio.shield(window[0])
                    window.popleft()
                    continue
                try:
                    window.append(begin(await anext(source)))
                except Exception as error:  # the items already under way are finished first
                    source, fault = None, error
            if fault and not isinstance(fault, StopAsyncIteration):
                raise fault
        except BaseException as reason:
            await _interrupt(window, GRACE if reason.args == (AT_ONCE,) else None)
            raise


async def _run_within(meter: BatchMeter, runner: Runner, run_id: str, start: _NewItemRun) -> EnsembleOutput:
    try:
        admitted = await meter.admit()
    except BudgetExceededError as error:
        return await _held_back(replace(runner, shared_meter=meter), run_id, start, error.problem)
    try:
        return await _run_item(replace(runner, shared_meter=admitted), run_id, start)
    finally:
        meter.stop_awaiting(admitted)


async def _held_back(runner: Runner, run_id: str, start: _NewItemRun, why: str) -> EnsembleOutput:
    """Report an item for which there is no budget. A run that has ended keeps its own ending."""
    if not await runner.store.last(run_id):
        return NotStarted(
            run_id=run_id,
            pipeline=runner.program.name,
            status=Status.WAITING,
            cause=f"Not started: {why}.",
            next_step=RAISE_THE_BUDGET,
            labels=labels_without(start.labels, secrets_in([start.inputs])),
        )
    output = await _run_item(runner, run_id, start, only_if_due=True)
    has_failed = output.exit_reason in (ExitReason.ERROR, ExitReason.TIMEOUT) and not output.unsettled_calls
    is_to_redo = output.stale and start.on_change == "redo"
    return replace(output, next_step=RAISE_THE_BUDGET) if has_failed or is_to_redo else output


async def _run_item(
    runner: Runner, run_id: str, start: _NewItemRun, *, only_if_due: bool = False
) -> EnsembleOutput:
    program = runner.program
    try:
        return await runner.run(
            run_id, start, ResumeOptions(on_change=start.on_change, only_if_due=only_if_due)
        )
    except TaskExecutionError as error:
        return error.output
    except RunBusyError as error:
        return EnsembleOutput(run_id=run_id, pipeline=program.name, status=Status.RUNNING, cause=str(error))
    except (RunMismatchError, FileChangedError) as error:
        return _refused(program, run_id, error)
    except _OutdatedError as error:
        raise RunMismatchError(str(error)) from None


async def _interrupt(runs: Collection[asyncio.Future[EnsembleOutput]], grace: float | None) -> None:
    """Interrupt the runs. Their side effects may finish first, so that nobody has to settle them."""
    for run in runs:
        run.cancel()
    ended = asyncio.gather(*runs, return_exceptions=True)
    await asyncio.wait([ended], timeout=grace)
    for run in runs:
        run.cancel(AT_ONCE)
    await ended


def run_batch_sync(
    start: Callable[[Iterable[Item]], AsyncGenerator[EnsembleOutput, None]],
    items: Iterable[Item],
    concurrency: int,
) -> Generator[EnsembleOutput, None, None]:
    """Run a batch from sync code, reading `items` a window ahead of the runs.

    The items are read in the caller's thread, which a database cursor requires.
    """
    source, ahead = iter(items), deque[Item]()
    fault: Exception | None = None

    def read(count: int) -> None:
        nonlocal fault
        try:
            ahead.extend(islice(source, 0 if fault else count))
        except Exception as error:
            fault = error

    def taken() -> Iterator[Item]:
        while ahead:
            yield ahead.popleft()

    read(ITEMS_PER_SLOT * concurrency)
    with closing(iterate_sync(start(taken()))) as outputs:
        for output in outputs:
            yield output
            read(1)
    if fault:
        raise fault


async def _each(items: Iterable[Item] | AsyncIterable[Item]) -> AsyncIterator[Item]:
    if isinstance(items, AsyncIterable):
        async for item in items:
            yield item
    else:
        for item in items:
            yield item


def _refused(program: Program, run_id: str, error: Exception) -> EnsembleOutput:
    """Return the error output of an item that could not be run. Nothing about it is stored."""
    return EnsembleOutput(
        run_id=run_id,
        pipeline=program.name,
        status=Status.FINISHED,
        exit_reason=ExitReason.ERROR,
        failures=[Failure(Kind.BAD_REQUEST, str(error), source="map")],
        cause=str(error),
        next_step="Then map the items again.",
    )
