"""Find the retries to take back when `retry_failed` has led a replay away from a recorded side effect."""

import math
from collections.abc import Collection, Iterator

from dalsegno.journal.state import RunState, StepState
from dalsegno.workflows.branches import are_in_line
from dalsegno.workflows.history import effects_of


def to_take_back(run: RunState, unreached: Collection[str]) -> Iterator[str]:
    """Yield each step whose failure came before such an effect, unless a new one rests on its result."""
    starts = [run.step_of(name).started_seq for name in unreached]
    reached = [name for name in run.order if name not in unreached and effects_of(run, name)]
    for name, step in run.steps.items():
        if step.followed_failure and run.tasks[name].is_over and not step.error:
            failed_at, own = step.followed_failure[1], {name, *run.descendants(name)}
            may_rest_on_it = (
                _ends_after(run, each, failed_at if each in own else step.ended_seq)
                for each in reached
                if is_in_line(run, step, run.step_of(each))
            )
            if any(failed_at < start < step.ended_seq for start in starts) and not any(may_rest_on_it):
                yield name


def _ends_after(run: RunState, name: str, seq: int) -> bool:
    return (run.step_of(name).ended_seq or math.inf) > seq


def is_in_line(run: RunState, one: StepState, other: StepState) -> bool:
    return are_in_line(_path(run, one), _path(run, other))


def _path(run: RunState, step: StepState) -> str:
    start = step.started
    return (_path(run, run.steps[start.parent]) if start.parent else "") + start.branch
