"""Run the calls of one reply at the same time, where their order can't matter."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Sequence
from itertools import groupby

from dalsegno.engine.signals import Parked, SiblingStopped
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import OutcomeUnknownError, StoreError, TaskExecutionError
from dalsegno.journal.state import Call

MAX_AT_ONCE = 16  # calls of one reply


async def answer_all(
    scope: TaskScope,
    calls: Sequence[Call],
    may_overlap: Callable[[Call], bool],
    answer: Callable[[Call], Awaitable[None]],
) -> None:
    """Answer the calls in order. Neighbours that may overlap run at once, and any other call runs alone."""
    for group in _groups(scope, calls, may_overlap):
        await (_together(scope, group, answer) if len(group) > 1 else answer(group[0]))


def _groups(
    scope: TaskScope, calls: Sequence[Call], may_overlap: Callable[[Call], bool]
) -> Iterator[list[Call]]:
    """A delegate that was stopped inside a side effect goes first, so that no other repeats that effect."""
    if len(calls) == 1:
        yield [*calls]
        return
    in_doubt = set(_calls_in_doubt(scope))
    yield from ([call] for call in calls if call in in_doubt)
    others = (call for call in calls if call not in in_doubt)
    for overlaps, neighbours in groupby(others, may_overlap):
        group = [*neighbours]
        yield from [group] if overlaps else ([call] for call in group)


def _calls_in_doubt(scope: TaskScope) -> Iterator[Call]:
    """Yield each open call that has an intent and no result, and the delegations that led to it."""
    for conversation in scope.state.conversations.values():
        for open_call in conversation.unanswered:
            call = open_call if open_call.intent and not open_call.result else None
            while call:
                yield call
                call = scope.run.calls.get(call.conversation_id)


async def _together(scope: TaskScope, calls: list[Call], answer: Callable[[Call], Awaitable[None]]) -> None:
    """When one call stops the task, the others record what they have under way and start nothing more."""
    slots = asyncio.Semaphore(MAX_AT_ONCE)

    async def reason_from(call: Call) -> BaseException | None:
        try:
            async with slots:
                await answer(call)
        except BaseException as reason:
            scope.has_stopped_call |= not isinstance(reason, Parked)
            return reason
        return None

    with scope.overlapping():
        tasks = [asyncio.create_task(reason_from(call)) for call in calls]
        try:
            await asyncio.wait(tasks)
        except asyncio.CancelledError:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            raise
    if reasons := [reason for task in tasks if (reason := task.result())]:
        raise min(reasons, key=_precedence)


def _precedence(reason: BaseException) -> int:
    """The lowest is raised: what ends the run, then what a fallback may cover, then a review."""
    match reason:
        case StoreError():
            return 0
        case OutcomeUnknownError():
            return 1
        case TaskExecutionError():
            return 4 if reason.can_degrade else 3
        case SiblingStopped():
            return 5
        case Parked():
            return 6
        case _:  # a cancel, the run's deadline or a bug
            return 2
