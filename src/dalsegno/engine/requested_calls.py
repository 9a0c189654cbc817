"""Answer a model's tool call: check for a repeat, review it, make it, and review its result."""

import json
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from dalsegno.engine import prompts
from dalsegno.engine.call_reviews import as_recorded, review_call
from dalsegno.engine.gates import ReviewQuestion, ReviewResult, ask
from dalsegno.engine.invocations import Invocation
from dalsegno.engine.repeats import Repeat, find_repeat, review_of_repeat
from dalsegno.engine.task_scope import TaskScope
from dalsegno.engine.tool_calls import has_only_read, may_have_effect, perform
from dalsegno.errors import ToolExecutionError
from dalsegno.journal.codec import as_text
from dalsegno.journal.events import CallAnswered, CallReused, CallVerdict
from dalsegno.journal.state import Call
from dalsegno.outputs import Action
from dalsegno.recovery import Recovery
from dalsegno.recovery.tool_failures import is_out_of_service, remedy_for
from dalsegno.spec.review import Review
from dalsegno.spec.signatures import Arguments
from dalsegno.spec.tools import AnyTool


async def answer_call(
    scope: TaskScope, call: Call, tool: AnyTool, arguments: Arguments, recovery: Recovery
) -> CallAnswered:
    if tool.asks_human:
        return await _ask_human(scope, call, tool, arguments)
    async with scope.effect_lock if may_have_effect(tool) else nullcontext():
        answer = await _answer(scope, call, tool, arguments, recovery)
        if call.answer is None:  # before another delegate can find this call as the one that it repeats
            await scope.record(answer)
        return answer


def is_lookup(tool: AnyTool) -> bool:
    """Whether a call of the tool may run beside others: it only reads, and it waits for no person."""
    return not (may_have_effect(tool) or tool.review or tool.asks_human)


async def _answer(
    scope: TaskScope, call: Call, tool: AnyTool, arguments: Arguments, recovery: Recovery
) -> CallAnswered:
    asked = arguments.signature(tool.name)
    answered = partial(CallAnswered, task=scope.name, call=call.id, tool=tool.name, signature=asked)
    is_after = (tool.review and tool.review.when == "after") or f"after-{call.id}" in scope.state.gates

    repeat, edited = find_repeat(scope, call, tool, arguments), None
    if not (repeat and repeat.verdict):
        own_review = None if is_after else tool.review
        review = review_of_repeat(tool) if repeat else own_review
        decision = await review_call(scope, review, call, tool, arguments, can_revise=True)
        if refusal := _refusal(decision, has_run=False):
            return answered(**refusal)
        edited = decision.edited
        repeat = _made_by_edit(find_repeat(scope, call, tool, edited), repeat) if edited else None
    invocation = _invocation(scope, call, tool, edited or arguments)

    if repeat and repeat.verdict is CallVerdict.REUSED and is_after:  # its result is reviewed again
        await scope.record(CallReused(task=scope.name, call=call.id, of=repeat.earlier.id))
    elif repeat:
        return repeat.answer(call, tool, invocation.signature)
    answer = answered(verdict=CallVerdict.RESULT)
    try:
        await perform(scope, invocation, recovery, *([] if is_after or edited else [answer]))
    except ToolExecutionError as error:
        return _failed(invocation, error)
    answer = replace(answer, text=_result_text(call, edited))
    return await _review_result(scope, invocation, answer) if is_after else answer


def _made_by_edit(repeat: Repeat | None, asked_about: Repeat | None) -> Repeat | None:
    """An edit may turn a call into a repeat that the person was never told of. It is not made."""
    if repeat is None or repeat == asked_about:
        return None
    return replace(repeat, verdict=repeat.verdict or CallVerdict.REPEATED)


