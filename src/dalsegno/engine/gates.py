"""Ask a person at a review gate. A gate never waits: it raises `Parked`, and the task is run again later."""

from __future__ import annotations

import math
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, TypeVar

from dalsegno.engine.meters import Running
from dalsegno.engine.ownership import Owner
from dalsegno.engine.results import codec_of, typed
from dalsegno.engine.signals import Ended, Parked
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import (
    GuardrailExecutionError,
    GuardrailViolationError,
    ReviewClosedError,
    ReviewTimeoutError,
    TaskExecutionError,
    ValidationError,
)
from dalsegno.failures import is_control_signal, redact_data
from dalsegno.journal import decisions, endings, view
from dalsegno.journal.events import ReviewRequested
from dalsegno.journal.state import Call, Gate
from dalsegno.outputs import Action, ReviewRequest
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.clock import current_clock, seconds
from dalsegno.runtime.records import record
from dalsegno.runtime.threads import call_within
from dalsegno.spec.recorded_schemas import schema_to_record
from dalsegno.spec.review import Decision, Review
from dalsegno.spec.templates import render

T = TypeVar("T")

MAX_BAD_EDITS = 3


@dataclass(frozen=True, kw_only=True)
class ReviewQuestion(Generic[T]):
    """What to ask at one gate. `read_edit` checks an edit's text; without it there is no editing."""

    gate: str
    prompt: str
    call: Call | None = None
    tool: str | None = None
    arguments: dict[str, Any] | None = None
    schema_digest: str = ""
    parameters: dict[str, Any] | None = None  # their schema, where an edit is of the arguments
    is_binding: bool = False  # the call is not yet made, so a decision covers exactly this call
    can_revise: bool = False
    read_edit: Callable[[str], Awaitable[T]] | None = None


@record
class ReviewResult(Generic[T]):
    action: Action
    text: str = ""
    edited: T | None = None


async def ask(scope: TaskScope, review: Review | None, question: ReviewQuestion[T]) -> ReviewResult[T]:
    """Return the gate's decision, or raise `Parked`. It is never `STOP`, and `APPROVE` if nobody is asked."""
    gate = scope.state.gates.get(question.gate)  # a recorded request counts, even if the code dropped it
    if gate and _is_about_another_call(gate, question):
        await scope.record(_request(scope, review or Review(), question))
    elif gate is None or gate.withdrawn:
        if review is None:
            return ReviewResult(Action.APPROVE)
        request = _request(scope, review, question)
        if gate is None and not await _should_ask(scope, review, request):
            return ReviewResult(Action.APPROVE)
        await scope.record(request)
    await record_expiries(scope.execution.owner)
    gate = scope.state.gates[question.gate]
    if gate.is_open:
        raise Parked(gate)
    if ending := ending_at(gate):
        raise ending
    if gate.decision is None:  # it expired, under on_timeout="continue"
        return ReviewResult(Action.APPROVE)
    action, text = gate.decision.action, gate.decision.text
    if action is not Action.EDIT or not question.read_edit:
        return ReviewResult(action, text)
    try:
        return ReviewResult(action, text, await question.read_edit(text))
    except GuardrailExecutionError:  # the edit was not checked, so the next resume tries it again
        raise
    except TaskExecutionError as error:
        again = replace(_request(scope, review or Review(), question), problem=error.problem)
        is_blocked = isinstance(error, GuardrailViolationError)
        await scope.record(replace(again, refused_by="guardrail" if is_blocked else "type"))
        scope.bad_edits += 1
        if scope.bad_edits >= MAX_BAD_EDITS:
            raise
    raise Parked(scope.state.gates[question.gate])


def _is_about_another_call(gate: Gate, question: ReviewQuestion[T]) -> bool:
    """Whether the tool or its defaults have changed under an open or an approved request.

    Arguments that differ under the same schema come from a default factory. The approved ones are used.
    """
    asked = gate.request
    may_go_ahead = gate.is_open or (gate.decision and gate.decision.action in (Action.APPROVE, Action.EDIT))
    has_new_defaults = asked.arguments != question.arguments and asked.schema_digest != question.schema_digest
    return bool(question.is_binding and may_go_ahead and (asked.tool != question.tool or has_new_defaults))


