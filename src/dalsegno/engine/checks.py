"""What a task's input and output must pass: `only_if`, guardrails and the output's type."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from traceback import format_tb
from typing import Any, Literal

from dalsegno.engine.attempts import JournaledLadder, MeasuredRung
from dalsegno.engine.job import Job
from dalsegno.engine.results import shape_of
from dalsegno.errors import (
    GuardrailExecutionError,
    GuardrailViolationError,
    OutputParsingError,
    TaskExecutionError,
)
from dalsegno.failures import Failure, Kind, classify, is_control_signal
from dalsegno.journal import view
from dalsegno.journal.facts import ROOT, TaskDrafted
from dalsegno.journal.state import Call
from dalsegno.recovery.ladder import Diagnosis
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.threads import Overdue, call_within
from dalsegno.spec.shapes import Misfit, Shape


async def is_wanted(job: Job) -> bool:
    only_if = job.step.task.only_if
    try:
        return only_if is None or bool(await call_within(partial(only_if, job.context()), DEFAULT_TIMEOUT))
    except Exception as error:
        if is_control_signal(error):
            raise
        failure = classify(error).replace(kind=Kind.UNEXPECTED, source="only_if")
    raise TaskExecutionError(failure)


async def guard_input(job: Job) -> None:
    await _guard(job, job.step.task.input_guardrails, job.context, "input")


async def vet_reply(job: Job, text: str) -> TaskDrafted:
    return TaskDrafted(task=job.name, parsed=await _vet(job, text, job.step.output, Shape.parse, text))


async def vet_edit(job: Job, call: Call | None, text: str) -> TaskDrafted:
    parsed = await _vet(job, text, shape_of(job.run, job.step, call), Shape.fit, text)
    return TaskDrafted(task=job.name, text=text, call=call.id if call else None, parsed=parsed)


async def vet_result(job: Job, call: Call) -> TaskDrafted:
    result = call.result
    assert result
    try:
        parsed = await _vet(job, result.raw, shape_of(job.run, job.step, call), Shape.fit, result.value)
    except OutputParsingError as error:
        if not result.by_hand:
            raise
        if result.value is not None or job.step.output:
            error.advice = "Settle the call again, with a result that fits"
            raise
        await _vet(job, "", None, Shape.fit, None)
        return TaskDrafted(task=job.name, call=call.id, no_result=True)
    return TaskDrafted(task=job.name, call=call.id, parsed=None if parsed == result.value else parsed)


async def _vet(
    job: Job, raw: str, shape: Shape | None, read: Callable[[Shape, Any], Any], source: Any
) -> Any:
    """The candidate's `parsed` as JSON data, once it has passed its type and the guardrails."""
    try:
        data = read(shape, source) if shape else None
    except Misfit as misfit:
        name = shape.name if shape else ""
        raise OutputParsingError(f"the output is not valid as {name}: {misfit}", raw_output=raw) from None

    def candidate() -> object:
        output = view.task_output(job.run, job.name, raw, shape.load(data) if shape else None)
        return replace(output, degraded=output.degraded or job.state.fallback_call is not None)

    await _guard(job, job.step.task.output_guardrails, candidate, "output", unjudged=[raw, data])
    return data


async def _guard(
    job: Job,
    guardrails: Sequence[Callable[[Any], object]],
    subject: Callable[[], object],
    side: Literal["input", "output"],
    unjudged: object = (),
) -> None:
    player = job.step.player
    recovery = (player and player.agent.recovery) or job.execution.recovery
    for guardrail in guardrails:
        ladder: JournaledLadder[str | None] = JournaledLadder(job, recovery, ROOT, check="guardrail")
        try:
            violation = (await ladder.climb([_GuardrailRung(job, guardrail, subject, unjudged)])).value
        except Failure as failure:
            raise GuardrailExecutionError(failure, ladder.account(), guardrail_type=side) from None
        if violation is not None:
            raise GuardrailViolationError(_masked(violation, unjudged), guardrail_type=side)


class _GuardrailRung(MeasuredRung[str | None]):
    """Gives the guardrail's objection, or `None`. A guardrail that raises has not judged."""

    def __init__(
        self, job: Job, guardrail: Callable[[Any], object], subject: Callable[[], object], unjudged: object
    ) -> None:
        self.name = getattr(guardrail, "__name__", type(guardrail).__name__)
        self._job, self._guardrail, self._subject, self._unjudged = job, guardrail, subject, unjudged

    async def prepare(self) -> None:
        self._job.checkpoint()
        self.begin()

    async def attempt(self) -> str | None:
        verdict = await call_within(partial(self._guardrail, self._subject()), DEFAULT_TIMEOUT)
        if verdict is None:
            return None
        if isinstance(verdict, str):
            return verdict or f"{self.name} gave no reason"
        return f"{self.name} returned a {type(verdict).__name__}, where None passes and a message blocks"

    def diagnose(self, error: Exception, failure: Failure) -> Diagnosis:
        """Another library's message may quote any part of the text, so only its type and place are kept."""
        is_own = isinstance(error, Overdue) or (isinstance(error, Failure) and not error.is_copy)
        message = _masked(failure.message, self._unjudged) if is_own else f"It raised {type(error).__name__}."
        place = "".join(format_tb(error.__traceback__, limit=-3))
        return Diagnosis(failure.replace(message=message, partial_text=None, traceback=place))


def _masked(message: str, blocked: object) -> str:
    """The message, less any quotation of the blocked text or of a string in the blocked data."""
    if isinstance(blocked, str) and len(text := blocked.strip()) >= 8:  # a shorter one may be just a word
        return message.replace(text, "[blocked]").replace(repr(text)[1:-1], "[blocked]")
    if isinstance(blocked, list | dict):
        return reduce(_masked, blocked.values() if isinstance(blocked, dict) else blocked, message)
    return message