def _invocation(scope: TaskScope, call: Call, tool: AnyTool, arguments: Arguments) -> Invocation:
    signature = arguments.signature(tool.name)
    arguments = as_recorded(scope, call, tool, arguments)
    return Invocation(
        call=call,
        tool=tool,
        values=arguments.values,
        shown=arguments.data,
        signature=signature,
        key=call.intent.key if call.intent else _key_for(scope, signature),
        identity=arguments.identity(tool.name) if tool.needs_intent else "",
        is_on_record=tool.needs_intent and _model_wrote(call, arguments.data),
    )


def _key_for(scope: TaskScope, signature: str) -> str:
    """Counting only successes gives the key of a call that timed out to the model's next try at it."""
    successes = scope.state.successes.get(signature, 0)
    of_earlier_turn = None if successes else scope.execution.earlier.keys_in_doubt.get(signature)
    return of_earlier_turn or scope.key(signature, successes)


def _model_wrote(call: Call, arguments: dict[str, Any]) -> bool:
    with suppress(ValueError):
        return bool(call.request and json.loads(call.request.arguments) == arguments)
    return False


def _failed(invocation: Invocation, error: ToolExecutionError) -> CallAnswered:
    """Tell the model of the failure, or raise it if the task has to stop."""
    call, tool, failure = invocation.call, invocation.tool, error.failure
    kinds = [*call.final_failures[:-1], failure.kind]
    is_task_timeout = failure.source is None
    if not error.can_degrade or is_task_timeout or (not tool.idempotent and is_out_of_service(kinds)):
        raise error
    return CallAnswered(
        task=call.task,
        call=call.id,
        tool=tool.name,
        verdict=CallVerdict.FAILED,
        text=prompts.call_failed(failure),
        signature=invocation.signature,
        idempotent=tool.idempotent,
        made_good_by=remedy_for(kinds, is_read_only=has_only_read(tool, call)),
    )


def _result_text(call: Call, edited: Arguments | None) -> str | None:
    """Return the text for the model, or `None` if that is just the recorded result."""
    assert call.result
    text = prompts.DONE_WITHOUT_RESULT if call.result.by_hand and call.result.value is None else None
    return prompts.edited_call(edited.data, text or as_text(call.result.value)) if edited else text


async def _review_result(scope: TaskScope, invocation: Invocation, answer: CallAnswered) -> CallAnswered:
    call, tool = invocation.call, invocation.tool
    question = ReviewQuestion(
        gate=f"after-{call.id}",
        prompt=f"Pass the result of {tool.name} on to the agent?",
        call=call,
        tool=tool.name,
        arguments=invocation.shown,
        can_revise=True,
        read_edit=_as_written,
    )
    decision = await ask(scope, tool.review, question)
    if refusal := _refusal(decision, has_run=True):
        return replace(answer, **refusal)
    return replace(answer, text=decision.edited) if decision.edited else answer


async def _ask_human(scope: TaskScope, call: Call, tool: AnyTool, arguments: Arguments) -> CallAnswered:
    question = ReviewQuestion(
        gate=f"ask-{call.id}",
        prompt=arguments.data["question"],
        call=call,
        tool=tool.name,
        arguments=arguments.data,
        can_revise=True,
        read_edit=_as_written,
    )
    decision = await ask(scope, replace(tool.review or Review(), only_if=None), question)
    answered = partial(CallAnswered, task=scope.name, call=call.id, tool=tool.name)
    if decision.action is Action.REJECT:
        return answered(verdict=CallVerdict.DECLINED, text=prompts.declined(decision.text, has_run=False))
    return answered(verdict=CallVerdict.RESULT, text=decision.text or prompts.YES)


async def _as_written(text: str) -> str:
    return text


def _refusal(decision: ReviewResult[Any], *, has_run: bool) -> dict[str, Any]:
    if decision.action is Action.REJECT:
        return {"verdict": CallVerdict.DECLINED, "text": prompts.declined(decision.text, has_run=has_run)}
    if decision.action is Action.REVISE:
        return {"verdict": CallVerdict.SENT_BACK, "text": prompts.sent_back(decision.text, has_run=has_run)}
    return {}
