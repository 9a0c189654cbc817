"""Build the events for people's decisions, after checking them against the run's latest state."""

from typing import Any

from dalsegno.errors import ReviewClosedError, RunMismatchError, ValidationError
from dalsegno.journal.events import CallSettled, ResumeRequested, ReviewDecided, ReviewExpired
from dalsegno.journal.state import Call, Gate, RunState
from dalsegno.outputs import Action, ExitReason


def decided(gate: Gate, action: Action, text: str, by: str, now: float) -> ReviewDecided:
    request = gate.request
    if gate.decision:
        raise ReviewClosedError(
            f"Review {request.id} was already decided: {gate.decision.action} by {gate.decision.by}. "
            "That decision stands."
        )
    if gate.expired or gate.is_overdue(now):
        raise ReviewClosedError(f"Review {request.id} has expired. Resume the run until it asks again.")
    if gate.withdrawn:
        raise ReviewClosedError(
            f"Review {request.id} closed when its run ended. Resume the run to ask again."
        )
    if action not in request.actions:
        raise ValidationError(
            f"Review {request.id} can't take {action}. Choose from: {', '.join(request.actions)}."
        )
    return ReviewDecided(task=request.task, id=request.id, action=action, text=text, by=by)


def expiries(run: RunState, now: float) -> list[ReviewExpired]:
    overdue = [gate.request for gate in run.gates.values() if gate.is_overdue(now)]
    return [ReviewExpired(task=request.task, id=request.id) for request in overdue]


def settled(run: RunState, call_id: str | None, done: bool, result: Any, by: str) -> CallSettled:
    calls = run.in_doubt if call_id else run.unsettled or run.in_doubt
    if done and (call_id or not calls):
        calls += [call for call in run.calls.values() if _can_be_corrected(run, call)]
    calls = [call for call in calls if call_id in (None, call.id)]
    if not calls and (known := run.calls.get(call_id or "")) and (outcome := _outcome(known)):
        raise RunMismatchError(f"Call {known.id} of run {run.run_id!r} {outcome}, so it can't be settled.")
    if not calls:
        which = f"no call {call_id}" if call_id else "no call"
        raise RunMismatchError(
            f"Run {run.run_id!r} has {which} to settle. `dalsegno show` says what it needs."
        )
    if len(calls) > 1:
        ids = ", ".join(call.id for call in calls)
        raise ValidationError(f"Run {run.run_id!r} has several calls to settle. Name one of: {ids}.")
    return CallSettled(task=calls[0].task, call=calls[0].id, done=done, result=result, by=by)


def _outcome(call: Call) -> str | None:
    if call.result:
        return "was already settled as done" if call.result.by_hand else "has returned its result"
    return "was already found not to have taken effect" if call.withdrawn_intent else None


def follow_up(run: RunState, call: Call, by: str) -> list[ResumeRequested]:
    """Return a resume request if `call` is the last that a failed run waits for, so a worker takes it."""
    has_failed = run.ending is not None and run.ending.exit_reason is ExitReason.ERROR
    is_for_rollback = run.rolled_back or (call.intent is not None and call.intent.repeatable)
    is_last = all(other is call for other in run.unsettled)
    return [ResumeRequested(by=by)] if has_failed and is_last and not is_for_rollback else []


def _can_be_corrected(run: RunState, call: Call) -> bool:
    """Whether a person's result for the call may be replaced. It may until the run has accepted it."""
    if not (call.result and call.result.by_hand):
        return False
    return run.rolled_back or (call.answer is None and run.tasks[call.task].draft is None)


def check_can_go_on(run: RunState) -> None:
    if run.rolled_back:
        raise RunMismatchError(f"Run {run.run_id!r} was rolled back, so it can't go on. Start a new run.")
    if run.is_closed:
        raise RunMismatchError(
            f"Run {run.run_id!r} can't go on, since its thread has had a later message. Send a new one."
        )
