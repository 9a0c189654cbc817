"""How each fact changes a run's state. Live runs, resumes and readers all go through `apply`."""

from dataclasses import replace
from typing import Literal

from dalsegno.failures import Failure, Kind
from dalsegno.journal import facts
from dalsegno.journal.codec import as_text
from dalsegno.journal.facts import ROOT, Purpose, Verdict
from dalsegno.journal.state import (
    Call,
    Draft,
    Gate,
    Phase,
    Result,
    RunState,
    Setback,
    TaskState,
    UnmetCall,
    clipped,
)
from dalsegno.models import Message, ToolCall
from dalsegno.outputs import Action, Status, Usage
from dalsegno.recovery.ladder import Move

_KEY_EXPIRED = "An attempt left no result, and its idempotency key has expired since."
_PROGRESS = facts.ModelReplied | facts.CallFinished | facts.CallVerified | facts.TaskFinished
_SUCCESSES = (Verdict.RESULT, Verdict.DELEGATED, Verdict.REUSED, Verdict.REPEATED, Verdict.DUPLICATE)


def apply(run: RunState, fact: facts.Fact, at: float) -> None:
    run.seq, run.updated_at = run.seq + 1, at
    if isinstance(fact, _PROGRESS):
        run.crashes = 0
    match fact:
        case facts.ModelReplied():
            _model_replied(run, run.tasks[fact.task], fact)
        case facts.ModelTold():
            _model_told(run, run.tasks[fact.task], fact)
        case facts.AttemptFailed():
            _attempt_failed(run, run.tasks[fact.task], fact)
        case facts.CallAnswered():
            _call_answered(run, run.tasks[fact.task], fact)
        case facts.CallFact():
            _call_fact(run, run.tasks[fact.task], fact, at)
        case facts.ReviewRequested() | facts.ReviewDecided() | facts.ReviewExpired():
            _review_fact(run, run.tasks[fact.task], fact)
        case facts.TaskFailed():
            _task_failed(run, run.tasks[fact.task], fact)
        case facts.TaskFact():
            _task_fact(run, run.tasks[fact.task], fact)
        case _:
            _run_fact(run, fact, at)


def undo_id(call_id: str) -> str:
    return f"undo-{call_id}"


def _run_fact(run: RunState, fact: facts.Fact, at: float) -> None:
    match fact:
        case facts.RunStarted():
            run.started, run.started_at, run.order, run.owner = fact, at, fact.tasks, fact.owner
            run.definition = fact.definition
            if fact.owner is None:
                run.status, run.has_news = Status.WAITING, True
        case facts.ResumeRequested():
            run.status, run.owner, run.ending, run.cancelled_by = Status.WAITING, None, None, None
            run.has_news, run.crashes = True, 0
        case facts.RunResumed():
            _run_resumed(run, fact)
        case facts.RollbackStarted():
            run.status, run.owner, run.ending, run.cancelled_by = Status.RUNNING, fact.owner, None, None
            run.rolled_back = True
            for call in run.finished_calls.values():
                run.calls.setdefault(undo_id(call.id), Call(undo_id(call.id), call.task))
            _withdraw_gates(run)
        case facts.RunParked():
            run.status, run.owner = Status.WAITING, None
        case facts.RunInterrupted():
            run.status, run.owner = Status.INTERRUPTED, None
        case facts.CancelRequested() if run.ending:  # a person has dismissed its escalation
            run.ending = replace(run.ending, needs_human_review=False)
        case facts.CancelRequested():
            run.cancelled_by = fact.by
        case facts.RunFinished():
            run.status, run.owner, run.ending = Status.FINISHED, None, fact
            _withdraw_gates(run)


def _run_resumed(run: RunState, fact: facts.RunResumed) -> None:
    if fact.took_over and run.owner:
        run.displaced_owners |= {run.owner}
    run.crashes, run.has_news = run.crashes + 1 if run.owner else 0, False
    run.status, run.owner, run.ending, run.cancelled_by = Status.RUNNING, fact.owner, None, None
    run.order, run.definition = fact.tasks, fact.definition or run.definition
    for name in fact.kept:
        run.tasks[name].is_kept = True


def _withdraw_gates(run: RunState) -> None:
    for gate in run.gates.values():
        if gate.is_open or gate.says_stop or (gate.expired and gate.request.on_timeout != "continue"):
            gate.withdrawn = True


def _task_fact(run: RunState, task: TaskState, fact: facts.TaskFact) -> None:
    match fact:
        case facts.TaskStarted():
            task.phase, task.started = Phase.STARTED, fact
            task.handler_call = _new_call(run, fact.task)
        case facts.TaskSkipped():
            task.phase, task.why_missing = Phase.SKIPPED, "it was skipped, since its condition did not hold"
        case facts.TaskReset():
            for gate in task.gates.values():
                gate.withdrawn = True
            run.tasks[fact.task] = TaskState(key_epoch=task.key_epoch + fact.new_keys)
        case facts.TaskDrafted():
            task.draft, task.definition = _draft(run, task, fact), run.definition
            if task.draft.call:
                task.draft.call.is_blocked = False
            task.made_do |= fact.no_result or task.fallback_call is not None
        case facts.TaskFinished():
            task.phase = Phase.FINISHED
        case facts.TaskDeclined():
            task.phase, task.why_missing = Phase.DECLINED, f"a reviewer declined it: {fact.reason}"
            task.made_do, task.draft, task.stops_dependants = True, None, fact.stops


