"""Apply each event to a run's state. Live runs, resumes and readers all go through `apply`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dalsegno.journal import events
from dalsegno.journal.call_fold import CALL_EVENTS, add_call, new_call, note_failure, undo_id
from dalsegno.journal.events import ROOT
from dalsegno.journal.state import (
    CHECKS,
    Call,
    Draft,
    Gate,
    Phase,
    RunState,
    StepState,
    TaskState,
)
from dalsegno.journal.step_fold import (
    STEP_EVENTS,
    apply_step_event,
    note_ending,
    note_retry,
    take_back_retry,
    take_over,
)
from dalsegno.outputs import Action, Status

_CLOSED = "Nothing is due: its thread has gone on with a later message."
_PROGRESS = {events.ModelReplied, events.CallFinished, events.CallVerified, events.TaskFinished}


def apply(run: RunState, event: events.JournalEvent, at: float) -> None:
    run.seq, run.updated_at, kind = run.seq + 1, at, type(event)
    if kind in _PROGRESS:
        run.crashes = 0
    if kind in STEP_EVENTS:
        apply_step_event(run, event)
    elif isinstance(event, events.TaskEvent):
        _BY_TYPE[kind](run, run.tasks[event.task], event)
    else:
        _run_event(run, event, at)


def _run_event(run: RunState, event: events.JournalEvent, at: float) -> None:
    match event:
        case events.RunStarted():
            run.started, run.started_at, run.order, run.owner = event, at, list(event.tasks), event.owner
            run.definition, run.batch_limits = event.definition, event.batch_limits
            if event.owner is None:
                run.status, run.has_new_input = Status.WAITING, True
        case events.ResumeRequested():
            run.status, run.owner, run.ending, run.cancelled_by = Status.WAITING, None, None, None
            run.has_new_input, run.crashes = True, 0
        case events.RunResumed():
            _run_resumed(run, event)
        case events.RollbackStarted():
            run.status, run.owner, run.ending, run.cancelled_by = Status.RUNNING, event.owner, None, None
            run.rolled_back, run.claimed_seq = True, run.seq
            for call in run.finished_calls.values():
                run.calls.setdefault(undo_id(call.id), Call(undo_id(call.id), call.task))
            _withdraw_gates(run)
        case events.RunRaised():
            note_failure(run, "", event.failure, source=run.start.pipeline)
        case events.WorkLeftUndone():
            run.tasks[event.step].marked_degraded = True
            note_failure(run, event.step, event.failure, source=run.start.pipeline)
        case events.TurnClosed() if run.ending:
            run.is_closed, run.ending = True, replace(run.ending, next_step=_CLOSED)
            run.final_seq = run.final_seq or run.seq
        case events.FileStored():
            run.files.add(event.sha256)
        case events.RunParked():
            run.status, run.owner = Status.WAITING, None
        case events.RunInterrupted():
            run.status, run.owner = Status.INTERRUPTED, None
        case events.CancelRequested() if run.ending:  # a person has dismissed its escalation
            run.ending = replace(run.ending, needs_human_review=False)
        case events.CancelRequested():
            run.cancelled_by = event.by
        case events.RunFinished():
            run.status, run.owner, run.ending = Status.FINISHED, None, event
            if run.is_complete and not run.final_seq:
                run.final_seq = run.seq
            for name in event.taken_back:
                take_back_retry(run, name)
            _withdraw_gates(run)


def _run_resumed(run: RunState, event: events.RunResumed) -> None:
    if event.took_over and run.owner:
        run.displaced_owners |= {run.owner}
    run.crashes, run.has_new_input = run.crashes + 1 if run.owner else 0, False
    run.status, run.owner, run.ending, run.cancelled_by = Status.RUNNING, event.owner, None, None
    run.definition, run.returned = event.definition or run.definition, None
    if not run.start.is_workflow:
        run.order = list(event.tasks)
    run.retries_failed, run.claimed_seq, run.batch_limits = event.retry_failed, run.seq, event.batch_limits
    run.tasks.pop("", None)  # the labels of a workflow's function, which it earns anew
    for name in event.kept:
        run.tasks[name].is_kept = True


def _withdraw_gates(run: RunState) -> None:
    for gate in run.gates.values():
        if gate.is_open or gate.says_stop or (gate.expired and gate.request.on_timeout != "continue"):
            gate.withdrawn = True


def _task_started(run: RunState, task: TaskState, event: events.TaskStarted) -> None:
    task.phase, task.started, task.is_input_blocked = Phase.STARTED, event, False
    run.note_success(event.task, CHECKS)
    task.handler_call = add_call(run, Call(event.call or f"{run.seq}.0", event.task))
    task.handler_call.given = run.steps[event.task].started.arguments if event.task in run.steps else None


def _task_reset(run: RunState, task: TaskState, event: events.TaskReset) -> None:
    for gate in task.gates.values():
        gate.withdrawn = True
    run.tasks[event.task] = TaskState(
        key_epoch=task.key_epoch + event.new_keys, parent=task.parent, is_input_blocked=task.is_input_blocked
    )
    if step := run.steps.get(event.task):
        run.steps[event.task] = StepState(step.started, step.started_seq)
        if not event.new_keys:
            take_over(run, step.started)


def _task_drafted(run: RunState, task: TaskState, event: events.TaskDrafted) -> None:
    task.draft, task.definition = _draft(run, task, event), run.definition
    run.note_success(event.task, None)
    if task.draft.call:
        task.draft.call.is_blocked = False
    task.marked_degraded |= event.no_result or task.fallback_call is not None


def _task_ended(run: RunState, task: TaskState, event: events.TaskEvent) -> None:
    match event:
        case events.TaskFinished():
            task.phase = Phase.FINISHED
            run.note_success(event.task, None)
        case events.TaskSkipped():
            task.phase, task.why_missing = Phase.SKIPPED, "it was skipped, since its condition did not hold"
        case events.TaskDeclined():
            task.phase, task.why_missing = Phase.DECLINED, f"a reviewer declined it: {event.reason}"
            task.marked_degraded, task.draft, task.stops_dependants = True, None, event.stops
    note_ending(run, event.task)


def _draft(run: RunState, task: TaskState, event: events.TaskDrafted) -> Draft:
    call = run.calls[event.call] if event.call else None
    if event.text is not None:
        raw, parsed = event.text, event.parsed
    elif call and call.result:
        raw, parsed = call.result.raw, call.result.value if event.parsed is None else event.parsed
    else:
        raw, parsed = task.conversations[ROOT].messages[-1].text, event.parsed
    is_as_returned = event.text is None and not event.details
    details = call.result.details if is_as_returned and call and call.result else event.details
    return Draft(run.seq, raw, parsed, call, event.no_result, details)


def _task_failed(run: RunState, task: TaskState, event: events.TaskFailed) -> None:
    task.last_failure, task.last_error = event.failure, event.error
    task.is_input_blocked |= not task.started and event.error.startswith("Guardrail")
    for call in task.calls:
        call.recent_attempts.clear()
        if event.then == "stop" and call.answer is None:  # a resume climbs the ladder anew
            call.final_failures = ()
        call.is_blocked |= event.blocked and call.request is None and not task.draft
    if not any(str(failure) == str(event.failure) for failure in reversed(run.failures)):
        note_failure(run, event.task, event.failure)
    if event.then == "fall_back":
        task.fallback_call = new_call(run, event.task)
        task.recovery_path += (f"task_fallback:{event.failure.kind}",)
    elif event.then == "go_on":
        task.phase, task.marked_degraded, task.draft = Phase.MISSING, True, None
        task.why_missing = f"it is optional, and failed ({event.failure.kind})"
    elif not task.draft and not (task.fallback_call and task.fallback_call.intent):
        task.fallback_call = None  # a resume gives the task itself another chance
    if event.call_again:
        task.handler_call = new_call(run, event.task)
    note_ending(run, event.task)


def _review_event(run: RunState, task: TaskState, event: events.TaskEvent) -> None:
    match event:
        case events.ReviewRequested():
            if (earlier := task.gates.get(event.gate)) and earlier.is_open:  # its call has changed
                earlier.withdrawn = True
            run.gates[event.id] = gate = Gate(event)
            task.gates = {**task.gates, event.gate: gate}
            note_retry(run, event.task)
        case events.ReviewDecided():
            run.gates[event.id].decision, run.has_new_input = event, True
            if event.action is Action.REVISE:
                task.reusable = dict(task.finished)
        case events.ReviewExpired():
            gate = run.gates[event.id]
            gate.expired = True
            if gate.request.on_timeout == "continue":
                task.unreviewed = True
                task.recovery_path += ("unreviewed",)


_BY_TYPE: dict[type[events.JournalEvent], Callable[[RunState, TaskState, Any], None]] = {
    events.TaskStarted: _task_started,
    events.TaskReset: _task_reset,
    events.TaskDrafted: _task_drafted,
    events.TaskFailed: _task_failed,
    **dict.fromkeys([events.TaskFinished, events.TaskSkipped, events.TaskDeclined], _task_ended),
    **CALL_EVENTS,
    **dict.fromkeys([events.ReviewRequested, events.ReviewDecided, events.ReviewExpired], _review_event),
}
