"""Build the public records from a run's state. This uses no pipeline code, so `parsed` is JSON data."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice
from typing import Any

from dalsegno.call_texts import call_text, inside_lines
from dalsegno.failures import hiding_fields, redact_data
from dalsegno.failures.data_redaction import redact_each
from dalsegno.failures.json_text import json_in
from dalsegno.failures.secrets import keep_hiding
from dalsegno.journal.call_fold import undo_id
from dalsegno.journal.codec import dumps, moment
from dalsegno.journal.endings import implied_ending
from dalsegno.journal.envelopes import own_result
from dalsegno.journal.run_secrets import labels_without, secrets_in_state, without_secrets
from dalsegno.journal.state import Call, Gate, Phase, RunState
from dalsegno.models import ToolCall
from dalsegno.outputs import (
    CallOutput,
    Effect,
    EnsembleOutput,
    ReviewRequest,
    Status,
    TaskOutput,
    UnsettledCall,
)
from dalsegno.runtime.clock import current_clock
from dalsegno.runtime.records import copied


def run_output(run: RunState, *, is_owned: bool, now: float) -> EnsembleOutput:
    """Build the run's output, without its `effects`, which take time to redact."""
    output = without_outputs(run, is_owned=is_owned, now=now)
    with hiding_fields(run.start.inputs):  # an output may repeat an input's secret
        keep_hiding(exact_texts(run))
    drafted = [name for name in run.order if run.tasks[name].draft and not run.tasks[name].is_dropped]
    completed, pending = task_outputs(run, drafted, Phase.FINISHED), task_outputs(run, drafted, Phase.STARTED)
    output = replace(
        output, completed_outputs=completed, pending_outputs=pending, missing=missing(run, run.order)
    )
    if not output.is_complete:
        return output
    if run.returned:
        return replace(output, raw=run.returned.raw, parsed=copied(run.returned.value))
    if completed and completed[-1].task_name == run.order[-1]:
        return replace(output, raw=completed[-1].raw, parsed=completed[-1].parsed)
    return output


def whole_output(run: RunState, *, is_owned: bool) -> EnsembleOutput:
    """Build the run's output as it is now, with its `effects`."""
    return replace(run_output(run, is_owned=is_owned, now=current_clock().now()), effects=effects(run))


def without_outputs(run: RunState, *, is_owned: bool, now: float) -> EnsembleOutput:
    """Build the run's output without its tasks' outputs, which the index does not need."""
    ending = run.ending or (None if is_owned else implied_ending(run, now))
    unsettled = [] if is_owned else [unsettled_call(call) for call in run.unsettled]
    is_for_a_person = bool(unsettled) and not all(c.intent and c.intent.verifiable for c in run.unsettled)
    reviews = [] if ending else [review_request(run, gate) for gate in open_gates(run, now)]
    has_inner_calls = any(call.begun_inside for call in unsettled)
    secrets = secrets_in_state(run) if run.start.labels or reviews or has_inner_calls else frozenset()
    unsettled = [
        replace(call, begun_inside=[without_secrets(text, secrets) for text in call.begun_inside])
        for call in unsettled
    ]
    reviews = [replace(review, prompt=without_secrets(review.prompt, secrets)) for review in reviews]
    if ending:
        status, cause, step = Status.FINISHED, ending.cause, ending.next_step
        if not run.ending and not run.cancelled_by:
            step = "Resume the run once to record this ending, and again to ask anew."
    elif is_owned:
        status, cause, step = Status.RUNNING, None, None
    else:
        status = Status.WAITING if run.status is Status.WAITING else Status.INTERRUPTED
        cause, step = _why_idle(run, status, reviews, unsettled, is_for_a_person)

    return EnsembleOutput(
        run_id=run.run_id,
        pipeline=run.start.pipeline,
        status=status,
        exit_reason=ending.exit_reason if ending else None,
        degraded=run.degraded,
        needs_human_review=ending.needs_human_review if ending else is_for_a_person,
        rolled_back=run.rolled_back,
        stale=any(task.is_kept for task in run.tasks.values()),
        failures=list(run.failures),
        usage=run.usage,
        cause=cause,
        next_step=step,
        pending_reviews=reviews,
        unsettled_calls=unsettled,
        labels=labels_without(run.start.labels, secrets),
    )


def _why_idle(
    run: RunState,
    status: Status,
    reviews: list[ReviewRequest],
    unsettled: list[UnsettledCall],
    is_for_a_person: bool,
) -> tuple[str, str]:
    if run.rolled_back:
        return "Its rollback was interrupted.", "Roll back again to finish."
    go_on = run.way_on[0].upper() + run.way_on[1:]
    take_up = go_on if run.start.goes_on_by else f"{go_on}, or let a worker take it"
    if unsettled:
        first = unsettled[0]
        cause = f"Its process ended inside {first.tool_name!r}, which may or may not have taken effect."
        return (
            "\n".join([cause, *inside_lines(first.done_inside, first.begun_inside)]),
            f"Find out which, settle the call as done or to be retried, then {run.way_on}."
            if is_for_a_person
            else f"{take_up}: the tool's verify function will find out.",
        )
    if reviews:
        tasks = ", ".join(repr(review.task_name) for review in reviews[:10])
        more = f" and {len(reviews) - 10:,} more" * (len(reviews) > 10)
        return f"It waits for a review of task {tasks}{more}.", "Decide, then resume the run."
    if status is Status.WAITING:
        return "It is ready to go on.", f"{take_up}."
    return why_interrupted(run), f"{go_on}."


