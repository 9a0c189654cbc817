"""A worker's active runs: starting one, giving up on one, and interrupting them all."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dalsegno.engine.dispatcher import EventDispatcher
from dalsegno.engine.program import ResumeOptions
from dalsegno.errors import (
    PromptTemplateError,
    RunBusyError,
    RunMismatchError,
    RunNotFoundError,
    StoreError,
    TaskExecutionError,
    ValidationError,
)
from dalsegno.failures import classify
from dalsegno.journal import endings
from dalsegno.journal.events import RunFinished
from dalsegno.journal.log import Journal
from dalsegno.journal.state import RunState
from dalsegno.outputs import EnsembleOutput, Event, ExitReason
from dalsegno.pipeline import Pipeline
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.threads import AT_ONCE, in_thread
from dalsegno.workers.slots import Slots

# These count the processes in a row that died with the run before it made progress.
ALONE_AFTER = 2
GIVE_UP_AFTER = 4
GIVE_UP_UNSETTLED_AFTER = 12  # a wait for `verify_after` is no progress, and may outlast several workers

BUSY_PAUSE = 3.0  # seconds between checks of a run that another process owns
MAX_PAUSE = 300.0  # the most seconds between tries at a run that this worker can't take

log = logging.getLogger("dalsegno.worker")


@dataclass(frozen=True)
class NextCheck:
    """When to check a run again: in `seconds`, or never if it `is_over`."""

    seconds: float = 0
    is_over: bool = False
    is_refused: bool = False  # it is due, and this worker could not take it


@dataclass
class _ActiveRun:
    """A run that this worker has taken. It listens to the run's events to detect progress."""

    task: asyncio.Task[NextCheck] = field(init=False)
    on_progress: Callable[[], None] = lambda: None
    has_begun: bool = False
    has_claimed: bool = False

    async def on_event(self, event: Event) -> None:
        if event.type == "run_resumed":
            self.has_claimed = True
            log.info("Run %s: running.", event.run_id)
        elif event.type in ("model_replied", "call_finished", "task_finished"):
            self.on_progress()

    def cancel_once(self) -> None:
        if not self.task.cancelling():  # after a second cancel, the task would not wait for its run
            self.task.cancel()