def _draft(run: RunState, task: TaskState, fact: facts.TaskDrafted) -> Draft:
    call = run.calls[fact.call] if fact.call else None
    if fact.text is not None:
        raw, parsed = fact.text, fact.parsed
    elif call and call.result:
        raw, parsed = call.result.raw, call.result.value if fact.parsed is None else fact.parsed
    else:
        raw, parsed = task.conversations[ROOT].messages[-1].text, fact.parsed
    return Draft(run.seq, raw, parsed, call, fact.no_result)


def _task_failed(run: RunState, task: TaskState, fact: facts.TaskFailed) -> None:
    task.last_failure = fact.failure
    for call in task.calls:
        call.recent_attempts.clear()
        if fact.then == "stop" and call.answer is None:  # a resume climbs the ladder anew
            call.final_failures = []
        call.is_blocked |= fact.blocked and call.request is None and not task.draft
    if not any(str(failure) == str(fact.failure) for failure in run.failures):
        _failed(run, fact.task, fact.failure)
    if fact.then == "fall_back":
        task.fallback_call = _new_call(run, fact.task)
        task.recovery_path.append(f"task_fallback:{fact.failure.kind}")
    elif fact.then == "go_on":
        task.phase, task.made_do, task.draft = Phase.MISSING, True, None
        task.why_missing = f"it is optional, and failed ({fact.failure.kind})"
    elif not task.draft and not (task.fallback_call and task.fallback_call.intent):
        task.fallback_call = None  # a resume gives the task itself another chance
    if fact.call_again:
        task.handler_call = _new_call(run, fact.task)


def _new_call(
    run: RunState, task: str, scope: str = ROOT, request: ToolCall | None = None, n: int = 0
) -> Call:
    call = Call(f"{run.seq}.{n}", task, scope, request)
    run.calls[call.id] = call
    run.tasks[task].calls.append(call)
    return call


def _failed(run: RunState, task: str, failure: Failure, setback: Setback | None = None) -> None:
    run.failures.append(failure)
    run.setbacks.append(setback or Setback(task, failure.kind, "task", task))


def _spend(run: RunState, task: TaskState, usage: Usage) -> None:
    run.usage += usage
    task.usage += usage


def _model_replied(run: RunState, task: TaskState, fact: facts.ModelReplied) -> None:
    talk = task.conversations[fact.scope]
    _spend(run, task, fact.usage)
    task.made_do |= fact.fallback
    if fact.clipped_to:
        talk.messages, task.made_do = clipped(talk.messages, fact.clipped_to), True
        task.recovery_path.append("clipped")
    talk.messages.append(Message("assistant", fact.text, fact.tool_calls, provider_data=fact.provider_data))
    talk.calls = [_new_call(run, fact.task, fact.scope, each, n) for n, each in enumerate(fact.tool_calls, 1)]


def _model_told(run: RunState, task: TaskState, fact: facts.ModelTold) -> None:
    talk = task.conversations[fact.scope]
    if talk.messages[-1].role == "tool":  # some providers refuse a user's message straight after a tool's
        talk.messages[-1] = replace(talk.messages[-1], text=f"{talk.messages[-1].text}\n\n{fact.text}")
    else:
        talk.messages.append(Message("user", fact.text))
        talk.repairing = fact.purpose is Purpose.CORRECTION
    task.recovery_path.append(fact.purpose.value)
    if fact.failure:
        _failed(run, fact.task, fact.failure)
    if fact.purpose is Purpose.REVISION:
        task.draft = None


def _attempt_failed(run: RunState, task: TaskState, fact: facts.AttemptFailed) -> None:
    _spend(run, task, fact.usage)
    failure, call = fact.failure, run.calls[fact.call] if fact.call else None
    origin: Literal["model", "tool"] = "tool" if call or fact.check else "model"
    setback = Setback(fact.task, failure.kind, origin, failure.source or "", call)
    _failed(run, fact.task, failure, setback)
    if not run.rolled_back:
        task.recovery_path.append(fact.move.step(failure))
    if call and not fact.check and fact.move is not Move.SKIP:
        call.last_failure = failure
        call.used_key |= fact.used_key
        call.final_failures += [] if fact.move is Move.RETRY else [failure.kind]
        if not call.intent:  # an intent has counted its own attempt
            call.attempts += 1
        elif fact.refused:
            call.tries_in_doubt -= 1
            call.intent = call.intent if call.tries_in_doubt else None


