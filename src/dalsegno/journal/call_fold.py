"""Apply the events of model calls and tool calls to a run's state. `fold.apply` calls this module."""

from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any, Literal

from dalsegno.failures import Failure, Kind
from dalsegno.files.references import FileTable
from dalsegno.journal import events
from dalsegno.journal.events import INSIDE, ROOT, CallVerdict, Purpose
from dalsegno.journal.state import (
    CHECKS,
    OWN_KINDS,
    UNUSED,
    Call,
    FailureSite,
    Result,
    RunState,
    TaskState,
    clipped,
)
from dalsegno.journal.step_fold import note_retry
from dalsegno.models import Message, ToolCall
from dalsegno.outputs import Usage
from dalsegno.recovery.ladder import Move
from dalsegno.recovery.tool_failures import UnmetCall, still_unmet
from dalsegno.runtime.records import with_fields

_KEY_EXPIRED = "An attempt left no result, and its idempotency key has expired since."
_DECLINED = (400, 402, 422)  # a provider may repeat such an answer for as long as it keeps the key
_SUCCESSES = (
    CallVerdict.RESULT,
    CallVerdict.DELEGATED,
    CallVerdict.REUSED,
    CallVerdict.REPEATED,
    CallVerdict.DUPLICATE,
)


def undo_id(call_id: str) -> str:
    return f"undo-{call_id}"


def is_undo(call_id: str) -> bool:
    return call_id.startswith(undo_id(""))


def new_call(
    run: RunState, task: str, conversation_id: str = ROOT, request: ToolCall | None = None, n: int = 0
) -> Call:
    return add_call(run, Call(f"{run.seq}.{n}", task, conversation_id, request))


def add_call(run: RunState, call: Call) -> Call:
    run.calls[call.id] = call
    run.tasks[call.task].calls.append(call)
    return call


def note_failure(
    run: RunState, task: str, failure: Failure, *, source: str = "", call: Call | None = None
) -> None:
    """Record a failure that is the task's, and no attempt's."""
    kind = OWN_KINDS.get((failure.kind, failure.source or ""), failure.kind)
    run.failures.append(failure)
    run.failure_sites.append(FailureSite(task, kind, "task", source or task, run.seq, run.updated_at, call))


def _count(counts: dict[str, int], key: str) -> None:
    counts[key] = counts.get(key, 0) + 1


def _spend(run: RunState, task: TaskState, usage: Usage) -> None:
    run.usage += usage
    task.usage = usage if task.usage is UNUSED else task.usage + usage


def _model_replied(run: RunState, task: TaskState, event: events.ModelReplied) -> None:
    conversation = task.conversations[event.scope]
    _spend(run, task, event.usage)
    run.note_success(event.task, event.scope)
    run.replies.append(event)
    run.request_parts.update((event.sent or {}).get("parts", ()))
    task.marked_degraded |= event.fallback
    if event.clipped_to:
        conversation.messages, task.marked_degraded = clipped(conversation.messages, event.clipped_to), True
        conversation.clipped_to = event.clipped_to
        task.recovery_path += ("clipped",)
    if event.dropped_turns > conversation.dropped_turns:
        conversation.dropped_turns, task.marked_degraded = event.dropped_turns, True
        task.recovery_path += (f"dropped_turns:{event.dropped_turns}",)
    conversation.messages.append(
        Message("assistant", event.text, event.tool_calls, provider_data=event.provider_data)
    )
    conversation.calls = [
        new_call(run, event.task, event.scope, each, n) for n, each in enumerate(event.tool_calls, 1)
    ]
    if event.tool_calls and event.scope.startswith(INSIDE):
        for call in task.calls:
            if call.is_in_flight(run.owner):
                call.asked_inside += event.tool_calls


