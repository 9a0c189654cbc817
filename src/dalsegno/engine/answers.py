"""What a model is told about one of its tool calls, and all that happens before that."""

from dataclasses import replace
from functools import partial
from typing import Any

from dalsegno.engine import prompts
from dalsegno.engine.gates import Question, Ruling, ask
from dalsegno.engine.job import Job
from dalsegno.engine.tool_calls import Invocation, perform
from dalsegno.errors import ToolExecutionError
from dalsegno.failures import Failure, Kind
from dalsegno.journal.codec import as_text
from dalsegno.journal.facts import CallAnswered, CallReused, Verdict
from dalsegno.journal.state import Call
from dalsegno.outputs import Action
from dalsegno.recovery import Recovery
from dalsegno.spec.review import Review
from dalsegno.spec.shapes import Misfit
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool


async def answer_call(
    job: Job, call: Call, tool: AnyTool, arguments: Arguments, recovery: Recovery
) -> CallAnswered:
    if tool.asks_human:
        return await _ask_human(job, call, tool, arguments)
    asked = arguments.signature(tool.name)
    answered = partial(CallAnswered, task=job.name, call=call.id, tool=tool.name, signature=asked)
    is_after = (tool.review and tool.review.when == "after") or f"after-{call.id}" in job.state.gates

    edited = None
    if asked not in job.state.reusable or call.result:
        before = await review_call(
            job, None if is_after else tool.review, call, tool, arguments, can_revise=True
        )
        if refusal := _refusal(before, has_run=False):
            return answered(**refusal)
        edited = before.edited
    invocation = _invocation(job, call, tool, arguments, edited)

    if not call.result and (earlier := job.state.reusable.get(invocation.signature)):
        if not is_after:
            return answered(verdict=Verdict.REUSED, signature=invocation.signature)
        await job.record(CallReused(task=job.name, call=call.id, of=earlier.id))
    answer = answered(verdict=Verdict.RESULT)
    try:
        await perform(job, invocation, recovery, *([] if is_after or edited else [answer]))
    except ToolExecutionError as error:
        if not error.can_degrade or error.failure.source is None:  # severe, or the task's own timeout
            raise
        failed = replace(answer, verdict=Verdict.FAILED, text=prompts.call_failed(error.failure))
        return replace(failed, signature=invocation.signature, idempotent=tool.idempotent)
    answer = replace(answer, text=_result_text(call, edited))
    return await _review_result(job, invocation, answer) if is_after else answer


def _invocation(
    job: Job, call: Call, tool: AnyTool, asked: Arguments, edited: Arguments | None
) -> Invocation:
    arguments = edited or asked
    signature = arguments.signature(tool.name)
    return Invocation(
        call=call,
        tool=tool,
        values=arguments.values,
        shown=arguments.data,
        signature=signature,
        # Counting only successes gives the key of a call that timed out to the model's next try at it.
        key=job.key(signature, job.state.successes[signature]),
        is_on_record=edited is None,
    )


def _result_text(call: Call, edited: Arguments | None) -> str | None:
    """`None` where the recorded result says it all."""
    assert call.result
    text = prompts.DONE_BY_HAND if call.result.by_hand and call.result.value is None else None
    return prompts.edited_call(edited.data, text or as_text(call.result.value)) if edited else text


async def review_call(
    job: Job, review: Review | None, call: Call, tool: AnyTool, arguments: Arguments, *, can_revise: bool
) -> Ruling[Arguments]:
    """The gate before a tool or a handler. An edit there is a JSON object of arguments."""

    async def read_edit(text: str) -> Arguments:
        try:
            return tool.signature.bind(text)
        except Misfit as misfit:
            failure = Failure(Kind.BAD_REQUEST, f"The edit is no valid JSON object of arguments: {misfit}")
            raise ToolExecutionError(failure, failure.message, tool_name=tool.name, tool_input=text) from None

    gate = f"before-{call.id}"
    if call.result and gate not in job.state.gates:
        return Ruling(Action.APPROVE)
    question = Question(
        gate=gate,
        prompt=f"Call {tool.name}?" if call.request else f"Run task {job.name!r}?",
        call=call,
        tool=tool.name,
        arguments=arguments.data,
        can_revise=can_revise,
        read_edit=read_edit if arguments.data else None,
    )
    return await ask(job, review, question)


async def _review_result(job: Job, invocation: Invocation, answer: CallAnswered) -> CallAnswered:
    call, tool = invocation.call, invocation.tool
    question = Question(
        gate=f"after-{call.id}",
        prompt=f"Pass the result of {tool.name} on to the agent?",
        call=call,
        tool=tool.name,
        arguments=invocation.shown,
        can_revise=True,
        read_edit=_as_written,
    )
    ruling = await ask(job, tool.review, question)
    if refusal := _refusal(ruling, has_run=True):
        return replace(answer, **refusal)
    return replace(answer, text=ruling.edited) if ruling.edited else answer


async def _ask_human(job: Job, call: Call, tool: AnyTool, arguments: Arguments) -> CallAnswered:
    question = Question(
        gate=f"ask-{call.id}",
        prompt=arguments.data["question"],
        call=call,
        tool=tool.name,
        arguments=arguments.data,
        can_revise=True,
        read_edit=_as_written,
    )
    ruling = await ask(job, replace(tool.review or Review(), only_if=None), question)
    answered = partial(CallAnswered, task=job.name, call=call.id, tool=tool.name)
    if ruling.action is Action.REJECT:
        return answered(verdict=Verdict.DECLINED, text=prompts.declined(ruling.text, has_run=False))
    return answered(verdict=Verdict.RESULT, text=ruling.text or prompts.YES)


async def _as_written(text: str) -> str:
    return text


def _refusal(ruling: Ruling[Any], *, has_run: bool) -> dict[str, Any]:
    if ruling.action is Action.REJECT:
        return {"verdict": Verdict.DECLINED, "text": prompts.declined(ruling.text, has_run=has_run)}
    if ruling.action is Action.REVISE:
        return {"verdict": Verdict.SENT_BACK, "text": prompts.sent_back(ruling.text, has_run=has_run)}
    return {}
