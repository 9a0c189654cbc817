"""Check a task's input and output: `only_if`, guardrails and the output's type."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from traceback import format_tb
from typing import Any, Literal

from dalsegno.context_vars import Setting
from dalsegno.engine.attempts import JournaledLadder, MeasuredRung
from dalsegno.engine.results import codec_of
from dalsegno.engine.task_scope import TaskScope
from dalsegno.errors import (
    GuardrailExecutionError,
    GuardrailViolationError,
    OutputParsingError,
    TaskExecutionError,
)
from dalsegno.failures import Failure, Kind, classify, is_control_signal
from dalsegno.journal import view
from dalsegno.journal.events import ROOT, TaskDrafted
from dalsegno.journal.state import Call, Result
from dalsegno.recovery.ladder import Diagnosis
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.threads import Overdue, call_within
from dalsegno.spec.inner_effects import InnerEffect, effects_inside, names_of
from dalsegno.spec.type_codecs import SchemaError, TypeCodec


async def should_run(scope: TaskScope) -> bool:
    only_if = scope.planned.task.only_if
    try:
        return only_if is None or bool(await call_within(partial(only_if, scope.context()), DEFAULT_TIMEOUT))
    except Exception as error:
        if is_control_signal(error):
            raise
        failure = classify(error).replace(kind=Kind.UNEXPECTED, source="only_if")
    raise TaskExecutionError(failure)


async def guard_input(scope: TaskScope) -> None:
    await _guard(scope, scope.planned.task.input_guardrails, scope.context, "input")


async def check_reply(scope: TaskScope, text: str) -> TaskDrafted:
    read = await _check(scope, text, scope.planned.output, TypeCodec.parse_result, text)
    return TaskDrafted(task=scope.name, parsed=read.value, details=read.details)


async def check_edit(scope: TaskScope, call: Call | None, text: str) -> TaskDrafted:
    codec, call_id = codec_of(scope.run, scope.planned, call), call.id if call else None
    read = await _check(scope, text, codec, TypeCodec.fit_result, Result(text))
    return TaskDrafted(task=scope.name, text=text, call=call_id, parsed=read.value, details=read.details)


async def check_result(scope: TaskScope, call: Call) -> TaskDrafted:
    result = call.result
    assert result
    try:
        read = await _check(
            scope, result.raw, codec_of(scope.run, scope.planned, call), TypeCodec.fit_result, result
        )
    except OutputParsingError as error:
        if not result.by_hand:
            raise
        if result.value is not None or scope.planned.output:
            error.advice = "Settle the call again, with a result that fits"
            raise
        await _check(scope, "", None, TypeCodec.fit_result, None)
        return TaskDrafted(task=scope.name, call=call.id, no_result=True)
    parsed = None if read.value == result.value else read.value
    return TaskDrafted(task=scope.name, call=call.id, parsed=parsed, details=read.details)


async def _check(
    scope: TaskScope, raw: str, codec: TypeCodec | None, read: Callable[[TypeCodec, Any], Result], source: Any
) -> Result:
    """Check a candidate output against its type and the guardrails, and return its stored `parsed`."""
    try:
        data = read(codec, source) if codec else Result(None)
    except SchemaError as error:
        name = codec.name if codec else ""
        raise OutputParsingError(f"the output is not valid as {name}: {error}", raw_output=raw) from None

    def candidate() -> object:
        parsed = codec.restore(data.value, data.details) if codec else None
        output = view.task_output(scope.run, scope.name, raw, parsed)
        return replace(output, degraded=output.degraded or scope.state.fallback_call is not None)

    await _guard(scope, scope.planned.task.output_guardrails, candidate, "output", [raw, data.value])
    return data


async def _guard(
    scope: TaskScope,
    guardrails: Sequence[Callable[[Any], object]],
    subject: Callable[[], object],
    side: Literal["input", "output"],
    unchecked: object = (),
) -> None:
    resolved_agent = scope.planned.resolved_agent
    recovery = (resolved_agent and resolved_agent.agent.recovery) or scope.execution.recovery
    for guardrail in guardrails:
        ladder: JournaledLadder[str | None] = JournaledLadder(scope, recovery, ROOT, check="guardrail")
        try:
            violation = (await ladder.climb([_GuardrailRung(scope, guardrail, subject, unchecked)])).value
        except Failure as failure:
            raise GuardrailExecutionError(failure, ladder.account(), guardrail_type=side) from None
        if violation is not None:
            raise GuardrailViolationError(_masked(violation, unchecked), guardrail_type=side)


class _GuardrailRung(MeasuredRung[str | None]):
    """Calls a guardrail, and returns its violation message or `None`. An exception is not a verdict."""

    def __init__(
        self,
        scope: TaskScope,
        guardrail: Callable[[Any], object],
        subject: Callable[[], object],
        unchecked: object,
    ) -> None:
        self.name = getattr(guardrail, "__name__", type(guardrail).__name__)
        self._scope, self._guardrail, self._subject, self._unchecked = scope, guardrail, subject, unchecked
        self._effects: list[InnerEffect] = []

    async def prepare(self) -> None:
        self._scope.checkpoint()
        self.begin()

    async def attempt(self) -> str | None:
        with Setting(effects_inside, (*effects_inside.get(), self._effects)):
            verdict = await call_within(partial(self._guardrail, self._subject()), DEFAULT_TIMEOUT)
        if verdict is None:
            return None
        if isinstance(verdict, str):
            return verdict or f"{self.name} gave no reason"
        return f"{self.name} returned a {type(verdict).__name__}, where None passes and a message blocks"

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        """Keep only the type and traceback of another library's error, whose message may quote the text."""
        is_own = isinstance(error, Overdue) or (isinstance(error, Failure) and not error.is_copy)
        message = (
            _masked(failure.message, self._unchecked) if is_own else f"It raised {type(error).__name__}."
        )
        place = "".join(format_tb(error.__traceback__, limit=-3))
        if called := names_of(self._effects):
            message += f" It had called {called}, which a retry or a resume would repeat."
        return Diagnosis(
            failure.replace(message=message, partial_text=None, traceback=place), may_retry=not called
        )


def _masked(message: str, blocked: object) -> str:
    """Return the message without any quotation of the blocked text, or of a string in the blocked data."""
    if isinstance(blocked, str) and len(text := blocked.strip()) >= 8:  # a shorter one may be just a word
        return message.replace(text, "[blocked]").replace(repr(text)[1:-1], "[blocked]")
    if isinstance(blocked, list | dict):
        return reduce(_masked, blocked.values() if isinstance(blocked, dict) else blocked, message)
    return message