def _call_fact(run: RunState, task: TaskState, fact: facts.CallFact, at: float) -> None:
    call = run.calls[fact.call]
    match fact:
        case facts.CallStarted():
            call.intent, call.intent_at, call.intent_owner, call.last_failure = fact, at, run.owner, None
            task.key_first_used.setdefault(fact.key, at)
            call.attempts += 1
            call.recent_attempts[fact.fallback or fact.tool] += 1
            call.tries_in_doubt += 1
        case facts.CallFinished():
            if fact.read_only:
                call.intent, call.withdrawn_intent, call.is_read_only = None, None, True
            _call_succeeded(run, task, call, fact, Result(fact.result))
        case facts.KeyExpired() if call.intent:
            call.intent = replace(call.intent, repeatable=False)
            call.last_failure = Failure(Kind.OUTCOME_UNKNOWN, _KEY_EXPIRED, source=call.intent.tool)
        case facts.CallReused():
            call.result = run.calls[fact.of].result
        case facts.CallSettled(done=True) if call.intent:
            _call_succeeded(run, task, call, call.intent, Result(fact.result, by_hand=True))
            task.recovery_path.append("settled")
        case facts.CallVerified(done=True) if call.intent:
            _call_succeeded(run, task, call, call.intent, Result(fact.result, by_hand=fact.result is None))
            task.recovery_path.append("verified:done")
        case facts.CallSettled() | facts.CallVerified() if call.intent and not call.result:
            task.key_first_used.pop(call.intent.key, None)
            call.withdrawn_intent, call.intent, call.tries_in_doubt = call.intent, None, 0
            if isinstance(fact, facts.CallVerified):
                task.recovery_path.append("verified:not_done")


def _call_succeeded(
    run: RunState, task: TaskState, call: Call, fact: facts.CallStarted | facts.CallFinished, result: Result
) -> None:
    call.tool, call.fallback, call.signature, call.result = fact.tool, fact.fallback, fact.signature, result
    call.intent = call.intent or call.withdrawn_intent  # a late result overrules "retry"
    if call.id.startswith(undo_id("")) or call.id in run.finished_calls:
        return
    run.finished_calls[call.id] = task.finished[fact.signature] = call
    task.successes[fact.signature] += 1
    task.made_do |= fact.fallback is not None
    _make_good(task, call, fact.tool, fact.signature)
    if call.intent:
        task.latest_effect = task.effects[fact.signature] = task.effects[call.intent.identity] = call


def _make_good(task: TaskState, success: Call, tool: str, signature: str) -> None:
    """A call of the same reply corrects no mistake, since the model had not been told of it yet."""
    if not task.unmet:
        return
    siblings = {call.id for call in task.conversations[success.scope].calls}
    task.unmet = {
        call_id: call
        for call_id, call in task.unmet.items()
        if not call.is_made_good_by(tool, signature) or (call_id in siblings and call.signature != signature)
    }


def _call_answered(run: RunState, task: TaskState, fact: facts.CallAnswered) -> None:
    call = run.calls[fact.call]
    talk = task.conversations[call.scope]
    call.answer = _answer(task, call, fact)
    is_error = fact.verdict not in _SUCCESSES
    talk.messages.append(
        Message(
            "tool", call.answer, tool_call_id=call.request.id if call.request else None, is_error=is_error
        )
    )
    if call.result or fact.verdict is Verdict.DELEGATED:
        task.finished[fact.signature] = call
    if call.took_effect:  # also under the arguments that the model gave, which a reviewer may have edited
        task.effects[fact.signature] = call
    if fact.failure:
        _failed(run, fact.task, fact.failure)
    if is_error or fact.verdict in (Verdict.REPEATED, Verdict.DUPLICATE):
        task.recovery_path.append(f"{fact.verdict}:{fact.tool}")
    if fact.made_good_by:
        task.unmet[call.id] = UnmetCall(fact.tool, fact.signature, fact.made_good_by, call.final_failures)
    elif not is_error and not call.result:  # a result has been counted when it came
        _make_good(task, call, fact.tool, fact.signature)
    talk.delegated[fact.tool] += fact.verdict is Verdict.DELEGATED
    task.made_do |= fact.verdict in (Verdict.DECLINED, Verdict.REPEATED)


def _answer(task: TaskState, call: Call, fact: facts.CallAnswered) -> str:
    if fact.text is not None:
        return fact.text
    if fact.verdict is Verdict.REUSED:
        return task.reusable[fact.signature].answer or ""
    if call.result:
        return as_text(call.result.value)
    return task.conversations[call.id].messages[-1].text


def _review_fact(run: RunState, task: TaskState, fact: facts.TaskFact) -> None:
    match fact:
        case facts.ReviewRequested():
            if (earlier := task.gates.get(fact.gate)) and earlier.is_open:  # its call has changed
                earlier.withdrawn = True
            run.gates[fact.id] = task.gates[fact.gate] = Gate(fact)
        case facts.ReviewDecided():
            run.gates[fact.id].decision, run.has_news = fact, True
            if fact.action is Action.REVISE:
                task.reusable = dict(task.finished)
        case facts.ReviewExpired():
            gate = run.gates[fact.id]
            gate.expired = True
            if gate.request.on_timeout == "continue":
                task.unreviewed = True
                task.recovery_path.append("unreviewed")
