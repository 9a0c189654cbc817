"""Answer one tool call of a LangChain agent that is outside a workflow, without repeating a side effect."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from dalsegno.errors import ToolExecutionError
from dalsegno.integrations.langchain.parallel_calls import ParallelCalls
from dalsegno.integrations.langchain.repeats import answer_repeat
from dalsegno.integrations.langchain.tool_attempts import PendingCall
from dalsegno.integrations.langchain.tool_results import add_label, message_in
from dalsegno.integrations.langchain.transcript import effect_of


async def answer_tool_call(pending: PendingCall, perform: Callable[[PendingCall], Awaitable[Any]]) -> Any:
    """Return the tool's result, or a message that tells the model why there is none."""
    call, transcript, has_effect = pending.call, pending.transcript, not pending.options.idempotent
    parallel = ParallelCalls.of(transcript.latest_reply)
    is_once_only = has_effect and not pending.options.allow_repeats
    if is_once_only and (told := answer_repeat(pending.request, transcript, parallel)):
        return told
    try:
        async with parallel.running(has_effect=has_effect):
            result = add_label(await perform(pending), call, **transcript.edit_of(call))
            message = message_in(result, call["id"])
            if has_effect and (message is None or message.status != "error"):
                parallel.effects.append(effect_of(call, message))
    except ToolExecutionError as error:
        error.effects = [*transcript.effects, *parallel.effects]
        raise
    return result