async def record_expiries(owner: Owner) -> None:
    await owner.write(lambda run: decisions.expiries(run, current_clock().now()))


def ending_at(gate: Gate) -> Ended | ReviewTimeoutError | None:
    if gate.withdrawn or not (gate.says_stop or gate.expired):
        return None
    if gate.says_stop or gate.request.on_timeout == "exit":
        return Ended(partial(endings.at_gate, gate=gate))
    return ReviewTimeoutError() if gate.request.on_timeout == "fail" else None


def _request(scope: TaskScope, review: Review, question: ReviewQuestion[T]) -> ReviewRequested:
    impossible = {Action.EDIT: not question.read_edit, Action.REVISE: not question.can_revise}
    values = {**scope.execution.inputs, **(question.arguments or {})}
    return ReviewRequested(
        task=scope.name,
        id=f"{scope.run.run_id}:{secrets.token_hex(4)}",
        gate=question.gate,
        prompt=render(review.prompt, redact_data(values)) if review.prompt else question.prompt,
        call=question.call.id if question.call else None,
        tool=question.tool,
        arguments=question.arguments,
        schema_digest=question.schema_digest,
        actions=tuple(action for action in Action if not impossible.get(action)),
        deadline=None if review.timeout is None else current_clock().now() + seconds(review.timeout),
        on_timeout=review.on_timeout,
        schema=_schema_of_edit(scope, question),
    )


def _schema_of_edit(scope: TaskScope, question: ReviewQuestion[T]) -> dict[str, Any] | None:
    if question.call or not scope.state.draft:
        return question.parameters
    return schema_to_record(codec_of(scope.run, scope.planned, scope.state.draft.call))


def _shown(scope: TaskScope, gate: Gate) -> ReviewRequest:
    request = view.review_request(scope.run, gate)
    if request.output and not gate.request.call:
        return replace(request, output=typed(scope.run, scope.planned, request.output))
    return request


async def _should_ask(scope: TaskScope, review: Review, request: ReviewRequested) -> bool:
    if review.only_if is None:
        return True
    shown = _shown(scope, Gate(request))
    try:
        return bool(await call_within(partial(review.only_if, shown), DEFAULT_TIMEOUT))
    except Exception as error:
        if is_control_signal(error):
            raise
        scope.execution.dispatcher.report_side_error("review's only_if", error)
        return True


async def ask_reviewer(scope: TaskScope, gate: Gate) -> bool:
    """Ask the pipeline's reviewer about an open gate. Return whether the task should check it again."""
    reviewer, clock = scope.execution.reviewer, current_clock()

    def is_resolved() -> bool:
        return not gate.is_open or gate.is_overdue(clock.now()) or bool(scope.run.cancelled_by)

    if reviewer is None:
        return is_resolved()
    deadline = math.inf if gate.request.deadline is None else gate.request.deadline
    decision: object = None

    async def consult() -> None:
        nonlocal decision
        try:
            with Running(scope.execution.deadlines, "person"):
                decision = await call_within(partial(reviewer, _shown(scope, gate)), None)
        except Exception as error:
            if is_control_signal(error):
                raise
            scope.execution.dispatcher.report_side_error("reviewer", error)

    has_answered = await scope.until(deadline - clock.now(), is_resolved, consult)
    if not has_answered and not scope.run.cancelled_by:  # the timer ran out, whatever the wall clock says
        await scope.execution.owner.write(
            lambda run: decisions.expiries(run, deadline) if gate.is_open else []
        )
    elif decision is not None:
        await _record(scope, gate, decision)
    return is_resolved()


async def _record(scope: TaskScope, gate: Gate, decision: object) -> None:
    if not isinstance(decision, Decision):
        wrong = TypeError(
            f"It returned a {type(decision).__name__}. Return a Decision, or None to park the run."
        )
        scope.execution.dispatcher.report_side_error("reviewer", wrong)
        return
    decided = partial(decisions.decided, gate, decision.action, decision.text, decision.by or "reviewer")
    try:
        with suppress(ReviewClosedError):
            await scope.execution.owner.write(lambda _: [decided(current_clock().now())])
    except ValidationError as error:
        scope.execution.dispatcher.report_side_error("reviewer", error)
