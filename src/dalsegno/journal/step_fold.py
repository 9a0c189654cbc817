"""Apply the events of a workflow's steps to a run's state. `fold.apply` calls this module."""

from dataclasses import replace

from dalsegno.journal import events
from dalsegno.journal.state import Draft, Phase, Result, RunState, StepState

STEP_EVENTS = {
    events.StepStarted,
    events.StepFailed,
    events.StepAbandoned,
    events.StepMadeGood,
    events.ChildReturned,
    events.RunReturned,
    events.TimeRead,
}


def apply_step_event(run: RunState, event: events.JournalEvent) -> None:
    match event:
        case events.StepStarted():
            _step_started(run, event)
        case events.StepFailed():
            step = run.steps[event.task]
            run.steps[event.task] = replace(step, error=event.error, ended_seq=run.seq, is_abandoned=False)
        case events.StepAbandoned():
            run.steps[event.task].is_abandoned, run.steps[event.task].ended_seq = True, run.seq
            run.tasks[event.task].went_on_without |= event.has_effect
            _withdraw_reviews(run, event.task)
        case events.StepMadeGood():
            run.tasks[event.task].is_made_good = True
        case events.ChildReturned():
            task, result = run.tasks[event.task], Result(event.result)
            task.phase = Phase.FINISHED
            task.draft = Draft(run.seq, result.raw, result.value, None, False, event.details)
            _returned(run, event.task, event.unreached)
            for name in event.unfinished:
                run.steps[name].is_unfinished = True
            note_ending(run, event.task)
        case events.RunReturned():
            run.returned = Result(event.result, details=event.details)
            _returned(run, "", event.unreached)
        case events.TimeRead():
            run.times[event.key] = event.time


def note_ending(run: RunState, name: str) -> None:
    """Record a step's place in the order of results, once its task is over."""
    if (step := run.steps.get(name)) and run.tasks[name].is_over:
        step.ended_seq, step.error = run.seq, None


def note_retry(run: RunState, name: str) -> None:
    """A failed step that has begun a side effect or a review again must go on from there."""
    while name and not run.rolled_back:
        if (step := run.steps.get(name)) and step.error:
            run.steps[name] = replace(step, error=None)
        name = run.tasks[name].parent


def take_back_retry(run: RunState, name: str) -> None:
    """The task keeps its replies and results, so another retry pays for nothing again."""
    step, task = run.steps[name], run.tasks[name]
    step.error, step.ended_seq = step.followed_failure or (None, 0)
    task.phase, task.draft = Phase.STARTED, None


def take_over(run: RunState, start: events.StepStarted) -> None:
    """Give a retry what the earlier tries may have done: their keys, their doubts and their side effects.

    None of those is its latest effect, so a person decides on a repeat: the function may have undone it.
    A try in another function may have had other inputs and deps, so its keys are not taken, and a person
    also decides on the calls that it left in doubt.
    """
    if not start.retries:
        return
    run.steps[start.retries].is_retried = True
    earlier, task = run.tasks[start.retries], run.tasks[start.task]
    task.earlier_calls = (*earlier.earlier_calls, *(call for call in earlier.calls if call.intent))
    if earlier.parent != task.parent:
        begun = {call.intent.identity: call for call in task.earlier_calls if call.intent}
        task.effects = begun | earlier.effects
    elif task.earlier_calls:
        task.key_name, task.key_epoch = earlier.key_name or start.retries, earlier.key_epoch
        task.key_first_used, task.effects = dict(earlier.key_first_used), dict(earlier.effects)
        task.successes = dict(earlier.successes)  # so that a repeat which is allowed gets a new key


def _step_started(run: RunState, event: events.StepStarted) -> None:
    if event.task not in run.steps:  # or it is a keyed step that starts over
        run.order.append(event.task)
        run.children[event.parent].append(event.task)
    run.steps[event.task] = StepState(event, run.seq)
    run.tasks[event.task].parent = event.parent
    for name in [name for name in event.tasks if name not in run.children[event.task]]:
        run.order.append(name)
        run.children[event.task].append(name)
        run.tasks[name].parent = event.task
    take_over(run, event)
    for name in event.follows:
        failed = run.steps[name]
        failed.followed_failure, run.tasks[name].went_on_without = (failed.error, failed.ended_seq), True
    for name in event.follows_cancelled:
        if earlier := run.steps.get(name):  # or its own start is not yet recorded
            earlier.awaits_cancel = True
    if event.replaces:
        _withdraw_reviews(run, event.replaces)


def _withdraw_reviews(run: RunState, step: str) -> None:
    for name in (step, *run.descendants(step)):
        for gate in run.tasks[name].gates.values():
            gate.withdrawn |= gate.is_open


def _returned(run: RunState, parent: str, unreached: tuple[str, ...]) -> None:
    """Mark the failed steps of a function that returned as handled, and drop those that it did not reach."""
    for step in run.children.get(parent, ()):
        if step in run.steps and run.steps[step].error:
            for name in (step, *run.descendants(step)):
                run.tasks[name].went_on_without = True
    for step in unreached:
        for name in (step, *run.descendants(step)):
            run.tasks[name].is_dropped = True
        _withdraw_reviews(run, step)
