"""Compare a changed pipeline with a run's journal, and decide which tasks to keep or redo."""

from collections.abc import Collection

from dalsegno.engine.program import Reconciliation, ResumeOptions
from dalsegno.engine.results import tool_of, typed
from dalsegno.errors import RunMismatchError
from dalsegno.journal import view
from dalsegno.journal.events import JournalEvent, TaskReset, TaskStarted
from dalsegno.journal.state import Call, RunState
from dalsegno.spec.definition import differences
from dalsegno.spec.plan import Plan, PlannedTask

_PROMPT = "has another prompt now"


def changed_parts(run: RunState, plan: Plan) -> dict[str, list[str]]:
    """Return, by task, how the plan differs from the run's definition.

    A run of format 1 has no definition, so only what its tasks began with is compared.
    """
    if run.definition:
        return differences(run.definition, plan.definition)
    began = {name: task.started for name, task in run.tasks.items() if task.started}
    changes = {name: _change(started, plan.tasks.get(name)) for name, started in began.items()}
    changes |= {name: "is new" for name in plan.tasks if name not in run.order}
    return {name: [f"task {name!r} (it {change})"] for name, change in changes.items() if change}


def stale_tasks(run: RunState, plan: Plan) -> set[str]:
    """Return the tasks whose output was made under another definition than the plan's."""
    made_under = {id(task.definition): task.definition for task in run.tasks.values() if task.definition}
    changed = {key: differences(definition, plan.definition) for key, definition in made_under.items()}
    return {
        name
        for name, task in run.tasks.items()
        if task.is_kept or name in changed.get(id(task.definition), ())
    }


def reconcile(run: RunState, plan: Plan, options: ResumeOptions, names: Collection[str]) -> Reconciliation:
    """Compare the recorded tasks `names` with the plan. Raises `RunMismatchError`."""
    retried = run.unsettled if options.retry_unknown else []
    events: list[JournalEvent] = []
    to_redo, kept = _to_redo(run, plan, options), []
    for name, task in ((name, run.tasks[name]) for name in names):
        if task.started is None:
            continue
        planned = plan.tasks.get(name)
        effects = [call for call in task.calls if call not in retried and _is_effect(run, plan, call)]
        change = None if task.is_kept and planned else _change(task.started, planned)
        if name in to_redo:
            check_redo(name, effects, options)
            events.append(TaskReset(task=name, new_keys=True))
        elif change and not (task.is_over or effects):
            events.append(TaskReset(task=name, new_keys=False))
        elif change and not (change == _PROMPT and options.on_change == "keep"):
            raise _changed(name, change, planned, effects)
        elif planned:
            typed(run, planned, view.task_output(run, name))
            kept += [name] if change else []
    return Reconciliation(events, tuple(kept))


def _to_redo(run: RunState, plan: Plan, options: ResumeOptions) -> set[str]:
    first = [options.from_task] if options.from_task else []
    if options.on_change == "redo":
        changed = changed_parts(run, plan).keys() | stale_tasks(run, plan)
        first += [name for name in plan.tasks if name in changed]
    gone = run.tasks.keys() - plan.tasks.keys() if options.from_task or options.on_change == "redo" else set()
    return gone.union(*map(plan.downstream, first))


def _is_effect(run: RunState, plan: Plan, call: Call) -> bool:
    """Whether the call counts as a side effect.

    Format 1 did not record whether a tool that took the `Context` read its key, so such a call counts.
    """
    is_unrecorded = not run.start.definition and call.id in run.finished_calls and not call.is_read_only
    tool = tool_of(run, plan.tasks.get(call.task), call) if is_unrecorded else None
    return call.intent is not None or (tool is not None and tool.needs_intent)


def check_redo(name: str, effects: list[Call], options: ResumeOptions) -> None:
    if any(call.is_unsettled for call in effects):
        raise RunMismatchError(f"Task {name!r} has a call with an unknown outcome. Settle it first.")
    if effects and not options.repeat_effects:
        how = f"from_task={options.from_task!r}" if options.from_task else 'on_change="redo"'
        raise RunMismatchError(
            f"Redoing task {name!r} could repeat the side effect of {_tools(effects)}. If that is what you "
            f"want, resume the run with {how} and repeat_effects=True (--repeat-effects)."
        )


def _tools(calls: list[Call]) -> str:
    return ", ".join(dict.fromkeys(repr(call.intent.tool if call.intent else call.tool) for call in calls))


def _change(was: TaskStarted, planned: PlannedTask | None) -> str | None:
    if planned is None:
        return "is gone from the pipeline, or has another name"
    if set(was.after) != set(planned.after):
        return "has other dependencies now"
    now = planned.start()
    if (was.description, was.expected_output, was.files) != (now.description, now.expected_output, now.files):
        return _PROMPT
    return None


def _changed(name: str, change: str, planned: PlannedTask | None, effects: list[Call]) -> RunMismatchError:
    done = f"had the side effect of {_tools(effects)}" if effects else "finished"
    keep = 'keep the old prompt for this run with on_change="keep", ' if change == _PROMPT else ""
    redo = f"from_task={name!r}" if planned else "from_task= its successor"
    return RunMismatchError(
        f"Task {name!r} {change}, but it has already {done}. Change it back, {keep}or redo it with "
        f"{redo}{' and repeat_effects=True' if effects else ''}."
    )
