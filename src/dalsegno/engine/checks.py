"""What a task's input and output must pass: `only_if`, guardrails and the output's type."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import Any, Literal

from dalsegno.engine.job import Job
from dalsegno.engine.results import shape_of
from dalsegno.errors import GuardrailViolationError, OutputParsingError, TaskExecutionError
from dalsegno.failures import Kind, classify, is_control_signal
from dalsegno.journal import view
from dalsegno.journal.facts import TaskDrafted
from dalsegno.journal.state import Call
from dalsegno.recovery.policy import DEFAULT_TIMEOUT
from dalsegno.runtime.threads import call_within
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
    await _guard(job.step.task.input_guardrails, job.context, "input")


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

    await _guard(job.step.task.output_guardrails, candidate, "output", blocked=[raw, data])
    return data


async def _guard(
    guardrails: Sequence[Callable[[Any], object]],
    subject: Callable[[], object],
    side: Literal["input", "output"],
    blocked: object = (),
) -> None:
    for guardrail in guardrails:
        if (violation := await _violation(guardrail, subject())) is not None:
            raise GuardrailViolationError(_masked(violation, blocked), guardrail_type=side)


def _masked(message: str, blocked: object) -> str:
    """The message, less any quotation of the blocked text or of a string in the blocked data."""
    if isinstance(blocked, str) and len(text := blocked.strip()) >= 8:  # a shorter one may be just a word
        return message.replace(text, "[blocked]").replace(repr(text)[1:-1], "[blocked]")
    if isinstance(blocked, list | dict):
        return reduce(_masked, blocked.values() if isinstance(blocked, dict) else blocked, message)
    return message


async def _violation(guardrail: Callable[[Any], object], subject: object) -> str | None:
    name = getattr(guardrail, "__name__", type(guardrail).__name__)
    try:
        verdict = await call_within(partial(guardrail, subject), DEFAULT_TIMEOUT)
    except Exception as error:
        if is_control_signal(error):
            raise
        return f"{name} raised {type(error).__name__}"  # its message might quote what it was given
    if verdict is None:
        return None
    if isinstance(verdict, str):
        return verdict or f"{name} gave no reason"
    return f"{name} returned a {type(verdict).__name__}, where None passes and a message blocks"