def _model_told(run: RunState, task: TaskState, event: events.ModelTold) -> None:
    conversation = task.conversations[event.scope]
    # Some providers refuse a user's message straight after a tool's.
    if conversation.messages[-1].role == "tool":
        conversation.messages[-1] = replace(
            conversation.messages[-1], text=f"{conversation.messages[-1].text}\n\n{event.text}"
        )
    else:
        conversation.messages.append(Message("user", event.text))
        conversation.repairing = event.purpose is Purpose.CORRECTION
    task.recovery_path += (event.purpose.value,)
    if event.failure:
        note_failure(run, event.task, event.failure)
    if event.purpose is Purpose.REVISION:
        task.draft = None


def _attempt_failed(run: RunState, task: TaskState, event: events.AttemptFailed) -> None:
    _spend(run, task, event.usage)
    run.request_parts.update((event.sent or {}).get("parts", ()))
    failure, call = event.failure, run.calls[event.call] if event.call else None
    origin: Literal["model", "tool"] = "tool" if call or event.check else "model"
    scope = CHECKS if event.check else None if call else event.scope
    site = FailureSite(event.task, failure.kind, origin, failure.source or "", run.seq, run.updated_at, call)
    run.failures.append(failure)
    run.failure_sites.append(replace(site, scope=scope, is_retried=event.move is not Move.GIVE_UP))
    if not run.rolled_back:
        task.recovery_path += (event.move.step(failure),)
    if call and not event.check and event.move is not Move.SKIP:
        call.last_failure = failure
        call.used_key |= event.used_key
        call.went_unanswered |= not (event.refused or failure.status_code in _DECLINED)
        call.done_inside, call.begun_inside, call.asked_inside = event.done_inside, event.begun_inside, ()
        call.final_failures += () if event.move is Move.RETRY else (failure.kind,)
        if not call.intent:  # an intent has counted its own attempt
            call.attempts += 1
        elif event.refused:
            call.tries_in_doubt -= 1
            call.intent = call.intent if call.tries_in_doubt else None


def _call_event(run: RunState, task: TaskState, event: events.CallEvent) -> None:
    call = run.calls[event.call]
    match event:
        case events.CallStarted():
            if event.result_schema is not None:
                run.result_schemas[event.fallback or event.tool] = event.result_schema
            elif schema := run.result_schemas.get(event.fallback or event.tool):
                event = with_fields(event, result_schema=schema)
            call.went_unanswered = call.may_have_acted
            call.intent, call.intent_at, call.intent_owner, call.last_failure = (
                event,
                run.updated_at,
                run.owner,
                None,
            )
            call.done_inside = call.begun_inside = call.asked_inside = ()
            task.key_first_used.setdefault(event.key, run.updated_at)
            call.attempts += 1
            _count(call.recent_attempts, event.fallback or event.tool)
            call.tries_in_doubt += 1
            note_retry(run, event.task)
        case events.CallFinished():
            if event.read_only:
                call.intent, call.withdrawn_intent, call.is_read_only = None, None, True
            if event.partial:
                task.marked_degraded = True
                task.recovery_path += (f"partial_result:{event.tool}",)
            _call_succeeded(run, task, call, event, Result(event.result, details=event.details))
        case events.KeyExpired() if call.intent:
            call.intent = replace(call.intent, repeatable=False)
            call.last_failure = Failure(Kind.OUTCOME_UNKNOWN, _KEY_EXPIRED, source=call.intent.tool)
        case events.EffectWaived():
            call.is_waived = True
        case events.CallReused():
            call.result = run.calls[event.of].result
        case events.CallSettled(done=True) if call.intent:
            _call_succeeded(run, task, call, call.intent, Result(event.result, by_hand=True))
            task.recovery_path += ("settled",)
        case events.CallVerified(done=True) if call.intent:
            _call_succeeded(
                run, task, call, call.intent, Result(event.result, event.result is None, event.details)
            )
            task.recovery_path += ("verified:done",)
        case events.CallSettled() | events.CallVerified() if call.intent and not call.result:
            task.key_first_used.pop(call.intent.key, None)
            call.withdrawn_intent, call.intent, call.tries_in_doubt = call.intent, None, 0
            if isinstance(event, events.CallVerified):
                task.recovery_path += ("verified:not_done",)