def why_interrupted(run: RunState) -> str:
    if run.status is Status.INTERRUPTED:  # its owner lived to record that
        return "It was interrupted, as by Ctrl-C or the end of its event loop."
    return "Its process ended before it did."


def task_outputs(run: RunState, names: Iterable[str], phase: Phase) -> list[TaskOutput]:
    return [task_output(run, name) for name in names if run.tasks[name].phase is phase]


def missing(run: RunState, names: Iterable[str]) -> dict[str, str]:
    return {name: why for name in names if (why := run.tasks[name].why_missing)}


def open_gates(run: RunState, now: float) -> list[Gate]:
    return [gate for gate in run.gates.values() if gate.is_open and not gate.is_overdue(now)]


def task_output(run: RunState, name: str, raw: str | None = None, parsed: object = None) -> TaskOutput:
    """Build the task's output from its draft, or from a candidate's `raw` and `parsed` if they are given."""
    task = run.tasks[name]
    if raw is None and task.draft:
        raw, parsed = task.draft.raw, copied(task.draft.parsed)
    is_call = name in run.steps and run.steps[name].started.kind == "call"
    return (CallOutput if is_call else TaskOutput)(
        task_name=name,
        raw=raw or "",
        parsed=parsed,
        agent_role=task.started.agent_role if task.started else None,
        degraded=task.degraded,
        recovery_path=list(task.recovery_path),
        usage=task.usage,
    )


def review_request(run: RunState, gate: Gate) -> ReviewRequest:
    asked = gate.request
    output = None
    if asked.call and (result := run.calls[asked.call].result):
        output = TaskOutput(asked.task, result.raw, copied(result.value))
    elif not asked.call and run.tasks[asked.task].draft:
        output = task_output(run, asked.task)
    return ReviewRequest(
        id=asked.id,
        run_id=run.run_id,
        task_name=asked.task,
        prompt=asked.prompt,
        output=output,
        tool_name=asked.tool,
        arguments=copied(asked.arguments),
        deadline=None if asked.deadline is None else moment(asked.deadline),
        actions=asked.actions,
        problem=asked.problem,
        schema=copied(asked.schema),
    )


def unsettled_call(call: Call) -> UnsettledCall:
    intent = call.intent
    assert intent
    tool, arguments = intent.fallback or intent.tool, redact_data(arguments_of(call))
    schema = copied(intent.result_schema) or None
    inside = [*call.done_inside], [*call.begun_inside, *map(_request_text, call.asked_inside)]
    return UnsettledCall(
        call.id, call.task, tool, arguments, intent.key, moment(call.intent_at), schema, *inside
    )


def _request_text(request: ToolCall) -> str:
    """A long value is left out whole, since a secret that is cut could no longer be found."""
    data = json_in(request.arguments)
    given = redact_data(data).items() if isinstance(data, dict) else ()
    shown = {name: value if len(repr(value)) <= 80 else "…" for name, value in islice(given, 10)}
    return call_text(redact_data(request.name), shown)


def effects(run: RunState, calls: Iterable[Call] | None = None) -> list[Effect]:
    """Return the effects of these calls, or of all. Calls that share an idempotency key count as one."""
    given = run.finished_calls.values() if calls is None else calls
    made = [(call, call.intent, call.result) for call in given if call.intent and call.result]
    shown = redact_each(
        [arguments_of(call), None if call.is_blocked else own_result(result.value)]
        for call, _, result in made
    )
    found = {}
    for (call, intent, _), (arguments, result) in zip(made, shown, strict=True):
        undo = run.calls.get(undo_id(call.id))
        is_undone = bool(undo and undo.result)
        effect = Effect(call.task, call.fallback or call.tool, arguments, result, is_undone, call.id)
        found[intent.key if intent.repeatable else call.id] = effect
    return list(found.values())


def exact_texts(run: RunState) -> Iterator[str]:
    """Yield the texts that a run's output holds unredacted, for the caller's own code to read."""
    yield from (task.draft.raw for task in run.tasks.values() if task.draft)
    yield run.returned.raw if run.returned else ""
    for gate in run.gates.values():
        if gate.is_open and gate.request.call:
            result = run.calls[gate.request.call].result
            yield dumps([gate.request.arguments, result and result.value])


def arguments_of(call: Call) -> dict[str, Any]:
    """Return the exact arguments of a call that has an intent."""
    assert call.intent
    if call.intent.arguments is not None:
        return copied(call.intent.arguments)
    return json.loads(call.request.arguments.strip() or "{}") if call.request else copied(call.given or {})
