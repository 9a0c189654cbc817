"""`map`: one run for each item, a few at a time."""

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
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from dalsegno.engine.changes import Redo
from dalsegno.engine.conductor import Conductor, Start
from dalsegno.engine.run_ids import Key, RunIds
from dalsegno.engine.signals import GENTLY, GRACE
from dalsegno.errors import RunBusyError, RunMismatchError, TaskExecutionError, ValidationError
from dalsegno.failures import Failure, Kind
from dalsegno.outputs import EnsembleOutput, ExitReason, Status
from dalsegno.runtime.threads import iterate_sync
from dalsegno.spec.plan import Plan

Item = Mapping[str, Any]
WINDOW = 2  # items held, as a multiple of `concurrency`


async def run_each(
    conductor: Conductor,
    items: Iterable[Item] | AsyncIterable[Item],
    *,
    key: Key,
    concurrency: int,
    labels: dict[str, str],
) -> AsyncGenerator[EnsembleOutput, None]:
    """Yield in the items' order. Only twice `concurrency` items are held, so a slow one delays the rest."""
    room = asyncio.Semaphore(concurrency)
    window: deque[asyncio.Future[EnsembleOutput]] = deque()

    async def run(run_id: str, inputs: dict[str, Any]) -> EnsembleOutput:
        async with room:
            try:
                return await conductor.play(run_id, Start(inputs=inputs, labels=labels), Redo())
            except TaskExecutionError as error:
                return error.output
            except RunBusyError as error:
                return EnsembleOutput(
                    run_id=run_id, pipeline=conductor.plan.name, status=Status.RUNNING, cause=str(error)
                )
            except RunMismatchError as error:
                return _refused(conductor.plan, run_id, error)

    def begin(item: Item) -> asyncio.Future[EnsembleOutput]:
        try:
            inputs = conductor.plan.accept(item)
            return asyncio.create_task(run(ids.of(inputs), inputs))
        except ValidationError as error:
            return asyncio.create_task(asyncio.sleep(0, _refused(conductor.plan, "", error)))

    with closing(RunIds(conductor.plan.name, key)) as ids:
        try:
            source: AsyncIterator[Item] | None = _each(items)
            fault = None
            while source or window:
                if not source or len(window) >= WINDOW * concurrency or (window and window[0].done()):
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
            await _leave(window, None if isinstance(reason, GeneratorExit) else GRACE)
            raise


async def _leave(runs: Collection[asyncio.Future[EnsembleOutput]], grace: float | None) -> None:
    """Interrupt the runs. Their side effects may finish first, so that nobody has to settle them."""
    for run in runs:
        run.cancel(GENTLY)
    with suppress(TimeoutError):  # which cancels them again, for good
        await asyncio.wait_for(asyncio.gather(*runs, return_exceptions=True), grace)


def run_each_sync(
    start: Callable[[Iterable[Item]], AsyncGenerator[EnsembleOutput, None]],
    items: Iterable[Item],
    concurrency: int,
) -> Generator[EnsembleOutput, None, None]:
    """Read `items` in the caller's thread, which a database cursor insists on, a window ahead of the runs."""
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

    read(WINDOW * concurrency)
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


def _refused(plan: Plan, run_id: str, error: Exception) -> EnsembleOutput:
    """An item that could not be run. Nothing about it is stored."""
    return EnsembleOutput(
        run_id=run_id,
        pipeline=plan.name,
        status=Status.FINISHED,
        exit_reason=ExitReason.ERROR,
        failures=[Failure(Kind.BAD_REQUEST, str(error), source="map")],
        cause=str(error),
        next_step="Then map the items again.",
    )