def _call_succeeded(
    run: RunState,
    task: TaskState,
    call: Call,
    event: events.CallStarted | events.CallFinished,
    result: Result,
) -> None:
    call.tool, call.fallback = event.tool, event.fallback
    call.signature, call.result = event.signature, result
    call.intent = call.intent or call.withdrawn_intent  # a late result overrules "retry"
    if is_undo(call.id) or call.id in run.finished_calls:
        return
    run.finished_calls[call.id] = task.finished[event.signature] = call
    _count(task.successes, event.signature)
    task.marked_degraded |= event.fallback is not None
    _make_good(task, call, event.tool, event.signature)
    if call.intent:
        task.latest_effect = task.effects[event.signature] = task.effects[call.intent.identity] = call


def _make_good(task: TaskState, success: Call, tool: str, signature: str) -> None:
    if task.unmet:
        same_reply = {call.id for call in task.conversations[success.conversation_id].calls}
        task.unmet = still_unmet(task.unmet, tool, signature, same_reply)


def _call_answered(run: RunState, task: TaskState, event: events.CallAnswered) -> None:
    call = run.calls[event.call]
    conversation = task.conversations[call.conversation_id]
    files, is_error = FileTable(run.files), event.verdict not in _SUCCESSES
    call.answer = _answer(task, call, event, files)
    result = call.result.value if call.result and event.verdict is CallVerdict.RESULT else None
    message = Message(
        "tool",
        call.answer,
        tool_call_id=call.request.id if call.request else None,
        is_error=is_error,
        # A reviewer withholds a file by editing its reference out of the result.
        files=tuple(f for f in files.files_in(result) if event.text is None or f.sha256 in event.text),
    )
    later = takewhile(lambda each: each is not call, reversed(conversation.calls))
    overtaken_by = sum(each.answer is not None for each in later)
    conversation.messages.insert(len(conversation.messages) - overtaken_by, message)
    if call.result or event.verdict is CallVerdict.DELEGATED:
        task.finished[event.signature] = call
    if call.took_effect:  # also under the arguments that the model gave, which a reviewer may have edited
        task.effects[event.signature] = call
    if event.failure:
        note_failure(run, event.task, event.failure, call=call)
    if is_error or event.verdict in (CallVerdict.REPEATED, CallVerdict.DUPLICATE):
        task.recovery_path += (f"{event.verdict}:{event.tool}",)
    if event.made_good_by:
        unmet = UnmetCall(event.tool, event.signature, event.made_good_by, call.final_failures)
        task.unmet = {**task.unmet, call.id: unmet}
    elif not is_error and not call.result:  # a result was counted when it was recorded
        _make_good(task, call, event.tool, event.signature)
    if event.verdict is CallVerdict.DELEGATED:
        counts = conversation.delegated
        conversation.delegated = {**counts, event.tool: counts.get(event.tool, 0) + 1}
    task.marked_degraded |= event.verdict in (CallVerdict.DECLINED, CallVerdict.REPEATED)


def _answer(task: TaskState, call: Call, event: events.CallAnswered, files: FileTable) -> str:
    if event.text is not None:
        return event.text
    if event.verdict is CallVerdict.REUSED:
        return task.reusable[event.signature].answer or ""
    if call.result:
        return files.text_for_model(call.result.value)
    return task.conversations[call.id].messages[-1].text


CALL_EVENTS: dict[type[events.JournalEvent], Callable[[RunState, TaskState, Any], None]] = {
    events.ModelReplied: _model_replied,
    events.ModelTold: _model_told,
    events.AttemptFailed: _attempt_failed,
    **dict.fromkeys(events.CallEvent.__subclasses__(), _call_event),
    events.CallAnswered: _call_answered,
}
