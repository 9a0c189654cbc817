"""Fix, then resume: what a changed pipeline means for what is already recorded."""

from dataclasses import dataclass

from dalsegno.engine.results import typed
from dalsegno.errors import RunMismatchError
from dalsegno.journal import view
from dalsegno.journal.facts import CallSettled, Fact, TaskReset, TaskStarted
from dalsegno.journal.state import RunState
from dalsegno.spec.plan import Plan, Step


@dataclass(frozen=True, kw_only=True)
class Redo:
    """What the caller of `resume` has allowed.

    Attributes:
        only_if_due: For workers: leave the run as it is unless it is waiting for one.
        take_over: For a caller that knows the owner to be lost, though it may still seem alive.
    """

    from_task: str | None = None
    repeat_effects: bool = False
    retry_unknown: bool = False
    only_if_due: bool = False
    take_over: bool = False


def check_pipeline(run: RunState, plan: Plan) -> None:
    if run.start.pipeline != plan.name:
        raise RunMismatchError(
            f"Run {run.run_id!r} belongs to the pipeline {run.start.pipeline!r}, not {plan.name!r}. "
            "Use that pipeline, or another run id."
        )


def reconcile(run: RunState, plan: Plan, redo: Redo) -> list[Fact]:
    """The facts that make the journal fit the plan. Raises `RunMismatchError` where none may."""
    check_pipeline(run, plan)
    if run.rolled_back:
        raise RunMismatchError(f"Run {run.run_id!r} was rolled back, so it can't go on. Start a new run.")
    retried = run.unsettled if redo.retry_unknown else []
    facts: list[Fact] = [CallSettled(task=c.task, call=c.id, done=False, by="retry_unknown") for c in retried]
    to_redo = plan.downstream(redo.from_task) if redo.from_task else set()
    for name, task in list(run.tasks.items()):
        if task.started is None:
            continue
        step = plan.steps.get(name)
        effects = [call for call in task.effects if call not in retried]
        done = ", ".join(dict.fromkeys(repr(call.intent.tool) for call in effects if call.intent))
        if name in to_redo or (redo.from_task and step is None):
            if any(call.is_unsettled for call in effects):
                raise RunMismatchError(f"Task {name!r} has a call with an unknown outcome. Settle it first.")
            if effects and not redo.repeat_effects:
                raise RunMismatchError(
                    f"Redoing task {name!r} could repeat the side effect of {done}. If that is what you "
                    "want, pass repeat_effects=True (--repeat-effects)."
                )
            facts.append(TaskReset(task=name, new_keys=True))
        elif change := _change(task.started, step):
            if task.is_over or effects:
                raise _changed(name, change, step, f"had the side effect of {done}" if effects else None)
            facts.append(TaskReset(task=name, new_keys=False))
        elif step:
            typed(run, step, view.task_output(run, name))
    return facts


def _change(was: TaskStarted, step: Step | None) -> str | None:
    if step is None:
        return "is gone from the pipeline, or has another name"
    if (was.description, was.expected_output) != (step.task.description, step.task.expected_output):
        return "has another prompt now"
    if set(was.after) != set(step.after):
        return "has other dependencies now"
    return None


def _changed(name: str, change: str, step: Step | None, effect: str | None) -> RunMismatchError:
    redo = f"from_task={name!r}" if step else "from_task= its successor"
    return RunMismatchError(
        f"Task {name!r} {change}, but it has already {effect or 'finished'}. Change it back, or redo it with "
        f"{redo}{' and repeat_effects=True' if effect else ''}."
    )
