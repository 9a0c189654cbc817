"""Build the `RunFinished` event for each way that a run ends, with its cause and its next step."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from dalsegno.errors import ReviewTimeoutError
from dalsegno.failures import redact
from dalsegno.journal.events import CancelRequested, RunFinished
from dalsegno.journal.state import Gate, RunState
from dalsegno.outputs import ExitReason


def finished(
    run: RunState,
    reason: ExitReason,
    cause: str | None = None,
    step: str | None = None,
    escalate: bool = False,
) -> RunFinished:
    return RunFinished(
        exit_reason=reason,
        cause=cause,
        next_step=step,
        degraded=run.degraded,
        needs_human_review=escalate or any(concerns(run)),
        usage=run.usage,
    )


def concerns(run: RunState) -> Iterator[str]:
    """Yield what the run has gone on past, and a person has to look at even if it completes."""
    for call in run.in_doubt:
        if call.intent and call.used_key and call.may_have_acted and not call.is_waived:
            subject = f"The call of {call.intent.tool} with the idempotency key {call.intent.key}"
            yield f"{subject} failed, and may have taken effect."
    for name, task in run.tasks.items():
        if task.unreviewed and not task.is_dropped:
            yield f"Nobody answered the review of {name!r} in time."
        elif task.needs_a_person and not task.is_dropped:
            yield f"A tool of {name!r} met a bad key or a spent quota."


def cancelled(run: RunState, by: str) -> RunFinished:
    step = f"To finish it, {run.way_on}." if run.start.goes_on_by else "Resume the run to go on."
    return replace(finished(run, ExitReason.USER_EXIT_EARLY, f"Cancelled by {by}.", step), cancelled_by=by)


def was_cancelled(run: RunState) -> bool:
    return run.ending is not None and run.ending.cancelled_by is not None


def abandoned(run: RunState, by: str) -> RunFinished:
    """Return the ending of a cancelled run with no owner, which may have died inside a side effect."""
    ending = cancelled(run, by)
    return replace(ending, needs_human_review=True) if run.unsettled else ending


def dismissal(run: RunState, ending: RunFinished, by: str) -> list[CancelRequested]:
    """Return the event that dismisses an escalation. There is none while a call is still to be settled."""
    return [CancelRequested(by=by)] if ending.needs_human_review and not run.unsettled else []


def rejected(run: RunState, names: Sequence[str], unrun: Sequence[str] = ()) -> RunFinished:
    """Return the ending of a run that stops at rejected tasks. `unrun` lists an ensemble's tasks left."""
    reasons = "; ".join(f"Task {name!r} has no output: {run.tasks[name].why_missing}" for name in names)
    cause = f"{redact(reasons).rstrip('.: ')}." + (f" Not run: {', '.join(unrun)}." if unrun else "")
    option = (
        "retry_failed=True (--retry-failed)" if run.start.is_workflow else f"from_task={names[0]!r} (--from)"
    )
    step = f"Nothing more is due. To ask again, resume with {option}."
    ending = finished(run, ExitReason.USER_EXIT_EARLY, cause, step)
    return replace(ending, needs_retry_failed=run.start.is_workflow)


def out_of_time(run: RunState) -> RunFinished:
    return finished(
        run, ExitReason.TIMEOUT, "The run's deadline passed.", "Resume the run: the deadline starts afresh."
    )


def at_gate(run: RunState, gate: Gate) -> RunFinished:
    """Return the ending of a run whose review was answered with "stop", or has expired."""
    task, step = gate.request.task, "Resume the run to ask again."
    if gate.decision:
        return finished(
            run, ExitReason.USER_EXIT_EARLY, f"Stopped by {gate.decision.by} at task {task!r}.", step
        )
    if gate.request.on_timeout == "fail":
        error = ReviewTimeoutError()
        error.task_name = task
        return finished(run, ExitReason.ERROR, error.cause, step, escalate=True)
    cause = f"Nobody answered the review of task {task!r} in time."
    return finished(run, ExitReason.TIMEOUT, cause, step, escalate=True)


def implied_ending(run: RunState, now: float) -> RunFinished | None:
    """Return the ending that a stop, an expiry or a cancel gives a run with no owner, if it has one.

    Nobody has recorded this ending yet.
    """
    if run.unsettled:
        return None
    endings = [
        at_gate(run, gate)
        for gate in run.gates.values()
        if not gate.withdrawn
        and (
            gate.says_stop
            or ((gate.expired or gate.is_overdue(now)) and gate.request.on_timeout != "continue")
        )
    ]
    if run.cancelled_by:
        endings.append(cancelled(run, run.cancelled_by))
    return most_severe(endings) if endings else None


def most_severe(endings: list[RunFinished]) -> RunFinished:
    """A cancel among them stays on record beside a reviewer's stop or rejection."""
    order = [ExitReason.ERROR, ExitReason.USER_EXIT_EARLY, ExitReason.TIMEOUT]
    worst = min(endings, key=lambda ending: order.index(ending.exit_reason))
    alike = (each.cancelled_by for each in endings if each.exit_reason is worst.exit_reason)
    return replace(worst, cancelled_by=next(filter(None, alike), None))