class RunPool:
    """Runs a limited number of one pipeline's runs at once. Use it from one event loop.

    Args:
        is_lost: Whether an owner that still seems alive may be replaced. It blocks.
    """

    def __init__(
        self, pipeline: Pipeline, concurrency: int, is_lost: Callable[[str], bool] = lambda _: False
    ) -> None:
        self._pipeline, self._is_lost = pipeline, is_lost
        self._slots = Slots(concurrency)
        self._active: dict[str, _ActiveRun] = {}
        self._refusals: dict[str, tuple[str, int]] = {}  # the reason, and how often in a row
        self._is_closed = False

    @property
    def run_ids(self) -> set[str]:
        return set(self._active)

    def take(self, run_id: str) -> asyncio.Task[NextCheck]:
        """Advance the run to its next ending or park, if it is due. The task fails only by a cancel."""
        if run_id not in self._active:
            active = self._active[run_id] = _ActiveRun()
            active.task = asyncio.create_task(self._advance(run_id, active))
            active.task.add_done_callback(lambda _: self._active.pop(run_id))
            if self._is_closed:
                active.cancel_once()
        return self._active[run_id].task

    def close(self) -> None:
        """Begin no more runs."""
        self._is_closed = True
        for active in self._active.values():
            if not active.has_begun:
                active.cancel_once()

    def interrupt(self, *, spare_effects: bool) -> None:
        """Leave each run for another worker: now, or as soon as it is not inside a side effect."""
        for active in self._active.values():
            if spare_effects:
                active.cancel_once()
            else:
                active.task.cancel(AT_ONCE)

    async def _advance(self, run_id: str, active: _ActiveRun) -> NextCheck:
        try:
            next_check = await self._advance_or_raise(run_id, active)
        except RunNotFoundError:
            next_check = NextCheck(is_over=True)
        except RunBusyError as error:
            if active.has_claimed:
                log.warning("%s", error)
            next_check = NextCheck(BUSY_PAUSE)
        except (RunMismatchError, PromptTemplateError) as error:  # only other code can fix these
            return self._refuse(run_id, str(error), first_pause=MAX_PAUSE / 10)
        except (StoreError, ValidationError) as error:
            return self._refuse(run_id, str(error))
        except Exception as error:
            return self._refuse(run_id, str(classify(error)))
        self._refusals.pop(run_id, None)
        return next_check

    async def _advance_or_raise(self, run_id: str, active: _ActiveRun) -> NextCheck:
        journal = await in_thread(Journal.load, self._pipeline.runs.store, run_id)
        run = journal.state
        self._pipeline.program.check_owns(run)
        is_owned = await in_thread(journal.is_owned)
        if is_owned and not await in_thread(self._is_lost, run.owner):
            return NextCheck(BUSY_PAUSE)
        if not run.is_due(current_clock().now()):
            return _next_check_of(run)
        if difference := self._pipeline.program.mismatch_reason(run):
            raise RunMismatchError(
                f"It was skipped: it has {difference}. Give each pipeline a name of its own. If this is "
                "the same pipeline, resume the run once by its id."
            )
        if ending := _without_running(run):
            return await self._end(journal, ending, take_over=is_owned)

        deaths, seq = _deaths(run), run.seq
        with self._slots.reserve(alone=deaths >= ALONE_AFTER) as reservation:
            if not self._slots.is_granted(reservation):
                await self._slots.wait(reservation)
                await journal.refresh()
                if run.seq != seq or is_owned:  # what was decided above may no longer hold
                    return NextCheck()
            if deaths >= ALONE_AFTER:
                log.warning("Run %s was in %d processes that died, so it runs alone.", run_id, deaths)
            active.on_progress = lambda: self._slots.share(reservation)
            return await self._run(journal, active, take_over=is_owned)

    async def _run(self, journal: Journal, active: _ActiveRun, *, take_over: bool) -> NextCheck:
        run_id, runner = journal.state.run_id, self._pipeline.runner()
        runner = replace(runner, listeners=[active.on_event, *runner.listeners])
        active.has_begun = True
        try:
            output = await runner.run(run_id, None, ResumeOptions(only_if_due=True, take_over=take_over))
        except TaskExecutionError as error:
            output = error.output
        except RunMismatchError:
            await journal.refresh()
            if not (active.has_claimed and journal.state.ending):  # a workflow's drift ends its run
                raise
            output = runner.program.run_output(journal.state)
        except (StoreError, ValidationError):
            raise
        except BaseException as error:  # such as KeyboardInterrupt from a tool, which would only happen again
            if active.task.cancelling():
                log.info("Run %s: interrupted. The next worker goes on with it.", run_id)
                raise
            await journal.refresh()
            cause = f"It was aborted by {classify(error).message.rstrip('.')}."
            return await self._end(journal, _given_up(journal.state, cause, "Fix what raises that"))
        log.log(logging.WARNING if output.needs_human_review else logging.INFO, "%s", _log_line(output))
        if output.exit_reason:
            return NextCheck(is_over=True)
        await journal.refresh()
        return _next_check_of(journal.state)

    async def _end(self, journal: Journal, ending: RunFinished, *, take_over: bool = False) -> NextCheck:
        """End the run without running any of it, unless it has new events since it was read."""
        run, seq = journal.state, journal.state.seq
        if run.unsettled:
            ending = replace(ending, needs_human_review=True)
        journal.observer = EventDispatcher(run.run_id, self._pipeline.listeners).emit
        write = journal.write if take_over else journal.write_unowned
        await write(lambda _: [ending] if run.seq == seq and not run.ending else [])
        if run.ending is ending:
            log.warning("Run %s: %s. %s", run.run_id, ending.exit_reason, ending.cause)
        return _next_check_of(run)

    def _refuse(self, run_id: str, reason: str, first_pause: float = 1) -> NextCheck:
        """Log why the run can't be taken, and back off. Another worker or a later try may succeed."""
        last_reason, times = self._refusals.get(run_id, ("", 0))
        if reason != last_reason:
            log.warning("Run %s can't go on here, and will be tried again. %s", run_id, reason)
        self._refusals[run_id] = reason, times + 1
        return NextCheck(min(math.ldexp(first_pause, min(times, 16)), MAX_PAUSE), is_refused=True)


def _deaths(run: RunState) -> int:
    """Count the owners in a row that died without progress. The last owner, if there is one, must be gone."""
    return run.crashes + 1 if run.owner else 0


def _without_running(run: RunState) -> RunFinished | None:
    """Return the ending of a run that is due but must not be run again, or else `None`."""
    if run.cancelled_by:  # its owner died before it could stop, and a claim would undo the cancel
        return endings.cancelled(run, run.cancelled_by)
    if _deaths(run) >= (GIVE_UP_UNSETTLED_AFTER if run.unsettled else GIVE_UP_AFTER):
        cause = f"Its worker died {_deaths(run)} times in a row at the same point, so it was given up."
        return _given_up(run, cause, "Find what kills or freezes the worker, such as a lack of memory")
    return None


def _given_up(run: RunState, cause: str, advice: str) -> RunFinished:
    return endings.finished(run, ExitReason.ERROR, cause, f"{advice}, then resume the run.", escalate=True)


def _next_check_of(run: RunState) -> NextCheck:
    now = current_clock().now()
    if run.ending or run.rolled_back:
        return NextCheck(is_over=True)
    deadlines = (gate.request.deadline for gate in run.gates.values() if gate.is_open)
    return NextCheck(0 if run.is_due(now) else min(filter(None, deadlines), default=math.inf) - now)


def _log_line(run: EnsembleOutput) -> str:
    state = f"{run.exit_reason or run.status}{', degraded' * run.degraded}"
    return " ".join(filter(None, [f"Run {run.run_id}: {state}.", run.cause]))
