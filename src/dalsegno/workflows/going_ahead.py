"""Decide whether a new side effect may start although the replay has yet to reach recorded ones.

In a fan-out, the items with recorded effects may be waiting for the very slot that the asker holds: a permit
of a semaphore, or a worker of a pool. They can't be reached until it has finished.
"""

from dalsegno.journal.state import RunState, StepState
from dalsegno.workflows.branches import Branch
from dalsegno.workflows.history import History
from dalsegno.workflows.retried_failures import is_in_line
from dalsegno.workflows.task_waits import is_inside, semaphore_awaited


def may_go_ahead(run: RunState, history: History, step: StepState, asker: Branch) -> bool:
    """Every unreached step, up to the last such effect, must belong to a branch that waits for that slot.

    Then the asker's effect is no changed form of a recorded one, and none is what its branch did instead.
    """
    if not history.unreached_effects or history.has_equal(step.started):
        return False
    last = max(run.step_of(name).started_seq for name in history.unreached_effects)
    retried = [each for each in run.steps.values() if _is_retried_since(run, each, last)]
    if retried and not any(is_in_line(run, each, step) for each in retried):
        return False  # it may rest on a retry, which could then not be taken back
    may_be_started = not retried and history.has_reached_one_of(asker)
    return all(
        _waits_for_slot_of(asker, asker.branches.nearest(*place), may_be_started=may_be_started)
        for place in history.places_until(last)
    )


def _is_retried_since(run: RunState, step: StepState, seq: int) -> bool:
    """Whether the function went on past its error, and `retry_failed` has it tried again."""
    is_under_way = run.retries_failed and not step.is_retried
    return step.is_followed and (is_under_way if step.error else step.ended_seq > seq)


def _waits_for_slot_of(asker: Branch, waiting: Branch | None, *, may_be_started: bool) -> bool:
    """`may_be_started` allows for a branch that takes a permit for each task, and started the asker's."""
    line = [asker]
    while parent := line[-1].parent:
        line.append(parent)
    if waiting and (queued := waiting.job):
        return queued.thread is None and any(each.job and each.job.pool is queued.pool for each in line)
    if not (waiting and waiting.task and (semaphore := semaphore_awaited(waiting.task))):
        return False
    if waiting in line:
        return may_be_started
    return any(each.task and is_inside(each.task, semaphore) for each in line)
